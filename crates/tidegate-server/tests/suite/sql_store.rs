//! Servers whose counters are in a database.

use serde_json::json;
use tidegate_testkit::{SqlKind, SqlServer, wait_until};

use crate::harness::TestDirectory;

const RULES: &str = "
store: { timeout: 3s, breaker: { recovery: 50ms } }
rules: [{ name: api, by: global, limit: 10/52w }]";

#[test]
fn server_starts_without_postgres_and_connects_when_it_is_available() {
    let mut postgres = SqlServer::start(SqlKind::Postgres);
    let store = format!("--store {}", postgres.new_database());
    postgres.kill();
    let directory = TestDirectory::with_rules(RULES);
    let server = directory.serve_with(&store);
    let health = server.get_health();
    assert_eq!(health["status"], "degraded");
    assert!(health["store"]["error"].as_str().unwrap().contains(&postgres.port.to_string()));
    postgres.restart();
    wait_until(|| server.get_health()["store"] == json!({ "breaker": "closed", "nodes": 1 }));
    let response = server.check("{}");
    assert_eq!((&response["remaining"], response.get("degraded")), (&json!(9), None));
    assert!(![&server.log, &health.to_string()].iter().any(|text| text.contains("hunter")));
}

/// A server is killed when it is dropped.
#[test]
fn charges_in_the_default_sqlite_file_survive_a_crash() {
    let directory = TestDirectory::with_rules(RULES);
    for expected_remaining in [9, 8] {
        let server = directory.serve_with("--store sqlite://tidegate-data/tidegate.db");
        assert_eq!(server.check("{}")["remaining"], expected_remaining);
    }
}
