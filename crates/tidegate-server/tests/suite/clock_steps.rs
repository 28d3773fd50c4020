//! Steps of the real system clock, in the server and in its store, made with libfaketime.

use std::time::{Duration, Instant};

use jiff::{SignedDuration, Timestamp};
use serde_json::{Value, json};
use tidegate_testkit::{FakeClock, Redis, SqlKind, SqlServer, wait_until};

use crate::admin::AdminClient;
use crate::harness::{Server, TestDirectory};

const HOUR_SECONDS: i64 = 3_600;
const DAY_SECONDS: i64 = 24 * HOUR_SECONDS;
/// Longer than the intervals at which a server reads the wall clock and deletes expired rows.
const STEP_DURATION: Duration = Duration::from_millis(2_500);

const RULES: &str = "
store: { timeout: 10s }
defaults: { missing: skip }
rules:
  - { name: rate, by: user, limit: 10/1s }
  - { name: quota, by: tenant, limit: 5/month }
  - { name: login, by: account, limit: 1/1h, ban: { after: 1/1m, for: 1d } }";

fn serve(directory: &TestDirectory, store_url: &str, clock: &FakeClock) -> Server {
    Server::start(
        directory.command(&format!("serve --store {store_url}")).envs(clock.environment()),
    )
}

fn check(server: &Server, attribute: &str, value: &str, cost: u64) -> Value {
    let response = server.check(json!({ "attributes": { attribute: value }, "cost": cost }));
    assert_eq!(response.get("degraded"), None, "{response}");
    response
}

fn exhaust_limits(server: &Server) {
    assert_eq!(check(server, "tenant", "acme", 5)["allowed"], true);
    assert_eq!(check(server, "user", "ann", 10)["allowed"], true);
}

/// Asserts that the rate limit refills within its period, and that the quota is still exhausted.
fn assert_limits_are_intact(server: &Server) {
    wait_until(|| {
        let response = check(server, "user", "ann", 10);
        assert!(response["retryAfterMs"].as_u64() <= Some(1_000), "{response}");
        response["allowed"] == true
    });
    assert_eq!(check(server, "tenant", "acme", 1)["allowed"], false);
}

/// Runs checks throughout a step of `offset_seconds` that is then corrected.
fn step_briefly(server: &Server, clock: &FakeClock, offset_seconds: i64) {
    clock.set_offset(offset_seconds);
    let started = Instant::now();
    while started.elapsed() < STEP_DURATION {
        assert_limits_are_intact(server);
    }
    clock.set_offset(0);
    assert_limits_are_intact(server);
}

/// Returns how far the server's clock is ahead of the real one, from the date of a new audit row.
fn measure_clock_offset(server: &Server, user: &str) -> SignedDuration {
    assert_eq!(check(server, "user", user, 11)["allowed"], false);
    let refused_at = Timestamp::now();
    let mut row = None;
    wait_until(|| {
        let export = server.get_as_admin("/api/rate-limit/audit?format=jsonl").1;
        row = export.lines().find(|line| line.contains(user)).map(str::to_owned);
        row.is_some()
    });
    let row: Value = serde_json::from_str(&row.unwrap()).unwrap();
    row["time"].as_str().unwrap().parse::<Timestamp>().unwrap().duration_since(refused_at)
}

#[test]
fn counters_keep_their_rate_across_a_restart_with_the_clock_set_back() {
    for store_url in ["memory", "sqlite://counters.db"] {
        let clock = FakeClock::create();
        let directory = TestDirectory::with_rules(RULES);
        let server = serve(&directory, store_url, &clock);
        exhaust_limits(&server);
        server.stop();
        clock.set_offset(-HOUR_SECONDS);
        assert_limits_are_intact(&serve(&directory, store_url, &clock));
    }
}

#[test]
fn brief_forward_step_changes_no_state() {
    let clock = FakeClock::create();
    let directory = TestDirectory::with_rules(RULES);
    let server = serve(&directory, "memory", &clock);
    exhaust_limits(&server);
    let expires = Timestamp::now() + SignedDuration::from_hours(24);
    let entry = json!({ "match": { "user": "mallory" }, "expires": expires.to_string() });
    assert_eq!(AdminClient::new(&directory, &server).call("POST /admin/deny", entry).0, 200);
    assert_eq!(check(&server, "account", "eve", 1)["allowed"], true);
    assert_eq!(check(&server, "account", "eve", 1)["reason"], "banned");

    step_briefly(&server, &clock, 40 * DAY_SECONDS);
    assert_eq!(check(&server, "user", "mallory", 1)["reason"], "denied");
    assert_eq!(check(&server, "account", "eve", 1)["reason"], "banned");
    assert!(measure_clock_offset(&server, "probe").abs() < SignedDuration::from_mins(1));
}

#[test]
fn persistent_backward_step_is_adopted_without_a_restart() {
    let clock = FakeClock::create();
    let directory = TestDirectory::with_rules(RULES);
    let server = serve(&directory, "sqlite://counters.db", &clock);
    exhaust_limits(&server);
    clock.set_offset(-HOUR_SECONDS);
    let mut probe_count = 0;
    wait_until(|| {
        assert_limits_are_intact(&server);
        probe_count += 1;
        let offset = measure_clock_offset(&server, &format!("probe-{probe_count}-"));
        offset < SignedDuration::from_mins(-59)
    });
    for _ in 0..3 {
        assert_limits_are_intact(&server);
    }
}

#[test]
fn a_brief_step_of_a_databases_clock_changes_no_counter() {
    let clock = FakeClock::create();
    let servers = [SqlKind::Postgres, SqlKind::Mysql]
        .map(|kind| SqlServer::start_with_environment(kind, clock.environment()));
    let store_urls = servers.iter().map(SqlServer::new_database);
    for store_url in store_urls.chain(["sqlite://counters.db".to_owned()]) {
        let directory = TestDirectory::with_rules(RULES);
        let server = serve(&directory, &store_url, &clock);
        exhaust_limits(&server);
        assert_eq!(check(&server, "tenant", "idle", 5)["allowed"], true);
        step_briefly(&server, &clock, -HOUR_SECONDS);
        step_briefly(&server, &clock, 40 * DAY_SECONDS);
        assert_eq!(check(&server, "tenant", "idle", 1)["allowed"], false, "{store_url}");
    }
}

#[test]
fn counters_keep_their_rate_when_redis_is_set_back() {
    let clock = FakeClock::create();
    let redis = Redis::with_environment("", clock.environment());
    let directory = TestDirectory::with_rules(RULES);
    let server = directory.serve_with(&format!("--store {}", redis.url()));
    exhaust_limits(&server);
    step_briefly(&server, &clock, -HOUR_SECONDS);
}
