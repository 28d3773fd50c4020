//! The files in `deploy/`, with the real proxies in front of a real backend.

mod auth;
mod backend;
mod deployment;
mod envoy;
mod proxy;
mod rule_kinds;

use deployment::Deployment;
use jsonwebtoken::{EncodingKey, Header};
use proxy::ProxyKind;
use reqwest::Method;
use reqwest::blocking::Response;
use reqwest::header::HeaderValue;
use rule_kinds::{bans_and_subjects_plans_apply, no_hold_is_opened};
use serde_json::json;
use tidegate_testkit::Redis;

/// Defines one test for each scenario and each of its proxies.
macro_rules! define_proxy_tests {
    ($($scenario:ident: $($test:ident $kind:ident),+;)+) => {$(
        mod $scenario {$(
            #[test]
            fn $test() {
                super::$scenario(super::ProxyKind::$kind);
            }
        )+}
    )+};
}

define_proxy_tests! {
    the_sample_rules_allow_and_then_refuse: nginx Nginx, caddy Caddy, traefik Traefik, envoy Envoy;
    headers_reach_the_client: nginx Nginx, caddy Caddy, traefik Traefik, envoy Envoy;
    backend_receives_the_host_and_the_client_address: nginx Nginx, caddy Caddy, traefik Traefik, envoy Envoy;
    bans_and_subjects_plans_apply: nginx Nginx, caddy Caddy, traefik Traefik, envoy Envoy;
    no_hold_is_opened: nginx Nginx, caddy Caddy, traefik Traefik, envoy Envoy;
    forged_forwarding_headers_are_ignored: nginx Nginx, caddy Caddy, traefik Traefik, envoy Envoy;
    connections_are_kept_alive_for_every_status: nginx Nginx, caddy Caddy, traefik Traefik, envoy Envoy;
    proxy_fails_closed_while_tidegate_is_down: nginx Nginx, caddy Caddy, traefik Traefik, envoy Envoy;
    unavailable_store_refuses: nginx Nginx, caddy Caddy, traefik Traefik, envoy Envoy;
    fail_open_admits_only_while_tidegate_is_down: nginx Nginx, envoy Envoy;
    an_internal_redirect_is_charged_once: nginx Nginx;
    jwt_identifies_the_user: nginx Nginx, caddy Caddy, traefik Traefik;
}

const RULES: &str = "
deny: [{ path: /wp-admin }, { header.user-agent: '*scrapy*' }]
rules:
  - { name: scarce, match: { path: /scarce }, by: ip, limit: 2/52w }
  - { name: keyed, match: { path: /keyed }, by: header.x-api-key, limit: 1/52w }
  - { name: hosted, match: { host: shop.example }, by: global, limit: 1/52w }";

fn get_header<'a>(response: &'a Response, name: &str) -> Option<&'a str> {
    let mut lines = response.headers().get_all(name).iter();
    let first = lines.next()?.to_str().unwrap();
    assert!(lines.next().is_none(), "{name} came twice");
    Some(first)
}

/// Returns the status that the client sees for a refusal. Envoy always uses 429.
fn expected_refusal_status(kind: ProxyKind, status: u16) -> u16 {
    if kind == ProxyKind::Envoy { 429 } else { status }
}

/// Returns [`RULES`] with `redis` as the store and `on_failure: refuse`.
fn build_fail_closed_rules(redis: &Redis, timeout: &str) -> String {
    format!("store: {{ url: '{}', timeout: {timeout}, on_failure: refuse }}{RULES}", redis.url())
}

fn the_sample_rules_allow_and_then_refuse(kind: ProxyKind) {
    let deployment = Deployment::start(kind, &proxy::read_deploy_file("tidegate.yaml"));
    let log_in =
        |client, path| deployment.request(client, Method::POST, path).body("pw").send().unwrap();
    let before = deployment.backend.count();
    for path in ["/login", "/login?next=/", "/LOGIN", "//login/", "/%6cogin"] {
        assert_eq!(log_in(2, path).text().unwrap(), "served pw", "{path}");
    }
    assert_eq!(log_in(2, "/login").status(), 429);
    assert_eq!(deployment.backend.count() - before, 5);

    assert_eq!(log_in(3, "/login").status(), 200);
    assert_eq!(deployment.get_status("/login", &[]), 200);
    let preflight =
        deployment.request(2, Method::OPTIONS, "/").header("origin", "https://a.example");
    let preflight = preflight.header("access-control-request-method", "POST").send().unwrap();
    assert_eq!(preflight.status(), 200);
    // The proxy and `/check` share one counter.
    let peek = json!({ "rule": "login", "attributes": { "ip": "127.0.0.3" } });
    assert_eq!(deployment.tidegate.check(peek)["remaining"], 3);
}

fn headers_reach_the_client(kind: ProxyKind) {
    let deployment = Deployment::start(kind, RULES);
    let remaining =
        if kind == ProxyKind::Traefik { "x-seen-remaining" } else { "x-ratelimit-remaining" };
    assert_eq!(get_header(&deployment.get("/free", &[]), remaining), None);
    for expected_remaining in ["1", "0"] {
        let allowed = deployment.get("/scarce", &[]);
        assert_eq!(
            [get_header(&allowed, remaining), get_header(&allowed, "retry-after")],
            [Some(expected_remaining), None]
        );
    }

    let refused = deployment.get("/scarce", &[]);
    assert_eq!(refused.status(), 429);
    let number = |name| get_header(&refused, name).unwrap().parse::<u64>().unwrap();
    assert_eq!([number("x-ratelimit-limit"), number("x-ratelimit-remaining")], [2, 0]);
    assert!((15_724_700..=15_724_800).contains(&number("retry-after")));
    assert!(number("x-ratelimit-reset") > 1_700_000_000);
    if kind != ProxyKind::Nginx {
        assert_eq!(get_header(&refused, "content-type"), Some("application/json"));
        assert_eq!(refused.text().unwrap(), r#"{"error":"Too many requests"}"#);
    }

    assert_eq!(deployment.get_status("/wp-admin", &[]), expected_refusal_status(kind, 403));
    assert_eq!(
        deployment.get_status("/free", &[("user-agent", "Scrapy/2")]),
        expected_refusal_status(kind, 403)
    );
    assert_eq!(deployment.get_status("/keyed", &[]), expected_refusal_status(kind, 400));
    let backend_refusal = deployment.get("/private", &[]);
    assert_eq!(
        (backend_refusal.status().as_u16(), backend_refusal.text().unwrap()),
        (403, "served ".into())
    );
}

fn an_internal_redirect_is_charged_once(kind: ProxyKind) {
    let redirect = "location /scarce { auth_request /_tidegate; error_page 403 = @tidegate_refused;
        try_files /absent /index; }
    location / {";
    let deployment = Deployment::start_with_edits(kind, RULES, &[("location / {", redirect)]);
    for (expected_status, expected_remaining) in [(200, "1"), (200, "0"), (429, "0")] {
        let response = deployment.get("/scarce", &[]);
        assert_eq!(response.status(), expected_status);
        assert_eq!(get_header(&response, "x-ratelimit-remaining"), Some(expected_remaining));
    }
}

fn backend_receives_the_host_and_the_client_address(kind: ProxyKind) {
    let served = Deployment::start(kind, RULES).get("/free", &[("host", "blog.example")]);
    assert_eq!(get_header(&served, "x-seen-host"), Some("blog.example"));
    assert_eq!(get_header(&served, "x-seen-client"), Some("127.0.0.2"));
}

fn forged_forwarding_headers_are_ignored(kind: ProxyKind) {
    let deployment = Deployment::start(kind, RULES);
    assert_eq!([(); 2].map(|()| deployment.get_status("/scarce", &[])), [200; 2]);
    for forged in [
        ("x-forwarded-for", "203.0.113.9"),
        ("x-forwarded-for", "203.0.113.9, nonsense,"),
        ("x-real-ip", "203.0.113.9"),
        ("forwarded", "for=203.0.113.9"),
        ("x-forwarded-uri", "/free"),
        ("x-original-uri", "/free"),
    ] {
        assert_eq!(deployment.get_status("/scarce", &[forged]), 429, "{forged:?}");
    }
    // A proxy removes the headers that `Connection` lists. Envoy rejects such a request itself.
    let stripped =
        deployment.get_status("/scarce", &[("connection", "x-forwarded-for, x-forwarded-uri")]);
    assert_eq!(stripped, if kind == ProxyKind::Envoy { 400 } else { 429 });
    let preflight = [
        ("x-forwarded-method", "OPTIONS"),
        ("origin", "https://a.example"),
        ("access-control-request-method", "GET"),
    ];
    assert_eq!(deployment.get_status("/scarce", &preflight), 429);
    assert_eq!(deployment.get_status("/scarce?cost=0&rule=keyed&ip=203.0.113.9", &[]), 429);

    let host = [("host", "Shop.example:81"), ("x-forwarded-host", "other.example")];
    assert_eq!([(); 2].map(|()| deployment.get_status("/", &host)), [200, 429]);
}

fn connections_are_kept_alive_for_every_status(kind: ProxyKind) {
    let deployment = Deployment::start(kind, RULES);
    for path in ["/free", "/scarce", "/wp-admin", "/keyed"].repeat(5) {
        assert!(deployment.get_status(path, &[]) < 500);
    }
    // A pool may open a second connection before the first is returned to it.
    assert!(deployment.connection_count() <= 2, "{}", deployment.connection_count());
}

fn proxy_fails_closed_while_tidegate_is_down(kind: ProxyKind) {
    let mut deployment = Deployment::start(kind, RULES);
    assert_eq!(deployment.get_status("/free", &[]), 200);
    let before = deployment.backend.count();
    deployment.stop_tidegate();
    assert_eq!(
        deployment.get_status("/free", &[]),
        if kind == ProxyKind::Caddy { 502 } else { 500 }
    );
    assert_eq!(deployment.backend.count(), before);
}

fn unavailable_store_refuses(kind: ProxyKind) {
    let mut redis = Redis::start();
    let deployment = Deployment::start(kind, &build_fail_closed_rules(&redis, "10s"));
    assert_eq!(deployment.get_status("/scarce", &[]), 200);
    redis.kill();
    let refused = deployment.get("/scarce", &[]);
    assert_eq!(refused.status(), expected_refusal_status(kind, 503));
    assert_eq!(get_header(&refused, "retry-after"), Some("1"));
    assert_eq!(deployment.get_status("/free", &[]), 200);
}

fn fail_open_admits_only_while_tidegate_is_down(kind: ProxyKind) {
    let edits = [
        ("# error_page 502", "error_page 502"),
        ("failure_mode_deny: true", "failure_mode_deny: false"),
    ];
    let redis = Redis::start();
    // Envoy times out after a second, so only its deadline can make Tidegate respond in time.
    let timeout = if kind == ProxyKind::Envoy { "1m" } else { "1s" };
    let mut deployment =
        Deployment::start_with_edits(kind, &build_fail_closed_rules(&redis, timeout), &edits);
    let with_key = |key: &[u8]| {
        let key = HeaderValue::from_bytes(key).unwrap();
        deployment
            .request(2, Method::GET, "/keyed")
            .header("x-api-key", key)
            .send()
            .unwrap()
            .status()
    };
    assert_eq!([b"\xff\xfe"; 2].map(|key| with_key(key)), [200, 429]);
    assert_eq!(deployment.get_status("/keyed", &[]), expected_refusal_status(kind, 400));
    assert!(with_key(&[b'k'; 9_000]).is_client_error());
    let names: Vec<_> = (0..120).map(|number| format!("x-{number}")).collect();
    let many_headers: Vec<_> = names.iter().map(|name| (name.as_str(), "1")).collect();
    assert_eq!(
        deployment.get_status("/wp-admin", &many_headers),
        if kind == ProxyKind::Envoy { 431 } else { 500 }
    );

    redis.hang();
    assert_eq!(deployment.get_status("/scarce", &[]), expected_refusal_status(kind, 503));
    deployment.stop_tidegate();
    assert_eq!(deployment.get_status("/scarce", &[]), 200);
}

fn jwt_identifies_the_user(kind: ProxyKind) {
    const SECRET: &str = "0123456789abcdef0123456789abcdef";
    let rules = format!(
        "identity: {{ jwt: {{ secret: {SECRET}, required: true }} }}
response: {{ headers: [ietf, bucket4j] }}
rules: [{{ name: api, by: user, limit: 1/52w, plans: {{ pro: 2/52w }} }}]"
    );
    let deployment = Deployment::start(kind, &rules);
    let get = |secret: &str, user, plan| {
        let claims = json!({ "sub": user, "plan": plan, "exp": 9_000_000_000u64 });
        let key = EncodingKey::from_secret(secret.as_bytes()).unwrap();
        let token = jsonwebtoken::encode(&Header::default(), &claims, &key).unwrap();
        deployment.get("/", &[("authorization", &format!("Bearer {token}"))])
    };
    assert_eq!([(); 3].map(|()| get(SECRET, "ann", "pro").status()), [200, 200, 429]);
    let [allowed, refused] = [(); 2].map(|()| get(SECRET, "bob", "free"));
    assert_eq!([allowed.status(), refused.status()], [200, 429]);
    for response in [&refused].into_iter().chain((kind != ProxyKind::Traefik).then_some(&allowed)) {
        assert_eq!(get_header(response, "ratelimit-policy"), Some(r#""api";q=1;w=31449600"#));
        assert!(get_header(response, "ratelimit").unwrap().starts_with(r#""api";r=0;t="#));
        assert_eq!(get_header(response, "x-rate-limit-remaining"), Some("0"));
    }
    assert!(get_header(&refused, "x-rate-limit-retry-after-seconds").is_some());

    for unauthenticated in [deployment.get("/", &[]), get(&SECRET.replace('0', "x"), "cat", "pro")]
    {
        assert_eq!(unauthenticated.status(), 401);
        assert_eq!(get_header(&unauthenticated, "www-authenticate"), Some("Bearer"));
    }
}
