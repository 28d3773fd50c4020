//! `/auth` and `/auth/nginx`, called as a proxy calls them.

use std::time::{Duration, Instant};

use reqwest::blocking::{Client, Response};

use super::{RULES, get_header};
use crate::harness::{Server, TIMING_MARGIN, serve_rules};

fn send_request(server: &Server, route: &str, headers: &[(&str, &str)]) -> Response {
    let client = Client::builder().no_proxy().tls_certs_only([]).build().unwrap();
    let request = client.get(format!("http://{}{route}", server.address));
    headers
        .iter()
        .fold(request, |request, (name, value)| request.header(*name, *value))
        .send()
        .unwrap()
}

fn build_forwarded_headers<'a>(uri: &'a str, forwarded_for: &'a str) -> [(&'a str, &'a str); 3] {
    [("x-forwarded-method", "GET"), ("x-forwarded-uri", uri), ("x-forwarded-for", forwarded_for)]
}

#[test]
fn nginx_gets_every_refusal_as_403_with_no_body() {
    let (server, _directory) = serve_rules(RULES);
    for (uri, original_status) in [
        ("/scarce", None),
        ("/scarce", None),
        ("/scarce", Some("429")),
        ("/wp-admin", Some("403")),
        ("/keyed", Some("400")),
        ("", Some("400")),
    ] {
        let response =
            send_request(&server, "/auth/nginx", &build_forwarded_headers(uri, "192.0.2.1"));
        assert_eq!(response.status(), if original_status.is_some() { 403 } else { 200 }, "{uri}");
        assert_eq!(get_header(&response, "x-tidegate-status"), original_status);
        assert_eq!(response.text().unwrap(), "");
    }
    assert!(server.get("/metrics").1.contains("tidegate_bad_requests_total 2"));
}

#[test]
fn missing_forwarded_header_is_named_in_a_400() {
    let (server, _directory) = serve_rules(RULES);
    let [method, uri, _] = build_forwarded_headers("/scarce", "");
    for (sent, missing) in [(uri, "X-Forwarded-Method"), (method, "X-Forwarded-Uri")] {
        let response = send_request(&server, "/auth", &[sent, ("x-original-uri", "/free")]);
        assert_eq!(response.status(), 400);
        assert!(response.text().unwrap().contains(missing));
    }
}

#[test]
fn query_attributes_come_only_from_the_forwarded_uri() {
    let (server, _directory) = serve_rules("rules: [{ name: q, by: query.key, limit: 1/52w }]");
    let steps =
        [("?key=a", "/", 400), ("?key=a", "/?key=b", 200), ("?key=c&cost=0", "/?key=b", 429)];
    for (query, uri, status) in steps {
        let response = send_request(
            &server,
            &format!("/auth{query}"),
            &build_forwarded_headers(uri, "192.0.2.1"),
        );
        assert_eq!(response.status(), status, "{query} {uri}");
    }
}

#[test]
fn client_is_the_last_untrusted_hop() {
    let (server, _directory) =
        serve_rules(&format!("identity: {{ trusted_proxies: [10.0.0.0/8] }}{RULES}"));
    for (forwarded_for, remaining) in
        [("192.0.2.1", "1"), ("192.0.2.2, 192.0.2.1, 10.0.0.7", "0"), ("192.0.2.1, 192.0.2.2", "1")]
    {
        let response =
            send_request(&server, "/auth", &build_forwarded_headers("/scarce", forwarded_for));
        assert_eq!(
            get_header(&response, "x-ratelimit-remaining"),
            Some(remaining),
            "{forwarded_for}"
        );
        assert_eq!(response.text().unwrap(), "");
    }
}

#[test]
fn response_waits_for_the_leaky_bucket_delay() {
    let rule = "{ name: even, by: global, limit: 10/1s, algorithm: leaky-bucket }";
    let (server, _directory) = serve_rules(&format!("rules: [{rule}]"));
    let started = Instant::now();
    assert_eq!([(); 4].map(|()| send_request(&server, "/auth", &build_forwarded_headers("/", "::1")).status()), [200; 4]);
    let expected = Duration::from_millis(290)..Duration::from_millis(300) + TIMING_MARGIN;
    assert!(expected.contains(&started.elapsed()), "{:?}", started.elapsed());
}
