//! A cache of the last known state of exhausted counters.
//!
//! Except for refunds and resets, other nodes only add usage. So the store would refuse whatever
//! the cached state refuses, and a flood of requests on an exhausted key need not be sent to it.

use std::cell::LazyCell;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Mutex, MutexGuard};
use std::time::Duration;

use foldhash::HashMap;
use smallvec::SmallVec;
use tokio::time::Instant;

use crate::algorithm::{self, OwnedCounter};
use crate::clock::{Clock, Millis};
use crate::lock;
use crate::store::hashed_operation::HashedOperation;
use crate::store::transaction::{TransactionEntry, apply_all_or_nothing};
use crate::store::{Action, Fit, Phase, Verdict, Verdicts};
use tidegate_limit::Algorithm;

/// How long a cached state is used while the store is available. A reset on another node can take
/// this long to apply.
const MAX_AGE_MS: u64 = 1_000;
const SHARD_COUNT: usize = 16;
const MAX_ENTRIES_PER_SHARD: usize = 8_192;
const PURGE_INTERVAL: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct RefusalCache {
    shards: [Mutex<Shard>; SHARD_COUNT],
    /// Whether each shard has any entry, so that no lock is taken while no key is exhausted.
    in_use: [AtomicBool; SHARD_COUNT],
    was_last_refused: AtomicBool,
}

#[derive(Default)]
#[repr(align(64))]
struct Shard {
    counters: HashMap<u128, CacheEntry>,
    next_purge: Option<Instant>,
}

struct CacheEntry {
    op: HashedOperation,
    counter: OwnedCounter,
    /// The store's time in its reply.
    store_time: Millis,
    /// When the reply was received.
    received_at: Instant,
    /// When the counter is fully replenished.
    reset_at: Millis,
    /// Whether the counter has been part of a refusal, as opposed to only reaching zero.
    has_refused: bool,
    /// False while a transaction on the counter is in flight, which a later one must not overtake,
    /// and after a transaction that charged the counter twice.
    is_current: bool,
}

impl CacheEntry {
    /// Returns a lower bound of the store's time at `instant`.
    fn estimate_store_time(&self, instant: Instant, clock: Option<&dyn Clock>) -> Millis {
        clock.map_or_else(
            || self.store_time + (instant - self.received_at).as_millis() as u64,
            Clock::now,
        )
    }

    /// A log's summary covers only the cost that was requested, and is exact only for a cost of 1.
    fn is_exact_for(&self, op: &HashedOperation) -> bool {
        op.quota.algorithm() != Algorithm::SlidingWindowLog
            || (*op == self.op && op.action == Action::Charge(1))
    }
}

impl RefusalCache {
    fn lock_shard(&self, op: &HashedOperation) -> MutexGuard<'_, Shard> {
        lock(&self.shards[op.counter as usize % SHARD_COUNT])
    }

    fn in_use(&self, op: &HashedOperation) -> &AtomicBool {
        &self.in_use[op.counter as usize % SHARD_COUNT]
    }

    fn may_contain(&self, op: &HashedOperation) -> bool {
        self.in_use(op).load(Relaxed)
    }

    /// Returns whether the last transaction was refused from this cache, so that the next is likely to
    /// be too. Otherwise it is not worth hashing a key twice.
    pub fn has_recent_refusal(&self) -> bool {
        self.was_last_refused.load(Relaxed)
    }

    /// Returns the verdicts of `ops` if recently cached states refuse them.
    pub fn get_refusal(
        &self,
        ops: &[HashedOperation],
        instant: Instant,
        clock: Option<&dyn Clock>,
    ) -> Option<Verdicts> {
        let verdicts = self.find_refusal(ops, instant, clock);
        if self.has_recent_refusal() != verdicts.is_some() {
            self.was_last_refused.store(verdicts.is_some(), Relaxed);
        }
        verdicts
    }

    fn find_refusal(
        &self,
        ops: &[HashedOperation],
        instant: Instant,
        clock: Option<&dyn Clock>,
    ) -> Option<Verdicts> {
        ops.iter().all(|op| self.may_contain(op)).then_some(())?;
        let (mut entries, mut latest) = (SmallVec::<_, 1>::new(), Millis(0));
        for (index, op) in ops.iter().enumerate() {
            let shard = self.lock_shard(op);
            let entry = shard
                .counters
                .get(&op.counter)
                .filter(|entry| entry.has_refused && entry.is_current && entry.is_exact_for(op))?;
            let now = entry.estimate_store_time(instant, clock);
            // A hold is always sent to the store, because any node may have refunded one.
            if !matches!(op.action, Action::Charge(1..) | Action::Expect(Phase::Stopped))
                || now.0.abs_diff(entry.store_time.0) >= MAX_AGE_MS
            {
                return None;
            }
            entries.push(TransactionEntry::new(index, op.action));
            entries[index].counter = Some(entry.counter.clone());
            latest = latest.max(now);
        }
        (!has_duplicate_charges(ops)).then_some(())?;
        let mut verdicts = Verdicts::new();
        let all_fit = apply_all_or_nothing(
            &mut entries,
            |index| (&ops[index].quota, ops[index].action),
            latest,
            &mut verdicts,
        );
        (!all_fit).then_some(verdicts)
    }

    pub fn mark_in_flight(&self, ops: &[HashedOperation]) {
        for op in ops.iter().filter(|op| self.may_contain(op)) {
            if let Some(entry) = self.lock_shard(op).counters.get_mut(&op.counter) {
                entry.is_current = false;
            }
        }
    }

    /// Returns the refusal of `op` by its counter's cached state, regardless of that state's age.
    pub fn get_last_known_refusal(
        &self,
        op: &HashedOperation,
        instant: Instant,
        clock: Option<&dyn Clock>,
    ) -> Option<Verdict> {
        let mut shard = self.lock_shard(op);
        let entry = shard.counters.get_mut(&op.counter)?;
        let now = entry.estimate_store_time(instant, clock);
        Some(algorithm::apply_action(&op.quota, &mut entry.counter, now, op.action.dry_run()))
            .filter(|verdict| verdict.fit != Fit::Now)
    }

    /// Caches the states that the store's reply left.
    pub fn record_reply(
        &self,
        ops: &[HashedOperation],
        verdicts: &[Verdict],
        state_of: impl Fn(usize) -> Option<OwnedCounter>,
        store_time: Millis,
        received_at: Instant,
    ) {
        let is_refusal = verdicts.iter().any(|verdict| verdict.fit == Fit::Later);
        let has_duplicate_charges = LazyCell::new(|| has_duplicate_charges(ops));
        for (index, (op, verdict)) in ops.iter().zip(verdicts).enumerate() {
            let is_exhausted = match (op.quota.algorithm(), op.action) {
                // A slot can be released at any time, and a hold's marker is tested only once.
                (Algorithm::Timer, Action::Expect(Phase::Stopped)) => is_refusal,
                (Algorithm::Concurrent | Algorithm::Timer, _) => false,
                _ => is_refusal || (verdict.remaining == 0 && !op.action.is_edit()),
            };
            if !is_exhausted && !self.may_contain(op) {
                continue;
            }
            let mut shard = self.lock_shard(op);
            let earlier = shard.counters.get(&op.counter).map(|entry| entry.has_refused);

            let has_capacity = shard.has_capacity(received_at);
            if (earlier.is_some() || (is_exhausted && has_capacity))
                && let Some(counter) = state_of(index)
            {
                let has_refused = is_refusal || earlier == Some(true);
                let reset_at = verdict.at + verdict.reset_ms;
                shard.counters.insert(
                    op.counter,
                    CacheEntry {
                        op: *op,
                        counter,
                        store_time,
                        received_at,
                        reset_at,
                        has_refused,
                        is_current: !*has_duplicate_charges,
                    },
                );
            }
            self.in_use(op).store(!shard.counters.is_empty(), Relaxed);
        }
    }
}

/// Returns whether `ops` charges a counter twice, in which case a log's summary is for the sum.
fn has_duplicate_charges(ops: &[HashedOperation]) -> bool {
    let charges = || ops.iter().filter(|op| op.action.charge_cost().is_some());
    charges()
        .enumerate()
        .any(|(index, op)| charges().take(index).any(|earlier| earlier.counter == op.counter))
}

impl Shard {
    fn has_capacity(&mut self, instant: Instant) -> bool {
        if self.next_purge.is_none_or(|next| instant >= next) {
            self.next_purge = Some(instant + PURGE_INTERVAL);
            self.counters.retain(|_, entry| {
                entry.estimate_store_time(instant, None)
                    < entry.reset_at.max(entry.store_time + MAX_AGE_MS)
            });
        }
        self.counters.len() < MAX_ENTRIES_PER_SHARD
    }
}
