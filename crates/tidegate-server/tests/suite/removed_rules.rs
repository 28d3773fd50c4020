//! The statistics of a rule are dropped when the rule is removed.

use reqwest::Method;
use serde_json::json;
use tidegate_testkit::wait_until;

use crate::harness::TestDirectory;

#[test]
fn metrics_and_dashboard_drop_the_names_of_removed_rules() {
    let directory = TestDirectory::new();
    let write_rules = |name: &str| {
        let native = format!("[{{ name: {name}-native }}, {{ name: unchanged }}]");
        let rules = format!("defaults: {{ by: key, limit: 99/1h }}\nrules: {native}");
        directory.write("tidegate.yaml", rules);
        let limit = format!("{{ name: {name}-envoy, unit: year, requests_per_unit: 99 }}");
        let descriptors = format!("[{{ key: user, rate_limit: {limit} }}]");
        directory.write("shop.yaml", format!("domain: shop\ndescriptors: {descriptors}"));
    };
    write_rules("old");
    let server = directory.serve_with("--envoy-configs shop.yaml --envoy-listen 127.0.0.1:0");
    // Only the table is read, because a usage loss warning above it names a replaced rule.
    let get_rule_table = || {
        let request = server.request(Method::GET, "/dashboard/live");
        let response = request.bearer_auth(directory.read_admin_token()).send().unwrap();
        response.text().unwrap().split_once("By rule").unwrap().1.to_owned()
    };
    let shows_only = |expected: &[&str]| {
        let names = ["old-native", "old-envoy", "unchanged", "envoy:override"];
        [server.get("/metrics").1, get_rule_table()]
            .iter()
            .all(|text| names.iter().all(|name| text.contains(name) == expected.contains(name)))
    };

    server.check(json!({ "key": "alice" }));
    let descriptors = json!([
        { "entries": [{ "key": "user", "value": "alice" }] },
        { "entries": [{ "key": "team" }], "limit": { "requestsPerUnit": 9, "unit": "DAY" } },
    ]);
    let request = json!({ "domain": "shop", "descriptors": descriptors });
    assert_eq!(server.post("/json", request).0, 200);
    wait_until(|| shows_only(&["old-native", "old-envoy", "unchanged", "envoy:override"]));

    write_rules("new");
    wait_until(|| shows_only(&["unchanged", "envoy:override"]));
}
