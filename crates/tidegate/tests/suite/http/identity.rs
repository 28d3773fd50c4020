//! How a request's client is identified.

use std::sync::{Arc, Mutex};

use axum::body::Body;
use axum::http::Request;
use tidegate::config::Reader;
use tidegate::http::RateLimit;
use tidegate::{Gate, Identity, Observation, Observer};

use super::{App, list_fallbacks, request};
use crate::log::Log;

const CLOUDFRONT: &str = "CloudFront-Viewer-Address";

#[derive(Default)]
struct LastSubject(Mutex<String>);

impl Observer for LastSubject {
    fn observe(&self, observation: &Observation<'_>) {
        *self.0.lock().unwrap() = observation.rules().map(|rule| rule.subject()).collect();
    }
}

/// Returns the subject that a rule with `by` counts `request` under, or the status of the error.
async fn get_subject(identity: &str, by: &str, request: Request<Body>) -> String {
    let yaml = format!("identity: {{ {identity} }}\nrules: [{{ name: r, by: {by}, limit: 9/1m }}]");
    let last = Arc::new(LastSubject::default());
    let gate = Gate::builder()
        .policy(Reader::default().yaml(&yaml).unwrap().policy)
        .observer(last.clone())
        .build();
    let limit = gate.layer().attribute("region", |request| {
        Some(request.header("x-zone")?.split('-').next()?.to_owned())
    });
    let response = App::with_layer(limit).send(request).await;
    if response.status() == 200 {
        last.0.lock().unwrap().clone()
    } else {
        response.status().as_u16().to_string()
    }
}

#[tokio::test]
async fn the_address_is_the_right_most_that_is_not_a_trusted_proxy() {
    for (header, lines, client) in [
        ("", "peer: 203.0.113.9|XFF: 192.0.2.1", "203.0.113.9"),
        ("", "peer: 10.0.0.2|XFF: 192.0.2.1, 198.51.100.7, 10.0.0.3", "198.51.100.7"),
        ("", "peer: 10.0.0.2|XFF: 192.0.2.1|XFF: 198.51.100.7", "198.51.100.7"),
        ("", "peer: 10.0.0.2|XFF: 192.0.2.1, junk", "10.0.0.2"),
        ("", "peer: 10.0.0.2|XFF: 192.0.2.1, , 10.0.0.3", "10.0.0.3"),
        ("", "peer: 10.0.0.2|XFF: 10.0.0.4, 10.0.0.3", "10.0.0.4"),
        ("", "peer: 10.0.0.2|x-real-ip: 192.0.2.1", "10.0.0.2"),
        ("", "peer: ::ffff:10.0.0.2|XFF: 198.51.100.7:50001", "198.51.100.7"),
        ("", "peer: 10.0.0.2|XFF: [2001:db8::1]:443", "2001:db8::/56"),
        ("", "peer: 10.0.0.2|XFF: ::ffff:c000:202", "192.0.2.2"),
        ("", "peer: ::ffff:192.0.2.1", "192.0.2.1"),
        (CLOUDFRONT, "peer: 10.0.0.2|cloudfront-viewer-address: 192.0.2.2:51234", "192.0.2.2"),
        (
            CLOUDFRONT,
            "peer: 10.0.0.2|cloudfront-viewer-address: 2001:db8:1:0:3:4:5:6:51234",
            "2001:db8:1::/56",
        ),
        // With its port, this is also a valid address, in another network.
        (CLOUDFRONT, "peer: 10.0.0.2|cloudfront-viewer-address: 2001::1:2:3:4:5:443", "2001::/56"),
        (
            CLOUDFRONT,
            "peer: 10.0.0.2|cloudfront-viewer-address: [2001:db8::1]:443",
            "2001:db8::/56",
        ),
        ("X-Real-IP", "peer: 10.0.0.2|XFF: 192.0.2.1|x-real-ip: 192.0.2.2", "192.0.2.2"),
        (
            "Forwarded",
            r#"peer: 10.0.0.2|forwarded: for="a, proto=https;For="[2001:db8::7]:443""#,
            "2001:db8::/56",
        ),
    ] {
        let request = request(&lines.replace("XFF", "x-forwarded-for"));
        let identity = format!(
            "trusted_proxies: [10.0.0.0/8], ip_header: {}",
            if header.is_empty() { "X-Forwarded-For" } else { header }
        );
        assert_eq!(get_subject(&identity, "ip", request).await, client, "{lines}");
    }
}

#[tokio::test]
async fn client_supplied_attributes_are_used_only_if_configured() {
    let abc = "sha256:ba7816bf8f01cfea";
    for (identity, by, lines, expected) in [
        ("", "user", "user: abc|x-user: abc|target: /?user=abc", "400"),
        ("", "tenant", "x-tenant-id: abc", "400"),
        ("tenant: header.X-Tenant-Id", "tenant", "x-tenant-id: abc", abc),
        ("user: cookie.SID", "user", "cookie: sid=no|cookie: a=1; SID=\"%61bc\"", abc),
        ("key: query.key", "key", "target: /?a=1&key=a%62c", abc),
        ("", "header.Authorization", "authorization: abc", abc),
        ("", "header.x-api-key", "x-api-key:  ", "400"),
        ("", "bearer", "authorization: bEARER \t abc ", abc),
        ("", "bearer", "authorization: Basic abc", "400"),
        ("key: [bearer, header.x-api-key]", "key", "authorization: Bearer abc|x-api-key: no", abc),
        ("key: [bearer, header.x-api-key]", "key", "authorization: Basic no|x-api-key: abc", abc),
        ("key: [header.x-api-key, query.key]", "key", "x-api-key:  |target: /?key=abc", abc),
        ("", "device", "x-device-id: abc", abc),
        (
            "",
            "[host, method, path]",
            "host: Example.org:80|method: HEAD|target: /a/../b?c",
            "example.org, GET, /b",
        ),
        ("", "region", "x-zone: eu-1", "eu"),
    ] {
        assert_eq!(get_subject(identity, by, request(lines)).await, expected, "{by}: {lines}");
    }
    let mut signed_in = request("x-tenant-id: abc");
    signed_in.extensions_mut().insert(Identity::user("alice").with("region", "us"));
    assert_eq!(get_subject("", "[user, region]", signed_in).await, "alice, us");
}

#[tokio::test]
async fn without_an_id_a_device_is_its_address_and_agent() {
    let (_, app) = App::with_rules("rules: [{ name: r, by: device, limit: 1/1m }]").await;
    let requests =
        ["user-agent: a", "user-agent: a", "user-agent: b", "user-agent: a|peer: 192.0.2.1"];
    assert_eq!(app.fetch_statuses(&requests).await, [200, 429, 200, 200]);
}

#[tokio::test]
async fn a_missing_header_can_count_by_address() {
    let (_, app) =
        App::with_rules("rules: [{ name: r, by: header.x-api-key, missing: ip, limit: 1/1m }]")
            .await;
    assert_eq!(
        app.fetch_statuses(&["", "x-api-key:  ", "peer: 192.0.2.2", "x-api-key: a"]).await,
        [200, 429, 200, 200]
    );
}

#[tokio::test]
async fn a_missing_peer_is_an_error_with_a_hint() {
    let response =
        App::with_layer(RateLimit::by("ip", "9/1m").unwrap()).send(Request::default()).await;
    assert!(
        response.status() == 500 && response.body().contains("into_make_service_with_connect_info"),
        "{response:?}"
    );
}

#[tokio::test]
async fn an_untrusted_proxy_is_logged_once_with_a_hint() {
    let log = Log::start();
    let requests =
        ["peer: 10.7.7.7|x-forwarded-for: 192.0.2.1", "peer: 10.7.7.7|x-forwarded-for: 192.0.2.2"];
    let limit = || RateLimit::by("ip", "1/1h").unwrap();
    assert_eq!(App::with_layer(limit()).fetch_statuses(&requests).await, [200, 429]);
    assert_eq!(
        App::with_layer(limit().trusted_proxies(["10.0.0.0/8"]).unwrap())
            .fetch_statuses(&requests)
            .await,
        [200, 200]
    );
    let lines = log.lines_with("from 10.7.7.7");
    assert!(lines.len() == 1 && lines[0].contains("trusted_proxies"), "{lines:?}");
}

#[tokio::test]
async fn equivalent_paths_are_limited_and_preflights_are_exempt() {
    let (_, app) =
        App::with_rules("rules: [{ name: r, match: { path: /login }, by: ip, limit: 1/1m }]").await;
    let preflight = "method: OPTIONS|target: /login|origin: https://a.example|access-control-request-method: POST";
    assert_eq!(
        app.fetch_statuses(&[preflight, preflight, "method: OPTIONS|target: /login", preflight])
            .await,
        [200; 4]
    );
    for target in [
        "/login/",
        "//login",
        "/./login",
        "/x/../login",
        "/%6Cogin",
        "/login?a=1",
        "/LOGIN",
        "http://a.example/login",
    ] {
        assert_eq!(app.fetch(&format!("target: {target}")).await.status(), 429, "{target}");
    }
}

#[tokio::test]
async fn every_form_of_an_authorization_scheme_shares_one_counter() {
    for (identity, by) in [("", "header.authorization"), ("key: header.authorization", "key")] {
        let yaml =
            format!("identity: {{ {identity} }}\nrules: [{{ name: r, by: {by}, limit: 1/1h }}]");
        let (node, app) = App::with_rules(&yaml).await;
        let requests =
            ["Bearer k1", "bearer k1", "BEARER   k1", "Bearer K1", "Basic k1", "basic k1"]
                .map(|value| format!("authorization: {value}"));
        let statuses = app.fetch_statuses(&requests.each_ref().map(String::as_str)).await;
        assert_eq!(statuses, [200, 429, 429, 200, 200, 429], "{by}");
        // The key is the conventional form, so existing counters and subjects stay valid.
        let checks = ["header.authorization=bearer k1", &format!("{by}=Bearer k1")];
        assert_eq!(node.outcomes(&checks).await, "--", "{by}");
    }
}

#[tokio::test]
async fn each_fallback_is_counted_by_cause_across_reloads() {
    const RULES: &str = "
identity: { trusted_proxies: [10.0.0.0/8], ip_header: x-client-address, key: header.x-misspelled-key }
rules: [{ name: r, by: key, missing: ip, limit: 100/1m }]";
    let log = Log::start();
    for (lines, expected) in [
        ("peer: 10.0.0.2|x-client-address: 192.0.2.1", ""),
        ("peer: 10.0.0.2|x-client-address: 192.0.2.1, 10.0.0.3", ""),
        ("peer: 192.0.2.1", ""),
        ("peer: 10.8.8.8|x-forwarded-for: 192.0.2.1", "ip-header-missing=2"),
        ("peer: 10.0.0.2|x-client-address: unknown", "ip-header-invalid=2"),
        ("peer: 192.0.2.9|x-client-address: 192.0.2.1", "proxy-untrusted=2"),
        ("peer: 10.0.0.2|x-client-address: 192.0.2.1, 198.51.100.88", "proxy-untrusted=2"),
    ] {
        let (node, app) = App::with_rules(RULES).await;
        let lines = format!("{lines}|x-misspelled-key: a");
        app.fetch(&lines).await;
        node.load(RULES);
        app.fetch(&lines).await;
        assert_eq!(list_fallbacks(&node.gate), expected, "{lines}");
    }
    assert!(log.lines_with("proxy 10.8.8.8")[0].contains("identity.ip_header"));
    assert!(log.lines_with("from 198.51.100.88")[0].contains("identity.trusted_proxies"));

    let (node, app) = App::with_rules(RULES).await;
    app.fetch_statuses(&[""; 99]).await;
    assert_eq!(list_fallbacks(&node.gate), "attribute-missing=99");
    assert_eq!(log.lines_with("header.x-misspelled-key").len(), 2);
}
