//! Both sides of each size limit, and input that must not use disproportionate memory.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::time::Duration;

use serde_json::{Value, json};
use tidegate_testkit::Redis;

use crate::harness::{Server, TestDirectory, serve_rules};

const MIB: usize = 1 << 20;

fn pad_to(text: &str, bytes: usize) -> String {
    text.to_owned() + &" ".repeat(bytes - text.len())
}

fn connect_and_send(server: &Server, start: &str) -> TcpStream {
    let mut stream = TcpStream::connect(&server.address).unwrap();
    stream.set_nodelay(true).unwrap();
    stream.write_all(start.as_bytes()).unwrap();
    stream
}

fn read_status(mut stream: TcpStream) -> String {
    let mut line = [0; 12];
    stream.read_exact(&mut line).unwrap();
    String::from_utf8_lossy(&line[9..]).into()
}

#[test]
fn body_size_limits_are_exact() {
    let directory = TestDirectory::new();
    let server = directory.serve();
    let token = directory.read_admin_token();
    for (route, body, max_bytes) in [
        ("POST /check", r#"{"key":"a"}"#, MIB),
        ("POST /check/batch", r#"{"checks":[]}"#, MIB),
        (
            "POST /json",
            r#"{"domain":"a","descriptors":[{"entries":[{"key":"key","value":"a"}]}]}"#,
            MIB,
        ),
        ("POST /admin/deny", "match: { user: a }", MIB),
        ("PUT /admin/rules/a", "{ by: key, limit: 1/1s }", MIB),
        ("PUT /admin/subjects/key/a", r#"{"plan":"a"}"#, MIB),
        ("PUT /admin/config", "rules: []", 16 * MIB),
    ] {
        let access = format!("authorization: Bearer {token}\r\nif-match: *");
        let head =
            |bytes| format!("{route} HTTP/1.1\r\n{access}\r\ncontent-length: {bytes}\r\n\r\n");
        assert_eq!(
            read_status(connect_and_send(&server, &(head(max_bytes) + &pad_to(body, max_bytes)))),
            "200",
            "{route}"
        );
        assert_eq!(read_status(connect_and_send(&server, &head(max_bytes + 1))), "413", "{route}");
    }
}

#[test]
fn headers_are_limited_to_64_kib_and_100_fields() {
    let directory = TestDirectory::new();
    let server = directory.serve();
    let send_request =
        |head: String| read_status(connect_and_send(&server, &format!("{head}\r\n\r\n")));
    let status_for_size =
        |bytes: usize| send_request(pad_to("GET /health HTTP/1.1\r\nx: a", bytes - 4));
    assert_eq!([64 << 10, (64 << 10) + 1].map(status_for_size), ["200", "431"]);
    let status_for_count =
        |count| send_request(format!("GET /health HTTP/1.1{}", "\r\nx: a".repeat(count)));
    assert_eq!([100, 101].map(status_for_count), ["200", "431"]);
}

#[test]
fn rules_file_is_limited_in_size_and_nesting() {
    let directory = TestDirectory::with_rules(&pad_to("rules: []", 16 * MIB));
    assert_eq!(directory.run("validate").code, 0);
    for (rules, cause) in [
        (pad_to("rules: []", 16 * MIB + 1), "at most 16 MiB"),
        (format!("rules: {}", "[".repeat(MIB)), "recursion limit exceeded\n"),
        ("- ".repeat(10_000), "too complex"),
        ("store:\u{a0}\n  max_keys: 1".into(), "line 1 has a no-break space"),
    ] {
        directory.write("tidegate.yaml", rules);
        let error = directory.run_expecting_error("validate");
        assert!(error.contains(cause), "{error}");
    }
}

#[test]
fn envoy_domain_is_limited_to_8_kib() {
    let (server, _directory) = serve_rules("rules: [{ name: a, by: domain, limit: 1/1s }]");
    let send_request =
        |bytes| server.post("/json", json!({ "domain": "a".repeat(bytes), "descriptors": [{}] }));
    assert_eq!(send_request(8_192).0, 200);
    assert_eq!(send_request(8_193), (400, json!({ "error": "`domain` may be at most 8 KiB" })));
}

#[test]
fn body_sent_byte_by_byte_uses_bounded_memory() {
    let (server, _directory) = serve_rules("rules: []");
    server.check("{}");
    let before = server.read_peak_mib();
    let mut stream =
        connect_and_send(&server, "POST /check HTTP/1.1\r\ncontent-length: 4002\r\n\r\n{}");
    // Pause so that each byte is read separately, but finish before the body timeout.
    let mut remaining_bytes = 4_000;
    let started = std::time::Instant::now();
    while remaining_bytes > 0 && started.elapsed() < Duration::from_secs(3) {
        remaining_bytes -= stream.write(b" ").unwrap();
        std::thread::sleep(Duration::from_micros(100));
    }
    stream.write_all(" ".repeat(remaining_bytes).as_bytes()).unwrap();
    assert_eq!(read_status(stream), "200");
    assert!(server.read_peak_mib() < before + 16, "{before} MiB became {}", server.read_peak_mib());
}

#[test]
fn many_new_keys_are_decided_within_max_keys() {
    let redis = Redis::start();
    let (server, _directory) = serve_rules(&format!(
        "store: {{ url: '{}', timeout: 10s, max_keys: 1000 }}
defaults: {{ by: key, engine: local, match: by-name }}
rules:
  - {{ name: refused, limit: 0/1h }}
  - {{ name: slots, limit: 2 concurrent }}
  - {{ name: log, limit: 100/1h, algorithm: sliding-window-log }}
  - {{ name: leased, limit: 1000/1h, engine: leased }}",
        redis.url()
    ));
    for rule in ["log", "slots", "refused", "leased"] {
        for batch in 0..3 {
            let check = |key| json!({ "key": format!("{batch}-{key}"), "rule": rule });
            let checks = Value::from_iter((0..1_000).map(check));
            let (status, response) = server.post("/check/batch", json!({ "checks": checks }));
            assert_eq!(status, 200, "{response}");
            let overflows = rule == "slots" || (rule == "log" && batch > 0);
            assert_eq!(response["results"][999]["degraded"] == true, overflows, "{rule}, {batch}");
        }
    }
    // The open holds of `slots` use all of the headroom for timers.
    assert!(server.get("/metrics").1.contains("\ntidegate_memory_keys 2024\n"));
}

#[test]
fn a_full_table_is_logged_once_and_shown_in_health() {
    let (mut server, _directory) =
        serve_rules("store: { max_keys: 1 }\nrules: [{ name: api, by: key, limit: 100/month }]");
    server.check(json!({ "key": "first" }));
    assert_eq!(server.get_health()["status"], "ok");
    for key in 0..20 {
        assert_eq!(server.check(json!({ "key": key }))["degraded"], true);
    }
    let health = server.get_health();
    assert_eq!(health["status"], "degraded");
    assert!(health["memoryError"].as_str().unwrap().contains("store.max_keys"), "{health}");
    server.terminate();
    server.wait_for_log("stopped");
    assert_eq!(server.log.matches("the memory table is full").count(), 1, "{}", server.log);
}
