//! The memory store: growth, eviction, `max_keys`, concurrency, and the counter file.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::thread;

use sha2::{Digest, Sha256};
use tidegate::store::{MemoryStore, RestoreError};
use tidegate::{Algorithm, Check, Gate, Limit, Limiter, ManualClock, Millis};

use crate::fixture::{EPOCH, retry_ms};
use crate::timelines::ALGORITHMS;

struct Table {
    store: MemoryStore,
    clock: ManualClock,
}

impl Table {
    fn new(max_keys: u64) -> Self {
        let clock = ManualClock::starting_at(Millis(EPOCH));
        Self {
            store: MemoryStore::with_max_keys(max_keys).unwrap().with_clock(clock.clone()),
            clock,
        }
    }

    fn create_limiter(&self, limit: &str, algorithm: Algorithm) -> Limiter {
        Limiter::with_store(Limit::new(limit, algorithm).unwrap(), self.store.clone())
    }

    fn create_window_limiter(&self, limit: &str) -> Limiter {
        self.create_limiter(limit, Algorithm::FixedWindow)
    }

    fn set_time(&self, milliseconds: u64) {
        self.clock.set(Millis(EPOCH + milliseconds));
    }

    fn save(&self) -> Vec<u8> {
        let mut file = Vec::new();
        self.store.save(&mut file).unwrap();
        file
    }

    fn restore(&self, file: &[u8]) -> Self {
        Self { store: self.store.restore(file).unwrap(), clock: self.clock.clone() }
    }
}

fn count_allowed(limiter: &Limiter, keys: std::ops::Range<u64>) -> u64 {
    keys.filter(|&key| limiter.check(key).is_allowed()).count() as u64
}

#[test]
fn growth_preserves_every_counter() {
    let table = Table::new(MemoryStore::DEFAULT_MAX_KEYS);
    let limiter = table.create_window_limiter("1/1h");
    assert_eq!(count_allowed(&limiter, 0..200_000), 200_000);
    assert_eq!(count_allowed(&limiter, 0..200_000), 0);
    assert!(table.store.stats().slots < 350_000, "{:?}", table.store);

    let restored = table.restore(&table.save());
    assert_eq!(restored.store.stats().keys, 200_000);
    assert_eq!(count_allowed(&restored.create_window_limiter("1/1h"), 0..200_000), 0);
}

#[test]
fn new_keys_reuse_the_slots_of_expired_keys() {
    let table = Table::new(MemoryStore::DEFAULT_MAX_KEYS);
    let limiter = table.create_window_limiter("1/1s");
    assert_eq!(count_allowed(&limiter, 0..100_000), 100_000);
    let slots = table.store.stats().slots;
    table.set_time(1_000);
    assert_eq!(count_allowed(&limiter, 100_000..200_000), 100_000);
    // The second set of keys is distributed over the shards slightly differently.
    assert!(table.store.stats().slots < slots + slots / 10, "{slots}, then {:?}", table.store);
}

#[test]
fn memory_is_bounded_when_short_lived_keys_churn_among_long_lived_ones() {
    let table = Table::new(MemoryStore::DEFAULT_MAX_KEYS);
    let (long_lived, short_lived) =
        (table.create_window_limiter("1/1d"), table.create_window_limiter("1/1s"));
    count_allowed(&long_lived, 0..20_000);
    for second in 0..300 {
        table.set_time(second * 1_000);
        assert_eq!(count_allowed(&short_lived, second * 1_000..(second + 1) * 1_000), 1_000);
    }
    // A table this small has four slots for each live key.
    assert!(table.store.stats().slots < 4 * 26_000, "{:?}", table.store);
    assert_eq!(count_allowed(&long_lived, 0..20_000), 0);
}

#[test]
fn a_key_is_retained_until_it_is_fully_replenished() {
    for algorithm in ALGORITHMS {
        let table = Table::new(1);
        let limiter = table.create_limiter("2/10s", algorithm);
        let reset_at = limiter.check("old").reset_at().unwrap().0 - EPOCH;
        table.set_time(reset_at - 1);
        assert!(limiter.check("early").is_degraded(), "{algorithm:?}");
        // Lifetimes above 16 s are rounded up slightly.
        table.set_time(reset_at + 2);
        assert!(!limiter.check("late").is_degraded(), "{algorithm:?}");
    }
}

#[test]
fn peeks_and_costs_above_the_capacity_insert_no_key() {
    let table = Table::new(10);
    let limiter = table.create_window_limiter("1/1s");
    assert!(limiter.peek("a").is_allowed() && limiter.check_n("b", 0).is_allowed());
    assert!(!limiter.check_n("c", 2).is_allowed());
    assert_eq!(table.store.stats().keys, 0);
}

#[test]
fn a_full_table_evicts_no_active_counter() {
    let table = Table::new(100);
    let limiter = table.create_window_limiter("1/1m");
    assert!(limiter.check("a").is_allowed());
    table.set_time(1);
    let degraded = (0..10_000).filter(|&key| limiter.check(key).is_degraded()).count();
    table.set_time(2);
    let decision = limiter.check("a");
    assert_eq!((retry_ms(&decision), decision.is_degraded()), (Some(59_998), false));
    let stats = table.store.stats();
    assert_eq!((stats.keys, stats.overflowed, degraded), (100, 9_901, 9_901));
    assert!(stats.slots <= 2 * (100 + 1_024) + 64);
    assert_eq!(count_allowed(&limiter, 0..10_000), 0);

    // Repeated overflows neither exceed `max_keys` nor prevent eviction.
    for minute in 1..5 {
        table.set_time(minute * 61_000);
        let dedicated_count =
            (0..10_000).filter(|key| !limiter.check((minute, key)).is_degraded()).count();
        assert_eq!((dedicated_count, table.store.stats().keys), (100, 100));
    }
}

#[test]
fn a_key_inherits_its_usage_from_the_overflow_counter() {
    for algorithm in ALGORITHMS {
        let table = Table::new(1);
        let limiter = table.create_limiter("1/1h", algorithm);
        assert!(table.create_window_limiter("1/1s").check("tenant").is_allowed());
        let shared = limiter.check("a");
        assert!(shared.is_allowed() && shared.is_degraded());
        table.set_time(5_000);
        let dedicated = limiter.check("a");
        assert!(!dedicated.is_allowed() && !dedicated.is_degraded(), "{algorithm:?}");
    }
}

#[test]
fn eviction_in_a_full_table_preserves_adjacent_keys() {
    let table = Table::new(3_000);
    let (long_lived, short_lived) =
        (table.create_window_limiter("1/1d"), table.create_window_limiter("1/1s"));
    count_allowed(&long_lived, 0..1_500);
    for second in 0..10 {
        table.set_time(second * 1_000);
        count_allowed(&short_lived, second * 1_500..(second + 1) * 1_500);
        assert!(
            (0..1_500)
                .map(|key| long_lived.peek(key))
                .all(|peek| !peek.is_allowed() && !peek.is_degraded())
        );
    }
}

#[test]
fn an_evicted_key_cannot_return_to_a_window_that_it_exhausted() {
    let table = Table::new(1);
    let limiter = table.create_window_limiter("1/1s");
    assert!(limiter.check("a").is_allowed());
    table.set_time(1_000);
    assert!(limiter.check("b").is_allowed());
    table.set_time(999);
    assert_eq!(limiter.check("a").reset_at(), Some(Millis(EPOCH + 2_000)));
}

#[test]
fn racing_threads_admit_exactly_the_limit_while_the_table_grows() {
    for algorithm in ALGORITHMS {
        let table = Table::new(MemoryStore::DEFAULT_MAX_KEYS);
        let single = Limit::new("3/1s", algorithm).unwrap();
        let stacked = Limit::new("3/2s", Algorithm::FixedWindow)
            .unwrap()
            .and(Limit::new("900/3s", algorithm).unwrap());
        for limit in [single, stacked.unwrap()] {
            let (limiter, admitted) =
                (Limiter::with_store(limit, table.store.clone()), AtomicU64::new(0));
            thread::scope(|scope| {
                for _ in 0..4 {
                    scope.spawn(|| admitted.fetch_add(count_allowed(&limiter, 0..10_000), Relaxed));
                }
            });
            assert_eq!(admitted.into_inner(), 30_000, "{algorithm:?}");
        }
    }
}

#[test]
fn racing_threads_on_one_key_each_see_a_different_remaining_count() {
    let limiter = Table::new(10).create_limiter("100000/1h", Algorithm::TokenBucket);
    let charge_many = || {
        Vec::from_iter(
            (0..30_000).map(|_| limiter.check("a")).filter(|decision| decision.is_allowed()),
        )
    };
    let admitted = thread::scope(|scope| {
        [(); 4].map(|()| scope.spawn(charge_many)).map(|handle| handle.join().unwrap())
    });
    let mut remaining_values: Vec<u64> =
        admitted.iter().flatten().map(|decision| decision.remaining()).collect();
    remaining_values.sort_unstable();
    assert!(remaining_values.into_iter().eq(0..100_000));
}

/// Makes the charges that `fixtures/counters-1` contains.
fn charge_every_algorithm(table: &Table) {
    for (time, cost) in [(0, 2), (1_000, 3)] {
        table.set_time(time);
        for algorithm in ALGORITHMS {
            assert!(
                table.create_limiter("36000/1h", algorithm).check_n("alice", cost).is_allowed()
            );
        }
    }
}

#[test]
fn saved_counters_and_the_format_1_sample_are_restored() {
    let table = Table::new(10);
    charge_every_algorithm(&table);
    for file in [&table.save()[..], include_bytes!("../fixtures/counters-1")] {
        assert!(!file.windows(5).any(|bytes| bytes == b"alice"));
        let restored = table.restore(file);
        for time in [1_000, 1_100, 3_600_000, 3_601_000] {
            table.set_time(time);
            for algorithm in ALGORITHMS {
                let peek =
                    |table: &Table| table.create_limiter("36000/1h", algorithm).peek("alice");
                assert_eq!(peek(&restored), peek(&table), "{algorithm:?} at {time}");
            }
        }
        table.set_time(1_000);
    }
}

#[test]
fn restoring_preserves_overflow_counters_and_keys_above_max_keys() {
    let table = Table::new(100);
    count_allowed(&table.create_window_limiter("1/1s"), 0..50);
    count_allowed(&table.create_window_limiter("1/1h"), 0..500);
    let (file, small) = (table.save(), Table::new(5));
    small.set_time(1_000);
    let restored = small.restore(&file);
    assert_eq!(restored.store.stats().keys, 50);
    assert_eq!(count_allowed(&restored.create_window_limiter("1/1h"), 0..500), 0);
}

#[test]
fn any_corruption_of_the_file_is_detected() {
    let table = Table::new(10);
    charge_every_algorithm(&table);
    let file = table.save();
    let assert_damaged = |altered: &[u8]| {
        let restored = table.store.restore(altered);
        assert!(matches!(restored, Err(RestoreError::Damaged(_))), "{restored:?}: {altered:x?}");
    };
    for index in 0..file.len() {
        assert_damaged(&file[..index]);
        for flip in [0x01, 0x02, 0xff] {
            let mut altered = file.clone();
            altered[index] ^= flip;
            assert_damaged(&altered);
        }
        assert_damaged(&[&file[..=index], &file[index..]].concat());
        assert_damaged(&[&file[..], &file[index..]].concat());
    }
    let newer = append_checksum(&[&file[..8], &[2], &file[9..file.len() - 32]].concat());
    assert!(matches!(table.store.restore(&newer[..]), Err(RestoreError::Newer(2))));
}

#[test]
fn a_read_error_is_the_source_of_the_restore_error() {
    let directory = tempfile::tempdir().unwrap();
    let error = MemoryStore::new().restore(std::fs::File::open(&directory).unwrap()).unwrap_err();
    let source = std::error::Error::source(&error).unwrap().downcast_ref::<std::io::Error>();
    assert_eq!(source.unwrap().kind(), std::io::ErrorKind::IsADirectory);
}

fn append_checksum(body: &[u8]) -> Vec<u8> {
    [body, &Sha256::digest(body)].concat()
}

#[tokio::test]
async fn an_invalid_file_with_a_valid_checksum_is_rejected_or_harmless() {
    let gate =
        Gate::from_yaml("rules: [{ name: a, by: global, limit: 1 concurrent }]").await.unwrap();
    assert!(gate.check(&Check::new()).await.unwrap().is_allowed());
    let mut file = Vec::new();
    gate.memory().save(&mut file).unwrap();
    let (head, end) = (&file[..32], [0; 8]);
    let restore = |counters: &[u8]| {
        gate.memory().restore(&append_checksum(&[head, counters, &end].concat())[..])
    };
    // The file has two counters: the slots, which have a reservation, and the hold's marker.
    let counters = &file[32..file.len() - 40];
    let slots = if counters[44] == 1 { &counters[..72] } else { &counters[48..] };

    let error = |counters: &[u8]| restore(counters).unwrap_err().to_string();
    assert!(error(&slots.repeat(2)).ends_with("duplicate counter"));
    assert!(error(&[&slots[..56], &[0xff; 16]].concat()).ends_with("out of range"));

    let used_without_reservation = [&slots[..16], &[1], &slots[17..40], &[0; 8]].concat();
    let memory = restore(&used_without_reservation).unwrap();
    let gate = Gate::builder().policy(gate.policy()).memory(memory).build();
    assert!(!gate.check(&Check::new()).await.unwrap().is_allowed());
}
