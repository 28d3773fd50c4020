//! Identity through the server: lists and sources in `/check`, digests, and the reports of fallbacks.

use reqwest::Method;
use serde_json::json;

use crate::admin::AdminClient;
use crate::harness::{Server, assert_bad_request, serve_rules};

fn send_auth_request(server: &Server, headers: &[(&str, &str)]) {
    let request = server.request(Method::GET, "/auth").header("x-forwarded-method", "GET");
    let request =
        headers.iter().fold(request, |request, &(name, value)| request.header(name, value));
    assert_eq!(request.header("x-forwarded-uri", "/").send().unwrap().status(), 200);
}

#[test]
fn a_check_may_have_sources_and_lists() {
    let (server, _directory) = serve_rules(
        "identity: { key: header.x-api-key, plan: claim.roles }
deny: [{ claim.groups: suspended }]
rules: [{ name: api, by: key, missing: ip, limit: 1/52w, plans: { pro: 5/52w } }]",
    );
    let check = |attributes| server.post("/check", json!({ "attributes": attributes }));
    let attributes =
        json!({ "header.x-api-key": "k", "ip": "192.0.2.1", "claim.roles": [7, "pro"] });
    assert_eq!(check(attributes).1["remaining"], 4);
    assert_eq!(check(json!({ "key": "k", "plan": ["pro"] })).1["remaining"], 3);
    assert_eq!(check(json!({ "key": "k", "claim.groups": ["suspended"] })).1["reason"], "denied");
    assert_bad_request(check(json!({ "user": ["a"] })), "`user` must be text");
    assert_bad_request(check(json!({ "plan": [["a"]] })), "`plan` must be text");
    assert_bad_request(check(json!({ "plan": ["a"], "PLAN": "a" })), "is given twice");
    assert_bad_request(check(json!({ "plan": vec![""; 9_000] })), "at most 8 KiB");
}

#[test]
fn a_logged_digest_works_in_every_admin_route_after_a_restart() {
    const KEY: &str = "sk-live-0123456789abcdef";
    let (server, directory) =
        serve_rules("rules: [{ name: api, by: key, limit: 1/52w, plans: { pro: 5/52w } }]");
    server.check(json!({ "key": KEY }));
    assert_eq!(server.check(json!({ "key": KEY }))["allowed"], false);
    let rows = server.get_audit_api(&format!("audit/{KEY}")).1;
    let digest = rows[0]["clientId"].as_str().unwrap();
    assert!(digest.starts_with("sha256:"), "{rows}");
    server.stop();

    let server = directory.serve();
    let admin = AdminClient::new(&directory, &server);
    assert_eq!(admin.call("POST /admin/explain", json!({ "key": digest })).1["allowed"], false);
    assert_eq!(admin.call("POST /admin/reset", json!({ "key": digest })).0, 200);
    let subject =
        admin.call(&format!("PATCH /admin/subjects/key/{digest}"), json!({ "plan": "pro" }));
    assert_eq!(subject.1["plan"], "pro");
    assert_eq!(server.check(json!({ "key": KEY }))["remaining"], 4);
    assert!(!admin.call("GET /admin/changes", "").1.to_string().contains(KEY));
    let unknown = json!({ "key": "sha256:0123456789abcdef" });
    assert_bad_request(admin.call("POST /admin/reset", unknown), "pass the value itself");
}

#[test]
fn an_untrusted_cdn_is_logged_and_counted() {
    let (mut server, _directory) = serve_rules("rules: [{ name: api, by: ip, limit: 100/1h }]");
    send_auth_request(
        &server,
        &[("x-forwarded-for", "192.0.2.1"), ("cf-connecting-ip", "192.0.2.1")],
    );
    assert_eq!(server.get_health(), json!({ "status": "ok", "rules": 1 }));
    send_auth_request(
        &server,
        &[("x-forwarded-for", "198.51.100.7"), ("cf-connecting-ip", "192.0.2.1")],
    );
    assert!(server.wait_for_log("198.51.100.7").contains("identity.trusted_proxies"));
    send_auth_request(&server, &[("x-forwarded-for", "192.0.2.1, 198.51.100.7")]);
    let expected =
        json!({ "status": "ok", "rules": 1, "identityFallbacks": { "proxy-untrusted": 2 } });
    assert_eq!(server.get_health(), expected);
    let metrics = server.get("/metrics").1;
    assert!(
        metrics.contains(r#"tidegate_identity_fallbacks_total{cause="proxy-untrusted"} 2"#),
        "{metrics}"
    );
}

#[test]
fn a_failed_jwks_fetch_is_reported_with_its_cause() {
    let address = std::net::TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap();
    let jwt = json!({ "jwks_url": format!("http://{address}/hunter2"), "issuer": "us", "audience": "api" });
    let (server, _directory) = serve_rules(&format!("identity: {{ jwt: {jwt} }}\nrules: []"));
    // The header is `{"alg":"RS256"}`.
    send_auth_request(&server, &[("authorization", "Bearer eyJhbGciOiJSUzI1NiJ9.e30.AA")]);
    let health = server.get_health();
    let error = health["jwksError"].as_str().unwrap();
    assert!(error.contains("Connection refused") && !error.contains("hunter2"), "{error}");
    assert_eq!(health["status"], "degraded");
}
