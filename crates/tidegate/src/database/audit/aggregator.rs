//! Aggregates each second's refusals by key, which bounds the rows that a flood can write.

use std::hash::{BuildHasher, RandomState};
use std::sync::{Mutex, MutexGuard};

use foldhash::HashMap;

use super::record::Record;
use crate::lock;

const SHARD_COUNT: usize = 16;
/// Beyond this many keys in one second, a rule's other refusals share one row.
const MAX_KEYS: usize = 1_024;
const OTHERS: &str = "(others)";

#[derive(Default)]
pub struct RefusalAggregator {
    hasher: RandomState,
    shards: [Mutex<Shard>; SHARD_COUNT],
}

/// One refusal. Its closures run only if it is the first of its row.
pub struct Refusal<'a, Now, Describe> {
    pub rule: &'static str,
    pub outcome: &'static str,
    pub key: &'a [u8],
    pub now: Now,
    /// Returns the columns `client` and `request`.
    pub describe: Describe,
}

#[derive(Default)]
#[repr(align(64))]
struct Shard {
    by_key: HashMap<u64, Aggregate>,
    /// The time and count of the refusals beyond the key limit, by rule and outcome.
    others: HashMap<(&'static str, &'static str), (u64, u64)>,
}

struct Aggregate {
    at_ms: u64,
    times: u64,
    rule: &'static str,
    outcome: &'static str,
    columns: (String, String),
}

impl RefusalAggregator {
    fn lock_shard(&self, index: usize) -> MutexGuard<'_, Shard> {
        lock(&self.shards[index % SHARD_COUNT])
    }

    pub fn add(
        &self,
        refusal: Refusal<'_, impl FnOnce() -> u64, impl FnOnce() -> (String, String)>,
    ) {
        let Refusal { rule, outcome, key, now, describe } = refusal;
        let hash = self.hasher.hash_one((rule, outcome, key));
        let mut shard = self.lock_shard(hash as usize);
        if let Some(aggregate) = shard.by_key.get_mut(&hash) {
            aggregate.times += 1;
        } else if shard.by_key.len() < MAX_KEYS / SHARD_COUNT {
            let aggregate =
                Aggregate { at_ms: now(), times: 1, rule, outcome, columns: describe() };
            shard.by_key.insert(hash, aggregate);
        } else {
            shard.others.entry((rule, outcome)).or_insert_with(|| (now(), 0)).1 += 1;
        }
    }

    /// Removes all aggregates, and returns them as a batch of records.
    pub fn take_batch(&self) -> Vec<u8> {
        let mut aggregates = Vec::new();
        let mut others = HashMap::default();
        for index in 0..SHARD_COUNT {
            let shard = std::mem::take(&mut *self.lock_shard(index));
            aggregates.extend(shard.by_key.into_values());
            for (kind, (at_ms, times)) in shard.others {
                others.entry(kind).or_insert((at_ms, 0)).1 += times;
            }
        }
        aggregates.extend(others.into_iter().map(|((rule, outcome), (at_ms, times))| Aggregate {
            at_ms,
            times,
            rule,
            outcome,
            columns: (OTHERS.to_owned(), "{}".to_owned()),
        }));
        aggregates.sort_unstable_by_key(|aggregate| aggregate.at_ms);
        let mut batch = Vec::new();
        for &Aggregate { at_ms, times, rule, outcome, columns: (ref client, ref request) } in
            &aggregates
        {
            Record { at_ms, is_complete: false, times, client, rule, outcome, request }
                .append_to(&mut batch);
        }
        batch
    }
}
