//! How much a node admits without the store, and what it charges afterwards.

use std::time::Duration;

use tidegate::{Decision, Reason, UsageLossKind};

use super::simulated_store::{Backend, LinkState, Node, run_background_tasks};
use crate::fixture::{check, retry_ms};

fn build_rules(keys: &str) -> String {
    format!("rules: [{{ name: api, by: user, {keys} }}]")
}

/// Starts one of `node_count` nodes. With `used`, the node first charges that many units in the
/// store.
async fn start_node(backend: &Backend, keys: &str, node_count: u64, used: Option<u64>) -> Node {
    let node = backend.start_node(&build_rules(keys), node_count);
    if let Some(used) = used {
        assert!(node.decide(&format!("user=a|cost={used}")).await.is_allowed());
    }
    node
}

#[tokio::test(start_paused = true)]
async fn the_allowance_depends_on_what_the_node_last_saw() {
    // (limit, nodes, units seen used, seconds since then, expected admissions)
    for (limit, node_count, used, age_seconds, expected) in [
        ("1000/month", 1, Some(999), 0, 1),
        ("1000/month", 3, Some(100), 59, 300),
        ("1000/month", 3, Some(999), 59, 1),
        ("1000/month", 1, Some(1_000), 0, 0),
        ("1000/month", 1, Some(100), 60, 9),
        ("1000/month", 3, Some(100), 60, 3),
        ("1000/month", 1, Some(996), 3_600, 4),
        ("1000/month", 1, Some(1_000), 3_600, 0),
        ("1000/month", 1, None, 0, 9),
        ("1000/day", 2, None, 0, 125),
        ("1000/6h", 3, None, 0, 334),
        ("10/year", 4, None, 0, 1),
        ("1000/1h", 2, Some(1_000), 1_800, 250),
        ("1000/1h, algorithm: sliding-window-log", 2, Some(600), 10, 200),
        ("1000/1h, algorithm: sliding-window-counter", 2, Some(600), 10, 200),
        ("1000/1h, refill: interval", 2, Some(600), 10, 200),
    ] {
        let backend = Backend::new();
        let node = start_node(&backend, &format!("limit: {limit}"), node_count, used).await;
        backend.clock.advance(Duration::from_secs(age_seconds));
        node.set_link(LinkState::Down);
        let admitted_count = node.count_admitted(1_100, "user=a").await;
        assert_eq!(admitted_count, expected, "{limit} {node_count} {used:?} {age_seconds}");
    }
}

#[tokio::test(start_paused = true)]
async fn an_unknown_key_gets_one_request_that_fits_its_limit() {
    // (units seen used an hour ago, cost, expected admissions)
    for (used, cost, expected) in [(None, 1_000, 1), (Some(400), 600, 1), (Some(400), 601, 0)] {
        let backend = Backend::new();
        let node = start_node(&backend, "limit: 1000/month", 3, used).await;
        backend.clock.advance(Duration::from_hours(1));
        node.set_link(LinkState::Down);
        assert_eq!(node.count_admitted(3, &format!("user=a|cost={cost}")).await, expected);
    }
}

#[tokio::test(start_paused = true)]
async fn a_bucket_refills_at_the_share_of_its_rate_and_a_window_only_when_it_ends() {
    // (limit, expected admissions after 0, 30 and 60 minutes)
    for (limit, expected) in
        [("100/1h", [20, 25, 25]), ("100/1h, algorithm: fixed-window", [20, 0, 50])]
    {
        let backend = Backend::new();
        let node = start_node(&backend, &format!("limit: {limit}"), 2, Some(60)).await;
        node.set_link(LinkState::Down);
        for expected_count in expected {
            assert_eq!(node.count_admitted(100, "user=a").await, expected_count, "{limit}");
            backend.clock.advance(Duration::from_mins(30));
        }
    }
}

#[tokio::test(start_paused = true)]
async fn only_a_key_that_is_known_to_be_exhausted_gets_a_long_retry_time() {
    let backend = Backend::new();
    let node = start_node(&backend, "limit: 1000/month", 2, Some(998)).await;
    assert!(node.decide("user=exhausted|cost=1000").await.is_allowed());
    node.set_link(LinkState::Down);
    assert!(node.decide("user=a").await.is_allowed());

    let above_allowance = node.decide("user=a").await;
    assert_eq!(above_allowance.reason(), Some(Reason::Unavailable));
    assert_eq!(retry_ms(&above_allowance), Some(2_000));
    let exhausted = node.decide("user=exhausted").await;
    assert_eq!(exhausted.reason(), Some(Reason::Limit));
    assert_eq!(retry_ms(&exhausted), Some(31 * 86_400_000));
    assert!(above_allowance.is_degraded() && exhausted.is_degraded());
}

#[tokio::test(start_paused = true)]
async fn recovery_charges_only_what_would_still_count() {
    // 40 are admitted at minute 0 and 10 at minute 45. (limit, minute of recovery, expected remaining)
    for (limit, recovery_minute, expected) in [
        ("100/1h, algorithm: fixed-window", 50, 50),
        ("100/1h, algorithm: fixed-window", 60, 100),
        ("100/1h, algorithm: sliding-window-log", 70, 90),
        ("100/1h, algorithm: sliding-window-counter", 90, 75),
        ("100/1h", 48, 95),
        ("100/1h, refill: interval", 59, 50),
        ("100/1h, refill: interval", 60, 100),
    ] {
        let backend = Backend::new();
        let node = start_node(&backend, &format!("limit: {limit}"), 1, None).await;
        node.set_link(LinkState::Down);
        assert_eq!(node.count_admitted(40, "user=a").await, 40);
        backend.clock.advance(Duration::from_mins(45));
        assert_eq!(node.count_admitted(10, "user=a").await, 10);
        backend.clock.advance(Duration::from_mins(recovery_minute - 45));
        node.set_link(LinkState::Up);
        run_background_tasks().await;
        let other = start_node(&backend, &format!("limit: {limit}"), 1, None).await;
        assert_eq!(other.get_remaining("user=a").await, [expected], "{limit} {recovery_minute}");
    }
}

#[tokio::test(start_paused = true)]
async fn outage_admissions_become_debt_when_the_store_has_no_capacity_left() {
    let backend = Backend::new();
    let partitioned = start_node(&backend, "limit: 100/1h", 2, Some(0)).await;
    partitioned.set_link(LinkState::Down);
    assert_eq!(partitioned.count_admitted(60, "user=a").await, 50);
    let connected = start_node(&backend, "limit: 100/1h", 2, Some(100)).await;
    partitioned.set_link(LinkState::Up);
    run_background_tasks().await;
    assert_eq!(retry_ms(&connected.decide("user=a").await), Some(51 * 36_000));
}

#[tokio::test(start_paused = true)]
async fn fail_open_admissions_are_charged_without_locking_the_key_out() {
    // (limit, expected retry time after recovery)
    for (limit, expected_ms) in [("10/1m", 6_000), ("10/1m, algorithm: fixed-window", 60_000)] {
        let backend = Backend::new();
        let node =
            start_node(&backend, &format!("limit: {limit}, on_failure: allow"), 1, None).await;
        for state in [LinkState::Down, LinkState::Overloaded] {
            node.set_link(state);
            assert_eq!(node.count_admitted(500, "user=a").await, 500);
        }
        node.set_link(LinkState::Up);
        assert_eq!(retry_ms(&node.decide("user=a").await), Some(expected_ms), "{limit}");
    }
}

#[tokio::test(start_paused = true)]
async fn overload_is_never_decided_from_an_allowance() {
    let backend = Backend::new();
    let node = start_node(&backend, "limit: 1000/1m", 1, Some(1)).await;
    node.set_link(LinkState::Overloaded);
    let decision = node.decide("user=a").await;
    assert_eq!((decision.reason(), retry_ms(&decision)), (Some(Reason::Unavailable), Some(2_000)));
    node.set_link(LinkState::Up);
    assert_eq!(node.get_remaining("user=a").await, [999]);
}

#[tokio::test(start_paused = true)]
async fn a_degraded_refusal_never_counts_towards_a_ban() {
    let backend = Backend::new();
    let keys = "limit: 2/1h, ban: { after: 2/10m, for: 1d }";
    let node = start_node(&backend, keys, 1, Some(2)).await;
    node.set_link(LinkState::Down);
    for _ in 0..10 {
        assert_eq!(node.decide("user=a").await.reason(), Some(Reason::Limit));
        backend.clock.advance(Duration::from_secs(1));
    }
    node.set_link(LinkState::Up);
    assert_eq!(node.decide("user=a").await.reason(), Some(Reason::Limit));
}

#[tokio::test(start_paused = true)]
async fn a_full_outage_table_refuses_new_keys_and_serves_the_others() {
    let backend = Backend::new();
    let node = start_node(&backend, "limit: 5/1m", 1, None).await;
    node.set_link(LinkState::Down);
    let mut admitted_count = 0;
    for index in 0..150 {
        admitted_count += node.count_admitted(1, &format!("user={index}")).await;
    }
    // A tenth of `max_keys`.
    assert_eq!(admitted_count, 100);
    assert_eq!(node.count_admitted(9, "user=0").await, 4);
    backend.clock.advance(Duration::from_mins(1));
    run_background_tasks().await;
    assert!(node.decide("user=149").await.is_allowed());
}

#[tokio::test(start_paused = true)]
async fn losses_of_usage_are_reported() {
    let list_kinds =
        |node: &Node| Vec::from_iter(node.gate.usage_losses().iter().map(|loss| loss.kind));
    let backend = Backend::new();
    let node = start_node(&backend, "limit: 1000/month", 1, Some(1)).await;
    run_background_tasks().await;
    assert_eq!(list_kinds(&node), []);
    backend.clear();
    run_background_tasks().await;
    assert_eq!(list_kinds(&node), [UsageLossKind::StoreDataLost]);

    backend.clock.advance(Duration::from_hours(1));
    node.set_link(LinkState::Down);
    assert!(node.decide("user=a").await.is_allowed());
    node.set_link(LinkState::LosingRequests);
    run_background_tasks().await;
    assert_eq!(list_kinds(&node), []);
    backend.clock.advance(Duration::from_mins(10));
    run_background_tasks().await;
    assert_eq!(list_kinds(&node), [UsageLossKind::ChargesDropped]);
}

#[tokio::test(start_paused = true)]
async fn a_refunded_local_charge_refuses_no_later_check_of_its_batch() {
    let rules = "defaults: { by: user, match: by-name }
rules:
  - { name: local, limit: 5/1d, engine: local }
  - { name: shared, limit: 1/month, on_failure: refuse }";
    for (link_state, reason) in
        [(LinkState::Up, Reason::Limit), (LinkState::Down, Reason::Unavailable)]
    {
        let node = Backend::new().start_node(rules, 1);
        assert!(node.decide("user=a|rule=shared").await.is_allowed());
        node.set_link(link_state);
        let mut checks = vec![check("user=a|rule=local|rule=shared"); 6];
        checks.push(check("user=a|rule=local|cost=5"));
        let decisions = node.gate.check_each(&checks).await.unwrap();
        let reasons = Vec::from_iter(decisions.iter().map(Decision::reason));
        assert_eq!(reasons[..6], [Some(reason); 6]);
        assert_eq!(reasons[6], None);
    }
}
