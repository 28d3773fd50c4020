//! The image, the Compose file, the Kubernetes manifests and the systemd unit. No container engine
//! is used: the server is started with the arguments, variables and rules that each one specifies.

mod compose;
mod image;
mod kubernetes;
mod node;
mod systemd;

use serde_json::json;
use tidegate_testkit::{Redis, SqlKind, SqlServer, wait_until};

use crate::harness::Server;
use crate::services::read_repository_file;

const DB_NAME: &str = "limits/1";
const DB_USER: &str = "gate@keeper";
/// Each of these characters is special in a URL, in YAML or in Compose.
const DB_PASSWORD: &str = "p@ss/w#rd?%41: $HOME&";
const ADMIN_TOKEN: &str = "0123456789abcdef0123456789abcdef";

struct Stores {
    redis: Redis,
    postgres: SqlServer,
}

impl Stores {
    /// Starts the stores. PostgreSQL requires the password of `DB_USER`.
    fn start() -> Self {
        let postgres = SqlServer::start(SqlKind::Postgres);
        postgres.run("", &format!(r#"CREATE USER "{DB_USER}" PASSWORD '{DB_PASSWORD}'"#));
        postgres.run("", &format!(r#"CREATE DATABASE "{DB_NAME}" OWNER "{DB_USER}""#));
        let access =
            "host postgres tidegate 127.0.0.1/32 trust\nhost all all 127.0.0.1/32 scram-sha-256\n";
        std::fs::write(postgres.run("", "SHOW hba_file"), access).unwrap();
        let loaded = || postgres.run("", "SELECT pg_conf_load_time()");
        let before = loaded();
        postgres.run("", "SELECT pg_reload_conf()");
        wait_until(|| loaded() != before);
        Self { redis: Redis::start(), postgres }
    }
}

/// Asserts that the nodes share their counters, audit log and admin token under `deploy/rules`.
fn assert_shared([first, second]: [&Server; 2]) {
    let healthy =
        json!({ "status": "ok", "rules": 2, "store": { "breaker": "closed", "nodes": 2 } });
    wait_until(|| first.get_health() == healthy && second.get_health() == healthy);
    assert_eq!(first.check(json!({ "key": "alice" }))["remaining"], 99);

    let login = json!({ "attributes": { "path": "/login", "method": "POST", "ip": "192.0.2.7" } });
    let allowed =
        [first, second].repeat(3).into_iter().map(|node| node.check(&login)["allowed"] == true);
    assert_eq!(Vec::from_iter(allowed), [true, true, true, true, true, false]);
    wait_until(|| first.get("/api/rate-limit/audit/192.0.2.7").1.contains(r#""allowed":false"#));

    for node in [first, second] {
        let rules = node.request(reqwest::Method::GET, "/admin/rules").bearer_auth(ADMIN_TOKEN);
        assert_eq!(rules.send().unwrap().status(), 200);
    }
}
