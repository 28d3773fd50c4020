//! A real Envoy with envoyproxy/ratelimit configuration files, and the equivalent Istio settings.

use reqwest::Method;
use serde_json::{Value, json};
use tidegate_testkit::wait_until;

use super::deployment::Deployment;
use super::get_header;
use super::proxy::{ProxyKind, read_deploy_file};
use crate::envoy::for_every_store_url;
use crate::harness::TestDirectory;

/// A descriptor to insert before the one in `deploy/`. It has no entries unless the header is sent.
const BY_TEAM: &str = "rate_limits:
                        - actions:
                            - request_headers: { header_name: x-team, descriptor_key: team, skip_if_absent: true }";

const FILE: &str = "
domain: site
descriptors:
  - { key: team, rate_limit: { name: teams, unit: year, requests_per_unit: 2 } }
  - key: remote_address
    descriptors:
      - key: method
        descriptors:
          - key: host
            descriptors:
              - { key: path, value: /export/*, share_threshold: true, rate_limit: { unit: year, requests_per_unit: 3 } }";

#[test]
fn envoy_enforces_configuration_files_and_reads_each_status() {
    let files = TestDirectory::new();
    files.write("site.yaml", FILE);
    let rules = format!("server: {{ envoy: {{ configs: {:?} }} }}", files.path("site.yaml"));
    let own_headers =
        "domain: site\n                      enable_x_ratelimit_headers: DRAFT_VERSION_03";
    let edits = [("rate_limits:", BY_TEAM), ("domain: site", own_headers)];
    let deployment = Deployment::start_with_edits(ProxyKind::Envoy, &rules, &edits);
    let team = [("x-team", "red")];
    for (path, headers, status, limit, remaining) in [
        ("/export/a", &team[..], 200, r#"2, 2;w=31536000;name="teams", 3;w=31536000"#, "1"),
        ("/export/b", &[], 200, "3, 3;w=31536000", "1"),
        ("/", &team, 200, r#"2, 2;w=31536000;name="teams""#, "0"),
        ("/export/c", &team, 429, r#"2, 2;w=31536000;name="teams", 3;w=31536000"#, "0"),
        ("/export/d", &[], 200, "3, 3;w=31536000", "0"),
        ("/export/e", &[], 429, "3, 3;w=31536000", "0"),
    ] {
        let response = deployment.get(path, headers);
        assert_eq!(response.status(), status, "{path}");
        assert_eq!(get_header(&response, "x-ratelimit-limit"), Some(limit), "{path}");
        assert_eq!(get_header(&response, "x-ratelimit-remaining"), Some(remaining), "{path}");
    }
}

/// Starts Envoy with `rate_limits` instead of those in `deploy/`.
fn start_with_rate_limits(rules: &str, rate_limits: &Value) -> Deployment {
    let deployed_config = read_deploy_file("envoy.yaml");
    let [start, end] =
        ["rate_limits:", "rate_limit_service:"].map(|key| deployed_config.find(key).unwrap());
    let replacement = format!("rate_limits: {rate_limits}");
    Deployment::start_with_edits(
        ProxyKind::Envoy,
        rules,
        &[(deployed_config[start..end].trim_end(), &replacement)],
    )
}

/// The pattern of AI gateways: a cost of 0 before each call, and the real cost after its response.
#[test]
fn a_budget_that_is_charged_after_the_response_refuses() {
    let files = TestDirectory::new();
    let limit = "{ key: team, rate_limit: { unit: year, requests_per_unit: 1000 } }";
    files.write("site.yaml", format!("domain: site\ndescriptors: [{limit}]"));
    let with_files = format!("server: {{ envoy: {{ configs: {:?} }} }}", files.path("site.yaml"));
    let with_rules = "rules: [{ name: tokens, by: team, limit: 1000/52w }]";

    let actions =
        json!([{ "request_headers": { "header_name": "x-team", "descriptor_key": "team" } }]);
    let rate_limits = json!([
        { "actions": actions, "hits_addend": { "number": 0 } },
        { "actions": actions, "hits_addend": { "format": "%RESP(content-length)%" }, "apply_on_stream_done": true },
    ]);
    // The backend echoes the body after a prefix, so each response costs 600.
    let body = "x".repeat(600 - "served ".len());
    let peek = json!({ "domain": "site", "quotaMode": "CHECK",
        "descriptors": [{ "entries": [{ "key": "team", "value": "red" }] }] });

    for_every_store_url(|store_url| {
        for rules in [&with_files, with_rules] {
            let rules = format!("store: {{ url: '{store_url}', timeout: 10s }}\n{rules}");
            let deployment = start_with_rate_limits(&rules, &rate_limits);
            let call = || {
                let request = deployment.request(2, Method::POST, "/").header("x-team", "red");
                request.body(body.clone()).send().unwrap().status()
            };
            for expected_remaining in [400, 0] {
                assert_eq!(call(), 200, "{rules}");
                wait_until(|| {
                    let (_, response) = deployment.tidegate.post("/json", &peek);
                    response["statuses"][0]["limitRemaining"].as_u64().unwrap_or(0)
                        == expected_remaining
                });
            }
            for _ in 0..20 {
                assert_eq!(call(), 429, "{rules}");
            }
        }
    });
}

#[test]
fn envoy_describes_a_period_of_several_units() {
    let rules = "response: { headers: [] }\nrules: [{ name: api, by: ip, limit: 5/10m }]";
    let own_headers =
        "domain: site\n                      enable_x_ratelimit_headers: DRAFT_VERSION_03";
    let deployment =
        Deployment::start_with_edits(ProxyKind::Envoy, rules, &[("domain: site", own_headers)]);
    assert_eq!(
        get_header(&deployment.get("/", &[]), "x-ratelimit-limit"),
        Some(r#"5, 5;w=600;name="api""#)
    );
}

#[test]
fn envoy_sends_costs_and_refunds() {
    let by_header = |name: &str, is_negative: bool| {
        let action = json!({ "request_headers": { "header_name": name, "descriptor_key": name } });
        let cost = json!({ "format": format!("%REQ({name})%"), "is_negative_hits": is_negative });
        json!({ "actions": [action], "hits_addend": cost })
    };
    let limits = json!([by_header("x-spend", false), by_header("x-refund", true)]);
    let rules = "server: { envoy: { refused_costs: drop } }
rules: [{ name: budget, by: global, limit: 10/52w }]";
    let deployment = start_with_rate_limits(rules, &limits);
    for (name, amount, status) in [
        ("x-spend", "7", 200),
        ("x-spend", "4", 429),
        ("x-refund", "2", 200),
        ("x-spend", "5", 200),
        ("x-spend", "0", 200),
        ("x-spend", "1", 429),
    ] {
        assert_eq!(deployment.get_status("/", &[(name, amount)]), status, "{name}: {amount}");
    }
}

#[test]
fn istio_filter_matches_the_tested_envoy_filter() {
    let [envoy, istio] = ["envoy.yaml", "istio.yaml"]
        .map(|name| serde_saphyr::from_str::<Value>(&read_deploy_file(name)).unwrap());
    let listener = &envoy["static_resources"]["listeners"][0]["filter_chains"][0]["filters"][0];
    let expected = &listener["typed_config"]["http_filters"][0];
    let mut filter = istio["spec"]["configPatches"][0]["patch"]["value"].clone();
    let cluster = "/typed_config/rate_limit_service/grpc_service/envoy_grpc";
    *filter.pointer_mut(cluster).unwrap() = expected.pointer(cluster).unwrap().clone();
    assert_eq!(&filter, expected);
}
