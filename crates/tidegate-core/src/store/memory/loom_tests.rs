//! Tests that explore the interleavings of small races on the table, under the loom model checker.

use loom::thread;

use super::MemoryStore;
use super::entry::Entry;
use super::fingerprint::Fingerprinter;
use crate::algorithm::{Action, Fit, Record, State};
use crate::base::clock::{Millis, TimeSource};
use crate::store::{Meter, Operation};
use tidegate_limit::{Algorithm, Limit};

/// Spawns a thread with a larger stack, as an unoptimized check overflows loom's default.
fn spawn<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> thread::JoinHandle<T> {
    thread::Builder::new().stack_size(1 << 16).spawn(work).unwrap()
}

fn check_model(scenario: impl Fn() + Copy + Send + Sync + 'static) {
    let mut model = loom::model::Builder::new();
    model.preemption_bound = Some(3);
    model.max_branches = 100_000;
    model.check(move || spawn(scenario).join().unwrap());
}

fn create_store(max_keys: u64) -> MemoryStore {
    MemoryStore::empty(max_keys, Fingerprinter::new(7), TimeSource::default())
}

fn create_meter(limit: &str, algorithm: Algorithm) -> Meter {
    Meter::new("rule", Limit::new(limit, algorithm).unwrap().quotas()[0])
}

fn try_charge(store: &MemoryStore, meter: Meter, keys: &[&'static str], now: u64) -> bool {
    let charge = |key: &&'static str| Operation {
        meter: &meter,
        key: key.as_bytes(),
        action: Action::Charge(1),
    };
    let operations = Vec::from_iter(keys.iter().map(charge));
    let verdicts = store.apply_operations(&operations, super::ClockMode::At(Millis(now)));
    verdicts.iter().all(|verdict| verdict.fit == Fit::Now)
}

/// Runs two transactions concurrently, and returns whether each was admitted.
fn race_charges(
    store: &MemoryStore,
    meter: Meter,
    transactions: [(&'static [&'static str], u64); 2],
) -> [bool; 2] {
    let [(keys, now), (other_keys, other_now)] = transactions;
    let shared = store.clone();
    let other = spawn(move || try_charge(&shared, meter, other_keys, other_now));
    [try_charge(store, meter, keys, now), other.join().unwrap()]
}

#[test]
fn a_read_is_never_torn() {
    check_model(|| {
        let entry = std::sync::Arc::new(Entry::default());
        let shared_entry = entry.clone();
        // The writer goes first, so that each load has both old and new values to choose from.
        let reader = spawn(move || shared_entry.try_read().map(|snapshot| snapshot.state()));
        for number in 1..=2 {
            let state = State { at: Millis(0), used: number, extra: number };
            entry.lock().set(Record { state, expires: Millis(1) });
        }
        if let Some(state) = reader.join().unwrap() {
            assert_eq!(state.used, state.extra);
        }
    });
}

#[test]
fn exactly_one_racing_charge_gets_the_last_unit() {
    for algorithm in [Algorithm::TokenBucket, Algorithm::SlidingWindowLog] {
        check_model(move || {
            let (store, meter) = (create_store(4), create_meter("2/1h", algorithm));
            assert!(try_charge(&store, meter, &["a"], 0));
            let [first, second] = race_charges(&store, meter, [(&["a"], 0), (&["a"], 0)]);
            assert_ne!(first, second);
        });
    }
}

#[test]
fn concurrent_inserts_of_a_key_create_one_counter() {
    check_model(|| {
        let [first, second] = race_charges(
            &create_store(4),
            create_meter("1/1h", Algorithm::TokenBucket),
            [(&["a"], 0), (&["a"], 0)],
        );
        assert_ne!(first, second);
    });
}

#[test]
fn transactions_in_opposite_orders_are_atomic_and_do_not_deadlock() {
    for algorithm in [Algorithm::TokenBucket, Algorithm::SlidingWindowLog] {
        check_model(move || {
            let (store, meter) = (create_store(4), create_meter("2/1h", algorithm));
            assert!(try_charge(&store, meter, &["a", "b"], 0));
            let [first, second] = race_charges(&store, meter, [(&["a", "b"], 0), (&["b", "a"], 0)]);
            assert_ne!(first, second);
        });
    }
}

#[test]
fn rebuilding_a_shard_loses_no_concurrent_charge() {
    check_model(|| {
        let (store, meter) = (create_store(9), create_meter("2/1h", Algorithm::SlidingWindowLog));
        assert!(try_charge(&store, meter, &["a", "b"], 0));
        let slots = store.stats().slots;
        assert_eq!(race_charges(&store, meter, [(&["a"], 0), (&["c"], 0)]), [true, true]);
        assert!(store.stats().slots > slots);
        assert!(!try_charge(&store, meter, &["a"], 0));
    });
}

#[test]
fn evicting_an_expired_key_loses_no_concurrent_charge() {
    check_model(|| {
        let (store, meter) = (create_store(1), create_meter("1/1s", Algorithm::FixedWindow));
        assert!(try_charge(&store, meter, &["a"], 0));
        assert_eq!(race_charges(&store, meter, [(&["a"], 5_000), (&["b"], 5_000)]), [true, true]);
        assert!(!try_charge(&store, meter, &["a"], 5_000));
        assert!(!try_charge(&store, meter, &["b"], 5_000));
    });
}

#[test]
fn a_key_leaving_the_overflow_counter_inherits_a_concurrent_charge() {
    check_model(|| {
        let store = create_store(1);
        let (short, long) = (
            create_meter("1/1s", Algorithm::FixedWindow),
            create_meter("2/1h", Algorithm::FixedWindow),
        );
        assert!(try_charge(&store, short, &["tenant"], 0));
        assert!(try_charge(&store, long, &["a"], 0));
        // The table is still full for one thread, and has capacity for the other.
        let [first, second] = race_charges(&store, long, [(&["a"], 999), (&["a"], 1_000)]);
        assert_ne!(first, second);
    });
}
