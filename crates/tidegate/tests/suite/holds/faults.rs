//! Holds and bans across nodes, restarts and outages, and in a full table.

use std::time::Duration;

use tidegate::store::MemoryStore;
use tidegate::{Gate, Reason, Settlement};
use tidegate_testkit::{Proxy, Redis};

use super::cost;
use crate::fixture::{Fixture, StoreKind, assert_within, check};

const RULES: &str = "rules:
  - { name: api, by: key, limit: [100/52w, 1 concurrent] }
  - { name: login, by: key, match: by-name, limit: 1/52w, ban: { after: 1/1m, for: 100w } }";

async fn start_node(url: &str) -> Fixture {
    let store = format!("store: {{ url: '{url}', timeout: 5s, breaker: {{ recovery: 50ms }} }}");
    Fixture {
        gate: Gate::from_yaml(&format!("{store}\n{RULES}")).await.unwrap(),
        clock: Default::default(),
    }
}

pub async fn holds_and_bans_are_shared_between_nodes(url: &str) {
    let (first, second) = (start_node(url).await, start_node(url).await);
    let id = first.open_hold("key=a|cost=50").await;
    assert_eq!(second.outcomes(&["key=a"]).await, "-");
    assert_eq!(first.outcomes(&["key=a|rule=login"; 2]).await, "+-");
    drop(first);

    let third = start_node(url).await;
    assert!(third.gate.renew(&id, None).await.unwrap() && third.settle(&id, cost(70)).await);
    assert!(!second.settle(&id, cost(0)).await);
    assert_eq!(second.decide("key=a").await.remaining(), 0);
    assert_eq!(second.get_remaining("key=a").await, [29, 0]);
    assert_eq!(second.decide("key=a|rule=login").await.reason(), Some(Reason::Banned));
}

#[tokio::test]
async fn holds_and_bans_are_shared_between_nodes_and_their_keys_expire() {
    let redis = Redis::start();
    holds_and_bans_are_shared_between_nodes(&redis.url()).await;
    for key in redis.run::<Vec<String>>("KEYS *") {
        assert_ne!(redis.run::<i64>(&format!("PTTL {key}")), -1, "{key}");
    }
}

#[tokio::test]
async fn settled_holds_leave_no_keys() {
    let redis = Redis::start();
    let node = start_node(&redis.url()).await;
    for _ in 0..100 {
        assert!(node.settle(&node.open_hold("key=a").await, Settlement::new()).await);
    }
    assert_eq!(redis.counters().len(), 1);
}

#[tokio::test]
async fn a_slot_whose_reply_was_lost_is_freed_and_its_hold_is_settled_once() {
    let redis = Redis::start();
    let proxy = Proxy::to(redis.port);
    let (partitioned, other) = (start_node(&proxy.url()).await, start_node(&redis.url()).await);
    let earlier = partitioned.open_hold("key=b").await;
    proxy.drop_replies(true);
    let decision = partitioned
        .gate
        .check(&check("key=a|cost=5").hold_for(Duration::from_hours(1)))
        .await
        .unwrap();
    proxy.drop_replies(false);
    assert!(decision.is_allowed() && decision.is_degraded());
    assert_within(1, async || other.get_remaining("key=a").await == [95, 1]).await;
    assert!(partitioned.settle(decision.hold().unwrap(), cost(1)).await);
    assert!(!other.settle(decision.hold().unwrap(), cost(1)).await);
    assert_eq!(other.get_remaining("key=a").await, [99, 1]);

    proxy.drop_replies(true);
    assert!(partitioned.gate.settle(&earlier, &cost(9)).await.unwrap_err().is_transient());
    proxy.drop_replies(false);
    assert_within(1, async || partitioned.gate.settle(&earlier, &cost(9)).await.is_ok()).await;
    assert_eq!(other.get_remaining("key=b").await, [91, 1]);
}

#[tokio::test]
async fn holds_and_bans_are_restored_from_the_counter_file() {
    let fixture = Fixture::new(StoreKind::Memory, RULES).await;
    assert!(fixture.settle(&fixture.open_hold("key=a|cost=10").await, Settlement::new()).await);
    let id = fixture.open_hold("key=a|cost=50").await;
    assert_eq!(fixture.outcomes(&["key=a|rule=login"; 2]).await, "+-");
    let mut file = Vec::new();
    fixture.gate.memory().save(&mut file).unwrap();

    let memory = MemoryStore::new().with_clock(fixture.clock.clone()).restore(&file[..]).unwrap();
    let fixture = Fixture {
        gate: Gate::builder().memory(memory).policy(fixture.gate.policy()).build(),
        ..fixture
    };
    assert_eq!(fixture.get_remaining("key=a").await, [40, 0]);
    assert!(fixture.at(1_000).settle(&id, cost(0)).await);
    assert_eq!(fixture.get_remaining("key=a").await, [90, 1]);
    assert_eq!(fixture.decide("key=a|rule=login").await.reason(), Some(Reason::Banned));
}

#[tokio::test]
async fn open_holds_cannot_grow_the_table_without_bound() {
    let fixture =
        Fixture::new(StoreKind::Memory, "rules: [{ name: r, by: global, limit: 1000000/1h }]")
            .await;
    let memory = MemoryStore::with_max_keys(100).unwrap().with_clock(fixture.clock.clone());
    let gate = Gate::builder().memory(memory).policy(fixture.gate.policy()).build();
    let mut last = String::new();
    for _ in 0..20_000 {
        last = gate
            .check(&check("").hold_for(Duration::from_secs(60)))
            .await
            .unwrap()
            .hold()
            .unwrap()
            .to_owned();
    }
    assert!(gate.memory().stats().slots < 4_096, "{:?}", gate.memory());
    assert!(!gate.settle(&last, &cost(0)).await.unwrap());
}

#[tokio::test(start_paused = true)]
async fn a_guard_renews_its_slot_until_it_is_dropped() {
    let fixture = Fixture::new(StoreKind::Memory, RULES).await;
    let (_, hold) = fixture.gate.hold(&check("key=a")).await.unwrap();
    for second in 1..200 {
        tokio::time::advance(Duration::from_secs(1)).await;
        assert_eq!(fixture.at(second * 1_000).get_remaining("key=a").await[1], 0, "at {second}");
    }
    drop(hold);
    assert_eq!(fixture.get_remaining("key=a").await[1], 1);
}
