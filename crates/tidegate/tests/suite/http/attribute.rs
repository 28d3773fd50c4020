//! Tests of `#[rate_limit]`. Its compile errors are tested in the macro's crate.

use std::rc::Rc;
use std::time::Duration;

use axum::Router;
use axum::routing::get;
use tidegate::{Gate, RateLimited, rate_limit};
use tidegate_testkit::Redis;

use super::{App, header};
use crate::fixture::{Fixture, StoreKind};

struct User {
    id: u64,
    tenant: String,
}

#[derive(Debug, PartialEq)]
enum AppError {
    Busy(Option<Duration>),
    Other(u16),
}

impl From<RateLimited> for AppError {
    fn from(refusal: RateLimited) -> Self {
        Self::Busy(refusal.retry_after())
    }
}

fn by_status(refusal: RateLimited) -> AppError {
    AppError::Other(refusal.status().as_u16())
}

fn create_user(id: u64) -> User {
    User { id, tenant: "acme".into() }
}

fn build_busy_error(seconds: u64) -> Result<(), AppError> {
    Err(AppError::Busy(Some(Duration::from_secs(seconds))))
}

#[tokio::test]
async fn stacked_limits_and_attributes_make_one_decision() {
    #[rate_limit("1/3s", "2/1m", key = user.id, algorithm = fixed-window, gate = gate)]
    #[tidegate::rate_limit("3/1h", key = user.tenant, refill = interval)]
    async fn send_code(gate: &Gate, user: User) -> Result<(), AppError> {
        Ok(())
    }
    let fixture = Fixture::new(StoreKind::Memory, "").await;
    for (second, id, expected) in [
        (0, 1, Ok(())),
        (0, 1, build_busy_error(3)),
        (3, 1, Ok(())),
        (6, 1, build_busy_error(54)),
        (6, 2, Ok(())),
        (6, 3, build_busy_error(3_594)),
    ] {
        assert_eq!(
            send_code(&fixture.at(second * 1_000).gate, create_user(id)).await,
            expected,
            "user {id} at {second}"
        );
    }
}

#[tokio::test]
async fn methods_sync_functions_costs_fallbacks_and_shared_names_are_supported() {
    struct Mailer(Gate);
    impl Mailer {
        #[rate_limit("5/1h", name = "mail", key = to.to_lowercase(), cost = copies, gate = self.0, error = by_status)]
        async fn send(&self, to: &str, copies: i32) -> Result<i32, AppError> {
            Ok(copies)
        }

        #[rate_limit("5/1h", name = "mail", key = Rc::<str>::from(to), engine = local, gate = self.0, fallback = Self::skip)]
        fn remind(&self, to: &str) -> &'static str {
            "sent"
        }

        fn skip(_: RateLimited) -> &'static str {
            "skipped"
        }
    }
    let mailer = Mailer(Fixture::new(StoreKind::Memory, "").await.gate);
    assert_eq!(mailer.send("Pat", 4).await, Ok(4));
    assert_eq!(mailer.send("Pat", -1).await, Err(AppError::Other(400)));
    assert_eq!(["pat", "pat", "sam"].map(|to| mailer.remind(to)), ["sent", "skipped", "sent"]);
    assert_eq!(mailer.send("PAT", 1).await, Err(AppError::Other(429)));
}

#[tokio::test]
async fn by_default_each_function_has_one_counter_in_memory_and_its_future_is_send() {
    #[rate_limit("1/1h")]
    async fn first() -> Result<(), RateLimited> {
        Ok(())
    }
    #[rate_limit("1/1h", key = Rc::<str>::from("not Send"))]
    async fn second() -> Result<(), RateLimited> {
        Ok(())
    }
    assert!(
        tokio::spawn(first()).await.unwrap().is_ok()
            && tokio::spawn(second()).await.unwrap().is_ok()
    );
    let rule = first().await.unwrap_err().decision().unwrap().rule().unwrap();
    assert!(
        rule.starts_with("library::http::attribute::") && rule.ends_with("_is_send::first"),
        "{rule}"
    );
    assert!(Gate::builder().build().install().unwrap_err().to_string().contains("in use already"));
}

#[tokio::test]
async fn a_named_rule_shares_its_counters_and_misuse_is_an_error() {
    #[rate_limit(rule = "api", key = (&user.tenant, user.id), gate = gate)]
    async fn call(gate: &Gate, user: &User) -> Result<(), RateLimited> {
        Ok(())
    }
    #[rate_limit(rule = "api", key = ("acme", 7), engine = local, gate = gate)]
    fn plain(gate: &Gate) -> Result<(), RateLimited> {
        Ok(())
    }
    let redis = Redis::start();
    let fixture = Fixture::new(
        StoreKind::Redis(redis.url().leak()),
        "rules: [{ name: api, by: [tenant, user], limit: 5/1h }]",
    )
    .await;
    call(&fixture.gate, &create_user(7)).await.unwrap();
    assert_eq!(fixture.decide("tenant=acme|user=7").await.remaining(), 3);
    assert!(plain(&fixture.gate).unwrap_err().to_string().contains("`engine: local`"));
    for (rules, hint) in
        [("name: apo, by: user", "did you mean `apo`?"), ("name: api, by: user", "a part for each")]
    {
        fixture.load(&format!("rules: [{{ {rules}, limit: 5/1h }}]"));
        let error = call(&fixture.gate, &create_user(7)).await.unwrap_err();
        assert!(error.status() == 500 && error.to_string().contains(hint), "{error}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_leaky_bucket_delays_the_call() {
    #[rate_limit("1/2s burst 5", algorithm = "leaky-bucket", gate = gate)]
    async fn paced(gate: &Gate) -> Result<tokio::time::Instant, RateLimited> {
        Ok(tokio::time::Instant::now())
    }
    let gate = Fixture::new(StoreKind::Memory, "").await.gate;
    let first = paced(&gate).await.unwrap();
    assert_eq!(paced(&gate).await.unwrap() - first, Duration::from_secs(2));
}

#[tokio::test]
async fn under_the_layer_a_handler_uses_its_gate_and_no_rule_is_charged_twice() {
    #[rate_limit(rule = "api", by = ip)]
    async fn named() {}
    #[rate_limit("1/1h", by = [tenant, "header.x-api-key"], missing = ip)]
    async fn own() -> &'static str {
        "Own"
    }
    #[rate_limit("1/1h")]
    async fn global() -> Result<(), RateLimited> {
        Ok(())
    }
    let rules = "identity: { trusted_proxies: 203.0.113.9, tenant: query.t }\nrules: [{ name: api, by: ip, limit: 20/1h }]";
    let fixture = Fixture::new(StoreKind::Memory, rules).await;
    let app = App(Router::new()
        .route("/", get(named))
        .route("/own", get(own))
        .route("/global", get(global))
        .layer(fixture.gate.layer()));
    for (lines, status, remaining) in [
        ("", 200, "19"),
        ("target: /own", 200, "0"),
        ("target: /own", 429, "0"),
        ("target: /own|x-forwarded-for: 192.0.2.1", 200, "0"),
        ("target: /own?t=acme|x-api-key: a", 200, "0"),
        ("target: /global", 200, "0"),
        ("", 200, "14"),
    ] {
        let response = app.fetch(lines).await;
        assert_eq!(
            (response.status().as_u16(), header(&response, "x-ratelimit-remaining")),
            (status, remaining),
            "{lines}"
        );
    }
    fixture.at(3_600_000);
    assert_eq!(app.fetch_statuses(&["target: /global"; 2]).await, [200, 429]);
}

#[tokio::test]
async fn under_the_layer_a_named_rule_still_gets_the_handlers_key_and_cost() {
    #[rate_limit(rule = "api", key = "account")]
    async fn keyed() -> Result<(), RateLimited> {
        Ok(())
    }
    #[rate_limit(rule = "api", by = ip, cost = 5)]
    async fn costly() {}
    #[rate_limit(rule = "api")]
    async fn without_key() -> Result<(), RateLimited> {
        Ok(())
    }
    let fixture = Fixture::new(
        StoreKind::Memory,
        "rules: [{ name: api, by: user, missing: ip, limit: 10/1h }]",
    )
    .await;
    let routes = Router::new()
        .route("/", get(keyed))
        .route("/costly", get(costly))
        .route("/without-key", get(without_key));
    let app = App(routes.clone().layer(fixture.gate.layer()));
    for host in 1..=11 {
        assert_eq!(
            app.fetch(&format!("peer: 192.0.2.{host}")).await.status(),
            if host <= 10 { 200 } else { 429 }
        );
    }
    assert_eq!(
        app.fetch_statuses(&[
            "target: /without-key|peer: ::1",
            "target: /costly",
            "target: /costly",
            "target: /costly"
        ])
        .await,
        [500, 200, 200, 429]
    );

    let standalone = App(routes.layer(tidegate::http::RateLimit::by("ip", "9/1h").unwrap()));
    assert!(
        standalone.fetch("").await.body().contains("there are none"),
        "the attribute used the private gate of `RateLimit::by`"
    );
}
