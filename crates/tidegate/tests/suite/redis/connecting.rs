//! URLs, passwords, databases and TLS.

use std::collections::BTreeSet;
use std::time::Duration;

use tidegate::store::{RedisUrl, StoreOptions};
use tidegate::{ManualClock, Millis, Settlement};
use tidegate_testkit::{Redis, find_free_port, make_certificates};

use super::{FIVE_PER_YEAR, LONG_TIMEOUT, Node};
use crate::fixture::{EPOCH, Fixture, StoreKind, check};

/// Returns the commands that `docs/redis.md` says every ACL user needs.
fn list_documented_commands() -> BTreeSet<String> {
    let docs = include_str!("../../../../../docs/redis.md");
    let (_, list) = docs.split_once("needs the keys `~PREFIX:*` and the commands").unwrap();
    let (list, _) = list.split_once('.').unwrap();
    list.split('`').skip(1).step_by(2).map(String::from).collect()
}

/// Returns the commands that the Lua scripts call, and the two that run the scripts.
fn list_script_commands() -> BTreeSet<String> {
    let scripts = [
        include_str!("../../../src/store/redis/heartbeat.lua"),
        include_str!("../../../src/store/redis/secret.lua"),
        include_str!("../../../src/store/redis/sliding_log.lua"),
        include_str!("../../../src/store/redis/transact.lua"),
    ];
    let calls = scripts.iter().flat_map(|script| script.split("call('").skip(1));
    let commands = calls.map(|call| call.split_once('\'').unwrap().0);
    commands.chain(["eval", "evalsha"]).map(str::to_lowercase).collect()
}

/// Returns the Redis configuration of the user `limiter`, who may run only `commands`.
fn build_acl_user(commands: &BTreeSet<String>) -> String {
    let permissions: String = commands.iter().map(|command| format!(" +{command}")).collect();
    format!("user limiter on >secret ~tidegate:*{permissions}")
}

async fn get_store_error(url: &str) -> String {
    let node = Node::new(url, LONG_TIMEOUT, FIVE_PER_YEAR).await;
    assert!(node.decide("user=a").await.is_degraded());
    node.status().error.unwrap()
}

#[test]
fn an_invalid_url_is_explained_without_echoing_its_password() {
    for (url, cause) in [
        ("hunter2@host:6379", "must begin with redis://"),
        ("http://:hunter2@host", "must begin with redis://"),
        ("redis://:hunter2@", "host or host:port"),
        ("redis://user:hunter2", "host or host:port"),
        ("redis://:hunter2@host:99999", "host or host:port"),
        ("redis://:hunter2@host/one", "database as an integer"),
        ("redis://:hunter2@a,b", "several hosts"),
        ("redis://host?password=hunter2", "supports only the options"),
        ("redis://:hunter2@host?ca=ca.pem", "must begin with rediss"),
        ("rediss://:hunter2@host?cert=Cargo.toml", "both `cert` and `key`"),
        ("redis+sentinel://:hunter2@a,b", "must name the primary"),
        ("redis+cluster://:hunter2@a/1", "supports only database 0"),
    ] {
        let error = url.parse::<RedisUrl>().unwrap_err().to_string();
        assert!(error.contains(cause) && !error.contains("hunter"), "{url}: {error}");
    }
    let url: RedisUrl =
        "REDISS+Sentinel://u:hunter2@[::1],b:1/main/2?sentinel_password=x@hunter2".parse().unwrap();
    let debug_output = format!("{url:?}");
    assert!(
        debug_output.contains(r#""::1", port: 26379"#) && !debug_output.contains("hunter"),
        "{debug_output}"
    );
}

#[tokio::test]
async fn the_documented_acl_allows_every_command_that_the_scripts_use() {
    let commands = list_documented_commands();
    assert_eq!(commands, list_script_commands());

    let redis = Redis::with(&build_acl_user(&commands));
    let url = redis.url().replace("//", "//limiter:secret@").leak();
    let options = StoreOptions::default().timeout(Duration::from_secs(20)).unwrap();
    let clock = ManualClock::starting_at(Millis(EPOCH));
    let fixture =
        Fixture { gate: StoreKind::Redis(url).node(options, &clock).await.build(), clock };
    fixture.load(
        "rules:
  - { name: bucket, by: user, limit: 9/1h }
  - { name: log, by: user, limit: 9/1m, algorithm: sliding-window-log }
  - { name: slots, by: user, limit: 3 concurrent }",
    );

    // The refund removes the log's first hit, and the last charge trims the expired second one.
    let first = fixture.open_hold("user=a").await;
    fixture.at(1).open_hold("user=a").await;
    fixture.at(30_000).open_hold("user=a").await;
    assert!(fixture.settle(&first, Settlement::new().cost(0)).await);
    assert!(fixture.at(60_001).decide("user=a").await.is_allowed());
    assert_eq!(fixture.get_remaining("user=a").await, [6, 7, 1]);
    fixture.gate.reset(&check("user=a")).await.unwrap();

    let statistics: String = redis.run("INFO commandstats");
    for command in commands {
        let prefix = format!("cmdstat_{command}:");
        let line = statistics.lines().find(|line| line.starts_with(&prefix));
        assert!(line.is_some_and(|line| line.contains("rejected_calls=0")), "{command}: {line:?}");
    }
    assert_eq!(fixture.store().status().failures, 0);
}

#[tokio::test]
async fn the_url_selects_a_password_an_acl_user_and_a_database() {
    let user = build_acl_user(&list_documented_commands());
    let redis = Redis::with(&format!("requirepass p@ss/w:rd?\n{user} +select"));
    let url =
        |login: &str, database| format!("redis://{login}@127.0.0.1:{}/{database}", redis.port);
    let rules = "{ name: a, by: user, limit: 5/52w }, { name: b, by: user, limit: 9/52w, algorithm: sliding-window-log }";
    for (login, database, remaining) in [
        (":p@ss/w:rd?", 0, 4),
        ("default:p%40ss%2Fw%3Ard%3F", 0, 3),
        ("limiter:secret", 0, 2),
        ("limiter:secret", 3, 4),
    ] {
        assert_eq!(
            Node::new(&url(login, database), LONG_TIMEOUT, rules).await.charge("user=a").await,
            remaining,
            "{login}"
        );
    }
    let error = get_store_error(&url(":hunter2", 0)).await;
    assert!(error.to_lowercase().contains("password") && !error.contains("hunter"), "{error}");
    assert!(get_store_error(&redis.url()).await.contains("NOAUTH"));
}

#[tokio::test]
async fn a_cluster_behind_a_standalone_url_is_reported() {
    let redis = Redis::with(&format!("cluster-enabled yes\ncluster-port {}", find_free_port()));
    assert!(get_store_error(&redis.url()).await.contains("redis+cluster://"));
}

#[tokio::test]
async fn tls_verifies_the_server_and_can_present_a_client_certificate() {
    let directory = tempfile::tempdir().unwrap();
    make_certificates(directory.path());
    let (path, port) = (directory.path().display(), find_free_port());
    let _redis = Redis::with(&format!(
        "tls-port {port}\ntls-cert-file {path}/leaf.pem\ntls-key-file {path}/leaf.key\ntls-ca-cert-file {path}/ca.pem"
    ));
    let url = |host, ca| {
        format!(
            "rediss://{host}:{port}?ca={path}/{ca}.pem&cert={path}/leaf.pem&key={path}/leaf.key"
        )
    };

    assert_eq!(
        Node::new(&url("127.0.0.1", "ca"), LONG_TIMEOUT, FIVE_PER_YEAR)
            .await
            .charge("user=a")
            .await,
        4
    );
    assert!(get_store_error(&url("127.0.0.1", "stranger")).await.contains("certificate"));
    assert!(get_store_error(&url("localhost", "ca")).await.contains("certificate"));
    assert!(
        url("127.0.0.1", "absent")
            .parse::<RedisUrl>()
            .unwrap_err()
            .to_string()
            .contains("`ca` file that cannot be read")
    );
}
