//! Start-up, reloads, shutdown and restarts.

use std::fs;
use std::io::{Read, Write};
use std::net::TcpStream;
use std::os::unix::fs::PermissionsExt;

use serde_json::json;

use tidegate_testkit::wait_until;

use crate::harness::{RELOAD_TIME, Server, TestDirectory, assert_within, serve_rules};

pub fn build_rules(count: u64) -> String {
    format!("rules: [{{ name: api, by: global, limit: {count}/52w }}]")
}

pub fn get_remaining(server: &Server) -> u64 {
    server.check(json!({ "cost": 0 }))["remaining"].as_u64().unwrap()
}

#[test]
fn reload_preserves_counters_and_an_invalid_edit_is_ignored() {
    let (mut server, directory) = serve_rules(&build_rules(100));
    server.check(json!({ "cost": 30 }));
    directory.write("tidegate.yaml", build_rules(200).replace("limit", "limt"));
    assert!(server.wait_for_log("keeping the old rules").contains("tidegate.yaml:1:34"));
    wait_until(|| server.get_health()["status"] == "degraded");
    assert!(server.get_health()["rulesError"].as_str().unwrap().contains("did you mean `limit`?"));
    assert_eq!(get_remaining(&server), 70);

    directory.write("tidegate.yaml", build_rules(200));
    assert_within(RELOAD_TIME, || server.get_health() == json!({ "status": "ok", "rules": 1 }));
    assert_eq!(get_remaining(&server), 170);
}

#[test]
fn reload_warns_only_about_settings_that_require_a_restart() {
    let (mut server, directory) = serve_rules(&build_rules(0));
    for (count, (settings, warns)) in (1..).zip([
        ("server: { clients: { tokens: [a], networks: [127.0.0.1] } }", false),
        ("store: { prefix: other }", true),
        ("database: sqlite://other.db", true),
        ("audit: { retention: 1d }", true),
        ("telemetry: { service_name: other }", true),
        ("server: { listen: '127.0.0.1:0' }", true),
        ("server: { envoy: { listen: '127.0.0.1:0' } }", true),
        ("server: { envoy: { configs: other } }", true),
        ("store: { on_failure: refuse }", false),
        ("", false),
    ]) {
        // The typo warning follows any restart warning, so it marks the end of this reload's log
        // lines.
        server.log.clear();
        directory.write("draft", format!("{settings}\ndeny: {{ pth: a }}\n{}", build_rules(count)));
        fs::rename(directory.path("draft"), directory.path("tidegate.yaml")).unwrap();
        server.wait_for_log("did you mean `path`?");
        assert_eq!(server.log.contains("require a restart"), warns, "{settings}: {}", server.log);
        wait_until(|| get_remaining(&server) == count);
    }
}

#[test]
fn shutdown_completes_the_request_in_flight_and_saves_its_charge() {
    let (server, directory) = serve_rules(&build_rules(100));
    let mut stream = TcpStream::connect(&server.address).unwrap();
    stream
        .write_all(b"POST /check HTTP/1.1\r\ncontent-length: 10\r\nexpect: 100-continue\r\n\r\n")
        .unwrap();
    stream.read_exact(&mut [0; b"HTTP/1.1 100 Continue\r\n\r\n".len()]).unwrap();
    server.terminate();
    wait_until(|| TcpStream::connect(&server.address).is_err());
    stream.write_all(br#"{"cost":7}"#).unwrap();
    let mut response = String::new();
    stream.read_to_string(&mut response).unwrap();
    assert!(response.contains(r#""remaining":93"#), "{response}");
    server.stop();

    let mode = fs::metadata(directory.path("tidegate-data/counters")).unwrap().permissions().mode();
    assert_eq!(mode & 0o777, 0o600);
    assert_eq!(get_remaining(&directory.serve()), 93);
}

#[test]
fn saved_counters_survive_a_crash() {
    let (server, directory) = serve_rules(&build_rules(100));
    let hold = server.check(json!({ "cost": 5, "holdFor": "1h" }))["hold"].clone();
    let saved = || fs::read(directory.path("tidegate-data/counters")).ok();
    wait_until(|| saved().is_some());
    // No decision follows the overrun.
    let before = saved();
    server.post("/settle", json!({ "hold": hold, "cost": 8 }));
    wait_until(|| saved() != before);
    drop(server);
    assert_eq!(get_remaining(&directory.serve()), 92);
}

#[test]
fn save_error_is_reported_in_health_until_a_save_succeeds() {
    let (server, directory) = serve_rules(&build_rules(100));
    fs::create_dir(directory.path("tidegate-data/counters.partial")).unwrap();
    server.check("{}");
    wait_until(|| server.get_health()["countersError"].is_string());
    fs::remove_dir(directory.path("tidegate-data/counters.partial")).unwrap();
    wait_until(|| server.get_health()["status"] == "ok");
}

#[test]
fn damaged_counter_file_is_renamed_and_a_newer_format_is_not_modified() {
    let directory = TestDirectory::with_rules(&build_rules(100));
    directory.serve().stop();
    for number in 1..=2 {
        directory.write("tidegate-data/counters", format!("damage {number}"));
        let server = directory.serve();
        assert!(
            server.log.contains(&format!("kept as counters.damaged-{number}")),
            "{}",
            server.log
        );
        server.stop();
    }
    assert_eq!(fs::read(directory.path("tidegate-data/counters.damaged-1")).unwrap(), b"damage 1");

    let newer = b"TIDEGATE\x02\0\0\0\0\0\0\0";
    directory.write("tidegate-data/counters", newer);
    assert!(
        directory.run_expecting_error("serve --listen 127.0.0.1:0").contains("a newer Tidegate")
    );
    assert_eq!(fs::read(directory.path("tidegate-data/counters")).unwrap(), newer);
}

#[test]
fn invalid_or_unsafe_options_fail_start_up() {
    let directory = TestDirectory::new();
    let server = directory.serve();
    directory.write(
        "twice.yaml",
        "defaults: { by: ip, limit: 1/1s }\nrules: [{ name: a }, { name: a }]",
    );
    for (arguments, hint) in [
        ("--listen 0.0.0.0:0", "needs --client-networks or --client-tokens"),
        ("--listen 127.0.0.1:0", "give this one its own --data-dir"),
        (&format!("--listen {}", server.address), "choose another address"),
        ("--config absent.yaml", "absent.yaml: No such file"),
        ("--config twice.yaml", "twice.yaml:2:30: two rules are called `a`"),
        ("--client-tokens a,,b", "not empty"),
    ] {
        let error = directory.run_expecting_error(&format!("serve {arguments}"));
        assert!(error.contains(hint), "{arguments}: {error}");
    }
}

#[test]
fn accepts_more_connections_than_the_soft_file_limit() {
    let directory = TestDirectory::new();
    let mut command = std::process::Command::new("prlimit");
    command.args(["--nofile=64:1024", env!("CARGO_BIN_EXE_tidegate"), "serve"]);
    let server = Server::start(command.current_dir(directory.path("")));
    let connect = |_| TcpStream::connect(&server.address).unwrap();
    let _idle: Vec<_> = (0..100).map(connect).collect();
    let health = server.request(reqwest::Method::GET, "/health");
    assert_eq!(health.timeout(std::time::Duration::from_secs(20)).send().unwrap().status(), 200);
}
