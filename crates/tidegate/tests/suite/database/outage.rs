//! Database outages, lost responses, a full or damaged spool, and the files of earlier releases.

use std::fs;
use std::time::Duration;

use tidegate::database::{AuditOptions, AuditQuery, Database, DatabaseCache};
use tidegate::{Gate, Reason, Subject};
use tidegate_testkit::{Proxy, SqlKind, SqlServer};

use super::subjects::RULES;
use super::{RECONNECT_TIME, TestDatabase};
use crate::fixture::{Fixture, check};
use crate::time_limit::wait_within;

/// A node searches for the spools of other nodes every five seconds.
const RECOVERY_TIME: Duration = RECONNECT_TIME.saturating_add(Duration::from_secs(5));

const ALL: &str = "rules: [{ name: api, by: user, limit: 1000000/1h, audit: all }]";

impl Fixture {
    async fn wait_for_recovery(&self) {
        wait_within(RECOVERY_TIME, async || self.database().status().error.is_none()).await;
    }
}

async fn an_outage_loses_nothing(kind: SqlKind) {
    let mut server = SqlServer::start(kind);
    let database = TestDatabase::from_url(server.new_database());
    let plan_node = database.start_node(RULES).await;
    let first = database.start_node(ALL).await;
    plan_node.assign_subject("user", "alice", Subject::on_plan("business")).await;
    assert_eq!(first.outcomes(&["user=a"; 2]).await, "++");

    server.kill();
    assert_eq!(first.outcomes(&["user=a"; 3]).await, "+++");
    let status = first.database().status();
    assert!(status.spooled_bytes > 0, "{status:?}");
    assert!(
        status.error.is_some_and(
            |error| error.contains(&server.port.to_string()) && !error.contains("hunter")
        )
    );
    assert!(first.database().stats("a").await.unwrap_err().is_transient());
    assert!(plan_node.database().prune().await.is_err());
    assert!(plan_node.database().status().error.unwrap().contains("remove old rows"));
    assert_eq!(plan_node.get_limit_for("user=alice").await, Some(4));
    let unknown_subject = plan_node.gate.check(&check("user=bob|method=GET")).await.unwrap();
    assert_eq!((unknown_subject.limit(), unknown_subject.is_degraded()), (Some(4), true));

    // One node exits without delivering its spool, and another starts during the outage.
    drop(first);
    let second = database.start_node(ALL).await;
    assert_eq!(second.outcomes(&["user=a"; 4]).await, "++++");
    server.restart();
    wait_within(RECOVERY_TIME, async || {
        second.database().stats("a").await.ok().flatten().is_some_and(|stats| stats.requests >= 9)
    })
    .await;
    second.wait_for_recovery().await;
    assert_eq!(second.outcomes(&["user=a"]).await, "+");
    assert_eq!(second.read_entries(AuditQuery::of("a")).await.len(), 10);
    plan_node.wait_for_recovery().await;
    assert_eq!(plan_node.get_limit_for("user=bob").await, Some(2));

    a_commit_whose_reply_is_lost_is_not_repeated(&server).await;
    tables_of_a_newer_release_are_rejected(&server).await;
}

async fn a_commit_whose_reply_is_lost_is_not_repeated(server: &SqlServer) {
    let proxy = Proxy::to(server.port);
    let url = server.new_database();
    let proxied = url.replace(&server.port.to_string(), &proxy.port().to_string());
    let database = TestDatabase::from_url(proxied);
    let node = database.start_node(ALL).await;
    proxy.drop_next_reply_to("COMMIT");
    assert_eq!(node.outcomes(&["user=a"]).await, "+");
    assert!(proxy.has_dropped_reply());
    assert_eq!(node.read_totals("a").await, Some((1, 0)));
    assert_eq!(server.run(&url, "SELECT COUNT(*) FROM tidegate_audit"), "1");
}

async fn tables_of_a_newer_release_are_rejected(server: &SqlServer) {
    let url = server.new_database();
    let connect = async || Database::connect(url.parse().unwrap(), AuditOptions::default()).await;
    connect().await.unwrap().close().await;
    server
        .run(&url, "INSERT INTO tidegate_versions SELECT MAX(version) + 1 FROM tidegate_versions");
    assert!(connect().await.unwrap_err().to_string().contains("a newer Tidegate"));
}

#[tokio::test]
async fn outage_loses_nothing_on_postgres() {
    an_outage_loses_nothing(SqlKind::Postgres).await;
}

#[tokio::test]
async fn outage_loses_nothing_on_mariadb() {
    an_outage_loses_nothing(SqlKind::Mysql).await;
}

fn create_unreachable_database() -> TestDatabase {
    TestDatabase::from_url(format!(
        "postgres://127.0.0.1:{}/none",
        tidegate_testkit::find_free_port()
    ))
}

#[tokio::test]
async fn a_decision_that_cannot_be_logged_is_unavailable_and_charges_nothing() {
    let database = create_unreachable_database();
    let node = database.start_node(&format!("audit: {{ max_spool_mib: 1 }}\n{ALL}")).await;
    let checks = vec![check("user=a"); 1_000];
    let mut allowed = 0;
    let refusal = loop {
        let decision = node.gate.check_each(&checks).await.unwrap().remove(0);
        if !decision.is_allowed() {
            break decision;
        }
        allowed += 1_000;
    };
    assert_eq!(refusal.reason(), Some(Reason::Unavailable));
    assert_eq!(node.decide("user=a|cost=0").await.remaining(), 1_000_000 - allowed);
    let status = node.database().status();
    assert_eq!(status.unlogged, 1_000);
    assert!(status.error.unwrap().contains("it is full"));

    // The spool is intact, and can be delivered to any database.
    node.gate.shutdown().await;
    drop(node);
    let other = TestDatabase::sqlite();
    let successor =
        other.start_node(&format!("audit: {{ spool: '{}' }}", database.spool().display())).await;
    assert_eq!(successor.read_totals("a").await, Some((allowed, 0)));
}

#[tokio::test]
async fn an_idle_node_clears_the_error_of_a_drained_spool() {
    let mut server = SqlServer::start(SqlKind::Postgres);
    let database = TestDatabase::from_url(server.new_database());
    let node = database.start_node(&format!("audit: {{ max_spool_mib: 1 }}\n{ALL}")).await;
    server.kill();
    let checks = vec![check("user=a"); 1_000];
    while node.gate.check_each(&checks).await.unwrap()[0].is_allowed() {}
    assert!(node.database().status().error.unwrap().contains("it is full"));
    server.restart();
    node.wait_for_recovery().await;
}

/// The sample has a `deny` entry for `mallory`, and the plan `business` for `alice`.
#[tokio::test]
async fn a_database_cache_of_format_1_is_read() {
    let directory = tempfile::tempdir().unwrap();
    let url = format!("postgres://127.0.0.1:{}/absent", tidegate_testkit::find_free_port());
    let options = AuditOptions::default().spool(directory.path());
    let gate = Gate::builder()
        .policy(tidegate::config::Reader::default().yaml(RULES).unwrap().policy)
        .database(Database::connect(url.parse().unwrap(), options).await.unwrap())
        .database_cache(
            DatabaseCache::read(&include_bytes!("../../fixtures/database-cache-1")[..]).unwrap(),
        )
        .build();
    assert!(gate.is_ready());
    let decide = async |user| gate.check(&check("method=GET").with("user", user)).await.unwrap();
    assert_eq!(decide("mallory").await.reason(), Some(Reason::Denied));
    assert_eq!(decide("alice").await.limit(), Some(4));
}

/// A spool of three batches, with one record each.
const SPOOL: &[u8] = include_bytes!("../../fixtures/spool-1");

#[tokio::test]
async fn every_intact_batch_of_a_spool_is_delivered_once() {
    let flip_bit = |index: usize| {
        let mut damaged = SPOOL.to_vec();
        damaged[index] ^= 1;
        damaged
    };
    for (content, delivered, remaining_file_count) in [
        (SPOOL.to_vec(), 3, 0),
        (SPOOL[..SPOOL.len() - 1].to_vec(), 2, 0),
        (flip_bit(SPOOL.len() / 2), 2, 1),
        (flip_bit(SPOOL.len() - 1), 2, 1),
        // The first batch's length now points past the end, as that of a torn batch does.
        (flip_bit(2), 2, 1),
    ] {
        let database = TestDatabase::sqlite();
        fs::create_dir(database.spool()).unwrap();
        fs::write(database.spool().join("0123.spool-1"), content).unwrap();
        let node = database.start_node(ALL).await;
        assert_eq!(node.read_totals("alice").await, Some((delivered, 0)));
        assert_eq!(fs::read_dir(database.spool()).unwrap().count(), remaining_file_count);
    }
}

#[tokio::test]
async fn rules_that_log_everything_need_a_database() {
    let error = Gate::from_yaml(ALL).await.unwrap_err().to_string();
    assert!(error.contains("rule `api`") && error.contains("`database`"), "{error}");
    for (url, cause) in [
        ("postgres://a:hunter2@host:port/db", "postgres://user:password@host:port/name"),
        ("mongodb://a:hunter2@host", "sqlite://, postgres:// or mysql://"),
        ("'sqlite::memory:'", "name a file"),
        ("sqlite:///dev/null/db", "/dev/null/db"),
    ] {
        let error = Gate::from_yaml(&format!("database: {url}")).await.unwrap_err().to_string();
        assert!(error.contains(cause) && !error.contains("hunter"), "{error}");
    }
}
