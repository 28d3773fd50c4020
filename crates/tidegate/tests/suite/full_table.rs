//! A memory table at `max_keys`, and its keys after capacity becomes available.

use std::time::Duration;

use tidegate::config::Reader;
use tidegate::store::MemoryStore;
use tidegate::{Algorithm, Gate, Limit, Limiter, ManualClock, Millis, Settlement};

use crate::fixture::{EPOCH, check, retry_ms};
use crate::timelines::ALGORITHMS;

struct FullTable {
    store: MemoryStore,
    clock: ManualClock,
}

impl FullTable {
    /// Creates a table whose only counter belongs to another key for a year.
    fn new() -> Self {
        let clock = ManualClock::starting_at(Millis(EPOCH));
        let store = MemoryStore::with_max_keys(1).unwrap().with_clock(clock.clone());
        let occupant = Limiter::with_store("1/52w".parse().unwrap(), store.clone());
        assert!(!occupant.check("occupant").is_degraded());
        Self { store, clock }
    }

    fn create_limiter(&self, limit: &Limit) -> Limiter {
        Limiter::with_store(limit.clone(), self.store.clone())
    }

    /// Saves the table, and restores it with capacity for every key.
    fn restore_with_capacity(&self) -> MemoryStore {
        let mut snapshot = Vec::new();
        self.store.save(&mut snapshot).unwrap();
        MemoryStore::new().with_clock(self.clock.clone()).restore(&snapshot[..]).unwrap()
    }
}

#[test]
fn each_key_inherits_only_its_own_usage_from_an_overflow_counter() {
    let table = FullTable::new();
    let limit = "10/month".parse().unwrap();
    let limiter = table.create_limiter(&limit);
    let was_allowed = Vec::from_iter((0..11_000_u64).map(|key| limiter.check(key).is_allowed()));
    assert!(was_allowed.contains(&false), "no overflow counter was exhausted");

    let limiter = Limiter::with_store(limit, table.restore_with_capacity());
    for key in 0..11_000_u64 {
        let decision = limiter.check(key);
        let expected = 9 - u64::from(was_allowed[key as usize]);
        assert_eq!((decision.remaining(), decision.is_degraded()), (expected, false), "{key}");
    }
    for new_key in 200_000..201_000_u64 {
        let decision = limiter.peek(new_key);
        assert_eq!((decision.remaining(), decision.is_degraded()), (10, false));
        assert_eq!(limiter.check(new_key + 1_000).remaining(), 9);
    }
}

#[test]
fn every_algorithm_carries_over_the_usage_of_each_key() {
    for algorithm in ALGORITHMS {
        // A leaky bucket needs an explicit burst, and a second limit takes the transaction path.
        let text = if algorithm.is_bucket() { "100/1h burst 100" } else { "100/1h" };
        let single = Limit::new(text, algorithm).unwrap();
        let stacked = single.clone().and(Limit::new("1000/1d", Algorithm::FixedWindow).unwrap());
        for limit in [single, stacked.unwrap()] {
            let table = FullTable::new();
            let limiter = table.create_limiter(&limit);
            let get_cost = |key: u64| 1 + key % 3;
            assert!((0..1_000).all(|key| limiter.check_n(key, get_cost(key)).is_allowed()));

            let limiter = Limiter::with_store(limit.clone(), table.restore_with_capacity());
            for key in 0..1_000 {
                let remaining = limiter.peek(key).remaining();
                assert_eq!(remaining, 100 - get_cost(key), "{algorithm:?} {limit}");
            }
        }
    }
}

#[test]
fn a_heavy_key_retains_its_usage_among_more_keys_than_are_tracked() {
    let table = FullTable::new();
    let limit = "1000/month".parse().unwrap();
    let limiter = table.create_limiter(&limit);
    assert!(limiter.check_n("large", 600).is_allowed());
    // Only the keys that map to the one live overflow counter are degraded in a peek.
    let colliding_keys = (0_u64..).filter(|&key| limiter.peek(key).is_degraded());
    assert!(colliding_keys.take(300).all(|key| limiter.check(key).is_allowed()));

    let limiter = Limiter::with_store(limit, table.restore_with_capacity());
    let remaining = limiter.peek("large").remaining();
    assert!((401..=400 + 1_000 / 129).contains(&remaining), "{remaining}");
}

#[test]
fn usage_of_an_earlier_window_is_not_carried_over() {
    let table = FullTable::new();
    let limit = Limit::new("100/1d", Algorithm::FixedWindow).unwrap();
    let limiter = table.create_limiter(&limit);
    assert!(limiter.check_n("alice", 50).is_allowed());
    table.clock.advance(Duration::from_hours(24));
    assert!(limiter.check("alice").is_allowed());
    assert!((0..10_000_u64).all(|key| limiter.check(key).is_allowed()));

    let limiter = Limiter::with_store(limit, table.restore_with_capacity());
    assert_eq!(limiter.peek("alice").remaining(), 99);
}

#[test]
fn a_reset_applies_only_after_the_key_leaves_the_overflow_counter() {
    let table = FullTable::new();
    let limit = "1/month".parse().unwrap();
    let limiter = table.create_limiter(&limit);
    assert!(limiter.check("alice").is_allowed());
    limiter.reset("alice");
    assert!(!limiter.peek("alice").is_allowed());
    assert!(Limiter::with_store(limit, table.restore_with_capacity()).check("alice").is_allowed());
}

#[tokio::test]
async fn a_settled_cost_is_carried_over_instead_of_its_estimate() {
    let rules = "rules: [{ name: api, by: user, limit: 100/month }]";
    let policy = Reader::default().yaml(rules).unwrap().policy;
    for settled_cost in [0, 10, 70] {
        let table = FullTable::new();
        let gate = Gate::builder().policy(policy.clone()).memory(table.store.clone()).build();
        let (decision, hold) = gate.hold(&check("user=alice|cost=40")).await.unwrap();
        assert!(decision.is_allowed() && decision.is_degraded());
        hold.settle(Settlement::new().cost(settled_cost)).await.unwrap();

        let gate =
            Gate::builder().policy(policy.clone()).memory(table.restore_with_capacity()).build();
        let decision = gate.check(&check("user=alice|cost=0")).await.unwrap();
        assert_eq!(decision.remaining(), 100 - settled_cost);
    }
}

#[tokio::test]
async fn a_hold_id_from_a_full_table_can_be_settled() {
    let rules = "rules: [{ name: api, by: user, limit: 1 concurrent }]";
    let policy = Reader::default().yaml(rules).unwrap().policy;
    let gate = Gate::builder().policy(policy).memory(FullTable::new().store).build();
    // The holds outnumber the timer headroom, so each must reuse the slot of a settled one.
    for _ in 0..3_000 {
        let decision = gate.check(&check("user=alice")).await.unwrap();
        assert!(decision.is_allowed() && decision.is_degraded());
        assert!(gate.settle(decision.hold().unwrap(), &Settlement::new()).await.unwrap());
    }
}

#[test]
fn a_refusal_by_an_overflow_counter_advertises_two_seconds() {
    for limits in [&["1/month"][..], &["1/month", "5/day"]] {
        let limit = Limit::stack(limits, Algorithm::FixedWindow).unwrap();
        let limiter = FullTable::new().create_limiter(&limit);
        assert!(limiter.check("alice").is_allowed());
        for refusal in [limiter.check("alice"), limiter.peek("alice")] {
            assert!(refusal.is_degraded());
            assert_eq!(retry_ms(&refusal), Some(2_000));
            assert_eq!(refusal.reset_after(), Some(Duration::from_secs(2)));
        }
    }
}

#[test]
fn the_table_is_reported_as_full_for_a_minute_after_an_overflow() {
    let table = FullTable::new();
    assert_eq!(table.store.get_capacity_error(), None);
    assert!(table.create_limiter(&"1/1s".parse().unwrap()).check("alice").is_degraded());
    table.clock.advance(Duration::from_millis(59_999));
    assert!(table.store.get_capacity_error().unwrap().contains("max_keys"));
    table.clock.advance(Duration::from_millis(1));
    assert_eq!(table.store.get_capacity_error(), None);
}
