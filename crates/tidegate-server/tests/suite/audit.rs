//! `/api/rate-limit`, and subjects through `/admin`.

use reqwest::Method;
use serde_json::{Value, json};

use crate::harness::{Server, TestDirectory, assert_bad_request, serve_rules};

const RULES: &str = "
defaults: { by: key, match: by-name, algorithm: fixed-window }
rules:
  - { name: two, limit: 2/52w, audit: all, plans: { business: 3/52w } }
  - { name: none, limit: 0/52w }";

impl Server {
    fn check_client(&self, client: &str, rule: &str) -> (u16, Value) {
        self.post("/api/rate-limit/check", json!({ "clientId": client, "algorithm": rule }))
    }

    pub fn get_audit_api(&self, path: &str) -> (u16, Value) {
        let (status, text) = self.get(&format!("/api/rate-limit/{path}"));
        (status, serde_json::from_str(&text).unwrap())
    }

    fn check_repeatedly(&self, count: usize) {
        let checks = vec![json!({ "key": "a>b", "rule": "two" }); count];
        assert_eq!(self.post("/check/batch", json!({ "checks": checks })).0, 200);
    }
}

#[test]
fn built_in_rules_are_checked_logged_and_totalled() {
    let directory = TestDirectory::new();
    let server = directory.serve();
    let statuses: Vec<_> =
        (0..21).map(|_| server.check_client("a/b ü?", "SLIDING_WINDOW").0).collect();
    assert_eq!(statuses, [&[200; 20][..], &[429]].concat());
    let (_, response) = server.check_client("bob", "token-bucket");
    let at: jiff::Timestamp = response["timestamp"].as_str().unwrap().parse().unwrap();
    assert_eq!(
        response,
        json!({ "clientId": "bob", "allowed": true, "algorithm": "token-bucket", "timestamp": format!("{at:.3}") })
    );

    server.stop();
    let server = directory.serve();
    let totals =
        json!({ "clientId": "a/b ü?", "totalRequests": 21, "blockedCount": 1, "allowRate": 95.24 });
    for path in ["stats/a%2Fb%20%C3%BC%3F", "stats/a/b%20%C3%BC%3F", "stats?clientId=a/b+%C3%BC%3F"]
    {
        assert_eq!(server.get_audit_api(path), (200, totals.clone()));
    }
    assert!(server.get("/api/rate-limit/stats/bob").1.contains(r#""allowRate":100.0"#));
    let rows = server.get_audit_api("audit/bob").1;
    assert_eq!(
        rows,
        json!([{ "id": 22, "clientId": "bob", "algorithm": "token-bucket", "allowed": true, "timestamp": rows[0]["timestamp"] }])
    );
    assert_eq!(
        [server.get_audit_api("audit/carol").0, server.get_audit_api("stats/carol").0],
        [404, 404]
    );
}

#[test]
fn invalid_requests_name_the_cause() {
    let (server, _directory) = serve_rules(RULES);
    for (body, cause) in [
        (json!({ "clientId": "a", "algorithm": "three" }), "two, none"),
        (json!({ "clientId": " ", "algorithm": "two" }), "`clientId`"),
        (json!({ "clientId": [], "algorithm": "two" }), "`clientId`"),
        (json!({ "clientId": "a" }), "`algorithm`"),
        (json!({ "clientID": "a", "algorithm": "two" }), "`clientID`"),
        (json!(["a", "two"]), "object"),
    ] {
        assert_bad_request(server.post("/api/rate-limit/check", &body), cause);
    }
    for (path, cause) in [
        ("audit/a?form=csv", "did you mean `format`"),
        ("audit/a?from=yesterday", "`from`"),
        ("audit/a?outcome=maybe", "`outcome`"),
        ("audit/a?after=7", "`after`"),
        ("audit/a?clientId=b", "twice"),
        ("audit/a?rule=two&rule=two", "`rule` is given twice"),
        ("audit/%FF", "UTF-8"),
        ("stats/a?rule=two", "no filter"),
    ] {
        assert_bad_request(server.get_audit_api(path), cause);
    }
    assert_eq!(server.get_as_admin("/api/rate-limit/audit"), (200, "[]".into()));
}

#[test]
fn link_headers_paginate_a_filtered_log() {
    let (server, _directory) = serve_rules(RULES);
    [1_000, 1_000, 300].into_iter().for_each(|count| server.check_repeatedly(count));
    let first_page = "/api/rate-limit/audit/a%3Eb?outcome=refused&from=2020-01-01T01:00:00+01:00";
    let mut link = Some(first_page.to_owned());
    let mut sizes = Vec::new();
    while let Some(path) = link {
        let response = server.request(Method::GET, &path).send().unwrap();
        let next = response.headers().get("link").map(|link| link.to_str().unwrap());
        link = next.map(|link| link[1..].strip_suffix(r#">; rel="next""#).unwrap().to_owned());
        sizes.push(response.json::<Vec<Value>>().unwrap().len());
    }
    assert_eq!(sizes, [1_000, 1_000, 298]);
    assert_eq!(server.get_audit_api("audit/a%3Eb?to=2020-01-01T00:00:00Z"), (200, json!([])));
}

#[test]
fn exports_escape_formulas_and_replay_to_the_same_decisions() {
    let (server, directory) = serve_rules(RULES);
    let clients = ["=1+1", " @sum(a)", "-2", "a,\"b\"\n;=c", "'d", "é"];
    clients.iter().for_each(|client| assert_eq!(server.check_client(client, "two").0, 200));
    [1_000, 500].into_iter().for_each(|count| server.check_repeatedly(count));
    let refusals = vec![json!({ "key": "z", "rule": "none" }); 7];
    server.post("/check/batch", json!({ "checks": refusals }));

    let text = server.get_as_admin("/api/rate-limit/audit?format=csv&rule=two").1;
    let rows: Vec<_> =
        csv::Reader::from_reader(text.as_bytes()).records().map(Result::unwrap).collect();
    let cells: Vec<_> = rows[..6].iter().map(|row| &row[1]).collect();
    assert_eq!(
        (rows.len(), &cells[..]),
        (1_506, &["'=1+1", "' @sum(a)", "'-2", "a,\"b\"\n;=c", "''d", "é"][..])
    );

    directory.write("audit.jsonl", server.get_as_admin("/api/rate-limit/audit?format=jsonl").1);
    let report: Value =
        serde_json::from_str(&directory.run("replay --json audit.jsonl").stdout).unwrap();
    assert_eq!([&report["requests"], &report["allowed"], &report["skipped"]], [1_513, 8, 0]);
}

#[test]
fn audit_log_is_protected_from_dns_rebinding() {
    let directory = TestDirectory::with_rules(RULES);
    let server = directory.serve_with("--client-tokens right --client-networks 127.0.0.1");
    server.check_client("a", "two");
    for (host, token, status) in [
        ("localhost:8080", "", 200),
        ("[::1]:8080", "", 200),
        ("192.0.2.1", "", 200),
        ("rebound.example", "", 403),
        ("localhost.example", "wrong", 403),
        ("tidegate.example", "right", 200),
    ] {
        for path in ["audit?clientId=a", "audit/a", "stats/a"] {
            let request = server.request(Method::GET, &format!("/api/rate-limit/{path}"));
            let response = request.header("host", host).header("x-tidegate-token", token).send();
            assert_eq!(response.unwrap().status(), status, "{host} {path}");
        }
    }
}

#[test]
fn subjects_are_validated_applied_and_persisted() {
    let (server, directory) = serve_rules(RULES);
    let token = directory.read_admin_token();
    assert!(!server.log.contains(&token));
    let send = |server: &Server, method, token: &str, body: Value| {
        let request = server.request(method, "/admin/subjects/key/a%2Fb").bearer_auth(token);
        let response = request.header("if-match", "*").json(&body).send().unwrap();
        (response.status().as_u16(), response.json::<Value>().unwrap_or_default())
    };
    let limit = |server: &Server| {
        server.check(json!({ "key": "a/b", "rule": "two", "cost": 0 }))["limit"].clone()
    };
    for method in [Method::GET, Method::PUT, Method::DELETE] {
        assert_eq!(send(&server, method, "wrong", json!({ "plan": "business" })).0, 401);
    }
    for (subject, cause) in [
        (json!({}), "DELETE"),
        (json!({ "plan": 7 }), "`plan`"),
        (json!({ "plan": "a", "expires": "soon" }), "`expires`"),
        (json!({ "plan": "a", "expires": "2020-01-01T00:00:00Z" }), "`expires` is in the past"),
        (json!({ "overrides": { "two": "5" } }), "`overrides`"),
    ] {
        assert_bad_request(send(&server, Method::PUT, &token, subject), cause);
    }
    assert_eq!(send(&server, Method::GET, &token, Value::Null).0, 404);
    for (subject, expected) in [
        (json!({ "plan": "business", "expires": "2120-01-01T00:00:00.000Z" }), 3),
        (json!({ "overrides": { "two": ["9/1h", "8/1d"], "none": "1/1h" } }), 8),
        (json!({ "plan": "business" }), 3),
    ] {
        assert_eq!(send(&server, Method::PUT, &token, subject.clone()), (200, subject.clone()));
        assert_eq!(send(&server, Method::GET, &token, Value::Null), (200, subject));
        assert_eq!(limit(&server), expected);
    }
    let (status, response) = send(&server, Method::PUT, &token, json!({ "plan": "buisness" }));
    assert!(
        status == 200 && response["warning"].as_str().unwrap().contains("no rule lists this plan")
    );
    send(&server, Method::PUT, &token, json!({ "plan": "business" }));
    drop(server);
    let server = directory.serve();
    assert_eq!(limit(&server), 3);
    assert_eq!(send(&server, Method::DELETE, &token, Value::Null).0, 204);
    assert_eq!(limit(&server), 2);
}

#[test]
fn postman_collection_gets_its_expected_statuses() {
    let directory = TestDirectory::new();
    let server = directory.serve();
    let token = directory.read_admin_token();
    let text = include_str!("../../../../docs/tidegate.postman_collection.json");
    let text = text.replace("{{baseUrl}}", "").replace("{{clientId}}", "alice");
    let collection: Value = serde_json::from_str(&text).unwrap();
    for item in collection["item"].as_array().unwrap() {
        let text = |pointer| item.pointer(pointer).and_then(Value::as_str).unwrap_or_default();
        let request =
            server.request(text("/request/method").parse().unwrap(), text("/request/url"));
        let response =
            request.bearer_auth(&token).body(text("/request/body/raw").to_owned()).send().unwrap();
        let expectation = format!("to.have.status({})", response.status().as_u16());
        assert!(text("/event/0/script/exec/0").contains(&expectation), "{item}: {response:?}");
    }
}
