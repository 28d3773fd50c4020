//! A differential test: on random policies and requests, every entry point, store and source of
//! plans makes the same decisions as `Gate::check` in memory.

use std::convert::Infallible;
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use axum::Router;
use axum::body::Body;
use fastrand::Rng;
use http::HeaderMap;
use tidegate::config::Reader;
use tidegate::http::{ForwardAuth, HttpRequest};
use tidegate::internal::ProxyCheck;
use tidegate::store::MemoryStore;
use tidegate::{
    Check, Decision, Gate, Identity, ManualClock, Millis, PlanSource, Reason, SourceError, Subject,
};
use tower_service::Service;

use crate::fixture::EPOCH;

const POLICY_COUNT: u64 = 150;
const REQUESTS_PER_POLICY: usize = 120;

const KEYS: &[&str] =
    &["ip", "user", "tenant", "global", "lower(user)", "[user, method]", "[tenant, path]"];
const CONDITIONS: &[&str] = &[
    "path: /api/**",
    "path: '/api/orders/{id}'",
    "path: [/login, '/**/*.css']",
    "path: /Api/*",
    "method: GET",
    "method: [post, put]",
    "tenant: acme",
    "user: 'b*'",
    "ip: 192.0.2.0/31",
    "ip: '2001:db8::/32'",
];
const LIMITS: &[&str] = &["3/1s", "20/1m", "[4/1s, 30/1m]", "[6/2s, 40/day]", "0/1s", "unlimited"];
const ALGORITHMS: &[&str] =
    &["token-bucket", "fixed-window", "sliding-window-log", "sliding-window-counter"];
const OPTIONAL_KEYS: &[&str] = &[
    "group: first",
    "shadow: true",
    "cost: 2",
    "engine: local",
    "plans: { pro: [8/1s, 50/1m] }",
    "ban: { after: 2/1m, for: [3s, 10s] }",
];
const ADDRESSES: &[&str] = &["192.0.2.1", "192.0.2.2", "2001:db8::1", "2001:db8::2"];
const USERS: &[Option<&str>] = &[Some("alice"), Some("Alice"), Some("bob"), None];
const TENANTS: &[Option<&str>] = &[Some("acme"), Some("globex"), None];
const PATHS: &[&str] = &[
    "/api/orders/7",
    "/api/search?q=1",
    "/API/orders/7/",
    "/static/../login",
    "/login",
    "/static/site.css",
    "/",
];

fn choose<T: Copy>(rng: &mut Rng, choices: &[T]) -> T {
    choices[rng.usize(..choices.len())]
}

fn generate_rule(rng: &mut Rng, index: usize) -> String {
    let mut keys = vec![
        format!("name: rule{index}"),
        format!("by: {}", choose(rng, KEYS)),
        format!("limit: {}", choose(rng, LIMITS)),
        format!("algorithm: {}", choose(rng, ALGORITHMS)),
        format!("missing: {}", choose(rng, &["skip", "ip", "shared"])),
    ];
    for (key, one_in) in [("match", 1), ("except", 5)] {
        if rng.u8(..one_in) == 0 {
            keys.push(format!("{key}: {{ {} }}", choose(rng, CONDITIONS)));
        }
    }
    keys.extend(OPTIONAL_KEYS.iter().filter(|_| rng.u8(..5) == 0).map(|key| key.to_string()));
    format!("{{ {} }}", keys.join(", "))
}

fn generate_policy(rng: &mut Rng) -> String {
    // The largest policies are matched through the index.
    let rule_count = choose(rng, &[1, 1, 2, 3, 5, 8, 30]);
    let rules: Vec<_> = (0..rule_count).map(|index| generate_rule(rng, index)).collect();
    let mut yaml = format!("rules: [{}]\n", rules.join(", "));
    for list in ["exempt", "deny"] {
        if rng.u8(..4) == 0 {
            yaml += &format!("{list}: [{{ {} }}]\n", choose(rng, CONDITIONS));
        }
    }
    yaml
}

#[derive(Debug)]
struct Request {
    address: &'static str,
    method: &'static str,
    path: &'static str,
    identity: Identity,
}

impl Request {
    fn generate(rng: &mut Rng) -> Self {
        let (user, tenant) = (choose(rng, USERS), choose(rng, TENANTS));
        let plan = tenant.and_then(get_tenant_plan);
        let mut identity = Identity::default();
        for (name, value) in [("user", user), ("tenant", tenant), ("plan", plan)] {
            if let Some(value) = value {
                identity = identity.with(name, value);
            }
        }
        Self {
            address: choose(rng, ADDRESSES),
            method: choose(rng, &["GET", "HEAD", "POST"]),
            path: choose(rng, PATHS),
            identity,
        }
    }

    fn to_check(&self, identity_attributes: &[&'static str]) -> Check<'_> {
        let mut check = Check::new().with("ip", self.address).with("method", self.method);
        check.set("path", self.path);
        for &name in identity_attributes {
            if let Some(value) = self.identity.get(name) {
                check.set(name, value);
            }
        }
        check
    }

    fn to_http(&self) -> http::Request<Body> {
        let builder = http::Request::builder().method(self.method).uri(self.path);
        let peer = SocketAddr::new(self.address.parse().unwrap(), 443);
        builder.extension(peer).extension(self.identity.clone()).body(Body::empty()).unwrap()
    }
}

impl HttpRequest for Request {
    fn method(&self) -> &str {
        self.method
    }

    fn target(&self) -> &str {
        self.path
    }

    fn authority(&self) -> Option<&str> {
        None
    }

    fn route(&self) -> Option<&str> {
        None
    }

    fn header_line(&self, _name: &str, _index: usize) -> Option<&[u8]> {
        None
    }

    fn peer(&self) -> Option<IpAddr> {
        self.address.parse().ok()
    }

    fn identity(&self) -> Option<&Identity> {
        Some(&self.identity)
    }
}

fn get_tenant_plan(tenant: &str) -> Option<&'static str> {
    (tenant == "acme").then_some("Pro")
}

struct TenantPlans;

impl PlanSource for TenantPlans {
    const ATTRIBUTES: &[&str] = &["tenant"];

    async fn subject(&self, _: &str, tenant: &str) -> Result<Option<Subject>, SourceError> {
        Ok(get_tenant_plan(tenant).map(Subject::on_plan))
    }
}

/// Formats every part of `decision` that all entry points report.
fn summarize_decision(decision: &Decision) -> String {
    let limit = (decision.rule(), decision.limit(), decision.remaining(), decision.reset_at());
    let shadow: Vec<_> = decision.shadow().collect();
    format!("{:?} {:?} {limit:?} {shadow:?}", decision.reason(), decision.retry_after())
}

type HttpSummary = (u16, [Option<u64>; 3]);

fn summarize_response(status: u16, headers: &HeaderMap) -> HttpSummary {
    let get_number = |name| Some(headers.get(name)?.to_str().unwrap().parse().unwrap());
    (status, ["x-ratelimit-limit", "x-ratelimit-remaining", "retry-after"].map(get_number))
}

fn predict_response(decision: &Decision) -> HttpSummary {
    let status = match decision.reason() {
        None => 200,
        Some(Reason::Denied) => 403,
        Some(_) => 429,
    };
    let retry_seconds = decision.retry_after().map(|wait| wait.as_millis().div_ceil(1_000) as u64);
    (status, [decision.limit(), decision.limit().map(|_| decision.remaining()), retry_seconds])
}

#[tokio::test]
async fn all_entry_points_make_the_same_decisions() {
    let mut reasons = std::collections::HashSet::new();
    for seed in 0..POLICY_COUNT {
        let rng = &mut Rng::with_seed(seed);
        let yaml = generate_policy(rng);
        let policy = Reader::default().yaml(&yaml).unwrap().policy;
        let clock = ManualClock::starting_at(Millis(EPOCH));
        let create_builder = || Gate::builder().policy(policy.clone()).clock(clock.clone());
        let [reference, detailed, combined, batched, held, proxied, layered, forwarded] =
            std::array::from_fn(|_| create_builder().build());
        let shared = create_builder().store(MemoryStore::new().with_clock(clock.clone())).build();
        let with_subjects = create_builder().plan_source(TenantPlans).build();
        let handler = async || Ok::<_, Infallible>(());
        let mut router = Router::new().fallback(handler).layer(layered.layer());
        let forward_auth = ForwardAuth::new(forwarded);
        // If a local limit refuses, shared limits are not evaluated, so the described limit differs.
        let has_mixed_engines = yaml.contains("engine: local");

        for index in 0..REQUESTS_PER_POLICY {
            clock.advance(Duration::from_millis(choose(rng, &[0, 0, 1, 40, 300, 1_100])));
            let request = Request::generate(rng);
            let context = format!("seed {seed}, request {index}: {request:?}\n{yaml}");
            let check = request.to_check(&["user", "tenant", "plan"]);
            let checks = std::slice::from_ref(&check);
            let expected = reference.check(&check).await.unwrap();
            reasons.insert(expected.reason());

            let mut decisions = vec![
                ("detail", detailed.check(&check.clone().detail(true)).await.unwrap()),
                ("check_all", combined.check_all(checks).await.unwrap()),
                ("check_each", batched.check_each(checks).await.unwrap().remove(0)),
                ("hold", held.hold(&check).await.unwrap().0),
                (
                    "proxy",
                    proxied
                        .check_for_proxy(&[ProxyCheck::Check(&check)], Default::default())
                        .await
                        .unwrap(),
                ),
                (
                    "subjects",
                    with_subjects.check(&request.to_check(&["user", "tenant"])).await.unwrap(),
                ),
            ];
            if !has_mixed_engines {
                decisions.push(("shared store", shared.check(&check).await.unwrap()));
            }
            for (name, decision) in decisions {
                let [actual, expected] = [&decision, &expected].map(summarize_decision);
                assert_eq!(actual, expected, "{name}, {context}");
            }

            let response = router.call(request.to_http()).await.unwrap();
            let actual = summarize_response(response.status().as_u16(), response.headers());
            assert_eq!(actual, predict_response(&expected), "tower, {context}");
            let actual = match forward_auth.admit(&request).await {
                Ok(headers) => summarize_response(200, &headers),
                Err(error) => summarize_response(error.status().as_u16(), error.headers()),
            };
            assert_eq!(actual, predict_response(&expected), "forward-auth, {context}");
        }
    }
    assert_eq!(reasons.len(), 5, "the random policies must produce every outcome: {reasons:?}");
}
