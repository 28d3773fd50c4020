//! `--format`.

use super::formats::TRUSTED;
use super::{ONE_A_MINUTE, list_keys, replay_log};

#[test]
fn an_nginx_log_format_names_the_fields() {
    for (format, line) in [
        (
            r#"$http_x_forwarded_for $remote_addr $time_local $host "$request" $tenant"#,
            r#"6.6.6.6, 192.0.2.1 10.0.0.5 31/Jan/2030:12:00:00 +0000 a.example "GET /a HTTP/1.1" acme"#,
        ),
        (
            "log_format main '$remote_addr [$time_iso8601] $request ' # A comment.
                 \"$upstream_addr \\\"$http_user_agent\\\" \" '${tenant}\\t$http_host';",
            "192.0.2.1 [2030-01-31T13:00:00+01:00] GET /a HTTP/1.1 10.1.0.5:80, 10.1.0.6:80 : 10.1.0.7:80 \"a \\\" b\" acme\ta.example",
        ),
        (
            "$msec|$remote_addr:$remote_port|$scheme://$host$uri$is_args$args|$tenant",
            "web-1  | 1896091200.250|192.0.2.1:4000|https://a.example/a?q=1|acme",
        ),
        (
            r#"log_format json escape=json '{"t":"$msec","a":"$remote_addr","u":"$host$request_uri","s":$status,"c":"$tenant"}';"#,
            r#"{"t":"1896091200.250","a":"192.0.2.1","u":"a.example/a","s":200,"c":"\u0061cme"}"#,
        ),
    ] {
        let keys = list_keys(TRUSTED, "ip, host, path, tenant", line, Some(format));
        assert_eq!(keys, ["192.0.2.1, a.example, /a, acme"], "{format}");
    }
}

#[test]
fn logged_headers_and_cookies_supply_identity_sources() {
    let rules = "identity:
  { trusted_proxies: 10.0.0.5, ip_header: cf-connecting-ip, user: cookie.session, key: header.x-api-key }
rules: [{ name: a, match: { ip: 192.0.2.1, user: s1, key: k1 }, by: global, limit: 0/1m }]";
    let format = "$msec $remote_addr $http_cf_connecting_ip $cookie_session $http_x_api_key";
    let log = "1896091200 10.0.0.5 192.0.2.1 s1 k1\n1896091200 10.0.0.5 192.0.2.1 - k1\n";
    let output = replay_log(rules, log, Some(format));
    assert!(output.stdout.starts_with("2 requests: 1 allowed, 1 refused"), "{output:?}");
}

#[test]
fn a_json_mapping_names_nested_fields() {
    let format = r#"{"time": "at", "ip": "net.peer", "header.x-forwarded-for": "http.request.xff",
        "path": "http.url", "user": "user.id", "cost": "tokens"}"#;
    let format_line = |time| {
        format!(
            r#"{{"at":{time},"net.peer":"10.0.0.5","user":{{"id":7}},"tokens":4,"http":{{"url":"https://a.example/a","request.xff":"192.0.2.1"}}}}"#
        )
    };
    let times = ["1896091200", "1896091200001", "1896091200002000", r#""2030-01-31T12:00:01Z""#];
    let log = times.map(format_line).join("\n");
    let keys = list_keys(TRUSTED, "ip, host, path, user", &log, Some(format));
    assert_eq!(keys, ["192.0.2.1, a.example, /a, 7"]);
    let output = replay_log("rules: [{ name: a, by: user, limit: 9/1m }]", &log, Some(format));
    assert!(output.stdout.starts_with("4 requests: 2 allowed, 2 refused"), "{output:?}");
}

#[test]
fn a_line_that_differs_from_the_format_is_reported() {
    let text_format = r#"$host $remote_addr [$time_iso8601] "$request" $status $tenant"#;
    let line = r#"a.example 192.0.2.1 [2030-01-31T12:00:00Z] "GET / HTTP/1.1" 200 acme"#;
    for (format, log, cause) in [
        (text_format, format!("{line} extra"), "does not match --format"),
        (text_format, format!("prefix {line}"), "not one address"),
        (text_format, line.replace('[', ""), "does not match --format"),
        (text_format, line.replace("200", "OK"), "not an HTTP status"),
        (text_format, line.replace('Z', ""), "the time is not"),
        (r#"{"time": "at"}"#, r#"{"ts": 1896091200}"#.into(), "no field `at`"),
        (r#"{"time": "at"}"#, r#"{"at": 12}"#.into(), "the time is not"),
        (r#"{"time": "at", "ip": "a"}"#, r#"{"at": 1896091200, "a": {}}"#.into(), "an object"),
    ] {
        let output = replay_log(ONE_A_MINUTE, &log, Some(format));
        assert!(output.code == 2 && output.stderr.contains(cause), "{log}\n{output:?}");
    }
}

#[test]
fn an_unusable_format_is_an_error() {
    for (format, cause) in [
        ("combined", "the built-in formats need no --format"),
        (r#"%h %l %u %t "%r""#, "expected an nginx log_format"),
        ("$remote_addr $request", "needs `$time_local`"),
        ("$msec $status$request", "where `$status` ends"),
        ("$msec $http_user_agent $status", "where `$http_user_agent` ends"),
        ("$msec $", "no variable name"),
        ("log_format main '$msec", "no closing quote"),
        (r#"{"ip": "a"}"#, "needs the key `time`"),
        (r#"{"time": 1}"#, "expected a JSON object"),
    ] {
        let output = replay_log(ONE_A_MINUTE, "", Some(format));
        assert!(output.code == 2 && output.stderr.contains(cause), "{format}\n{output:?}");
    }
}
