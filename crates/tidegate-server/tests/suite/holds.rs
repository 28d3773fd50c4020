//! `holdFor`, `/settle` and `/renew`, and `charge_on` in a replay.

use serde_json::{Value, json};
use tidegate_testkit::Redis;

use crate::harness::{Server, TestDirectory, assert_bad_request, serve_rules};

const RULES: &str = "
store: { timeout: 10s }
rules:
  - { name: tokens, by: key, limit: 1000/52w, cost: tokens }
  - { name: streams, by: key, limit: 1 concurrent }
  - { name: login, by: key, match: by-name, limit: 1/52w, charge_on: 401, ban: { after: 1/1m, for: 100w } }";

fn open_hold(server: &Server) -> Value {
    server.check(json!({ "key": "a", "attributes": { "tokens": 400 }, "holdFor": "1h" }))
}

/// Opens holds on `opener`, and settles them on the server that `settler` returns: another node, or
/// the same one after a restart.
fn assert_settles_on_another_server(opener: Server, settler: impl FnOnce(Server) -> Server) {
    let hold = open_hold(&opener)["hold"].clone();
    let login = json!({ "key": "a", "rule": "login" });
    for status in [200, 401] {
        let hold = &opener.check(&login)["hold"];
        assert_eq!(
            opener.post("/settle", json!({ "hold": hold, "status": status })).1["settled"],
            true
        );
    }
    assert_eq!(opener.check(&login)["reason"], "banned");

    let server = settler(opener);
    assert_eq!(
        [&open_hold(&server)["reason"], &server.check(&login)["reason"]],
        ["limit", "banned"]
    );
    for is_first in [true, false] {
        let renewed = server.post("/renew", json!({ "hold": hold, "holdFor": "2h" }));
        assert_eq!(renewed, (200, json!({ "renewed": is_first })));
        let settled =
            server.post("/settle", json!({ "hold": hold, "attributes": { "tokens": 150.0 } }));
        assert_eq!(settled, (200, json!({ "settled": is_first })));
    }
    let peek = server.check(json!({ "key": "a", "cost": 0, "detail": true }));
    assert_eq!([&peek["limits"][0]["remaining"], &peek["limits"][1]["remaining"]], [850, 1]);
    assert!(server.get("/metrics").1.contains(r#"tidegate_decisions_total{outcome="banned"} 1"#));
}

#[test]
fn hold_in_memory_is_settled_after_a_restart() {
    let directory = TestDirectory::with_rules(RULES);
    assert_settles_on_another_server(directory.serve(), |server| {
        server.stop();
        directory.serve()
    });
}

#[test]
fn hold_on_redis_is_settled_after_its_node_is_killed() {
    let redis = Redis::start();
    let directories = [(); 2].map(|()| TestDirectory::with_rules(RULES));
    let serve = |index: usize| directories[index].serve_with(&format!("--store {}", redis.url()));
    assert_settles_on_another_server(serve(0), |_killed| serve(1));
}

#[test]
fn invalid_requests_name_the_field_and_settle_nothing() {
    let (server, _directory) = serve_rules(RULES);
    let hold = open_hold(&server)["hold"].clone();
    for (path, body, cause) in [
        ("/check", json!({ "key": "a", "holdFor": 30 }), "`holdFor`: the time needs a unit"),
        ("/check", json!({ "key": "a", "holdFor": "2d" }), "`holdFor` must be"),
        ("/renew", json!({ "hold": hold, "holdFor": "soon" }), "`holdFor`"),
        ("/settle", json!({}), "`hold`"),
        ("/settle", json!({ "hold": "h1_AAAA" }), "`hold`"),
        ("/settle", json!({ "hold": hold, "cost": -1 }), "`cost`"),
        ("/settle", json!({ "hold": hold, "status": 42 }), "`status`"),
        ("/settle", json!({ "hold": hold, "tokens": 5 }), "`tokens`"),
        ("/settle", json!({ "hold": hold, "attributes": { "tokens": 1.5 } }), "`tokens`"),
    ] {
        assert_bad_request(server.post(path, &body), cause);
    }
    assert_eq!(server.post("/settle", json!({ "hold": hold })).1["settled"], true);
}

#[test]
fn a_replay_charges_by_the_logs_status() {
    let directory = TestDirectory::with_rules(
        "rules: [{ name: login, by: ip, limit: [2/1h, 1 concurrent], charge_on: 401 }]",
    );
    let statuses = [200, 200, 200, 401, 302, 401, 200];
    let access = |status| {
        format!("192.0.2.1 - - [17/May/2027:10:05:03 +0000] \"POST /login HTTP/1.1\" {status} 5\n")
    };
    let lines = |status| {
        format!("{}\n", json!({ "time": 0, "attributes": { "ip": "::1" }, "status": status }))
    };
    for log in [statuses.map(access), statuses.map(lines)] {
        directory.write("log", log.concat());
        let report: Value =
            serde_json::from_str(&directory.run("replay --json log").stdout).unwrap();
        assert_eq!([&report["allowed"], &report["refused"]], [6, 1]);
    }
}
