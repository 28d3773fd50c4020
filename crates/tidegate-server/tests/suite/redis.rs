//! Servers that share a Redis.

use serde_json::json;
use tidegate_testkit::{Redis, wait_until};

use crate::harness::TestDirectory;

const RULES: &str = "
store: { timeout: 10s, breaker: { failures: 2, recovery: 1s } }
rules:
  - { name: api, by: global, limit: 10/52w }
  - { name: payments, by: global, limit: 10/52w, match: by-name, on_failure: refuse }";

#[test]
fn outage_is_reported_everywhere_without_the_password() {
    let mut redis = Redis::with("requirepass hunter2");
    let store = format!("--store redis://:hunter2@127.0.0.1:{}", redis.port);
    let directories = [(); 2].map(|()| TestDirectory::with_rules(RULES));
    redis.kill();
    let mut early = directories[0].serve_with(&store);
    assert_eq!(early.get_health()["status"], "degraded");
    redis.restart();
    let late = directories[1].serve_with(&store);
    wait_until(|| {
        early.get_health()
            == json!({ "status": "ok", "rules": 2, "store": { "breaker": "closed", "nodes": 2 } })
    });
    assert_eq!([&early, &late].map(|server| server.check("{}")["remaining"].clone()), [9, 8]);

    redis.kill();
    let shared = early.check("{}");
    assert_eq!(
        [&shared["allowed"], &shared["limit"], &shared["degraded"]],
        [&json!(true), &json!(10), &json!(true)]
    );
    assert_eq!(shared["remaining"], 4);
    assert_eq!(
        early.check(json!({ "rule": "payments" })),
        json!({ "allowed": false, "reason": "unavailable", "degraded": true })
    );
    early.wait_for_log("the breaker is open");
    wait_until(|| early.get("/metrics").1.contains(r#"tidegate_store_breaker{state="open"} 1"#));
    let (metrics, health) = (early.get("/metrics").1, early.get_health());
    for line in [
        r#"tidegate_decisions_total{outcome="unavailable"} 1"#,
        "tidegate_degraded_decisions_total 2",
        "tidegate_store_nodes 2",
    ] {
        assert!(metrics.contains(line), "no {line} in\n{metrics}");
    }
    assert!(health["store"]["error"].as_str().unwrap().contains(&redis.port.to_string()));
    assert!(
        ![&early.log, &metrics, &health.to_string()].iter().any(|text| text.contains("hunter"))
    );
}

#[test]
fn invalid_store_url_fails_start_up_without_its_password() {
    let error =
        TestDirectory::new().run_expecting_error("serve --store redis://:hunter2@host:port");
    assert!(error.contains("host:port") && !error.contains("hunter"), "{error}");
}
