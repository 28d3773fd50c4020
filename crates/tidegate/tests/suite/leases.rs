//! `engine: leased`, with several nodes on each store.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};

use tidegate::config::Reader;
use tidegate::store::{Action, Applying, Operation, Store, StoreError, Telling};
use tidegate::{Decision, Gate, Settlement};
use tidegate_testkit::wait_until_async;

use crate::fixture::{Fixture, StoreKind, assert_within, check, on_every_store, retry_ms};

on_every_store!(
    a_hot_key_is_decided_in_memory,
    a_cold_key_and_a_small_limit_are_not_leased,
    one_node_admits_exactly_the_limit_at_any_cost,
    unused_quota_is_returned_after_a_second_on_reload_and_at_shutdown,
    a_lease_ends_with_its_window,
    a_lowered_limit_applies_immediately,
    a_refusal_by_another_rule_does_not_debit_a_lease,
    a_hold_is_charged_in_the_store,
    overloaded_nodes_use_nearly_all_of_each_window_and_no_more,
    a_killed_node_loses_only_its_leased_quota,
    a_reset_waits_for_leases_and_restores_exactly_the_limit,
    the_retry_time_is_capped_while_quota_may_be_leased,
    during_an_outage_the_lease_is_used_before_on_failure_applies,
);

const WINDOW: &str = "limit: 2000/1h, algorithm: fixed-window";
/// None of these limits refills during a test.
const LEASABLE_LIMITS: [&str; 4] =
    [WINDOW, "limit: 2000/52w", "limit: 2000/52w, refill: interval", "limit: 2000/year"];

/// One node's connection to the fixture's store.
struct Link {
    target: Gate,
    nodes: u64,
    link_state: Arc<LinkState>,
}

#[derive(Default)]
struct LinkState {
    call_count: AtomicU64,
    in_flight_count: AtomicU64,
    is_down: AtomicBool,
}

impl Link {
    fn store(&self) -> &dyn Store {
        self.target.store().unwrap_or(self.target.memory())
    }
}

impl Store for Link {
    fn apply(&self, operations: &[Operation<'_>]) -> Applying {
        if self.link_state.is_down.load(SeqCst) {
            return Box::pin(async { Err(StoreError::not_run("the link is down")) });
        }
        // The canary that detects data loss is not traffic.
        if matches!(operations[0].action, Action::Start(length_ms) if length_ms > 86_400_000) {
            return self.store().apply(operations);
        }
        let (link_state, applying) = (self.link_state.clone(), self.store().apply(operations));
        link_state.call_count.fetch_add(1, SeqCst);
        link_state.in_flight_count.fetch_add(1, SeqCst);
        Box::pin(async move {
            let result = applying.await;
            link_state.in_flight_count.fetch_sub(1, SeqCst);
            result
        })
    }

    fn secret(&self) -> Telling<'_> {
        self.store().secret()
    }

    fn nodes(&self) -> u64 {
        self.nodes
    }
}

struct Node {
    gate: Gate,
    link_state: Arc<LinkState>,
}

impl Node {
    fn load(&self, rules: &str) {
        self.gate.set_policy(Reader::default().yaml(rules).unwrap().policy);
    }

    /// Makes a decision, and waits for the store calls that it started.
    async fn decide(&self, attributes: &str) -> Decision {
        let decision = self.gate.check(&check(attributes)).await.unwrap();
        tokio::task::yield_now().await;
        while self.link_state.in_flight_count.load(SeqCst) > 0 {
            tokio::time::sleep(std::time::Duration::from_millis(1)).await;
        }
        decision
    }

    async fn count_admitted(&self, check_count: u64, attributes: &str) -> u64 {
        let mut admitted = 0;
        for _ in 0..check_count {
            admitted += u64::from(self.decide(attributes).await.is_allowed());
        }
        admitted
    }
}

fn build_leased_rules(keys: &str) -> String {
    format!("rules: [{{ name: api, by: global, engine: leased, {keys} }}]")
}

/// Starts `count` nodes. The fixture's gate has the same rule without leases, so it reads the
/// store's counter.
async fn start_nodes(kind: StoreKind, count: u64, keys: &str) -> (Fixture, Vec<Node>) {
    let fixture = Fixture::new(kind, &build_leased_rules(keys).replace("leased", "shared")).await;
    let start = |_| {
        let link_state = Arc::<LinkState>::default();
        let link =
            Link { target: fixture.gate.clone(), nodes: count, link_state: link_state.clone() };
        let node = Node {
            gate: Gate::builder().clock(fixture.clock.clone()).store(link).build(),
            link_state,
        };
        node.load(&build_leased_rules(keys));
        node
    };
    let nodes = (0..count).map(start).collect();
    (fixture, nodes)
}

async fn get_store_remaining(fixture: &Fixture) -> u64 {
    fixture.decide("cost=0").await.remaining()
}

async fn a_hot_key_is_decided_in_memory(kind: StoreKind) {
    for keys in LEASABLE_LIMITS {
        let (fixture, nodes) = start_nodes(kind, 1, keys).await;
        for used in 1..=1_000 {
            let decision = nodes[0].decide("").await;
            assert!(decision.is_allowed() && !decision.is_degraded(), "{keys}");
            assert_eq!((decision.remaining(), decision.limit()), (2_000 - used, Some(2_000)));
        }
        let call_count = nodes[0].link_state.call_count.load(SeqCst);
        assert!(call_count < 30, "{keys}: {call_count} calls");
        assert!(get_store_remaining(&fixture).await < 1_000, "{keys}");
        assert_eq!(nodes[0].decide("cost=0").await.remaining(), 1_000, "{keys}");
    }
}

async fn a_cold_key_and_a_small_limit_are_not_leased(kind: StoreKind) {
    let (fixture, nodes) = start_nodes(kind, 2, WINDOW).await;
    for used in 1..=30 {
        fixture.at(used * 100);
        assert!(nodes[0].decide("").await.is_allowed());
        assert_eq!(get_store_remaining(&fixture).await, 2_000 - used);
    }
    let (fixture, nodes) = start_nodes(kind, 2, "limit: 128/52w").await;
    assert_eq!(nodes[0].count_admitted(50, "").await, 50);
    assert_eq!(get_store_remaining(&fixture).await, 78);
    assert_eq!(nodes[1].count_admitted(80, "").await, 78);
}

async fn one_node_admits_exactly_the_limit_at_any_cost(kind: StoreKind) {
    for keys in LEASABLE_LIMITS {
        let (_fixture, nodes) = start_nodes(kind, 1, keys).await;
        assert_eq!(nodes[0].count_admitted(500, "").await, 500);
        let never = nodes[0].decide("cost=2001").await;
        assert_eq!((never.is_allowed(), never.retry_after()), (false, None), "{keys}");
        let refusal = nodes[0].decide("cost=1501").await;
        assert_eq!((refusal.retry_after().is_some(), refusal.remaining()), (true, 1_500), "{keys}");
        assert_eq!(nodes[0].count_admitted(1, "cost=1500").await, 1, "{keys}");
        assert_eq!(nodes[0].count_admitted(3, "").await, 0, "{keys}");
    }
}

async fn unused_quota_is_returned_after_a_second_on_reload_and_at_shutdown(kind: StoreKind) {
    for keys in LEASABLE_LIMITS {
        let (fixture, nodes) = start_nodes(kind, 1, keys).await;
        for round in 1..=3 {
            assert_eq!(nodes[0].count_admitted(100, "").await, 100);
            let unused = 2_000 - 100 * round;
            assert!(get_store_remaining(&fixture).await < unused, "{keys}");
            match round {
                1 => _ = fixture.at(1_000),
                2 => nodes[0].load(&build_leased_rules(keys)),
                _ => {
                    nodes[0].gate.shutdown().await;
                    assert_eq!(get_store_remaining(&fixture).await, unused, "{keys}");
                }
            }
            assert_within(1, async || get_store_remaining(&fixture).await == unused).await;
        }
    }
}

async fn a_lease_ends_with_its_window(kind: StoreKind) {
    let (fixture, nodes) = start_nodes(kind, 2, "limit: 2000/1s, algorithm: fixed-window").await;
    fixture.at(400);
    assert_eq!(nodes[0].count_admitted(100, "").await, 100);
    assert!(get_store_remaining(&fixture).await < 1_900);
    fixture.at(1_000);
    assert_eq!(nodes[1].count_admitted(1, "cost=2000").await, 1);
    // The lease is neither used in the new window, nor returned to it.
    assert_eq!(nodes[0].count_admitted(3, "").await, 0);
    assert_eq!(get_store_remaining(&fixture).await, 0);
}

async fn a_lowered_limit_applies_immediately(kind: StoreKind) {
    let (_fixture, nodes) =
        start_nodes(kind, 1, &format!("{WINDOW}, plans: {{ free: 105/1h }}")).await;
    assert_eq!(nodes[0].count_admitted(100, "").await, 100);
    assert_eq!(nodes[0].count_admitted(10, "plan=free").await, 5);
}

async fn a_refusal_by_another_rule_does_not_debit_a_lease(kind: StoreKind) {
    let (fixture, nodes) = start_nodes(kind, 1, WINDOW).await;
    let strict_rule = "[{ name: few, by: user, missing: skip, limit: 2/52w }, ";
    nodes[0].load(&build_leased_rules(WINDOW).replace('[', strict_rule));
    assert_eq!(nodes[0].count_admitted(100, "").await, 100);
    assert_eq!(nodes[0].count_admitted(20, "user=alice").await, 2);
    let refusal = nodes[0].gate.check(&check("user=alice").detail(true)).await.unwrap();
    let remaining: Vec<_> =
        refusal.limits().iter().map(|limit| limit.decision.remaining()).collect();
    assert_eq!((refusal.rule(), remaining), (Some("few"), vec![0, 1_898]));
    nodes[0].gate.shutdown().await;
    assert_eq!(get_store_remaining(&fixture).await, 1_898);
}

async fn a_hold_is_charged_in_the_store(kind: StoreKind) {
    let (fixture, nodes) = start_nodes(kind, 1, WINDOW).await;
    assert_eq!(nodes[0].count_admitted(100, "").await, 100);
    let before = get_store_remaining(&fixture).await;
    let (decision, hold) = nodes[0].gate.hold(&check("cost=10")).await.unwrap();
    assert_eq!((decision.remaining(), get_store_remaining(&fixture).await), (1_890, before - 10));
    hold.settle(Settlement::new().cost(3)).await.unwrap();
    let (last_decision, _hold) = nodes[0].gate.hold(&check("cost=1897")).await.unwrap();
    assert_eq!((last_decision.is_allowed(), last_decision.remaining()), (true, 0));
}

async fn a_reset_waits_for_leases_and_restores_exactly_the_limit(kind: StoreKind) {
    let (fixture, nodes) = start_nodes(kind, 2, WINDOW).await;
    assert_eq!(nodes[1].count_admitted(100, "").await, 100);
    let (global_check, call_count) = (check(""), || nodes[0].link_state.call_count.load(SeqCst));
    let paused = wait_until_async(async || {
        call_count() > 0 && nodes[0].link_state.in_flight_count.load(SeqCst) == 0
    });
    let concurrent_checks = async {
        // These would renew the lease beyond the reset.
        fixture.at(200);
        assert_eq!(nodes[1].count_admitted(60, "").await, 60);
        fixture.at(1_000);
    };
    // It is polled only now and afterwards, so that its one-second wait in real time cannot end
    // early.
    let mut reset = std::pin::pin!(nodes[0].gate.reset(&global_check));
    tokio::select! { _ = &mut reset => panic!("the reset did not wait"), () = paused => {} }
    concurrent_checks.await;
    reset.await.unwrap();
    assert_eq!(nodes[0].count_admitted(1, "cost=2000").await, 1);
    assert_eq!(nodes[1].count_admitted(3, "").await, 0);
    nodes[1].gate.shutdown().await;
    assert_eq!(get_store_remaining(&fixture).await, 0);
}

async fn the_retry_time_is_capped_while_quota_may_be_leased(kind: StoreKind) {
    let (fixture, nodes) = start_nodes(kind, 2, WINDOW).await;
    assert_eq!(nodes[0].count_admitted(100, "").await, 100);
    assert_eq!(retry_ms(&nodes[1].decide("cost=1900").await), Some(1_100));
    fixture.at(1_100);
    assert_within(1, async || get_store_remaining(&fixture).await == 1_900).await;
    assert_eq!(nodes[1].count_admitted(1, "cost=1900").await, 1);
    // Once no lease can be open, the retry time is the end of the window.
    for (now, wait) in [(1_100, 1_100), (2_200, 1_100), (3_300, 3_596_700)] {
        fixture.at(now);
        assert_eq!(retry_ms(&nodes[1].decide("").await), Some(wait));
    }
}

async fn overloaded_nodes_use_nearly_all_of_each_window_and_no_more(kind: StoreKind) {
    for (count, is_skewed) in [(2, false), (2, true), (8, false), (8, true)] {
        let (fixture, nodes) =
            start_nodes(kind, count, "limit: 2000/1s, algorithm: fixed-window").await;
        for window in 0..2 {
            let mut admitted = 0;
            // The load is 3,000 checks per second, in groups of 50.
            for tick in 0..60 {
                fixture.at(window * 1_000 + tick * 1_000 / 60);
                let select_node =
                    |call| if is_skewed && call >= 5 { 0 } else { (call + tick) % count };
                let calls =
                    (0..50).map(|call| nodes[select_node(call) as usize].count_admitted(1, ""));
                admitted += futures_util::future::join_all(calls).await.iter().sum::<u64>();
            }
            assert!((1_980..=2_000).contains(&admitted), "{count} {is_skewed}: {admitted}");
        }
    }
}

async fn a_killed_node_loses_only_its_leased_quota(kind: StoreKind) {
    let (fixture, mut nodes) = start_nodes(kind, 2, WINDOW).await;
    assert_eq!(nodes[1].count_admitted(100, "").await, 100);
    let lost = 1_900 - get_store_remaining(&fixture).await;
    assert!((1..=100).contains(&lost), "{lost}");
    nodes.pop();
    fixture.at(5_000);
    assert_eq!(nodes[0].count_admitted(200, "cost=10").await, (1_900 - lost) / 10);
}

async fn during_an_outage_the_lease_is_used_before_on_failure_applies(kind: StoreKind) {
    for on_failure in ["refuse", "local"] {
        let (fixture, nodes) =
            start_nodes(kind, 2, &format!("{WINDOW}, on_failure: {on_failure}")).await;
        assert_eq!(nodes[0].count_admitted(100, "").await, 100);
        let lease = 1_900 - get_store_remaining(&fixture).await;
        let share =
            if on_failure == "local" { get_store_remaining(&fixture).await.div_ceil(2) } else { 0 };
        nodes[0].link_state.is_down.store(true, SeqCst);
        assert!(!nodes[0].decide("").await.is_degraded());
        assert_eq!(1 + nodes[0].count_admitted(2_000, "").await, lease + share, "{on_failure}");
        assert!(nodes[0].decide("").await.is_degraded());
        nodes[0].link_state.is_down.store(false, SeqCst);
        assert_eq!(nodes[0].count_admitted(100, "").await, 100);
        assert!(
            get_store_remaining(&fixture).await < 1_800 - lease - share,
            "leasing did not resume"
        );
    }
}

#[test]
fn an_unsupported_lease_is_rejected_at_load() {
    for (keys, cause) in [
        (
            "limit: 5/1m, algorithm: sliding-window-log",
            "a sliding-window-log limit cannot be leased",
        ),
        ("limit: 5/1m, algorithm: leaky-bucket", "a leaky-bucket limit cannot be leased"),
        ("limit: 5/1m, plans: { pro: 3 concurrent }", "a concurrent limit cannot be leased"),
        ("limit: 5/1m, charge_on: 401", "`charge_on` query the store"),
        ("limit: 5/1m, ban: { after: 3/1m, for: 1h }", "`ban` and"),
    ] {
        let error = Reader::default().yaml(&build_leased_rules(keys)).unwrap_err().to_string();
        assert!(error.contains(cause) && error.contains("rule `api`"), "{error}");
    }
}
