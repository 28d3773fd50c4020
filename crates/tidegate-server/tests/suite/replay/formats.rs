//! The built-in log formats, and their wrappers.

use std::fs;
use std::path::Path;

use serde_json::json;

use super::{list_keys, replay_log};

pub const TRUSTED: &str = "trusted_proxies: [10.0.0.0/8]";
const COMBINED: &str =
    r#"192.0.2.1 - ann [31/Jan/2030:12:00:00 +0000] "GET /a HTTP/1.1" 200 12 "-" "curl/8.5.0""#;

/// Each sample has three clients, which request `/login` twice each within six seconds.
fn read_samples() -> Vec<String> {
    let directory = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures/logs");
    let paths = fs::read_dir(directory).unwrap().map(|entry| entry.unwrap().path());
    let samples = Vec::from_iter(paths.map(|path| fs::read_to_string(path).unwrap()));
    assert_eq!(samples.len(), 16);
    samples
}

#[track_caller]
fn assert_three_clients(log: &str, by: &str, path: &str) {
    let rules = format!("identity: {{ {TRUSTED} }}\nrules: [{{ name: a, by: {by}, limit: 1/1m }}]");
    let output = replay_log(&rules, log, None);
    let expected = format!(
        "6 requests: 3 allowed, 3 refused (50.0%)

a (1/1m): refuses 3 of 6 (50.0%)
          1  192.0.2.1{path}
          1  198.51.100.2{path}
          1  203.0.113.3{path}
"
    );
    assert_eq!((&*output.stdout, &*output.stderr), (&*expected, ""), "{log}");
}

#[test]
fn each_sample_has_three_clients_by_ip_and_by_key() {
    for log in read_samples() {
        assert_three_clients(&log, "ip", "");
        assert_three_clients(&log, "key", "/login");
    }
}

#[test]
fn each_sample_is_read_inside_each_wrapper() {
    let prefixes = [
        "web-1  | ",
        "web-1  | 2030-01-31T12:00:09.123456789Z ",
        "stack_web.1.x7k@node-2    | ",
        "2030-01-31T12:00:09.123456789Z stdout F ",
        "[pod/web-7d4b9/nginx] ",
        "Jan  3 12:00:09 web1 nginx: ",
        "<134>Jan 31 12:00:09 proxy[19]: ",
        "2030-01-31T13:00:09.123456+01:00 web1 proxy[19]: ",
        r#"<134>1 2030-01-31T12:00:09Z web1 proxy 19 - [a b="c\] d"][e] "#,
    ];
    for log in read_samples() {
        for prefix in prefixes {
            let wrapped = String::from_iter(log.lines().map(|line| format!("{prefix}{line}\n")));
            assert_three_clients(&wrapped, "key", "/login");
        }
        let to_docker_json = |line| format!("{{\"log\":{},\"stream\":\"stdout\"}}\n", json!(line));
        let wrapped = String::from_iter(log.split_inclusive('\n').map(to_docker_json));
        assert_three_clients(&wrapped, "key", "/login");
    }
}

#[test]
fn lines_that_a_container_runtime_splits_are_joined() {
    let (start, end) = COMBINED.split_at("192.0.2.1 - ".len());
    let time = "2030-01-31T12:00:09Z";
    let other = COMBINED.replace("ann", "bob");
    let cri = format!("{time} stdout P {start}\n{time} stderr F {other}\n{time} stdout F {end}\n");
    assert_eq!(list_keys("", "user", &cri, None), ["ann", "bob"]);

    let long_line = COMBINED.replace("/a", &format!("/a?pad={}&q=1", "x".repeat(20_000))) + "\n";
    let parts = <[_; 2]>::from(long_line.split_at(16 << 10));
    let docker = parts.map(|part| format!("{}\n", json!({ "log": part })));
    let rules = "rules: [{ name: a, by: query.q, limit: 1/1m }]";
    let output = replay_log(rules, &(docker.concat() + &docker[0]), None);
    assert!(output.stdout.starts_with("1 request: 1 allowed"), "{output:?}");
    assert!(output.stderr.contains("log:3: the log ends in the middle"), "{output:?}");
}

/// Every log records the same request, which ended with 401 at 12:00:00.250.
#[test]
fn each_format_yields_the_attributes_status_and_time_of_its_request() {
    let caddy = json!({
        "ts": 1896091200.25, "logger": "http.log.access", "status": 401,
        "request": {
            "remote_ip": "10.0.0.5", "client_ip": "10.0.0.5", "method": "PUT", "host": "a.example",
            "uri": "/a%20b?q=1", "headers": { "X-Forwarded-For": ["6.6.6.6", "2001:db8::1"] },
        },
    });
    let traefik = json!({
        "ClientAddr": "10.0.0.5:4000", "ClientHost": "6.6.6.6, 2001:db8::1", "DownstreamStatus": 401,
        "RequestHost": "a.example", "RequestMethod": "PUT", "RequestPath": "/a%20b?q=1",
        "StartUTC": "2030-01-31T12:00:00.25Z", "time": "2030-01-31T12:00:07Z",
    });
    let envoy = json!({
        "start_time": "2030-01-31T12:00:00.250Z", "response_code": 401, "method": "PUT",
        "path": "/a%20b?q=1", "authority": "a.example", "x_forwarded_for": null,
        "downstream_remote_address": "[2001:db8::1]:4000",
    });
    let nginx = json!({
        "msec": "1896091200.250", "time_local": "31/Jan/2030:12:00:00 +0000", "status": 401,
        "remote_addr": "10.0.0.5", "http_x_forwarded_for": "2001:db8::1", "http_host": "a.example",
        "request_method": "PUT", "uri": "/a b", "args": "q=1",
    });
    let json_logs = [caddy, traefik, envoy, nginx].map(|line| line.to_string());
    let text_logs = [
        r#"[2030-01-31T12:00:00.250Z] "PUT /a%20b?q=1 HTTP/2" 401 - 0 0 2 - "6.6.6.6, 2001:db8::1,10.0.0.5" "a "b" c" "id" "a.example:443" "-""#,
        r#"2001:db8::1:35980 [31/Jan/2030:12:00:00.250] web~ app/s1 0/0/1/2/3 401 213 - - ---- 1/1/0/0/0 0/0 {a|b c} "PUT https://a.example/a%20b?q=1 HTTP/2.0" 0/0/0/0/0 a.example/TLSv1.3/TLS_AES_256_GCM_SHA384"#,
        r#"h2 2030-01-31T12:00:00.250641Z app/lb/50dc [2001:db8::1]:2817 - -1 -1 -1 401 - 34 366 "PUT https://a.example:443/a%20b?q=1 HTTP/2.0" "a b" - -"#,
        "#Fields: date time c-ip cs-method cs(Host) cs-uri-stem sc-status cs-uri-query x-host-header
2030-01-31\t12:00:00.250\t2001:db8::1\tPUT\td1.cloudfront.net\t/a%2520b\t401\tq=1\ta.example",
        "#Fields: date time cs-method cs-uri-stem cs-uri-query c-ip cs-host sc-status X-Forwarded-For
2030-01-31 12:00:00.250 PUT /a%20b q=1 10.0.0.5 a.example 401 6.6.6.6,+2001:db8::1",
    ];
    let rules = format!(
        "identity: {{ {TRUSTED} }}
rules:
  - {{ name: a, by: global, limit: 1/1s, charge_on: 401, match: {{
      ip: '2001:db8::1', method: PUT, host: a.example, path: /a b, query.q: 1 }} }}"
    );
    let attributes = json!({
        "ip": "2001:db8::1", "method": "PUT", "host": "a.example", "path": "/a b", "query.q": 1,
    });
    let [too_early, on_time] = [1_896_091_201_249_u64, 1_896_091_201_250]
        .map(|time| json!({ "time": time, "attributes": attributes }));
    for log in json_logs.iter().map(String::as_str).chain(text_logs) {
        let output = replay_log(&rules, &format!("{log}\n{too_early}\n{on_time}\n"), None);
        let is_expected = output.stdout.contains("a (1/1s): refuses 1 of 3");
        assert!(is_expected && output.stderr.is_empty(), "{log}\n{output:?}");
        let other_status = log.replace("401", "200");
        let output = replay_log(&rules, &format!("{other_status}\n{too_early}\n"), None);
        assert!(output.stdout.contains("refuses 0 of 2"), "{log}\n{output:?}");
    }
}

#[test]
fn w3c_logs_follow_their_latest_fields_and_decode_the_user_agent() {
    let log = "#Fields: date time c-ip cs-uri-stem cs(User-Agent)
2030-01-31 12:00:00 192.0.2.1 /a My+Bot/1
#Fields: time date cs(User-Agent) cs-uri-stem c-ip
12:00:01\t2030-01-31\tMy%20Bot/1\t/a\t192.0.2.1
2030-01-31 12:00:02 192.0.2.1 /a
";
    let rules = "rules: [{ name: a, match: { header.user-agent: My Bot/1 }, by: ip, limit: 1/1m }]";
    let output = replay_log(rules, log, None);
    assert!(output.stdout.contains("refuses 1 of 2"), "{output:?}");
    assert!(output.stderr.contains("log:5: the line does not match a preceding"), "{output:?}");
}

#[test]
fn an_unknown_prefix_or_field_is_reported_instead_of_becoming_an_attribute() {
    let prefixes =
        ["web-1 ", "access.log:", "access.log: ", "web - ", "web-1|", "pod nginx ", "7 "];
    let prefixed = prefixes.map(|prefix| format!("{prefix}{COMBINED}"));
    let extended = ["- [10.0.0.5] - ann", "a.example - ann", "- ann 10.0.0.5", "- - ann"]
        .map(|fields| COMBINED.replace("- ann", fields));
    for log in prefixed.iter().chain(&extended) {
        for by in ["key", "user", "host"] {
            let rules = format!("rules: [{{ name: a, by: {by}, missing: shared, limit: 1/1m }}]");
            let output = replay_log(&rules, log, None);
            let is_reported = output.stderr.contains("log:1: the fields before the time are not");
            assert!(output.code == 2 && is_reported, "{log}\n{output:?}");
        }
    }
}

#[test]
fn lines_that_are_not_requests_are_reported_with_their_cause() {
    for (log, cause) in [
        (r#"{"when":1,"who":"192.0.2.1","what":"/"}"#, "map its fields, as in --format"),
        (
            r#"{"ts":1896091200.1,"logger":"http.log.error","request":{}}"#,
            "not from Caddy's access log",
        ),
        (
            r#"{"remote_addr":"192.0.2.1","time":"2030-01-31 12:00:00","uri":"/"}"#,
            "the time is not",
        ),
        (
            r#"{"remote_addr":"192.0.2.1","time":"2030-01-31T12:00:00Z","url":"/"}"#,
            "has no request",
        ),
        (r#"{"time":1896091200000,"attributes":{},"atributes":{}}"#, "did you mean `attributes`?"),
        (r#"[2030-01-31T12:00:00.250Z] "- - -" 0 - 9 9 2 - "-" "-" "-" "-" "-""#, "has no request"),
        ("web-1  | 2030/01/31 12:00:00 [notice] 1#1: start worker", "describe it with --format"),
        ("2030-01-31 12:00:00 192.0.2.1 GET /", "a preceding `#Fields:` line"),
    ] {
        let output = replay_log("rules: []", log, None);
        assert!(output.code == 2 && output.stderr.contains(cause), "{log}\n{output:?}");
    }
}
