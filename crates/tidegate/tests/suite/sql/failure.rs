//! Decisions while the database, or another node, fails.

use std::sync::{Arc, Barrier, Mutex};
use std::time::Duration;

use tidegate::store::{Action, BreakerState, Operation, SqlStore, Store, StoreOptions};
use tidegate::{Algorithm, Clock, Gate, Millis, Reason};
use tidegate_testkit::{Proxy, SqlKind, SqlServer};

use crate::fixture::{EPOCH, assert_within};
use crate::node::{FIVE_PER_YEAR, LONG_TIMEOUT, Node};
use crate::timelines::create_meter;

async fn run_scenarios(kind: SqlKind) {
    let mut server = SqlServer::start(kind);
    a_commit_whose_reply_is_lost_is_charged_once(&server).await;
    a_frozen_node_loses_its_locks_and_cannot_commit(&server.new_database()).await;
    if kind == SqlKind::Mysql {
        missing_lock_rows_are_a_store_error(&server).await;
    }
    a_crash_loses_no_usage_and_nodes_use_their_shares_during_it(&mut server).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn all_on_postgres() {
    run_scenarios(SqlKind::Postgres).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn all_on_mariadb() {
    run_scenarios(SqlKind::Mysql).await;
}

async fn a_commit_whose_reply_is_lost_is_charged_once(server: &SqlServer) {
    let proxy = Proxy::to(server.port);
    let url = server
        .new_database()
        .replace(&format!(":{}/", server.port), &format!(":{}/", proxy.port()));
    let node = Node::new(&url, LONG_TIMEOUT, FIVE_PER_YEAR).await;
    // This stops the heartbeats, so that the next commit is the test's.
    node.0.shutdown().await;
    proxy.drop_next_reply_to("COMMIT");
    assert!(node.decide("user=a").await.is_degraded() && proxy.has_dropped_reply());
    assert_eq!(node.charge("user=a").await, 3);
}

/// A store reads its clock between locking and writing. Once it has a barrier, this clock blocks
/// there between two waits on that barrier.
#[derive(Clone, Debug, Default)]
struct BlockingClock(Arc<Mutex<Option<Arc<Barrier>>>>);

impl Clock for BlockingClock {
    fn now(&self) -> Millis {
        if let Some(barrier) = self.0.lock().unwrap().take() {
            tokio::task::block_in_place(|| [barrier.wait(), barrier.wait()]);
        }
        Millis(EPOCH)
    }
}

async fn a_frozen_node_loses_its_locks_and_cannot_commit(url: &str) {
    let connect = async |seconds, clock| {
        let options = StoreOptions::default().timeout(Duration::from_secs(seconds)).unwrap();
        SqlStore::connect_with_clock(url.parse().unwrap(), options, clock).await.unwrap()
    };
    let (clock, barrier) = (BlockingClock::default(), Arc::new(Barrier::new(2)));
    let (other, frozen) =
        (connect(30, BlockingClock::default()).await, connect(2, clock.clone()).await);
    let meter = &create_meter("5/1h", Algorithm::TokenBucket);
    let charge = |cost| [Operation { meter, key: b"", action: Action::Charge(cost) }];
    frozen.close().await;
    *clock.0.lock().unwrap() = Some(barrier.clone());
    let late = frozen.apply(&charge(1));
    barrier.wait();
    let overtaking = other.apply(&charge(2)).await;
    barrier.wait();
    assert_eq!(overtaking.unwrap()[0].remaining, 3);
    assert!(late.await.is_err());
    assert_eq!(other.apply(&charge(0)).await.unwrap()[0].remaining, 3);
}

async fn missing_lock_rows_are_a_store_error(server: &SqlServer) {
    let url = server.new_database();
    let node = Node::new(&url, LONG_TIMEOUT, FIVE_PER_YEAR).await;
    server.run(&url, "DELETE FROM tidegate_locks");
    assert!(node.decide("user=a").await.is_degraded());
    assert!(node.status().error.unwrap().contains("tidegate_locks"));
}

async fn a_crash_loses_no_usage_and_nodes_use_their_shares_during_it(server: &mut SqlServer) {
    let (url, rule) = (server.new_database(), "{ name: api, by: user, limit: 10/52w }");
    let store = "timeout: 2s, breaker: { failures: 1, recovery: 1s }";
    let nodes = Node::start_many(2, &url, store, rule).await;
    nodes[0].charge("user=exhausted|cost=10").await;
    nodes[1].charge("user=kept|cost=7").await;
    server.kill();

    let exhausted = nodes[0].decide("user=exhausted").await;
    assert_eq!((exhausted.reason(), exhausted.is_degraded()), (Some(Reason::Limit), true));
    assert_ne!(nodes[0].status().breaker, BreakerState::Closed);
    assert!(nodes[0].decide("user=a|cost=5").await.is_allowed());
    assert!(!nodes[0].decide("user=a").await.is_allowed());
    let new_node = Node::new(&url, &format!("{store}, on_failure: refuse"), rule).await;
    assert_eq!(new_node.decide("user=a").await.reason(), Some(Reason::Unavailable));
    let error = new_node.status().error.unwrap();
    assert!(error.contains(&server.port.to_string()) && !error.contains("hunter2"), "{error}");

    server.restart();
    // The heartbeat detects the recovery without any traffic.
    assert_within(2, async || new_node.status().error.is_none()).await;
    assert_eq!(new_node.charge("user=kept").await, 2);
    nodes[0].wait_for_recovery().await;
    assert_eq!(nodes[0].charge("user=a").await, 4);
}

#[tokio::test]
async fn an_unusable_file_or_an_invalid_url_fails_at_startup() {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, "This is not a SQLite file. ".repeat(100)).unwrap();
    for (url, cause) in [
        (&*format!("sqlite://{}", file.path().display()), "not a database"),
        ("sqlite::memory:", "name a file"),
        ("http://:hunter2@host", "must be `memory`, or begin with"),
        ("POSTGRES://user:hunter2@127.0.0.1:port/name", "postgres://user:password@host"),
    ] {
        let Err(error) = Gate::from_yaml(&format!("store: {{ url: '{url}' }}")).await else {
            panic!("{url}")
        };
        assert!(
            error.to_string().contains(cause) && !error.to_string().contains("hunter2"),
            "{error}"
        );
    }
}

#[test]
fn a_store_that_outlives_its_runtime_fails_and_does_not_panic() {
    let (directory, runtime) =
        (tempfile::tempdir().unwrap(), || tokio::runtime::Runtime::new().unwrap());
    let url = format!("sqlite://{}/counters.db", directory.path().display());
    let node = runtime().block_on(Node::new(&url, LONG_TIMEOUT, FIVE_PER_YEAR));
    assert!(runtime().block_on(node.decide("user=a")).is_degraded());
}
