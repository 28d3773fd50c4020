//! `--suggest`.

use std::io::Write;
use std::process::Stdio;

use serde_json::{Value, json};

use super::{ONE_A_MINUTE, format_access_line, format_json_line, run_summary};
use crate::harness::TestDirectory;

/// Builds a log in which the address that ends in n sends n simultaneous requests, for n up to 100.
fn build_hundred_client_log() -> String {
    (1..=100).map(|n| format_json_line(n, 0, json!({ "ip": format!("192.0.2.{n}") }))).collect()
}

fn list_suggested_limits(report: &Value) -> Vec<&str> {
    let limits = report["suggested"]["limits"].as_array().unwrap();
    limits.iter().map(|suggestion| suggestion["limit"].as_str().unwrap()).collect()
}

#[test]
fn suggested_limit_covers_the_percentile_and_reports_its_refusals() {
    let directory = TestDirectory::with_rules(ONE_A_MINUTE);
    directory.write("log", build_hundred_client_log());
    let suggested = &run_summary(&directory, "--suggest=77 log")["suggested"];
    assert_eq!(
        suggested["limits"],
        json!([{
            "rule": "each", "plan": null, "period": "1m", "limit": "80/1m",
            "keys": 100, "sampled": false, "p50": 50, "p90": 90, "p99": 99, "max": 100,
        }])
    );
    // 1 + 2 + … + 20
    assert_eq!([&suggested["refused"], &suggested["rules"][0]["refusedKeys"]], [210, 20]);
    for (option, limit) in [("", "100/1m"), ("=7", "7/1m"), ("=p50", "50/1m"), ("=50.1%", "60/1m")]
    {
        assert_eq!(
            list_suggested_limits(&run_summary(&directory, &format!("--suggest{option} log"))),
            [limit]
        );
    }
    for invalid in ["0.99", "101", "most"] {
        assert!(
            directory
                .run_expecting_error(&format!("replay --suggest={invalid} log"))
                .contains("from 1 to 100")
        );
    }
    assert!(
        directory.run_expecting_error("replay --suggest 99.9 log").contains("write --suggest=99.9")
    );
}

#[test]
fn percentile_100_refuses_nothing() {
    // Seconds after 08:00 on 15 January.
    let (march, day) = (44 * 86_400 + 16 * 3_600, 86_400);
    for (keys, bursts, peak) in [
        ("limit: 5/1h, algorithm: sliding-window-log", [50, 3_610], 20),
        ("limit: 5/1h, algorithm: sliding-window-log", [50, 3_650], 10),
        // A sixth of the first burst still counts.
        ("limit: 5/1m, algorithm: sliding-window-counter", [0, 110], 12),
        ("limit: 5/month", [march, march + 31 * day - 1], 20),
        // The day on which the clocks go back has 25 hours.
        (
            "limit: 5/day, timezone: Europe/London",
            [march + 244 * day - 3_600, march + 245 * day - 1],
            20,
        ),
    ] {
        let directory =
            TestDirectory::with_rules(&format!("rules: [{{ name: a, by: global, {keys} }}]"));
        directory
            .write("log", bursts.map(|second| format_json_line(10, second, json!({}))).concat());
        let suggested = &run_summary(&directory, "--suggest=100 log")["suggested"];
        assert_eq!([&suggested["limits"][0]["max"], &suggested["refused"]], [peak, 0], "{keys}");
    }

    // A successful request is refunded, but needs capacity first.
    let directory =
        TestDirectory::with_rules("rules: [{ name: a, by: global, limit: 1/1h, charge_on: 401 }]");
    let success = format_access_line("192.0.2.1", "10:00:00");
    directory.write("log", success.replace(" 200 ", " 401 ").repeat(2) + &success.repeat(5));
    let report = run_summary(&directory, "--suggest=100 log");
    assert_eq!(
        (list_suggested_limits(&report), &report["suggested"]["refused"]),
        (vec!["3/1h"], &json!(0))
    );
}

#[test]
fn each_plan_and_period_is_measured_by_what_it_would_be_charged() {
    let directory = TestDirectory::with_rules(
        "exempt: [{ user: probe }]
defaults: { by: user }
rules:
  - name: api
    match: { path: /api }
    limit: [1/10s, 1/1m, 1/month, 2 concurrent]
    plans: { pro: 1/1m burst 1, idle: 7/1m, staff: unlimited, closed: 0/1m }
  - { name: tokens, match: { path: /llm }, cost: tokens, limit: 1/1m, algorithm: leaky-bucket }
  - { name: login, match: { path: /login }, charge_on: 401, limit: 1/1m }",
    );
    let api = |count, second, user, plan| {
        format_json_line(count, second, json!({ "path": "/api", "user": user, "plan": plan }))
    };
    let login = |count, status| {
        let line = format_json_line(count, 200, json!({ "path": "/login", "user": "ann" }));
        line.replacen('{', &format!("{{\"status\":{status},"), 1)
    };
    let log = [
        // These requests cross a minute boundary, and the last is just outside that window.
        api(2, 50, "ann", ""),
        api(3, 70, "ann", ""),
        api(1, 110, "ann", ""),
        api(9, 120, "bob", "pro"),
        api(50, 120, "probe", ""),
        api(50, 120, "cy", "staff"),
        api(1, 120, "dee", "closed"),
        format_json_line(2, 130, json!({ "path": "/llm", "user": "ann", "tokens": "700" })),
        login(20, 200),
        login(2, 401),
    ];
    directory.write("log", log.concat());
    let report = run_summary(&directory, "--suggest log");
    assert_eq!(
        list_suggested_limits(&report),
        ["3/10s", "5/1m", "6/month", "9/1m", "1500/1m burst 1500", "2/1m"]
    );
    assert_eq!(report["suggested"]["refused"], 1);

    // The output is a rules file that produces the predicted results.
    directory
        .write("new.yaml", directory.run("replay --suggest --against tidegate.yaml log").stdout);
    assert_eq!(run_summary(&directory, "-c new.yaml log")["rules"], report["suggested"]["rules"]);
    let yaml = report["suggested"]["yaml"].as_str().unwrap();
    assert!(
        ["2 concurrent", "7/1m", "unlimited", "0/1m"].iter().all(|limit| yaml.contains(limit)),
        "{yaml}"
    );
}

#[test]
fn default_suggestion_counts_by_address_and_reads_a_pipe() {
    let directory = TestDirectory::new();
    let mut command = directory.command("replay --suggest=50 -");
    let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    let log = format_access_line("192.0.2.1", "10:00:00").repeat(3)
        + &format_access_line("192.0.2.2", "10:00:00").repeat(5);
    child.stdin.take().unwrap().write_all(log.as_bytes()).unwrap();
    let out = String::from_utf8(child.wait_with_output().unwrap().stdout).unwrap();
    assert!(out.contains("# per-address (3/10s, 3/1m, 3/1h): refuses 2 of 8"), "{out}");
    directory.write("new.yaml", out);
    assert_eq!(directory.run("validate new.yaml").code, 0);

    directory.write("keys", format_json_line(1, 0, json!({ "key": "a" })));
    assert!(directory.run_expecting_error("replay --suggest keys").contains("nothing to suggest"));
}

#[test]
fn suggested_rules_contain_no_secret_or_injected_key() {
    let directory = TestDirectory::with_rules(
        "identity: { jwt: { secret: a-secret-of-thirty-two-bytes-or-so } }
rules: [{ name: each, by: user, except: { header.x-api-key: hunter2 }, limit: 1/1m }]",
    );
    let user = "x\nenabled: false\u{85}enabled: false\u{2028}enabled: false\u{ffff}";
    let log = format_json_line(9, 0, json!({ "user": user }))
        + &format_json_line(1, 0, json!({ "user": "ann" }));
    directory.write("log", log);
    let out = directory.run("replay --suggest=50 log").stdout;
    assert!(!out.contains("hunter2") && !out.contains("thirty-two"), "{out}");
    directory.write("new.yaml", out);
    assert_eq!(run_summary(&directory, "-c new.yaml log")["refused"], 8);
}
