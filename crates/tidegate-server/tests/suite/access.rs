//! Which callers the server answers: web pages, loopback peers, and readers of the audit log.

use reqwest::Method;
use serde_json::json;

use crate::harness::{Server, TestDirectory, serve_rules};

const RULES: &str = "rules: [{ name: api, by: key, missing: skip, limit: 100/52w, audit: all }]";

/// Sends `line`, such as `POST /check`, with `headers`, such as `a: 1|b: 2`. Returns the status.
fn send_request(server: &Server, line: &str, headers: &str) -> u16 {
    let (method, path) = line.split_once(' ').unwrap();
    let request = server.request(method.parse::<Method>().unwrap(), path).body(r#"{"key":"a"}"#);
    let headers = headers.split_terminator('|').map(|header| header.split_once(": ").unwrap());
    let request = headers.fold(request, |request, (name, value)| request.header(name, value));
    request.send().unwrap().status().as_u16()
}

#[test]
fn a_cross_site_request_needs_a_token() {
    let directory = TestDirectory::with_rules(RULES);
    let server = directory.serve_with("--client-tokens right --client-networks 127.0.0.1");
    let foreign = "origin: https://evil.example|content-type: text/plain";
    for path in ["/check", "/check/batch", "/settle", "/renew", "/json", "/api/rate-limit/check"] {
        assert_eq!(send_request(&server, &format!("POST {path}"), foreign), 403, "{path}");
    }
    for headers in [
        "origin: null",
        "origin: http://localhost:3000|host: localhost:8080",
        "origin: http://rebound.example|host: rebound.example",
        "sec-fetch-site: same-site",
        "sec-fetch-site: cross-site|sec-fetch-mode: navigate",
        "sec-fetch-site: cross-site|x-tidegate-token: wrong",
    ] {
        assert_eq!(send_request(&server, "POST /check", headers), 403, "{headers}");
    }
    assert_eq!(server.check(json!({ "key": "a", "cost": 0 }))["remaining"], 100);

    let forwarded = format!("{foreign}|x-forwarded-method: POST|x-forwarded-uri: /");
    for (line, headers, status) in [
        ("POST /check", "origin: http://localhost:8080|host: localhost:8080", 200),
        ("POST /check", "origin: https://limits.example|host: limits.example", 200),
        ("POST /check", "origin: https://limits.example|sec-fetch-site: same-origin", 200),
        ("POST /check", "origin: https://app.example|x-tidegate-token: right", 200),
        ("GET /metrics", "sec-fetch-site: cross-site|sec-fetch-mode: navigate", 200),
        ("GET /api/rate-limit/stats/a", "sec-fetch-site: cross-site|sec-fetch-mode: no-cors", 403),
        ("GET /auth", &forwarded, 200),
    ] {
        assert_eq!(send_request(&server, line, headers), status, "{line} {headers}");
    }
}

#[test]
fn loopback_needs_a_client_token_once_one_is_configured() {
    let directory = TestDirectory::with_rules(RULES);
    let server = directory.serve_with("--client-tokens right");
    let admin = format!("authorization: Bearer {}", directory.read_admin_token());
    for (line, headers, status) in [
        ("POST /check", "", 403),
        ("POST /check", "x-tidegate-token: wrong", 403),
        ("POST /check", &admin, 403),
        ("POST /check", "x-tidegate-token: right", 200),
        ("GET /api/rate-limit/audit/a", "", 403),
        ("GET /api/rate-limit/audit", &admin, 200),
        ("GET /admin/rules", &admin, 200),
        ("GET /health", "", 200),
    ] {
        assert_eq!(send_request(&server, line, headers), status, "{line} {headers}");
    }
    assert!(server.get("/dashboard").1.contains("Sign in"));
}

#[test]
fn only_the_admin_lists_the_rows_of_every_client() {
    let (server, _directory) = serve_rules(RULES);
    server.check(json!({ "key": "a" }));
    for (suffix, status) in [("", 401), ("?format=csv", 401), ("?clientId=a", 200), ("/a", 200)] {
        let path = format!("/api/rate-limit/audit{suffix}");
        assert_eq!(server.get(&path).0, status, "{path}");
        assert_eq!(server.get_as_admin(&path).0, 200, "{path}");
    }
}
