//! Identifying the client of a logged request, by the `identity` section of the rules.

use serde_json::json;

use super::formats::TRUSTED;
use super::{ONE_A_MINUTE, list_keys, replay_log};
use crate::harness::TestDirectory;

pub const BEHIND_BALANCER: &str = include_str!("../../fixtures/logs/nginx-main-behind-lb.log");

/// Formats a combined line, with `start` before the time and `end` after the user agent.
fn format_line(start: &str, end: &str) -> String {
    format!(r#"{start} [31/Jan/2030:12:00:00 +0000] "GET /a?k=1 HTTP/1.1" 200 1 "-" "curl" {end}"#)
}

#[test]
fn the_client_is_the_last_untrusted_hop() {
    for (start, end, expected) in [
        ("10.0.0.5 - -", r#""6.6.6.6, 192.0.2.1, 10.0.0.9""#, "192.0.2.1"),
        ("192.0.2.1 - -", r#""6.6.6.6""#, "192.0.2.1"),
        ("10.0.0.5 - -", r#""-""#, "10.0.0.5"),
        ("6.6.6.6, 192.0.2.1 10.0.0.5 - -", "", "192.0.2.1"),
        ("10.0.0.5 6.6.6.6,192.0.2.1 - -", "", "192.0.2.1"),
        ("192.0.2.1 6.6.6.6, 7.7.7.7 - -", "", "192.0.2.1"),
        ("10.0.0.5 192.0.2.1 - -", "", "192.0.2.1"),
        ("- 192.0.2.1 - -", "", "192.0.2.1"),
        ("192.0.2.1 - - -", "", "192.0.2.1"),
        ("6.6.6.6, 192.0.2.1, 10.0.0.9 - -", "", "192.0.2.1"),
        ("10.0.0.5:443 192.0.2.1 - -", "", "192.0.2.1"),
    ] {
        assert_eq!(list_keys(TRUSTED, "ip", &format_line(start, end), None), [expected], "{start}");
    }
}

#[test]
fn a_line_that_does_not_determine_the_client_is_reported() {
    let real_ip = format!("{TRUSTED}, ip_header: x-real-ip");
    for (identity, start, end, cause) in [
        (TRUSTED, "10.0.0.5 - -", "", "no x-forwarded-for field"),
        (TRUSTED, "10.0.0.5 - -", r#""192.0.2.1:8080""#, "no x-forwarded-for field"),
        (TRUSTED, "10.0.0.5 - -", r#""192.0.2.1" "other""#, "no x-forwarded-for field"),
        (&real_ip, "10.0.0.5 - -", r#""192.0.2.1""#, "no x-real-ip field"),
        ("", "192.0.2.1 10.0.0.5 - -", "", "the line has two addresses"),
        (TRUSTED, "192.0.2.1 192.0.2.2 - -", "", "the line has two addresses"),
    ] {
        for (by, expected_code) in [("ip", 2), ("key", 2), ("path", 0)] {
            let rules = format!(
                "identity: {{ {identity} }}\nrules: [{{ name: a, by: {by}, limit: 1/1m }}]"
            );
            let output = replay_log(&rules, &format_line(start, end), None);
            assert_eq!(output.code, expected_code, "{output:?}");
            assert_eq!(output.stderr.contains(cause), expected_code == 2, "{output:?}");
        }
    }
}

#[test]
fn counting_a_proxy_as_the_client_causes_a_warning() {
    let output = replay_log(ONE_A_MINUTE, BEHIND_BALANCER, None);
    assert!(output.stdout.starts_with("6 requests: 1 allowed"), "{output:?}");
    let hint = "if 10.0.0.5 is your proxy, add it to identity.trusted_proxies";
    assert!(output.stderr.contains(hint), "{output:?}");

    let rules = format!("identity: {{ {TRUSTED} }}\n{ONE_A_MINUTE}");
    let output = replay_log(&rules, &format_line("10.0.0.5 - -", r#""-""#), None);
    assert!(output.stderr.contains("the client is a trusted proxy"), "{output:?}");
}

#[test]
fn an_exempt_balancer_does_not_hide_a_stricter_limit() {
    for (identity, failure) in [(TRUSTED, "3 requests newly refused"), ("", "no request tested")] {
        let rules =
            format!("identity: {{ {identity} }}\nexempt: {{ ip: 10.0.0.0/8 }}\n{ONE_A_MINUTE}");
        let directory = TestDirectory::with_rules(&rules);
        directory.write("old.yaml", rules.replace("1/1m", "9/1m"));
        directory.write("log", BEHIND_BALANCER);
        let output = directory.run("replay --against old.yaml --max-newly-refused 0 log");
        assert!(output.code == 3 && output.stderr.contains(failure), "{output:?}");
    }
}

#[test]
fn each_compared_file_applies_its_own_trusted_proxies() {
    let directory =
        TestDirectory::with_rules(&format!("identity: {{ {TRUSTED} }}\n{ONE_A_MINUTE}"));
    directory.write("old.yaml", ONE_A_MINUTE);
    directory.write("log", format!("{BEHIND_BALANCER}{}\n", format_line("10.0.0.5 - -", "")));
    let report = &super::run_summary(&directory, "--against old.yaml log")["against"];
    let counts = ["newlyAllowed", "newlyRefused"].map(|key| &report[key]["requests"]);
    assert_eq!((counts, &report["untested"]), ([&json!(2), &json!(0)], &json!(1)));
}

#[test]
fn identity_sources_are_read_from_logged_headers() {
    let format_caddy_line = |headers| {
        let request = json!({ "remote_ip": "192.0.2.1", "uri": "/", "headers": headers });
        format!(
            "{}\n",
            json!({ "ts": 1896091200, "logger": "http.log.access", "request": request })
        )
    };
    let log =
        ["k1", "k1", "k2", "REDACTED"].map(|key| format_caddy_line(json!({ "X-Api-Key": [key] })));
    let rules = "identity: { key: header.x-api-key }\nrules: [{ name: a, by: key, limit: 1/1m }]";
    let output = replay_log(rules, &log.concat(), None);
    assert!(output.stdout.starts_with("3 requests: 2 allowed, 1 refused"), "{output:?}");
    assert!(output.stderr.contains("log:4: ") && output.stderr.contains("`key`"), "{output:?}");

    let output = replay_log(rules, &format_line("192.0.2.1 - -", ""), None);
    assert!(output.stderr.contains("so `key` is the address and the path"), "{output:?}");
}

#[test]
fn an_attribute_that_no_request_has_causes_a_warning() {
    let rules = format!("deny: [{{ header.x-bot: '*' }}, {{ query.k: 2 }}]\n{ONE_A_MINUTE}");
    let output = replay_log(&rules, &format_line("192.0.2.1 - -", ""), None);
    let warning = "warning: the rules read `header.x-bot`, which no logged request has\n";
    assert_eq!((output.code, &*output.stderr), (0, warning));
}
