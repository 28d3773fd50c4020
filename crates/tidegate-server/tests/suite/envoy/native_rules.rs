//! A domain without a configuration file is checked against Tidegate's native rules.

use serde_json::json;

use super::{assert_steps, build_request, send_request, serve_shop};
use crate::admin::AdminClient;
use crate::harness::assert_bad_request;

const RULES: &str = "
exempt: [{ user: monitor }]
deny: [{ user: mallory }]
rules:
  - { name: api, match: { domain: api }, by: user, limit: [3/52w, 50/365d], plans: { pro: 9/52w } }
  - { name: trial, match: { domain: api }, by: user, limit: 1/52w, shadow: true }
  - { name: edge, match: { domain: edge }, by: ip, limit: 2/52w, algorithm: sliding-window-log }";

#[test]
fn entries_are_attributes_and_counters_are_shared_with_other_entry_points() {
    let (server, _directory) = serve_shop(RULES);
    assert_eq!(
        server.check(json!({ "rule": "api", "attributes": { "user": "ann" } }))["remaining"],
        2
    );
    let steps = [
        ("user=ann", "200 1/3"),
        ("user=ann,domain=edge user=bob,plan=pro", "200 0/3 8/9"),
        ("user=bob,plan=pro user=ann", "429 8/9 !0/3"),
        ("user=monitor", "200 -"),
        ("user=mallory", "429 !-"),
    ];
    assert_steps(&server, "api", &steps);
    let steps = [
        ("remote_address=2001:db8::1", "200 1/2"),
        ("ip=2001:db8::2,remote_address=192.0.2.1", "200 0/2"),
        ("remote_address=192.0.2.1,ip=2001:db8::3", "429 !0/2"),
    ];
    assert_steps(&server, "edge", &steps);
    assert_steps(&server, "shop", &[("user=mallory", "200 1/2")]);
    assert_steps(&server, "other", &[("user=ann", "200 -")]);
}

#[test]
fn costs_refunds_and_overrides_apply_to_native_rules() {
    let (server, _directory) = serve_shop(RULES);
    let mut request = build_request("api", "user=ann");
    request["hitsAddend"] = 3.into();
    assert_eq!(send_request(&server, &request), "200 0/3");
    let (_, response) = server.post("/json", super::build_request("api", "user=ann"));
    // This is the refill time of one token, not of the entire bucket.
    let status = &response["statuses"][0];
    assert!(status["durationUntilReset"].as_str().unwrap().starts_with("10483"), "{status}");
    assert_eq!(
        status["currentLimit"],
        json!({ "name": "api", "requestsPerUnit": 3, "unit": "WEEK", "unitMultiplier": 52 })
    );

    request["descriptors"][0] = json!({ "entries": [{ "key": "user", "value": "ann" }], "hitsAddend": 2, "isNegativeHits": true });
    assert_eq!(send_request(&server, &request), "200 2/3");
    request["descriptors"][0]["isNegativeHits"] = false.into();
    request["descriptors"][0]["limit"] = json!({ "requestsPerUnit": 7, "unit": "YEAR" });
    assert_eq!(send_request(&server, &request), "200 5/7");
}

#[test]
fn invalid_descriptor_is_identified_by_its_index() {
    let (server, _directory) = serve_shop(RULES);
    for (descriptors, cause) in [
        ("user=ann plan=pro", "descriptors[1]: rule `api` counts by the attribute `user`"),
        ("user=ann,ip=nowhere", "descriptors[0]: the attribute `ip`"),
        (&format!("user={}", "a".repeat(8_193)), "`user` may be at most 8 KiB"),
    ] {
        assert_bad_request(server.post("/json", build_request("api", descriptors)), cause);
    }
    assert_steps(&server, "api", &[("user=ann", "200 2/3")]);
}

#[test]
fn built_in_rules_do_not_apply_when_envoy_files_are_configured() {
    let (with_files, _directory) = serve_shop("");
    assert_steps(&with_files, "other", &[("key=/login user=ann", "200 - -")]);
    let directory = crate::harness::TestDirectory::new();
    assert_steps(&directory.serve(), "other", &[("key=/login", "200 4/5")]);
}

#[test]
fn enabled_false_disables_envoy_files() {
    let (server, _directory) = serve_shop("enabled: false");
    assert_steps(&server, "shop", &[("user=blocked", "200 -")]);
}

#[test]
fn rules_from_the_admin_api_apply_and_built_in_ones_still_do_not() {
    let (server, directory) = serve_shop("");
    let rule = "{ match: { domain: api }, by: user, limit: 1/52w }";
    assert_eq!(AdminClient::new(&directory, &server).call("PUT /admin/rules/api", rule).0, 200);
    assert_steps(&server, "api", &[("user=ann", "200 0/1"), ("user=ann", "429 !0/1")]);
    assert_steps(&server, "other", &[("user=ann", "200 -")]);
}

#[test]
fn query_attributes_come_from_the_path() {
    let rules =
        "deny: [{ query.debug: 'on' }]\nrules: [{ name: api, by: query.apiKey, limit: 2/52w }]";
    let (server, _directory) = serve_shop(rules);
    let steps = [
        ("path=/a?apiKey=k1", "200 1/2"),
        ("path=/b?page=2&apiKey=k%31", "200 0/2"),
        ("path=/a?apiKey=k1,query.apiKey=k2", "200 1/2"),
        ("path=/a?apiKey=k3&debug=on", "429 !-"),
    ];
    assert_steps(&server, "api", &steps);
}
