//! Servers that restart while their store or their database is unavailable.

use reqwest::Method;
use serde_json::{Value, json};
use tidegate_testkit::{Proxy, Redis, SqlKind, SqlServer, wait_until};

use crate::harness::{Server, TestDirectory};

const STORE_RULES: &str = "
store: { breaker: { recovery: 200ms } }
rules:
  - { name: api, by: key, limit: 1000/month }
  - { name: login, by: key, match: by-name, limit: 1/1h, ban: { after: 1/1m, for: 1d } }";

const PLAN_RULES: &str = "
rules:
  - name: api
    by: user
    limit: [20/1h, 100/month]
    plans: { pro: [5000/1h, 100000/month] }
    ban: { after: 1/10m, for: 1h }";

fn count_admitted(server: &Server, check: &Value, check_count: usize) -> usize {
    let (_, response) = server.post("/check/batch", json!({ "checks": vec![check; check_count] }));
    response["results"]
        .as_array()
        .unwrap()
        .iter()
        .filter(|result| result["allowed"] == true)
        .count()
}

fn list_loss_kinds(server: &Server) -> Vec<Value> {
    let losses = server.get_health()["usageLost"].as_array().cloned().unwrap_or_default();
    losses.iter().map(|loss| loss["kind"].clone()).collect()
}

#[test]
fn a_node_with_no_saved_state_is_not_ready_and_admits_under_one_percent() {
    let mut redis = Redis::start();
    redis.kill();
    let directory = TestDirectory::with_rules(STORE_RULES);
    let store = format!("--store {}", redis.url());
    directory.serve_with(&store).stop();
    let server = directory.serve_with(&store);
    assert_eq!(server.get("/ready"), (503, r#"{"ready":false}"#.to_owned()));
    assert_eq!(count_admitted(&server, &json!({ "key": "a" }), 1_000), 9);
    let refusal = json!({ "allowed": false, "reason": "unavailable", "retryAfterMs": 2000, "degraded": true });
    assert_eq!(server.check(json!({ "key": "a" })), refusal);

    // The pending charges survive the restart, and reach Redis without any traffic.
    server.stop();
    let server = directory.serve_with(&store);
    redis.restart();
    wait_until(|| server.get("/ready").0 == 200 && redis.counters().len() == 2);
    assert_eq!(server.check(json!({ "key": "a" }))["remaining"], 990);
    drop(server);
    assert_eq!(directory.serve_with(&store).check(json!({ "key": "a" }))["remaining"], 989);
}

#[test]
fn bans_and_the_node_count_survive_a_restart_without_redis() {
    let mut redis = Redis::start();
    let store = format!("--store {}", redis.url());
    let directories = [(); 3].map(|()| TestDirectory::with_rules(STORE_RULES));
    let [server, _others @ ..] =
        directories.each_ref().map(|directory| directory.serve_with(&store));
    wait_until(|| server.get_health()["store"]["nodes"] == 3);
    let login = json!({ "key": "a", "rule": "login" });
    assert_eq!(count_admitted(&server, &login, 2), 1);
    server.stop();
    redis.kill();

    let mut server = directories[0].serve_with(&store);
    assert_eq!(server.get("/ready").0, 200);
    assert_eq!(server.check(&login)["reason"], "banned");
    assert_eq!(count_admitted(&server, &json!({ "key": "b" }), 100), 3);

    redis.restart();
    server.wait_for_log("the store has lost counters");
    assert_eq!(list_loss_kinds(&server), ["store-data-lost"]);
    assert_eq!(server.get_health()["status"], "degraded");
}

#[test]
fn a_damaged_state_file_is_kept_and_reported() {
    let redis = Redis::start();
    for (name, expected) in [
        ("counters", vec!["snapshot-damaged"]),
        ("outage-state", vec!["snapshot-damaged"]),
        ("database-cache", vec![]),
    ] {
        let directory = TestDirectory::with_rules(STORE_RULES);
        let store = format!("--store {}", redis.url());
        directory.serve_with(&store).stop();
        directory.write(&format!("tidegate-data/{name}"), "not a state file, but long enough");
        let server = directory.serve_with(&store);
        assert!(server.log.contains(&format!("{name}.damaged-1")), "{}", server.log);
        assert_eq!(list_loss_kinds(&server), expected);
    }
}

#[test]
fn plans_and_live_changes_survive_a_restart_without_the_database() {
    let postgres = SqlServer::start(SqlKind::Postgres);
    let proxy = Proxy::to(postgres.port);
    let url =
        postgres.new_database().replace(&postgres.port.to_string(), &proxy.port().to_string());
    let database = format!("--database {url}");
    let directory = TestDirectory::with_rules(PLAN_RULES);
    let server = directory.serve_with(&database);
    let send_change = |method: Method, path: &str, body: Value| {
        let request = server.request(method, path).bearer_auth(directory.read_admin_token());
        request.json(&body).send().unwrap().error_for_status().unwrap();
    };
    let build_check =
        |user: &str, cost: u64| json!({ "attributes": { "user": user }, "cost": cost });
    send_change(Method::PUT, "/admin/subjects/user/alice", json!({ "plan": "pro" }));
    send_change(Method::POST, "/admin/deny", json!({ "user": "mallory" }));
    let added = json!({ "name": "added", "by": "user", "match": "by-name", "limit": "7/1h" });
    send_change(Method::PUT, "/admin/rules/added", added);
    assert_eq!(server.check(build_check("alice", 500))["allowed"], true);
    assert_eq!(server.check(build_check("free", 20))["allowed"], true);
    server.stop();

    // The database stalls after the restart.
    let server = directory.serve_with(&database);
    proxy.set_stalled(true);
    let decision = server.check(build_check("alice", 1));
    assert_eq!([&decision["allowed"], &decision["degraded"]], [true, true]);
    let refusal = server.check(build_check("free", 1));
    assert_eq!((&refusal["reason"], &refusal["retryAfterMs"]), (&json!("limit"), &json!(2_000)));
    assert_eq!(server.check(build_check("unseen", 30))["allowed"], true);
    drop(server);

    // The node crashes, and starts without the database.
    proxy.set_target(tidegate_testkit::find_free_port());
    proxy.set_stalled(false);
    let server = directory.serve_with(&database);
    assert_eq!(server.get("/ready").0, 200);
    assert_eq!(server.check(build_check("mallory", 1))["reason"], "denied");
    assert_eq!(server.check(json!({ "rule": "added", "attributes": { "user": "a" } }))["limit"], 7);
    assert_eq!(server.check(build_check("alice", 4_000))["allowed"], true);
    let new_directory = TestDirectory::with_rules(PLAN_RULES);
    let new_server = new_directory.serve_with(&database);
    assert_eq!(new_server.get("/ready").0, 503);

    proxy.set_target(postgres.port);
    wait_until(|| new_server.get("/ready").0 == 200);
    wait_until(|| server.check(build_check("alice", 1)).get("degraded").is_none());
}
