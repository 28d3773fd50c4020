//! Several nodes on one database.

use std::time::Duration;

use futures_util::future::join_all;
use tidegate::config::Reader;
use tidegate::database::AuditQuery;
use tidegate::store::{Action, Fit, Operation, SqlStore, Store};
use tidegate::{Algorithm, Gate, ManualClock, Millis};

use crate::fixture::{EPOCH, Fixture, StoreKind, assert_within, create_isolated_options, retry_ms};
use crate::node::{FIVE_PER_YEAR, LONG_TIMEOUT, Node};
use crate::timelines::create_meter;

pub async fn time_comes_from_the_database(url: &str) {
    let options = create_isolated_options();
    let policy = Reader::default().yaml("rules: [{ name: r, by: global, limit: 1/10m burst 4 }]");
    let node = async |time| {
        let store = SqlStore::connect(url.parse().unwrap(), options.clone()).await.unwrap();
        let builder = Gate::builder().policy(policy.clone().unwrap().policy);
        Node(builder.clock(ManualClock::starting_at(Millis(time))).store(store).build())
    };
    let (nodes, mut admitted) = ([node(EPOCH).await, node(EPOCH + 3_600_000).await], 0);
    for node in nodes.iter().cycle().take(20) {
        admitted += u32::from(node.decide("").await.is_allowed());
    }
    assert_eq!(admitted, 4);

    let (system, meter) = (Gate::builder().build(), &create_meter("1/1s", Algorithm::TokenBucket));
    let peek = [Operation { meter, key: b"", action: Action::Look(0) }];
    let before = system.now();
    let at = nodes[0].0.store().unwrap().apply(&peek).await.unwrap()[0].at;
    assert!(before <= at + 20 && at <= system.now() + 20, "{before:?} {at:?}");
}

pub async fn prefixes_share_nothing(url: &str) {
    let node = async |prefix| {
        Node::new(url, &format!("{LONG_TIMEOUT}, prefix: {prefix}"), FIVE_PER_YEAR).await
    };
    let nodes = [node("a").await, node("A").await, node(r#""'\\?""#).await, node("a").await];
    let (mut remaining, mut secrets) = (Vec::new(), Vec::new());
    for node in &nodes {
        remaining.push(node.charge("user=a").await);
        secrets.push(node.0.store().unwrap().secret().await.unwrap());
    }
    assert_eq!(remaining, [4, 4, 4, 3]);
    assert_eq!(
        Vec::from_iter(secrets.iter().map(|secret| *secret == secrets[0])),
        [true, false, false, true]
    );
    assert_eq!(nodes[1].0.store().unwrap().nodes(), 1);
}

pub async fn nodes_are_counted_until_they_leave(url: &str) {
    let nodes = Node::start_many(3, url, LONG_TIMEOUT, FIVE_PER_YEAR).await;
    let count_mismatched = async |node: usize, database| {
        nodes[node].0.store().unwrap().strangers(database).await.unwrap()
    };
    assert_eq!(
        [count_mismatched(0, 7).await, count_mismatched(1, 7).await, count_mismatched(2, 8).await],
        [2, 1, 2]
    );
    nodes[0].0.shutdown().await;
    assert_eq!(count_mismatched(1, 7).await, 1);
    assert_eq!(Node::new(url, LONG_TIMEOUT, FIVE_PER_YEAR).await.0.store().unwrap().nodes(), 3);
    // That node was dropped without a shutdown, so it is counted until its heartbeat expires.
    assert_within(5, async || {
        let late = Node::new(url, LONG_TIMEOUT, FIVE_PER_YEAR).await;
        tokio::time::sleep(Duration::from_millis(200)).await;
        late.0.shutdown().await;
        late.0.store().unwrap().nodes() == 3
    })
    .await;
}

pub async fn one_database_serves_as_store_and_audit_log(url: &str) {
    let spool = tempfile::tempdir().unwrap();
    let yaml = format!(
        "store: {{ url: '{url}', {LONG_TIMEOUT} }}\ndatabase: '{url}'\naudit: {{ spool: '{}' }}\n\
         rules: [{{ name: api, by: user, limit: 50/52w, audit: all }}]",
        spool.path().display()
    );
    let node = Node(Gate::from_yaml(&yaml).await.unwrap());
    let decisions = join_all((0..80).map(|_| node.decide("user=a"))).await;
    assert_eq!(
        decisions
            .iter()
            .filter(|decision| decision.is_allowed() && !decision.is_degraded())
            .count(),
        50
    );
    let page = node.0.database().unwrap().audit(&AuditQuery::of("a")).await.unwrap();
    assert_eq!(page.entries.len(), 80);
}

pub async fn an_exhausted_log_is_refused_exactly_from_the_cache(url: &str) {
    let rules = "rules: [{ name: r, by: user, limit: 4/1s, algorithm: sliding-window-log }]";
    let fixture = Fixture::new(StoreKind::Sql(url.to_owned().leak()), rules).await;
    // This stops the heartbeats, so that the only calls are the test's.
    fixture.store().close().await;
    for time in [0, 600, 700, 800, 1_000] {
        assert_eq!(fixture.at(time).outcomes(&["user=a"]).await, "+");
    }
    assert_eq!(retry_ms(&fixture.decide("user=a").await), Some(600));
    let calls = fixture.store().status().answered;
    let refusal = fixture.at(1_599).decide("user=a").await;
    assert_eq!(
        (retry_ms(&refusal), refusal.reset_after()),
        (Some(1), Some(Duration::from_millis(401)))
    );
    assert_eq!(fixture.store().status().answered, calls);
    assert_eq!(fixture.at(1_600).outcomes(&["user=a"; 2]).await, "+-");
}

/// Each node charges every pair of adjacent keys once, and each node uses a different order.
pub async fn overlapping_calls_on_new_rows_never_deadlock(url: &str) {
    const KEYS: usize = 601;
    let (options, meter) =
        (create_isolated_options(), create_meter("8/52w", Algorithm::TokenBucket));
    let connect = async |_| SqlStore::connect(url.parse().unwrap(), options.clone()).await.unwrap();
    let nodes = join_all((0..4).map(connect)).await;
    let charge_all = |(node, stride): (SqlStore, usize)| async move {
        for first in (0..KEYS).step_by(20) {
            let pair = |step: usize| {
                let keys = [0, 1].map(|next| ((step * stride + next) % KEYS).to_le_bytes());
                node.apply(&keys.each_ref().map(|key| Operation {
                    meter: &meter,
                    key,
                    action: Action::Charge(1),
                }))
            };
            for verdicts in join_all((first..KEYS.min(first + 20)).map(pair)).await {
                assert_eq!(verdicts.unwrap()[0].fit, Fit::Now);
            }
        }
    };
    let tasks = nodes
        .iter()
        .cloned()
        .zip([1, KEYS - 1, 7, 300])
        .map(|node_and_stride| tokio::spawn(charge_all(node_and_stride)));
    join_all(tasks).await.into_iter().for_each(Result::unwrap);
    let keys: Vec<_> = (0..KEYS).map(usize::to_le_bytes).collect();
    let peeks = keys.iter().map(|key| Operation { meter: &meter, key, action: Action::Look(0) });
    let verdicts = nodes[0].apply(&Vec::from_iter(peeks)).await.unwrap();
    assert!(verdicts.iter().all(|verdict| verdict.remaining == 0));
}
