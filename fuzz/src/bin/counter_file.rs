//! The checksum detects any change to a counter file. A changed file with a recomputed checksum is
//! either rejected, or restores a table that serves checks and can be saved again.
#![cfg_attr(fuzzing, no_main)]

use std::sync::{Arc, LazyLock};
use std::time::Duration;

use arbitrary::{Result, Unstructured};
use sha2::{Digest, Sha256};
use tidegate::config::Reader;
use tidegate::policy::Policy;
use tidegate::store::{MemoryStore, RestoreError};
use tidegate::{Check, Gate, ManualClock};
use tidegate_fuzz::{START_TIME, decide, target};

static RULES: LazyLock<Arc<Policy>> = LazyLock::new(|| {
    let yaml = "
defaults: { by: global, limit: 9/1s }
rules:
  - { name: bucket, ban: { after: 1/1m, for: 1m } }
  - { name: interval, refill: interval }
  - { name: leaky, algorithm: leaky-bucket, limit: 9/1s burst 9 }
  - { name: window, algorithm: fixed-window }
  - { name: counter, algorithm: sliding-window-counter }
  - { name: log, algorithm: sliding-window-log }
  - { name: slots, limit: 3 concurrent }";
    Reader::default().yaml(yaml).unwrap().policy
});

/// A valid counter file. It derives from an empty one with a fixed secret, so runs are
/// reproducible.
static SAVED_FILE: LazyLock<Vec<u8>> = LazyLock::new(|| {
    let empty = append_checksum([&b"TIDEGATE\x01"[..], &[0; 31]].concat());
    let clock = ManualClock::starting_at(START_TIME);
    let store = restore(&empty, &clock).unwrap();
    charge_rules(&store, &clock, 3, Duration::from_millis(1));
    save(&store)
});

target!(fuzz_counter_file);

fn fuzz_counter_file(input: &mut Unstructured<'_>) -> Result<()> {
    let (body, checksum) = SAVED_FILE.split_at(SAVED_FILE.len() - 32);
    let mut words = Vec::from_iter(body.as_chunks().0.iter().copied().map(u64::from_le_bytes));
    while !input.is_empty() && !words.is_empty() {
        let (index, other_index) =
            (input.choose_index(words.len())?, input.choose_index(words.len())?);
        let range = index.min(other_index)..index.max(other_index);
        match input.int_in_range(0..=5)? {
            0 => words[index] = input.arbitrary()?,
            1 => words[index] ^= 1 << input.int_in_range(0..=63)?,
            2 => {
                words[index] =
                    words[other_index].wrapping_add_signed(input.arbitrary::<i8>()?.into())
            }
            3 => drop(words.drain(range)),
            _ if words.len() > 1_000 => break,
            _ => drop(words.splice(index..index, words[range].to_vec())),
        }
    }
    // The file does not record a counter's algorithm, so only the checksum guards against a count
    // that is too high for its period.
    let is_known = |word: &u64| body.as_chunks().0.contains(&word.to_le_bytes());
    let is_plausible = words.iter().all(|word| *word < 1 << 41 || is_known(word));
    let mutated = Vec::from_iter(words.into_iter().flat_map(u64::to_le_bytes));
    let clock = ManualClock::starting_at(START_TIME);
    let with_old_checksum = restore(&[&mutated, checksum].concat(), &clock);
    assert_eq!(with_old_checksum.is_ok(), mutated == body);

    if let Ok(store) = restore(&append_checksum(mutated), &clock) {
        let restored = restore(&save(&store), &clock).expect("a saved file can be restored");
        assert_eq!(restored.stats().keys, store.stats().keys);
        if is_plausible {
            charge_rules(&store, &clock, 8, Duration::from_millis(300));
            restore(&save(&store), &clock).expect("a saved file can be restored");
        }
    }
    Ok(())
}

fn append_checksum(body: Vec<u8>) -> Vec<u8> {
    [&body[..], &Sha256::digest(&body)].concat()
}

fn restore(file: &[u8], clock: &ManualClock) -> Result<MemoryStore, RestoreError> {
    MemoryStore::with_max_keys(100).unwrap().with_clock(clock.clone()).restore(file)
}

fn save(store: &MemoryStore) -> Vec<u8> {
    let mut file = Vec::new();
    store.save(&mut file).unwrap();
    file
}

fn charge_rules(store: &MemoryStore, clock: &ManualClock, round_count: u32, interval: Duration) {
    let gate = Gate::builder().policy(RULES.clone()).memory(store.clone()).build();
    for _ in 0..round_count {
        for rule in RULES.rules() {
            let check = Check::new().rule(rule.name()).cost(3).hold_for(Duration::from_mins(1));
            assert!(decide(&gate, &check).unwrap().remaining() <= 9);
        }
        clock.advance(interval);
    }
}
