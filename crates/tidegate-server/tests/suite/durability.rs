//! Every answered `audit: all` decision is in the log exactly once, whatever fails under load.

use std::collections::BTreeSet;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};

use reqwest::blocking::Client;
use serde_json::{Value, json};
use tidegate_testkit::{SqlKind, SqlServer, wait_until};

use crate::harness::{Server, TestDirectory};

const RULES: &str = "rules: [{ name: all, by: key, match: by-name, limit: 1/1h, audit: all }]";

/// Each request has a unique client id, so the log can be compared with the responses.
#[derive(Default)]
struct Traffic {
    sent: AtomicU64,
    answered: Mutex<BTreeSet<String>>,
}

impl Traffic {
    /// Keeps eight requests in flight until `action` returns.
    fn run_during(&self, address: &str, action: impl FnOnce()) {
        struct Stop<'a>(&'a AtomicBool);
        impl Drop for Stop<'_> {
            fn drop(&mut self) {
                self.0.store(true, SeqCst);
            }
        }
        let is_stopped = AtomicBool::new(false);
        let client = Client::builder().no_proxy().build().unwrap();
        let send_requests = || {
            while !is_stopped.load(SeqCst) {
                let id = self.sent.fetch_add(1, SeqCst).to_string();
                let request = client.post(format!("http://{address}/api/rate-limit/check"));
                let response = request.json(&json!({ "clientId": id, "algorithm": "all" })).send();
                if let Ok(response) = response {
                    assert_eq!(response.status(), 200);
                    self.answered.lock().unwrap().insert(id);
                }
            }
        };
        std::thread::scope(|scope| {
            let _stop = Stop(&is_stopped);
            (0..8).for_each(|_| drop(scope.spawn(send_requests)));
            action();
        });
    }

    fn wait_for_progress(&self) {
        let count = || self.answered.lock().unwrap().len();
        let expected = count() + 300;
        wait_until(|| count() >= expected);
    }

    /// Asserts that each answered request is logged once. An interrupted request may or may not be
    /// logged.
    fn assert_logged_once(&self, server: &Server) {
        wait_until(|| server.get_health()["status"] == "ok");
        let export = server.get_as_admin("/api/rate-limit/audit?format=jsonl").1;
        let client = |line| {
            serde_json::from_str::<Value>(line).unwrap()["clientId"].as_str().unwrap().to_owned()
        };
        let logged: BTreeSet<_> = export.lines().map(client).collect();
        assert_eq!(logged.len(), export.lines().count());
        let answered = self.answered.lock().unwrap();
        assert_eq!(answered.difference(&logged).count(), 0);
        for id in answered.iter().step_by(100) {
            assert_eq!(server.get_audit_api(&format!("stats/{id}")).1["totalRequests"], 1);
        }
    }
}

#[test]
fn sqlite_log_is_exact_after_crashes() {
    let directory = TestDirectory::with_rules(RULES);
    let traffic = Traffic::default();
    for _ in 0..4 {
        let server = directory.serve();
        traffic.run_during(&server.address.clone(), || {
            traffic.wait_for_progress();
            drop(server);
        });
    }
    traffic.assert_logged_once(&directory.serve());
}

fn assert_exact_after_crashes_and_outages(kind: SqlKind) {
    let mut database = SqlServer::start(kind);
    let directory = TestDirectory::with_rules(RULES);
    let flag = format!("--database {}", database.new_database());
    let traffic = Traffic::default();
    let mut server = directory.serve_with(&flag);
    traffic.run_during(&server.address.clone(), || {
        traffic.wait_for_progress();
        database.kill();
        traffic.wait_for_progress();
        let health = server.get_health();
        assert!(
            health["status"] == "degraded" && health["database"]["spooledBytes"].as_u64() > Some(0)
        );
        assert_eq!(server.get_audit_api("stats/0").0, 503);
        server.wait_for_log("cannot write the audit log");
        assert!(!format!("{health} {}", server.log).contains("hunter"));
        database.restart();
        wait_until(|| server.get_health()["status"] == "ok");
        traffic.wait_for_progress();
        drop(server);
    });
    let server = directory.serve_with(&flag);
    traffic.run_during(&server.address.clone(), || {
        traffic.wait_for_progress();
        database.kill();
        traffic.wait_for_progress();
        drop(server);
    });
    database.restart();
    traffic.assert_logged_once(&directory.serve_with(&flag));
}

#[test]
fn postgres_log_is_exact_after_crashes_and_outages() {
    assert_exact_after_crashes_and_outages(SqlKind::Postgres);
}

#[test]
fn mariadb_log_is_exact_after_crashes_and_outages() {
    assert_exact_after_crashes_and_outages(SqlKind::Mysql);
}

/// A file size limit makes writes fail in the middle of a batch.
#[test]
fn failed_write_is_reported_and_corrupts_nothing() {
    let directory = TestDirectory::with_rules(RULES);
    let traffic = Traffic::default();
    let mut command = std::process::Command::new("sh");
    command.args(["-c", "trap '' XFSZ; exec \"$0\" serve", env!("CARGO_BIN_EXE_tidegate")]);
    let mut server = Server::start(command.current_dir(directory.path("")));
    traffic.run_during(&server.address, || traffic.wait_for_progress());

    server.limit_file_size(Some(10));
    let (status, response) =
        server.post("/api/rate-limit/check", json!({ "clientId": "late", "algorithm": "all" }));
    assert_eq!((status, &response["allowed"]), (503, &json!(false)));
    assert!(server.wait_for_log("cannot log decisions").contains("File too large"));
    assert!(server.get("/metrics").1.contains("tidegate_audit_unlogged_total 1"));
    assert_eq!(server.get_health()["status"], "degraded");

    server.limit_file_size(None);
    assert_eq!(server.check(json!({ "key": "late", "rule": "all" }))["allowed"], true);
    traffic.run_during(&server.address, || traffic.wait_for_progress());
    traffic.assert_logged_once(&server);
}
