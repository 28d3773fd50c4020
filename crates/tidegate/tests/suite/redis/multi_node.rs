//! Several nodes on one Redis, and the batching of their decisions.

use std::time::Duration;

use futures_util::future::join_all;
use tidegate::config::Reader;
use tidegate::store::RedisStore;
use tidegate::{Gate, ManualClock, Millis};
use tidegate_testkit::{Cluster, Redis, wait_until_async};

use super::{FIVE_PER_YEAR, LONG_TIMEOUT, Node};
use crate::fixture::{EPOCH, check, create_isolated_options, retry_ms};
use crate::node::{concurrent_decisions_are_batched, racing_nodes_admit_exactly_the_limit};

#[tokio::test(flavor = "multi_thread")]
async fn four_racing_nodes_admit_exactly_the_limit() {
    let (redis, cluster) = (Redis::start(), Cluster::start());
    for url in [redis.url(), cluster.url()] {
        racing_nodes_admit_exactly_the_limit(&url).await;
    }
}

#[tokio::test]
async fn time_comes_from_redis_regardless_of_the_nodes_clocks() {
    let (redis, options) = (Redis::start(), create_isolated_options());
    let policy = Reader::default()
        .yaml("rules: [{ name: r, by: global, limit: 1/10m burst 4 }]")
        .unwrap()
        .policy;
    let node = async |time| {
        let store = RedisStore::connect(redis.url().parse().unwrap(), options.clone()).await;
        Node(
            Gate::builder()
                .policy(policy.clone())
                .clock(ManualClock::starting_at(Millis(time)))
                .store(store)
                .build(),
        )
    };
    let nodes = [node(EPOCH).await, node(EPOCH + 3_600_000).await];
    let mut admitted = 0;
    for node in nodes.iter().cycle().take(20) {
        admitted += u32::from(node.decide("").await.is_allowed());
    }
    assert_eq!(admitted, 4);
}

#[tokio::test]
async fn concurrent_decisions_are_batched_and_each_gets_its_own_result() {
    let redis = Redis::start();
    concurrent_decisions_are_batched(&redis.url()).await;
}

#[tokio::test]
async fn an_exhausted_key_is_refused_from_the_cache_for_at_most_a_second() {
    let (redis, options, clock) =
        (Redis::start(), create_isolated_options(), ManualClock::starting_at(Millis(EPOCH)));
    let rules = "rules: [{ name: api, by: user, limit: 1/1h, plans: { pro: 2/1h } }]";
    let node = async || {
        let store = RedisStore::connect_with_clock(
            redis.url().parse().unwrap(),
            options.clone(),
            clock.clone(),
        )
        .await;
        Node(
            Gate::builder()
                .policy(Reader::default().yaml(rules).unwrap().policy)
                .store(store)
                .build(),
        )
    };
    let (node, other) = (node().await, node().await);
    for user in ["user=a", "user=b"] {
        node.charge(user).await;
        assert!(!node.decide(user).await.is_allowed());
    }
    assert_eq!(node.charge("user=b|plan=pro").await, 0);

    other.0.reset(&check("user=a")).await.unwrap();
    clock.advance(Duration::from_millis(999));
    assert_eq!(retry_ms(&node.decide("user=a").await), Some(3_599_001));
    clock.advance(Duration::from_millis(1));
    assert_eq!(node.charge("user=a").await, 0);
}

#[tokio::test]
async fn a_local_rule_counts_on_each_node_separately() {
    let redis = Redis::start();
    for _ in 0..2 {
        let node = Node::new(
            &redis.url(),
            LONG_TIMEOUT,
            "{ name: api, by: user, limit: 5/1h, engine: local }",
        )
        .await;
        assert_eq!(node.charge("user=a").await, 4);
    }
    assert!(redis.counters().is_empty());
}

#[tokio::test]
async fn shutdown_removes_a_node_from_the_count_and_drop_closes_its_connection() {
    let redis = Redis::start();
    let nodes = Node::start_many(2, &redis.url(), LONG_TIMEOUT, FIVE_PER_YEAR).await;
    let clients = || redis.run::<String>("CLIENT LIST").lines().count();
    wait_until_async(async || clients() == 3).await;
    nodes[0].0.shutdown().await;
    assert_eq!(redis.run::<u64>("ZCARD tidegate:1:nodes"), 1);
    assert_eq!(nodes[0].charge("user=a").await, 4);
    drop(nodes);
    wait_until_async(async || clients() == 1).await;
}

#[tokio::test]
async fn keys_spread_over_a_cluster_and_a_dead_shard_degrades_only_its_own() {
    let mut cluster = Cluster::start();
    let node =
        Node::new(&cluster.url(), LONG_TIMEOUT, "{ name: api, by: user, limit: [5/52w, 9/51w] }")
            .await;
    let users: Vec<_> = (0..300).map(|index| format!("user={index}")).collect();
    join_all(users.iter().map(|user| node.charge(user))).await;
    let users_on = cluster.shards.each_ref().map(|shard| shard.counters().len() / 2);
    assert!(users_on.iter().all(|&count| count > 70), "{users_on:?}");

    cluster.shards[0].kill();
    let mut exact = 0;
    for user in &users {
        let decision = node.decide(user).await;
        assert_eq!(decision.remaining(), 3);
        exact += usize::from(!decision.is_degraded());
    }
    assert_eq!(exact, users_on[1] + users_on[2]);
}
