//! The secrets that are waiting to be written to the database.

use std::collections::BTreeMap;
use std::hash::BuildHasher;
use std::sync::Mutex;

use foldhash::fast::RandomState;
use quick_cache::UnitWeighter;
use quick_cache::sync::Cache;

use crate::clock::Millis;
use crate::lock;
use crate::policy::compute_short_digest;

/// A longer value is not stored, so that a flood of refusals cannot fill the database. Most JSON Web
/// Tokens fit.
const MAX_VALUE_BYTES: usize = 2 << 10;
/// Beyond this many, a value from a request is dropped until its next use.
const MAX_QUEUED_SECRETS: usize = 10_000;
const MAX_CACHED_SECRETS: usize = 100_000;
/// How often a value that stays in use is written again.
const REFRESH_INTERVAL_MS: u64 = 24 * 3_600_000;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Retention {
    /// The value is deleted some time after its last use.
    Recent = 0,
    /// The value names a subject, and is never deleted.
    Subject = 1,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct SecretId {
    pub digest: u64,
    pub retention: Retention,
}

pub struct SecretQueue {
    pending: Mutex<BTreeMap<SecretId, Vec<u8>>>,
    /// The hash of each value that has been queued, with the index of its refresh interval.
    queued_hashes: Cache<u64, (), UnitWeighter, RandomState>,
    hasher: RandomState,
}

impl Default for SecretQueue {
    fn default() -> Self {
        let queued_hashes = Cache::with(
            MAX_CACHED_SECRETS,
            MAX_CACHED_SECRETS as u64,
            UnitWeighter,
            RandomState::default(),
            Default::default(),
        );
        Self { pending: Mutex::default(), queued_hashes, hasher: RandomState::default() }
    }
}

impl SecretQueue {
    /// Queues `value`, whose digest is shown or logged at `now`, unless it was queued recently.
    pub fn add_recent(&self, value: &[u8], now: Millis) {
        let hash = self.hasher.hash_one((value, now.0 / REFRESH_INTERVAL_MS));
        if value.len() > MAX_VALUE_BYTES || self.queued_hashes.get(&hash).is_some() {
            return;
        }
        let id = SecretId { digest: compute_short_digest(value), retention: Retention::Recent };
        let mut pending = lock(&self.pending);
        if pending.len() < MAX_QUEUED_SECRETS {
            pending.insert(id, value.into());
            self.queued_hashes.insert(hash, ());
        }
    }

    /// Queues the `value` of a subject.
    pub fn add_subject(&self, value: &[u8]) {
        let id = SecretId { digest: compute_short_digest(value), retention: Retention::Subject };
        lock(&self.pending).insert(id, value.into());
    }

    pub(super) fn len(&self) -> usize {
        lock(&self.pending).len()
    }

    pub(super) fn get(&self, id: SecretId) -> Option<Vec<u8>> {
        lock(&self.pending).get(&id).cloned()
    }

    /// Returns copies of up to `limit` secrets.
    pub(super) fn peek(&self, limit: usize) -> Vec<(SecretId, Vec<u8>)> {
        lock(&self.pending).iter().take(limit).map(|(id, value)| (*id, value.clone())).collect()
    }

    pub(super) fn remove(&self, ids: impl Iterator<Item = SecretId>) {
        let mut pending = lock(&self.pending);
        ids.for_each(|id| drop(pending.remove(&id)));
    }
}
