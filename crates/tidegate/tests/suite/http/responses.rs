//! Statuses, headers and bodies.

use std::time::Duration;

use axum::http::StatusCode;
use tidegate::http::{RateLimit, RejectionKind};
use tidegate::{CheckError, Gate};
use tidegate_testkit::find_free_port;
use tokio::time::Instant;

use super::{App, header};
use crate::fixture::EPOCH;

#[tokio::test]
async fn retry_after_is_rounded_up() {
    let (fixture, app) = App::with_rules("rules: [{ name: r, by: ip, limit: 1/2s }]").await;
    for (time, retry) in [(0, ""), (999, "2"), (1_000, "1"), (1_999, "1"), (2_000, "")] {
        fixture.at(time);
        assert_eq!(header(&app.fetch("").await, "retry-after"), retry, "at {time}");
    }
}

#[tokio::test]
async fn each_header_set_describes_the_tightest_limit() {
    let (fixture, app) = App::with_rules(
        r#"{ response: { headers: [x-ratelimit, ietf, bucket4j] }, defaults: { by: ip, algorithm: fixed-window },
             rules: [{ name: 'lo"ose', limit: 20/1m }, { name: tight, limit: [2/1s, 2/1m] }, { name: s, limit: 0/1s, shadow: true }] }"#,
    )
    .await;
    fixture.at(30_000);
    let (first, reset) = (app.fetch("").await, (EPOCH / 1_000 + 60).to_string());
    assert_eq!(app.fetch("").await.status(), 200);
    fixture.at(30_500);
    let refused = app.fetch("").await;
    for (name, when_allowed, when_refused) in [
        ("x-ratelimit-limit", "2", "2"),
        ("x-ratelimit-remaining", "1", "0"),
        ("x-ratelimit-reset", &reset, &*reset),
        ("retry-after", "", "30"),
        ("x-rate-limit-remaining", "1", "0"),
        ("x-rate-limit-retry-after-seconds", "", "30"),
        (
            "ratelimit",
            r#""lo\"ose";r=19;t=30, "tight-1s";r=1;t=1, "tight-60s";r=1;t=30"#,
            r#""lo\"ose";r=18;t=30, "tight-1s";r=0;t=1, "tight-60s";r=0;t=30"#,
        ),
    ] {
        assert_eq!(
            [header(&first, name), header(&refused, name)],
            [when_allowed, when_refused],
            "{name}"
        );
    }
    assert_eq!(
        header(&first, "ratelimit-policy"),
        r#""lo\"ose";q=20;w=60, "tight-1s";q=2;w=1, "tight-60s";q=2;w=60"#
    );
}

#[tokio::test]
async fn a_rule_can_have_its_own_response() {
    let (_, app) = App::with_rules(
        r#"
response: { message: 'Slow "down"' }
deny: [{ path: /denied }]
defaults: { by: ip, limit: 0/1m }
rules:
  - { name: plain, match: { path: /plain } }
  - { name: page, match: { path: /page }, response: { headers: [], body: "<h1>Wait</h1>" } }"#,
    )
    .await;
    for (path, expected) in [
        ("/plain", (429, "0", "application/json", r#"{"error":"Slow \"down\""}"#)),
        ("/page", (429, "", "text/html; charset=utf-8", "<h1>Wait</h1>")),
        ("/denied", (403, "", "application/json", r#"{"error":"Forbidden"}"#)),
    ] {
        let response = app.fetch(&format!("target: {path}")).await;
        assert_eq!(
            (
                response.status().as_u16(),
                header(&response, "x-ratelimit-limit"),
                header(&response, "content-type"),
                &**response.body()
            ),
            expected
        );
        assert_eq!(header(&response, "retry-after"), "", "waiting would not help");
    }
}

#[tokio::test]
async fn a_hook_replaces_the_refusal_response() {
    let (fixture, _) = App::with_rules("rules: [{ name: api, by: ip, limit: 1/1m }]").await;
    let app = App::with_layer(fixture.gate.layer().refusal(|refusal| {
        let mut response =
            refusal.to_response().map(|_| refusal.decision().unwrap().rule().unwrap().into());
        *response.status_mut() = StatusCode::IM_A_TEAPOT;
        response
    }));
    assert_eq!(app.fetch("").await.body(), "Hello");
    let refused = app.fetch("").await;
    assert_eq!(
        (refused.status().as_u16(), &**refused.body(), header(&refused, "retry-after")),
        (418, "api", "60")
    );
}

#[tokio::test]
async fn a_rejection_has_a_kind_and_the_check_error_as_its_source() {
    let (fixture, _) = App::with_rules(
        "deny: [{ path: /denied }]\nrules: [{ name: r, by: header.x-api-key, limit: 0/1m }]",
    )
    .await;
    let app = App::with_layer(fixture.gate.layer().refusal(|rejection| {
        let has_source =
            std::error::Error::source(rejection).is_some_and(|source| source.is::<CheckError>());
        rejection.to_response().map(|_| format!("{:?} {has_source}", rejection.kind()).into())
    }));
    for (lines, status, kind, has_source) in [
        ("x-api-key: a", 429, RejectionKind::LimitExceeded, false),
        ("target: /denied", 403, RejectionKind::Denied, false),
        ("", 400, RejectionKind::InvalidRequest, true),
    ] {
        let response = app.fetch(lines).await;
        assert_eq!(response.status(), status);
        assert_eq!(*response.body(), format!("{kind:?} {has_source}"));
    }
}

#[test]
fn the_service_exposes_its_inner_service() {
    let mut service = tower_layer::Layer::layer(&RateLimit::by("ip", "1/1s").unwrap(), 1);
    *service.get_mut() += 1;
    assert_eq!(*service.get_ref(), 2);
    assert_eq!(service.into_inner(), 2);
}

#[tokio::test(start_paused = true)]
async fn a_leaky_bucket_delays_requests() {
    let (_, app) = App::with_rules(
        "rules: [{ name: r, by: ip, limit: 1/1s burst 3, algorithm: leaky-bucket }]",
    )
    .await;
    let started = Instant::now();
    let timed = async || (app.fetch("").await.status().as_u16(), started.elapsed());
    let expected = [(200, 0), (200, 1), (200, 2), (429, 0)]
        .map(|(status, seconds)| (status, Duration::from_secs(seconds)));
    assert_eq!(futures_util::future::join_all([(); 4].map(|()| timed())).await, expected);
}

#[tokio::test]
async fn an_unavailable_store_returns_503() {
    let yaml = format!(
        "store: {{ url: 'redis://127.0.0.1:{}', on_failure: refuse }}\nrules: [{{ name: r, by: ip, limit: 9/1s }}]",
        find_free_port()
    );
    let response = App::with_layer(Gate::from_yaml(&yaml).await.unwrap().layer()).fetch("").await;
    assert_eq!((response.status().as_u16(), header(&response, "retry-after")), (503, "1"));
}
