//! Descriptor statuses for bans, calendar quotas and `concurrent` limits.

use serde_json::{Value, json};

use super::{assert_steps, build_request, on_each_store_with, send_request};
use crate::harness::Server;

const RULES: &str = "
deny: [{ user: mallory }]
defaults: { missing: skip }
rules:
  - { name: login, by: user, limit: 2/1h, ban: { after: 1/1h, for: 10h } }
  - { name: teams, by: team, limit: 5/52w }
  - { name: streams, by: stream, limit: 1 concurrent }
  - { name: daily, by: day, limit: 2/day }
  - { name: weekly, by: week, limit: 2/week }
  - { name: monthly, by: month, limit: 2/month }
  - { name: yearly, by: year, limit: 2/year }
  - { name: strict, match: { domain: strict }, by: key, missing: reject, limit: 1/1h }";

fn parse_reset_seconds(status: &Value) -> u64 {
    status["durationUntilReset"].as_str().unwrap().trim_end_matches('s').parse().unwrap()
}

fn trigger_ban(server: &Server) {
    let steps = [("user=ann", "200 1/2"), ("user=ann", "200 0/2"), ("user=ann", "429 !0/2")];
    assert_steps(server, "api", &steps);
}

#[test]
fn ban_is_reported_on_its_descriptor_and_survives_a_refund() {
    on_each_store_with(RULES, |server| {
        trigger_ban(server);
        let mut refund = build_request("api", "user=ann");
        refund["descriptors"][0]["isNegativeHits"] = true.into();
        assert_eq!(send_request(server, &refund), "200 0/2");

        let steps = [("team=red user=ann", "429 5/5 !0/2"), ("team=red user=bob", "200 4/5 1/2")];
        assert_steps(server, "api", &steps);
        let (_, response) = server.post("/json", build_request("api", "user=ann"));
        assert!(
            (35_900..=36_000).contains(&parse_reset_seconds(&response["statuses"][0])),
            "{response}"
        );
    });
}

#[test]
fn override_does_not_admit_denied_or_banned_keys() {
    on_each_store_with(RULES, |server| {
        trigger_ban(server);
        for (domain, descriptors, expected) in [
            ("api", "user=mallory", "429 !-"),
            ("api", "user=ann", "429 !-"),
            ("api", "user=bob", "200 6/7"),
            ("strict", "user=bob", "200 6/7"),
            ("shop", "user=mallory", "200 6/7"),
        ] {
            let mut request = build_request(domain, descriptors);
            request["descriptors"][0]["limit"] = json!({ "requestsPerUnit": 7, "unit": "YEAR" });
            assert_eq!(send_request(server, &request), expected, "{domain} {descriptors}");
        }
        assert_steps(server, "api", &[("user=bob", "200 1/2")]);
    });
}

#[test]
fn calendar_quota_reports_its_unit_regardless_of_period_length() {
    on_each_store_with(RULES, |server| {
        for (key, unit, max_days) in
            [("day", "DAY", 1), ("week", "WEEK", 7), ("month", "MONTH", 31), ("year", "YEAR", 366)]
        {
            let (_, response) = server.post("/json", build_request("api", &format!("{key}=a")));
            let status = &response["statuses"][0];
            assert_eq!(status["currentLimit"]["unit"], unit, "{response}");
            assert!((1..=max_days * 86_400).contains(&parse_reset_seconds(status)), "{response}");
        }
    });
}

#[test]
fn concurrent_limit_is_not_enforced() {
    on_each_store_with(RULES, |server| assert_steps(server, "api", &[("stream=a", "200 -"); 2]));
}
