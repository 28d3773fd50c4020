//! On a full disk a node starts, leaks nothing, and fails only the decisions that must be logged.

mod disk;

use std::fs::{self, File};

use disk::Disk;
use reqwest::Method;
use serde_json::{Value, json};
use tidegate_testkit::{Redis, find_free_port, wait_until};

use crate::harness::{Server, TestDirectory};

const RULES: &str = "
defaults: { by: key, match: by-name, limit: 1000/52w }
rules: [{ name: audited, audit: all }, { name: plain }]";

fn check_rule(server: &Server, rule: &str) -> Value {
    server.check(json!({ "key": "alice", "rule": rule }))
}

/// Waits, with no traffic, until the node reports no error of its database or its spool.
fn wait_for_recovery(server: &Server) {
    wait_until(|| server.get_health().get("database").is_none());
}

#[test]
fn failed_audit_writes_leak_no_file_and_lose_no_admission() {
    let mut disk = Disk::new(RULES);
    let server = disk.start_server("");
    assert_eq!(check_rule(&server, "audited")["allowed"], true);
    let initial_file_count = server.count_open_files();

    disk.fill(Some(&server));
    // The spool's last page accepts some more rows, which then cannot reach the database.
    let responses = Vec::from_iter((0..300).map(|_| check_rule(&server, "audited")));
    let allowed_count = 1 + responses.iter().filter(|response| response["allowed"] == true).count();
    assert_eq!(responses[299]["reason"], "unavailable");
    assert!(fs::read_dir(disk.get_path("spool")).unwrap().count() <= 2);
    // The margin is for the database's pool, which may open more connections.
    assert!(server.count_open_files() < initial_file_count + 30);
    let response = check_rule(&server, "plain");
    assert_eq!((&response["allowed"], response.get("degraded")), (&json!(true), None));
    assert_eq!(server.get_health()["status"], "degraded");

    disk.free_space(&server);
    wait_for_recovery(&server);
    assert_eq!(check_rule(&server, "audited")["remaining"], 1_000 - allowed_count - 1);
    assert_eq!(server.get_audit_api("stats/alice").1["totalRequests"], allowed_count + 1);
}

fn assert_starts_on_full_disk(arguments: &str) {
    for has_run_before in [false, true] {
        let mut disk = Disk::new(RULES);
        if has_run_before {
            disk.start_server(arguments).stop();
        }
        disk.fill(None);
        let server = disk.start_server(arguments);
        // Start-up deletes files of the previous run in the background, so the spool may get a page.
        let mut allowed_count = 0;
        wait_until(|| {
            disk.fill(Some(&server));
            let response = check_rule(&server, "audited");
            allowed_count += usize::from(response["allowed"] == true);
            response["reason"] == "unavailable"
        });
        assert_eq!(check_rule(&server, "plain")["allowed"], true);
        assert_eq!(server.get_health()["status"], "degraded");

        disk.free_space(&server);
        wait_for_recovery(&server);
        assert_eq!(check_rule(&server, "audited")["allowed"], true);
        assert_eq!(server.get_audit_api("stats/alice").1["totalRequests"], allowed_count + 1);
        wait_until(|| disk.get_path("admin-token").exists());
        let token = fs::read_to_string(disk.get_path("admin-token")).unwrap();
        let request = server.request(Method::GET, "/admin/changes").bearer_auth(token.trim());
        assert_eq!(request.send().unwrap().status(), 200);
        server.stop();
    }
}

#[test]
fn memory_node_starts_on_a_full_disk() {
    assert_starts_on_full_disk("");
}

#[test]
fn redis_node_starts_on_a_full_disk() {
    let redis = Redis::start();
    assert_starts_on_full_disk(&format!("--store {}", redis.url()));
}

#[test]
fn empty_spool_files_of_an_earlier_run_are_removed_while_the_database_is_down() {
    let directory = TestDirectory::with_rules(RULES);
    let spool = directory.path("tidegate-data/spool");
    fs::create_dir_all(&spool).unwrap();
    for index in 0..200 {
        File::create(spool.join(format!("{index}.spool-1"))).unwrap();
        fs::write(spool.join(format!("undelivered-{}.spool-1", index % 20)), [1; 40]).unwrap();
    }
    let database = format!("--database postgres://127.0.0.1:{}/none", find_free_port());
    let server = directory.serve_with(&database);
    wait_until(|| fs::read_dir(&spool).unwrap().count() == 20);
    assert!(server.count_open_files() < 100);
}

#[test]
fn node_serves_while_its_log_is_unwritable() {
    let directory = TestDirectory::with_rules(RULES);
    let address = format!("127.0.0.1:{}", find_free_port());
    let mut command = directory.command(&format!("serve --listen {address}"));
    let log = File::options().write(true).open("/dev/full").unwrap();
    let mut process = command.stderr(log).spawn().unwrap();
    let mut is_healthy = false;
    wait_until(|| {
        is_healthy = directory.run(&format!("health --server {address}")).code == 0;
        is_healthy || process.try_wait().unwrap().is_some()
    });
    process.kill().unwrap();
    process.wait().unwrap();
    assert!(is_healthy);
}
