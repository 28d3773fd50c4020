//! `tidegate replay`.

pub mod against;
mod html;
mod suggest;

use std::io::Write;

use flate2::write::GzEncoder;
use serde_json::{Value, json};

use crate::harness::TestDirectory;

pub const ONE_A_MINUTE: &str = "rules: [{ name: each, by: ip, limit: 1/1m }]";

pub fn format_access_line(ip: &str, time: &str) -> String {
    format!("{ip} - - [17/May/2030:{time} +0000] \"GET / HTTP/1.1\" 200 5\n")
}

/// Formats a JSON line for `count` requests, `second` seconds after the start of an hour.
pub fn format_json_line(count: u64, second: u64, attributes: Value) -> String {
    let time = (1_800_000_000 + second) * 1_000;
    format!("{}\n", json!({ "time": time, "count": count, "attributes": attributes }))
}

fn run_summary(directory: &TestDirectory, logs: &str) -> Value {
    let output = directory.run(&format!("replay --json {logs}"));
    serde_json::from_str(&output.stdout).unwrap_or_else(|_| panic!("{output:?}"))
}

fn run_decisions(directory: &TestDirectory, logs: &str) -> Vec<Value> {
    let output = directory.run(&format!("replay --decisions {logs}"));
    output.stdout.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

/// The expected decisions come from a model that computes with exact fractions.
#[test]
fn recorded_cases_match_the_exact_model() {
    let directory = TestDirectory::with_rules(include_str!("../../fixtures/cases/rules.yaml"));
    directory.write("requests", include_str!("../../fixtures/cases/requests.jsonl"));
    let actual = run_decisions(&directory, "requests");
    let expected = include_str!("../../fixtures/cases/expected.jsonl");
    assert_eq!(actual.len(), expected.lines().count());
    for (index, (actual, expected)) in actual.iter().zip(expected.lines()).enumerate() {
        let expected: Value = serde_json::from_str(expected).unwrap();
        for field in ["allowed", "remaining", "reason", "retryAfterMs", "delayMs"] {
            assert_eq!(actual[field], expected[field], "{field} of line {}", index + 1);
        }
    }
}

#[test]
fn summary_lists_refusals_and_top_keys_for_each_rule() {
    let directory = TestDirectory::with_rules(
        "deny: [{ ip: 192.0.2.9 }]\ndefaults: { by: ip, limit: 1/1m }
rules: [{ name: each }, { name: trial, by: global, shadow: true }, { name: idle, match: by-name }]",
    );
    directory.write(
        "log",
        [1, 2, 2, 2, 1, 9]
            .map(|host| format_access_line(&format!("192.0.2.{host}"), "10:00:00"))
            .concat(),
    );
    let expected = "\
6 requests: 2 allowed, 4 refused (66.7%)

deny: refuses 1 request

each (1/1m): refuses 3 of 5 (60.0%)
          2  192.0.2.2
          1  192.0.2.1

trial (1/1m): would refuse 4 of 5 (80.0%)
          4  (everyone)

Unused rules: idle
";
    let output = directory.run("replay log");
    assert_eq!((&*output.stdout, &*output.stderr), (expected, ""));
    let summary = run_summary(&directory, "log");
    assert_eq!(
        ["requests", "allowed", "refused", "skipped"].map(|field| summary[field].clone()),
        [6, 2, 4, 0]
    );
    assert_eq!(summary["rules"][0]["mostRefused"][0], json!({ "key": "192.0.2.2", "refused": 2 }));
}

#[test]
fn late_lines_and_multiple_logs_are_sorted_by_time() {
    let directory = TestDirectory::with_rules(ONE_A_MINUTE);
    let log = |times: &[&str]| {
        times.iter().map(|time| format_access_line("192.0.2.1", time)).collect::<String>()
    };
    directory.write("newer", log(&["10:05:00", "10:00:00", "10:05:20"]));
    directory.write("older", log(&["09:59:50", "10:05:10"]));
    let waits: Value = run_decisions(&directory, "newer older")
        .iter()
        .map(|decision| decision["retryAfterMs"].clone())
        .collect();
    assert_eq!(waits, json!([null, 50_000, null, 50_000, 40_000]));

    // One wrong date does not affect other lines, and a line outside the reordering window is
    // reported.
    directory.write(
        "wrong",
        log(&["10:02:00", "23:00:00", "10:00:00", "10:20:00", "10:21:00", "09:00:00"]),
    );
    let output = directory.run("replay wrong");
    assert!(
        output.stdout.starts_with("5 requests: 5 allowed")
            && output.stderr.contains("wrong:6: the line is more than five"),
        "{output:?}"
    );
}

#[test]
fn log_encodings_and_formats_yield_the_same_decisions() {
    let directory = TestDirectory::with_rules(ONE_A_MINUTE);
    let clean =
        format_access_line("192.0.2.1", "10:00:00") + &format_access_line("192.0.2.1", "10:00:45");
    let gzip = |text: &str| {
        let mut encoder = GzEncoder::new(Vec::new(), Default::default());
        encoder.write_all(text.as_bytes()).unwrap();
        encoder.finish().unwrap()
    };
    let json = r#"{"time":"2030-05-17T12:00:00+02:00","attributes":{"ip":"192.0.2.1"}}
        {"attributes":{"ip":"192.0.2.1"},"time":1905242445000}"#;
    let logs: [Vec<u8>; 9] = [
        format!("\u{feff}{}", clean.replace('\n', "\r\n\r\n")).into(),
        clean.trim_end().trim_end_matches(" HTTP/1.1\" 200 5").into(),
        clean.replace("10:00:45 +0000", "05:30:45 -0430").replace("May", "MAY").into(),
        clean.replace("192.0.2.1", "example.org:443 192.0.2.1").into(),
        clean.replace("- -", r#"- a [b] \"c"#).into(),
        clean.bytes().map(|byte| if byte == b'E' { 0xe9 } else { byte }).collect(),
        clean.split_inclusive('\n').flat_map(gzip).collect(),
        clean.replace("- -", r#"- """#).into(),
        json.into(),
    ];
    for log in logs {
        directory.write("log", &log);
        let waits: Value = run_decisions(&directory, "log")
            .iter()
            .map(|decision| decision["retryAfterMs"].clone())
            .collect();
        assert_eq!(waits, json!([null, 15_000]), "{}", log.escape_ascii());
    }
    directory.write("cut.gz", &gzip(&clean)[..30]);
    assert!(directory.run_expecting_error("replay cut.gz").contains("cannot read cut.gz"));
}

#[test]
fn access_log_attributes_are_extracted_and_secrets_are_redacted() {
    let directory = TestDirectory::with_rules(
        r#"rules:
  - name: all
    match: { header.user-agent: 'a \"b\" c', header.referer: 'https://*', query.q: a b }
    by: [method, path, user, key, query.token]
    limit: 0/1m"#,
    );
    let request = "\"POST /x/../\\x1b[2J?q=a+b&token=abc HTTP/1.1\"";
    directory.write("log", format!(r#"::1 - pat [17/May/2030:10:00:00 +0000] {request} 200 5 "https://a.example" "a \"b\" c""#));
    let subject = r"POST, /\u{1b}[2J, pat, ::1/x/../\x1b[2J, sha256:ba7816bf8f01cfea";
    let output = directory.run("replay log");
    assert!(output.stdout.contains(subject), "{output:?}");
}

#[test]
fn apache_and_nginx_escapes_decode_to_the_same_path() {
    let directory = TestDirectory::with_rules("rules: [{ name: a, by: path, limit: 1/1m }]");
    let format_line =
        |path| format!("::1 - - [17/May/2030:10:00:00 +0000] \"GET {path} HTTP/1.1\"\n");
    directory.write("log", [r#"/\"\\x41"#, r"/\x22\x5Cx41"].map(format_line).concat());
    let output = directory.run("replay log");
    assert!(output.stdout.starts_with("2 requests: 1 allowed, 1 refused"), "{output:?}");
}

#[test]
fn unreadable_lines_are_counted_and_reported() {
    let directory = TestDirectory::with_rules(ONE_A_MINUTE);
    let good = format_access_line("192.0.2.1", "10:00:00");
    let lines = [
        "junk\n".to_owned(),
        good.replace("May", "Mai"),
        good.replace("GET / HTTP/1.1", "-"),
        good.replace("192.0.2.1", "host.example"),
        good.replace("2030", "1969"),
        "x".repeat(2 << 20) + "\n",
        "{\"key\":\"a\"}\n".into(),
        good,
        "junk\n".into(),
        "{\"time\":1905242445}\n".into(),
        format_access_line("192.0.2.1", "10:00:00").replace('\n', "\r").repeat(2) + "\n",
        format_access_line("192.0.2.1, 10.0.0.1", "10:00:00"),
    ];
    directory.write("log", lines.concat());
    assert_eq!(run_summary(&directory, "log")["skipped"], 11);
    let output = directory.run("replay log");
    for expected in [
        ":1, 9: the line is neither",
        ":2: the time",
        ":3: the line has no request",
        ":4, 12: the attribute `ip`",
        ":5: the time",
        ":6: the line is longer",
        ":7: `time`",
        ":10: `time` looks like epoch seconds",
        ":11: the lines end in CR",
    ] {
        assert!(
            output.code == 0 && output.stderr.contains(&format!("log{expected}")),
            "{expected}: {output:?}"
        );
    }

    directory.write("empty", "");
    directory.write("prose", "no log here\n");
    for logs in ["empty", "prose", "log prose"] {
        assert!(
            directory
                .run_expecting_error(&format!("replay {logs}"))
                .contains("has no line of an access log")
        );
    }
    assert!(directory.run_expecting_error("replay absent").contains("cannot read absent"));
    directory.write("tidegate.yaml", ONE_A_MINUTE.replace("ip", "tenant"));
    assert!(directory.run_expecting_error("replay log").contains("the attribute `tenant`"));
}
