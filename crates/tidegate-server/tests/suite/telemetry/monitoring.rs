//! `/metrics`, and the dashboard, alerts and autoscalers in `deploy/` that read it.

use serde_json::{Value, json};
use tidegate_testkit::{Redis, wait_until};

use crate::harness::{Server, TestDirectory, serve_rules};
use crate::services::{self, ROOT, read_repository_file};

const DASHBOARD: &str = "deploy/grafana/tidegate.json";
const ALERTS: &str = "deploy/prometheus/alerts.yaml";

fn get_metric(server: &Server, series: &str) -> f64 {
    let (_, metrics) = server.get("/metrics");
    let found = metrics.lines().find_map(|line| line.strip_prefix(series)?.strip_prefix(' '));
    found.unwrap_or_else(|| panic!("no {series} in\n{metrics}")).parse().unwrap()
}

/// Returns each metric that `text` references, with its constant `label="value"` matchers.
fn find_selectors(text: &str) -> impl Iterator<Item = (&str, Vec<&str>)> {
    text.match_indices("tidegate_").map(|(offset, _)| {
        let length = text[offset..]
            .find(|character: char| !character.is_ascii_lowercase() && character != '_')
            .unwrap();
        let (name, rest) = text[offset..].split_at(length);
        let labels =
            rest.strip_prefix('{').and_then(|rest| rest.split_once('}')).unwrap_or_default().0;
        let is_constant_label = |matcher: &&str| {
            ["outcome=\"", "state=\""].iter().any(|label| matcher.starts_with(label))
        };
        (name, labels.split(',').filter(is_constant_label).collect())
    })
}

#[test]
fn every_referenced_metric_is_served_from_start_up() {
    let redis = Redis::start();
    let rules = "[{ name: a }, { name: b, shadow: true }]";
    let directory =
        TestDirectory::with_rules(&format!("defaults: {{ by: ip, limit: 1/1s }}\nrules: {rules}"));
    let (_, served) = directory.serve_with(&format!("--store {}", redis.url())).get("/metrics");
    let series = Vec::from_iter(served.lines().filter(|line| !line.starts_with('#')));
    let name_of = |line: &str| line.split(['{', ' ']).next().unwrap().to_owned();
    for path in [
        DASHBOARD,
        ALERTS,
        "deploy/kubernetes/prometheus-adapter/autoscaler.yaml",
        "deploy/kubernetes/keda/autoscaler.yaml",
        "deploy/kubernetes/prometheus-adapter/adapter-rule.yaml",
    ] {
        let text = read_repository_file(path).replace("\\\"", "\"");
        assert_ne!(find_selectors(&text).count(), 0, "{path}");
        for (name, labels) in find_selectors(&text) {
            let matches_selector = |line: &&str| {
                name_of(line) == name && labels.iter().all(|label| line.contains(label))
            };
            assert!(
                series.iter().any(matches_selector),
                "{path} reads {name} {labels:?}, not in\n{served}"
            );
        }
    }
    let documentation = read_repository_file("docs/telemetry.md");
    for name in series.into_iter().map(name_of) {
        let family = ["_bucket", "_sum", "_count"]
            .iter()
            .fold(&*name, |family, end| family.trim_end_matches(end));
        assert!(documentation.contains(family), "the documentation lacks {name}");
    }
}

#[test]
fn alerts_are_valid_and_pass_their_promtool_tests() {
    let directory = TestDirectory::new();
    let promtool = |verb, path| {
        services::run(
            services::command("promtool", verb, &directory).arg(format!("{ROOT}/{path}")),
        );
    };
    promtool("check rules", ALERTS);
    promtool("test rules", "crates/tidegate-server/tests/fixtures/alerts-test.yaml");
}

#[test]
fn dashboard_queries_are_valid_promql() {
    let dashboard: Value = serde_json::from_str(&read_repository_file(DASHBOARD)).unwrap();
    let panels = dashboard["panels"].as_array().unwrap();
    let targets = panels.iter().flat_map(|panel| panel["targets"].as_array().unwrap());
    let rules = targets.enumerate().map(|(number, target)| {
        let query = target["expr"].as_str().unwrap().replace("$__rate_interval", "1m");
        json!({ "record": format!("query_{number}"), "expr": query })
    });
    let directory = TestDirectory::new();
    let group = json!({ "name": "dashboard", "rules": Value::from_iter(rules) });
    directory.write("queries.json", json!({ "groups": [group] }).to_string());
    services::run(&mut services::command("promtool", "check rules queries.json", &directory));
}

#[test]
fn latency_includes_the_store_and_excludes_leaky_bucket_delays() {
    let redis = Redis::start();
    let (server, _directory) = serve_rules(&format!(
        "store: {{ url: '{}', timeout: 300ms }}
rules: [{{ name: queue, by: global, limit: 1/3s burst 5, algorithm: leaky-bucket, engine: local, match: {{ method: GET }} }},
  {{ name: shared, by: global, limit: 9/1h, match: by-name }}]",
        redis.url()
    ));
    for _ in 0..2 {
        let auth =
            server.request(reqwest::Method::GET, "/auth").header("x-forwarded-method", "GET");
        assert_eq!(auth.header("x-forwarded-uri", "/").send().unwrap().status(), 200);
    }
    let count_within = |bound| {
        get_metric(&server, &format!("tidegate_decision_duration_seconds_bucket{{le=\"{bound}\"}}"))
    };
    assert_eq!(count_within("1.0"), 2.0);

    wait_until(|| server.get_health()["status"] == "ok");
    let fast_count = count_within("0.1");
    redis.hang();
    assert_eq!(server.check(json!({ "rule": "shared" }))["degraded"], true);
    assert_eq!((count_within("0.1"), count_within("+Inf")), (fast_count, 3.0));
    assert!(get_metric(&server, "tidegate_decision_duration_seconds_sum") > 0.1);
    wait_until(|| get_metric(&server, "tidegate_decisions_per_second") > 0.0);
}

#[test]
fn open_leases_gauge_counts_a_lease_while_its_key_is_active() {
    let redis = Redis::start();
    let directory = TestDirectory::with_rules(
        "rules: [{ name: a, by: global, limit: 1000000/1h, engine: leased }]",
    );
    let server = directory.serve_with(&format!("--store {}", redis.url()));
    let open = || get_metric(&server, "tidegate_open_leases");
    assert_eq!(open(), 0.0);
    wait_until(|| {
        server.post("/check/batch", json!({ "checks": vec![json!({}); 20] }));
        open() == 1.0
    });
    wait_until(|| open() == 0.0);
}
