//! The store's last reply for each counter and ban. Every reply is recorded here, so this is the
//! only part of the fallback that runs while the store is healthy.

use std::sync::{Mutex, MutexGuard};

use foldhash::HashMap;

use super::allowance::UNKNOWN_KEY_ALLOWANCE_MS;
use super::operation::CounterId;
use crate::clock::Millis;
use crate::lock;
use crate::store::Verdict;
use tidegate_limit::{Algorithm, Quota};

const SHARD_COUNT: usize = 64;
/// A shard has two generations of this size, so the 229,000 to 458,000 most recent counters are kept.
const GENERATION_SIZE: usize = 3_584;
const MAX_BANS_PER_SHARD: usize = 8_192;
/// Replies that arrive within this interval of each other may be handled out of order.
const REORDER_WINDOW_MS: u64 = 1_000;

/// One counter's usage, from a reply of the store.
#[derive(Clone, Copy, Debug)]
pub struct KnownUsage {
    /// In units, including any debt that the reply reveals.
    pub used: u64,
    /// When the reply was received, by this node's clock.
    pub received_at: Millis,
    /// When `used` will have fallen to zero, by this node's clock.
    pub expires_at: Millis,
    /// The store's clock in the reply, which orders replies.
    pub store_time: Millis,
    /// Whether nothing remains of a limit whose period is longer than [`UNKNOWN_KEY_ALLOWANCE_MS`].
    pub is_exhausted_quota: bool,
}

impl KnownUsage {
    #[inline]
    pub fn new(quota: &Quota, verdict: &Verdict, now: Millis) -> Self {
        let mut used = quota.capacity().saturating_sub(verdict.remaining);
        // `remaining` stops at zero, but a bucket's time to drain is proportional to its level.
        if verdict.remaining == 0 && drains_continuously(quota) {
            let level = verdict.reset_ms.saturating_sub(1).saturating_mul(quota.count());
            used = used.max(level / quota.period_ms());
        }
        Self {
            used,
            received_at: now,
            expires_at: now + verdict.reset_ms,
            store_time: verdict.at,
            is_exhausted_quota: verdict.remaining == 0
                && quota.period_ms() > UNKNOWN_KEY_ALLOWANCE_MS,
        }
    }

    /// Returns whether the store produced `self` before `other`, given that `self` only added
    /// usage.
    #[inline]
    fn precedes(&self, other: &Self) -> bool {
        self.received_at.since(other.received_at) < REORDER_WINDOW_MS
            && (self.store_time, self.used) < (other.store_time, other.used)
    }
}

pub fn drains_continuously(quota: &Quota) -> bool {
    matches!(quota.algorithm(), Algorithm::TokenBucket | Algorithm::LeakyBucket)
}

pub struct ReplyCache(Box<[Shard]>);

#[derive(Default)]
#[repr(align(64))]
struct Shard(Mutex<ShardState>);

#[derive(Default)]
struct ShardState {
    current: HashMap<CounterId, KnownUsage>,
    previous: HashMap<CounterId, KnownUsage>,
    /// When each active ban ends. Bans are stored separately, so that a flood of new keys evicts
    /// none.
    bans: HashMap<CounterId, Millis>,
    next_ban_purge: Millis,
}

impl Default for ReplyCache {
    fn default() -> Self {
        Self((0..SHARD_COUNT).map(|_| Shard::default()).collect())
    }
}

impl ReplyCache {
    #[inline]
    fn lock_shard(&self, id: CounterId) -> MutexGuard<'_, ShardState> {
        lock(&self.0[id.0 as usize % SHARD_COUNT].0)
    }

    /// Records `usage`. A reply to an edit always replaces the previous one, as it may lower usage.
    /// Returns whether [`KnownUsage::is_exhausted_quota`] may have changed.
    #[inline]
    pub fn record_usage(&self, id: CounterId, usage: KnownUsage, is_edit: bool) -> bool {
        let shard = &mut *self.lock_shard(id);
        if let Some(known) = shard.current.get_mut(&id) {
            return (is_edit || !usage.precedes(known))
                && std::mem::replace(known, usage).is_exhausted_quota != usage.is_exhausted_quota;
        }
        if shard.current.len() == GENERATION_SIZE {
            std::mem::swap(&mut shard.current, &mut shard.previous);
            shard.current.clear();
        }
        shard.current.insert(id, usage);
        usage.is_exhausted_quota
    }

    /// Returns the latest usage of each counter, if `is_selected` accepts it.
    pub fn list_usage(
        &self,
        is_selected: impl Fn(&KnownUsage) -> bool,
    ) -> Vec<(CounterId, KnownUsage)> {
        let mut selected = Vec::new();
        for shard in &self.0 {
            let ShardState { current, previous, .. } = &*lock(&shard.0);
            let older = previous
                .iter()
                .filter(|(id, usage)| is_selected(usage) && !current.contains_key(id));
            let newer = current.iter().filter(|(_, usage)| is_selected(usage));
            selected.extend(older.chain(newer).map(|(&id, &usage)| (id, usage)));
        }
        selected
    }

    pub fn get_usage(&self, id: CounterId) -> Option<KnownUsage> {
        let shard = self.lock_shard(id);
        shard.current.get(&id).or_else(|| shard.previous.get(&id)).copied()
    }

    /// Records a ban that runs until `ends_at`, and returns whether it was not known before.
    pub fn record_ban(&self, id: CounterId, ends_at: Millis, now: Millis) -> bool {
        let mut shard = self.lock_shard(id);
        if now >= shard.next_ban_purge {
            shard.next_ban_purge = now + REORDER_WINDOW_MS;
            shard.bans.retain(|_, ends_at| now < *ends_at);
        }
        shard.bans.len() < MAX_BANS_PER_SHARD && shard.bans.insert(id, ends_at).is_none()
    }

    /// Removes a ban, and returns whether there was one.
    #[inline]
    pub fn remove_ban(&self, id: CounterId) -> bool {
        self.lock_shard(id).bans.remove(&id).is_some()
    }

    /// Returns the end of a ban that is running at `now`.
    pub fn get_ban(&self, id: CounterId, now: Millis) -> Option<Millis> {
        self.lock_shard(id).bans.get(&id).copied().filter(|&ends_at| now < ends_at)
    }

    pub fn list_bans(&self) -> Vec<(CounterId, Millis)> {
        self.0.iter().flat_map(|shard| lock(&shard.0).bans.clone()).collect()
    }
}
