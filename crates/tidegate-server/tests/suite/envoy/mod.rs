//! Envoy's rate-limit service, called over gRPC and as JSON.

mod files;
mod grpc;
mod late_charges;
mod limits;
mod native_rules;
mod quota_groups;
mod rule_kinds;

use serde_json::{Value, json};
use tidegate_testkit::{Redis, SqlKind, SqlServer};

use crate::harness::{Server, TestDirectory};

const SHOP: &str = include_str!("../../fixtures/envoy/shop.yaml");

/// Returns the gRPC address from the server's log.
pub fn get_grpc_address(server: &Server) -> &str {
    server.log.split_once("rate-limit service on ").unwrap().1.lines().next().unwrap()
}

/// Serves `rules`, with [`SHOP`] in the directory `ratelimit`.
fn serve_shop(rules: &str) -> (Server, TestDirectory) {
    let settings = "server: { envoy: { listen: '127.0.0.1:0', configs: ./ratelimit } }";
    let directory = TestDirectory::with_rules(&format!("{settings}\n{rules}"));
    std::fs::create_dir(directory.path("ratelimit")).unwrap();
    directory.write("ratelimit/shop.yaml", SHOP);
    (directory.serve(), directory)
}

fn on_each_store_with(rules: &str, scenario: impl Fn(&Server)) {
    let redis = Redis::start();
    for url in ["memory", &redis.url()] {
        scenario(&serve_shop(&format!("store: {{ url: '{url}', timeout: 10s }}{rules}")).0);
    }
}

/// Calls `scenario` with the URL of an empty store of each kind.
pub fn for_every_store_url(scenario: impl Fn(&str)) {
    scenario("memory");
    scenario("sqlite://counters.db");
    scenario(&Redis::start().url());
    for kind in [SqlKind::Postgres, SqlKind::Mysql] {
        scenario(&SqlServer::start(kind).new_database());
    }
}

fn on_every_store(rules: &str, scenario: impl Fn(&Server)) {
    for_every_store_url(|url| {
        scenario(&serve_shop(&format!("store: {{ url: '{url}', timeout: 10s }}{rules}")).0);
    });
}

/// Parses descriptors in the form `key=value,key=value key=value`.
fn parse_descriptors(
    descriptors: &str,
) -> impl Iterator<Item = impl Iterator<Item = (&str, &str)>> {
    descriptors
        .split(' ')
        .map(|descriptor| descriptor.split(',').map(|entry| entry.split_once('=').unwrap()))
}

fn build_request(domain: &str, descriptors: &str) -> Value {
    let entry = |(key, value)| json!({ "key": key, "value": value });
    let descriptors = parse_descriptors(descriptors)
        .map(|entries| json!({ "entries": Value::from_iter(entries.map(entry)) }));
    json!({ "domain": domain, "descriptors": Value::from_iter(descriptors) })
}

/// Sends `request`, and formats the HTTP status and each descriptor's `remaining/limit`. `!` marks
/// a descriptor that is over its limit, and `-` one that has no limit.
fn send_request(server: &Server, request: &Value) -> String {
    let (status, response) = server.post("/json", request);
    assert_eq!(
        response["overallCode"],
        if status == 200 { "OK" } else { "OVER_LIMIT" },
        "{response}"
    );
    let mode = request.get("quotaMode").filter(|&mode| mode != "DEFAULT");
    assert_eq!(response.get("quotaMode"), mode, "{response}");
    let show = |status: &Value| {
        let marker = if status["code"] == "OK" { "" } else { "!" };
        let remaining = status["limitRemaining"].as_u64();
        match status.get("currentLimit").map(|limit| limit["requestsPerUnit"].as_u64()) {
            Some(limit) => format!(" {marker}{}/{}", remaining.unwrap_or(0), limit.unwrap_or(0)),
            None => format!(
                " {marker}{}",
                remaining.map_or("-".into(), |remaining| remaining.to_string())
            ),
        }
    };
    response["statuses"]
        .as_array()
        .unwrap()
        .iter()
        .map(show)
        .fold(status.to_string(), |a, b| a + &b)
}

/// Sends the descriptors of each step in order, and asserts the result.
#[track_caller]
fn assert_steps(server: &Server, domain: &str, steps: &[(&str, &str)]) {
    for (step, (descriptors, expected)) in steps.iter().enumerate() {
        assert_eq!(
            send_request(server, &build_request(domain, descriptors)),
            *expected,
            "{step}: {descriptors}"
        );
    }
}
