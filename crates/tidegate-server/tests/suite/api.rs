//! The HTTP API.

use std::io::{Read, Write};
use std::net::TcpStream;

use serde_json::{Map, Value, json};

use crate::harness::{TestDirectory, assert_bad_request, serve_rules};

const RULES: &str = r#"
deny: [{ user: mallory }]
exempt: [{ user: probe }]
defaults: { by: key }
rules:
  - { name: api, limit: 2/1w, algorithm: sliding-window-log }
  - { name: 'tri"al', limit: 1/1w, shadow: true }
  - { name: queue, match: by-name, limit: 1/1w burst 2, algorithm: leaky-bucket }
"#;
const WEEK: u64 = 604_800_000;

fn is_nearly_a_week(milliseconds: &Value) -> bool {
    (WEEK - 60_000..=WEEK).contains(&milliseconds.as_u64().unwrap())
}

#[test]
fn built_in_rules_apply_without_a_file() {
    let directory = TestDirectory::new();
    let server = directory.serve();
    for (body, rule, limit) in [
        (json!({ "key": "/search" }), "search", 100),
        (json!({ "key": "bob:/login" }), "login", 5),
        (json!({ "key": "other" }), "default", 50),
        (json!({ "key": "a", "rule": "token-bucket" }), "token-bucket", 10),
        (json!({ "key": "a", "rule": ["sliding-window"] }), "sliding-window", 20),
    ] {
        let response = server.check(body);
        assert_eq!(
            [&response["rule"], &response["limit"], &response["remaining"]],
            [&json!(rule), &json!(limit), &json!(limit - 1)]
        );
    }
}

#[test]
fn responses_omit_absent_fields_and_match_the_openapi_schema() {
    let (server, _directory) = serve_rules(RULES);
    let mut schema: Value = serde_json::from_str(&server.get("/openapi.json").1).unwrap();
    schema["$ref"] = json!("#/components/schemas/Decision");
    let schema = jsonschema::validator_for(&schema).unwrap();
    let check = |body: Value| {
        Some(server.check(body)).filter(|response| schema.is_valid(response)).unwrap()
    };
    assert!(!schema.is_valid(&json!({ "allowed": "yes" })));

    let first =
        json!({ "allowed": true, "remaining": 1, "limit": 2, "rule": "api", "resetMs": WEEK });
    assert_eq!(check(json!({ "key": "a" })), first);
    assert_eq!(
        check(json!({ "attributes": { "key": "a" }, "cost": null }))["shadow"],
        json!(["tri\"al"])
    );
    let refused = check(json!({ "key": "a", "detail": true }));
    assert_eq!((&refused["allowed"], &refused["reason"]), (&json!(false), &json!("limit")));
    assert!(is_nearly_a_week(&refused["retryAfterMs"]));
    assert_eq!([0, 1].map(|index| refused["limits"][index]["quota"].clone()), ["2/1w", "1/1w"]);

    let never = check(json!({ "key": 7, "cost": u64::MAX }));
    assert_eq!(
        (&never["reason"], &never["remaining"], never.get("retryAfterMs")),
        (&json!("never"), &json!(2), None)
    );
    assert_eq!(
        check(json!({ "attributes": { "user": "mallory" } })),
        json!({ "allowed": false, "reason": "denied" })
    );
    assert_eq!(check(json!({ "attributes": { "user": "probe" } })), json!({ "allowed": true }));
    assert_eq!(check(json!({ "key": "a", "rule": "queue" })).get("delayMs"), None);
    assert!(is_nearly_a_week(&check(json!({ "key": "a", "rule": "queue" }))["delayMs"]));
}

#[test]
fn a_batch_is_decided_in_order() {
    let directory = TestDirectory::with_rules(RULES);
    let checks = ["a", "a", "b", "a"].map(|key| json!({ "key": key }));
    let (_, response) = directory.serve().post("/check/batch", json!({ "checks": checks }));
    let results = response["results"]
        .as_array()
        .unwrap()
        .iter()
        .map(|result| json!([result["allowed"], result["remaining"]]));
    assert_eq!(results.collect::<Value>(), json!([[true, 1], [true, 0], [true, 1], [false, 0]]));
}

#[test]
fn invalid_input_names_the_field_and_charges_nothing() {
    let (server, _directory) = serve_rules(RULES);
    let attributes =
        |count| (0..count).map(|n: u32| (format!("a{n}"), json!("x"))).collect::<Map<_, _>>();
    let invalid_checks = [
        (r#"{"key":"a","cost":-1}"#.to_owned(), "`cost` must be an integer"),
        (r#"{"key":"a","cost":1.5}"#.into(), "`cost` must be an integer"),
        (r#"{"key":"a","cost":"1"}"#.into(), "`cost` must be an integer"),
        (r#"{"key":"a","cost":1,"cost":0}"#.into(), "`cost` is given twice"),
        (r#"{"key":"a","cots":1}"#.into(), "unknown field `cots`; did you mean `cost`?"),
        (r#"{"key":"a","time":1}"#.into(), "unknown field `time`"),
        (r#"{"key":["a"]}"#.into(), "`key` must be text"),
        (r#"{"key":"a","attributes":{"KEY":"b"}}"#.into(), "`KEY` is given twice"),
        (r#"{"key":"a","attributes":[]}"#.into(), "`attributes`"),
        (r#"{"key":"a","attributes":{"user":{}}}"#.into(), "`user` must be text"),
        (r#"{"key":"a","detail":"yes"}"#.into(), "`detail` must be true or false"),
        (r#"{"key":"a","rule":5}"#.into(), "`rule` must be a name"),
        (r#"{"key":"a","rule":[]}"#.into(), "`rule` must list"),
        (r#"{"key":"a","rule":["api","queeu"]}"#.into(), "did you mean `queue`?"),
        (r#"{"key":" "}"#.into(), "`key`, which is missing or blank"),
        ("[]".into(), "an object such as"),
        (json!({ "key": "a".repeat(8_193) }).to_string(), "`key` may be at most 8 KiB"),
        (
            json!({ "key": "a", "attributes": attributes(64) }).to_string(),
            "at most 64 `attributes`",
        ),
    ];
    let assert_rejected = |path, body: &str, cause: &str| {
        assert_bad_request(server.post(path, body), cause);
    };
    for (body, cause) in &invalid_checks {
        let batch = format!(r#"{{"checks":[{{"key":"a"}},{body}]}}"#);
        assert_rejected("/check", body, cause);
        assert_rejected("/check/batch", &batch, cause);
        assert_rejected("/check/batch", &batch, "checks[1]: ");
    }
    for malformed in ["", "key=a", r#"{"key":"a""#, r#"{"key":"a"} x"#, &"[".repeat(100_000)] {
        assert_rejected("/check", malformed, "expected JSON");
    }
    assert_rejected("/check/batch", "{}", "`checks` is required");
    assert_rejected(
        "/check/batch",
        &json!({ "checks": vec![json!({ "key": "a" }); 1_001] }).to_string(),
        "at most 1000",
    );
    assert_eq!(server.check(json!({ "key": "a", "cost": 0 }))["remaining"], 2);

    assert_eq!(
        server.check(json!({ "key": "b".repeat(8_192), "attributes": attributes(63) }))["allowed"],
        true
    );
    assert_eq!(server.check(r#"{"key":5.0,"cost":2.0}"#)["remaining"], 0);
    assert_eq!(server.check("\u{feff}{\"key\":\"c\"}\r\n")["allowed"], true);
    assert_eq!(
        server.post("/check/batch", json!({ "checks": vec![json!({ "key": "d" }); 1_000] })).0,
        200
    );
    assert_eq!([server.get("/check").0, server.get("/nowhere").0], [405, 404]);
}

#[test]
fn oversized_body_is_rejected_without_being_read() {
    let directory = TestDirectory::new();
    let server = directory.serve();
    let chunked =
        format!("transfer-encoding: chunked\r\n\r\n100001\r\n{}", " ".repeat((1 << 20) + 1));
    for rest in ["content-length: 1048577\r\n\r\n", &chunked] {
        let mut stream = TcpStream::connect(&server.address).unwrap();
        write!(stream, "POST /check HTTP/1.1\r\n{rest}").unwrap();
        let mut status = [0; 12];
        stream.read_exact(&mut status).unwrap();
        assert_eq!(&status, b"HTTP/1.1 413");
    }
}

#[test]
fn metrics_count_by_rule_and_never_by_key() {
    let (server, _directory) = serve_rules(&format!("store: {{ max_keys: 4 }}{RULES}"));
    let lines_at_start = server.get("/metrics").1.lines().count();
    for key in ["secret", "secret", "secret", "b"] {
        assert_eq!(server.check(json!({ "key": key })).get("degraded"), None);
    }
    assert_eq!(server.check(json!({ "key": "newcomer" }))["degraded"], true);
    server.post("/check", "{}");
    let (_, metrics) = server.get("/metrics");
    for line in [
        r#"tidegate_decisions_total{outcome="allowed"} 4"#,
        r#"tidegate_decisions_total{outcome="limit"} 1"#,
        r#"tidegate_rule_checks_total{rule="api",outcome="refused"} 1"#,
        r#"tidegate_rule_checks_total{rule="tri\"al",outcome="would_refuse"} 2"#,
        r#"tidegate_rule_checks_total{rule="queue",outcome="passed"} 0"#,
        "tidegate_degraded_decisions_total 1",
        "tidegate_bad_requests_total 1",
        "tidegate_memory_overflows_total 2",
        "tidegate_memory_keys 4",
    ] {
        assert!(metrics.lines().any(|found| found == line), "no {line} in\n{metrics}");
    }
    assert_eq!(metrics.lines().count(), lines_at_start);
}

#[test]
fn swagger_ui_is_served_from_the_binary() {
    let directory = TestDirectory::new();
    let server = directory.serve();
    assert!(server.get("/swagger-ui/").1.contains("swagger-ui-bundle.js"));
    assert!(server.get("/swagger-ui/swagger-ui-bundle.js").1.len() > 100_000);
    let (_, settings) = server.get("/swagger-ui/swagger-initializer.js");
    assert!(
        settings.contains(r#""validatorUrl": "none""#) && settings.contains("/openapi.json"),
        "{settings}"
    );
}
