//! Costs that are reported after the response, with and without `quota_mode`.

use std::time::Duration;

use serde_json::{Value, json};
use tidegate_testkit::{Redis, wait_until};

use super::{build_request, on_every_store, send_request, serve_shop};
use crate::harness::{Server, assert_bad_request};

/// The same budget as the descriptor `budget` of the domain `shop`, for every other domain.
const RULES: &str = "
deny: [{ budget: mallory }]
defaults: { missing: skip }
rules:
  - { name: budget, by: budget, limit: 1000/52w, plans: { suspended: 0/52w } }
  - { name: trial, by: trial, limit: 1000/52w, shadow: true }
  - { name: logged, by: logged, limit: 1000/52w, audit: all }
  - { name: fast, by: fast, limit: 1000/1000s }";

/// Builds a request in which each descriptor has its own `cost`.
fn build_cost_request(domain: &str, descriptors: &str, cost: u64, mode: &str) -> Value {
    let mut request = build_request(domain, descriptors);
    request["quotaMode"] = mode.into();
    for descriptor in request["descriptors"].as_array_mut().unwrap() {
        descriptor["hitsAddend"] = cost.into();
    }
    request
}

/// Each row has the mode, the descriptors, the cost of each and the expected result.
#[track_caller]
fn assert_charges(server: &Server, domain: &str, rows: &[(&str, &str, u64, &str)]) {
    for (index, &(mode, descriptors, cost, expected)) in rows.iter().enumerate() {
        let result = send_request(server, &build_cost_request(domain, descriptors, cost, mode));
        assert_eq!(result, expected, "{domain}, row {index}");
    }
}

#[test]
fn budgets_are_enforced_on_every_store_with_files_and_with_rules() {
    on_every_store(RULES, |server| {
        for domain in ["shop", "api"] {
            let rows = [
                // A cost of 0 before each call, and the real cost after it.
                ("DEFAULT", "budget=ann", 0, "200 1000/1000"),
                ("DEFAULT", "budget=ann", 600, "200 400/1000"),
                ("DEFAULT", "budget=ann", 0, "200 400/1000"),
                ("DEFAULT", "budget=ann budget=team", 600, "429 !0/1000 400/1000"),
                ("DEFAULT", "budget=ann", 0, "429 !0/1000"),
                // A cost above the capacity counts too, and a cost of 1 does not.
                ("DEFAULT", "budget=bob", 5_000, "429 !0/1000"),
                ("DEFAULT", "budget=bob budget=team", 1, "429 !0/1000 400/1000"),
                ("DEFAULT", "budget=bob", 0, "429 !0/1000"),
                ("CHECK", "budget=cy", 400, "200 1000/1000"),
                ("CHECK", "budget=cy", 1_000, "200 1000/1000"),
                ("CHECK", "budget=cy", 1_001, "429 !1000/1000"),
                ("CONSUME", "budget=cy", 700, "200 300/1000"),
                ("CHECK", "budget=cy budget=team", 400, "429 !300/1000 400/1000"),
                ("CHECK_AND_CONSUME", "budget=cy", 400, "429 !300/1000"),
                ("CHECK_AND_CONSUME", "budget=cy", 100, "200 200/1000"),
                ("CONSUME", "budget=cy budget=team", 400, "429 !0/1000 0/1000"),
                ("CHECK", "budget=cy", 0, "429 !0/1000"),
                ("CHECK", "budget=team", 0, "200 0/1000"),
                ("CONSUME", "budget=di budget=di", 300, "200 400/1000 400/1000"),
            ];
            assert_charges(server, domain, &rows);

            // The debt was 200, and a refund may be larger than the capacity.
            let mut refund = build_cost_request(domain, "budget=ann", 1_100, "CONSUME");
            refund["descriptors"][0]["isNegativeHits"] = true.into();
            assert_eq!(send_request(server, &refund), "200 900/1000");
        }
    });
}

#[test]
fn a_limit_of_zero_refuses_a_cost_of_zero_and_stops_the_other_charges() {
    let (server, _directory) = serve_shop(RULES);
    for (domain, blocked) in [("shop", "user=blocked"), ("api", "budget=a,plan=suspended")] {
        let rows = ["DEFAULT", "CHECK", "CONSUME"].map(|mode| (mode, blocked, 0, "429 !0/0"));
        assert_charges(&server, domain, &rows);
        let mut mixed = build_cost_request(domain, &format!("{blocked} budget=b"), 0, "DEFAULT");
        mixed["descriptors"][1]["hitsAddend"] = 1.into();
        assert_eq!(send_request(&server, &mixed), "429 !0/0 1000/1000");
    }
}

#[test]
fn the_retry_time_includes_the_debt_which_stops_at_one_capacity() {
    let (server, _directory) = serve_shop(RULES);
    let get_wait_seconds = |cost, mode| {
        let (_, response) = server.post("/json", build_cost_request("api", "fast=ann", cost, mode));
        let wait = response["statuses"][0]["durationUntilReset"].as_str().unwrap();
        wait.trim_end_matches('s').parse::<u64>().unwrap()
    };
    // The bucket drains one unit a second.
    for (cost, mode, expected_seconds) in [
        (600, "DEFAULT", 600),
        (600, "DEFAULT", 800),
        (900, "DEFAULT", 1_900),
        (900, "DEFAULT", 1_900),
        (5_000, "CONSUME", 6_000),
    ] {
        let seconds = get_wait_seconds(cost, mode);
        assert!((expected_seconds - 60..=expected_seconds).contains(&seconds), "{cost}: {seconds}");
    }
}

#[test]
fn refused_costs_can_be_dropped_without_a_restart() {
    let (server, directory) = serve_shop(RULES);
    let rules = std::fs::read_to_string(directory.path("tidegate.yaml")).unwrap();
    let rules = rules.replace("envoy: {", "envoy: { refused_costs: drop,");
    directory.write("tidegate.yaml", rules.replace("1000/1000s", "7/1000s"));
    wait_until(|| {
        send_request(&server, &build_cost_request("api", "fast=a", 0, "CHECK")) == "200 7/7"
    });
    for domain in ["shop", "api"] {
        let rows = [
            ("DEFAULT", "budget=ann", 600, "200 400/1000"),
            ("DEFAULT", "budget=ann", 600, "429 !400/1000"),
            ("CONSUME", "budget=ann", 600, "429 !0/1000"),
        ];
        assert_charges(&server, domain, &rows);
    }
}

#[test]
fn a_denied_request_is_not_charged() {
    let (server, _directory) = serve_shop(RULES);
    let rows = [
        ("DEFAULT", "budget=mallory budget=team", 600, "429 !- !-"),
        ("CHECK", "budget=team", 0, "200 1000/1000"),
    ];
    assert_charges(&server, "api", &rows);
}

#[test]
fn a_shadow_budget_goes_into_debt_and_other_rules_are_charged_once() {
    let (server, _directory) = serve_shop(RULES);
    let rows = [
        ("DEFAULT", "trial=ann", 900, "200 -"),
        ("DEFAULT", "trial=ann,budget=ann", 200, "200 800/1000"),
        ("CHECK", "budget=ann", 0, "200 800/1000"),
    ];
    assert_charges(&server, "api", &rows);
    let peek = server.check(json!({ "attributes": { "trial": "ann" }, "cost": 0 }));
    assert_eq!(peek["shadow"], json!(["trial"]));

    for (cost, expected) in [(0, Value::Null), (2, true.into()), (0, true.into())] {
        let (status, response) =
            server.post("/json", build_cost_request("shop", "beta=a", cost, "DEFAULT"));
        assert_eq!((status, &response["statuses"][0]["shadowOverLimit"]), (200, &expected));
    }
}

#[test]
fn a_consumed_cost_is_in_the_audit_log() {
    let (server, _directory) = serve_shop(RULES);
    let rows = [
        ("CHECK", "logged=ann", 5, "200 1000/1000"),
        ("CONSUME", "logged=ann", 1_234, "429 !0/1000"),
    ];
    assert_charges(&server, "api", &rows);
    let row: Value =
        serde_json::from_str(&server.get_as_admin("/api/rate-limit/audit?format=jsonl").1).unwrap();
    assert_eq!(row["cost"], 1_234, "{row}");
}

#[test]
fn late_charge_succeeds_while_the_store_is_unavailable() {
    let mut redis = Redis::start();
    let timeout = Duration::from_millis(500);
    let store =
        format!("store: {{ url: '{}', timeout: {timeout:?}, on_failure: refuse }}", redis.url());
    let (server, _directory) = serve_shop(&store);
    redis.kill();
    let (status, response) =
        server.post("/json", build_cost_request("shop", "budget=a", 5, "CONSUME"));
    assert_eq!((status, &response["quotaMode"]), (200, &json!("CONSUME")), "{response}");
    for mode in ["DEFAULT", "CHECK"] {
        assert_eq!(
            send_request(&server, &build_cost_request("shop", "budget=a", 5, mode)),
            "429 !-"
        );
    }
}

#[test]
fn an_invalid_mode_is_an_error() {
    let (server, _directory) = serve_shop("");
    let mut unknown_mode = build_request("shop", "budget=a");
    unknown_mode["quotaMode"] = 9.into();
    let mut checked_refund = build_cost_request("shop", "budget=a", 1, "CHECK");
    checked_refund["descriptors"][0]["isNegativeHits"] = true.into();
    for (request, expected) in [(unknown_mode, "not 9"), (checked_refund, "`is_negative_hits`")] {
        assert_bad_request(server.post("/json", request), expected);
    }
}
