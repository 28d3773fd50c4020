//! Counters in this process's memory.

mod coarse_clock;
mod entry;
mod fingerprint;
#[cfg(all(test, tidegate_loom))]
mod loom_tests;
mod overflow_monitor;
mod overflow_usage;
#[cfg_attr(tidegate_loom, path = "loom_segments.rs")]
mod segments;
mod shard;
mod snapshot;
mod sync;
mod table;
mod transaction;

use std::fmt;
use std::sync::Arc;

pub use coarse_clock::ClockMode;
pub(super) use coarse_clock::get_max_tick_ms;
use fingerprint::Fingerprinter;
use overflow_monitor::OverflowMonitor;
use sha2::{Digest, Sha256};
pub use snapshot::RestoreError;
use sync::atomic::Ordering::Relaxed;
use table::Table;
pub use transaction::TransactionItem;

use super::{Applying, Operation, Secret, Store, Telling, Verdicts};
use crate::base::clock::{Clock, TimeSource};
use crate::base::error::Invalid;

/// A store that keeps counters in this process's memory. Clones share the counters.
///
/// The table grows on demand, to about 42 bytes per key regardless of key length. Expired keys are
/// evicted for new ones. At `max_keys` no active counter is evicted: new keys share 1,024 overflow
/// counters per limit, and their decisions are marked as degraded. When capacity is available
/// again, each such key gets its own counter, which starts from that key's usage.
#[derive(Clone)]
pub struct MemoryStore {
    counters: Arc<Counters>,
    #[doc(hidden)]
    pub time: TimeSource,
}

struct Counters {
    fingerprints: Fingerprinter,
    table: Table,
    overflow_monitor: OverflowMonitor,
}

/// The size and activity of a [`MemoryStore`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct MemoryStats {
    /// The number of keys with a counter, including expired keys that have not been evicted.
    pub keys: u64,
    /// The number of allocated slots.
    pub slots: u64,
    /// The maximum of `keys`.
    pub max_keys: u64,
    /// The number of operations that were sent to an overflow counter.
    pub overflowed: u64,
    /// The number of settlements, renewals, refunds and resets.
    pub edits: u64,
}

impl MemoryStore {
    /// The default maximum number of keys.
    pub const DEFAULT_MAX_KEYS: u64 = 10_000_000;
    /// Positions have 32 bits, and there are more slots than keys.
    const MAX_KEYS_LIMIT: u64 = 1_000_000_000;

    /// Creates an empty store that uses the system clock.
    pub fn new() -> Self {
        Self::with_random_secret(Self::DEFAULT_MAX_KEYS)
    }

    /// Creates an empty store that holds at most `max_keys` counters.
    ///
    /// # Errors
    ///
    /// Fails unless `max_keys` is between 1 and 1,000,000,000.
    pub fn with_max_keys(max_keys: u64) -> Result<Self, Invalid> {
        Self::check_max_keys(max_keys).map(Self::with_random_secret)
    }

    #[doc(hidden)]
    pub fn check_max_keys(max_keys: u64) -> Result<u64, Invalid> {
        let limit = Self::MAX_KEYS_LIMIT;
        if !(1..=limit).contains(&max_keys) {
            return Err(Invalid::new(format!(
                "max_keys must be from 1 to {limit}, not {max_keys}"
            )));
        }
        Ok(max_keys)
    }

    fn with_random_secret(max_keys: u64) -> Self {
        Self::empty(max_keys, Fingerprinter::new(crate::base::random_u128()), TimeSource::default())
    }

    fn empty(max_keys: u64, fingerprints: Fingerprinter, time: TimeSource) -> Self {
        let table = Table::new(max_keys);
        let counters = Counters { fingerprints, table, overflow_monitor: Default::default() };
        Self { counters: Arc::new(counters), time }
    }

    /// Makes the store read the time from `clock` instead of the system clock.
    #[must_use]
    pub fn with_clock(self, clock: impl Clock) -> Self {
        Self { time: TimeSource::injected(clock), ..self }
    }

    /// Derives the key for hold ids from the hash secret, so it is saved and restored with the
    /// counters.
    #[doc(hidden)]
    pub fn derive_secret(&self) -> Secret {
        Sha256::new_with_prefix("holds")
            .chain_update(self.counters.fingerprints.secret.to_le_bytes())
            .finalize()
            .into()
    }

    /// Returns the 63-bit keyed hash that identifies a counter in this store.
    #[doc(hidden)]
    #[inline]
    pub fn fingerprint(&self, meter: &super::Meter, key: &[u8]) -> u64 {
        self.counters.fingerprints.hash_key(meter, key).0
    }

    /// Applies a transaction at the current time, as [`Store::apply`] does.
    #[doc(hidden)]
    pub fn apply_now(&self, operations: &[Operation<'_>]) -> Verdicts {
        let verdicts = self.apply_operations(operations, ClockMode::Precise);
        if operations.iter().any(|operation| operation.action.is_edit()) {
            self.counters.table.stats.edits.fetch_add(1, Relaxed);
        }
        verdicts
    }

    /// Returns an error message if a key was sent to an overflow counter in the last minute.
    pub fn get_capacity_error(&self) -> Option<&'static str> {
        let is_full = self.counters.overflow_monitor.has_recent_overflow(self.time.now());
        is_full.then_some(overflow_monitor::TABLE_FULL)
    }

    /// Returns the table's current size and activity counts.
    pub fn stats(&self) -> MemoryStats {
        let table = &self.counters.table;

        MemoryStats {
            keys: table.stats.keys.load(Relaxed),
            slots: table.slots(),
            max_keys: table.stats.max_keys,
            overflowed: table.stats.overflowed.load(Relaxed),
            edits: table.stats.edits.load(Relaxed),
        }
    }
}

impl Default for MemoryStore {
    fn default() -> Self {
        Self::new()
    }
}

impl fmt::Debug for MemoryStore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("MemoryStore").field(&self.stats()).finish()
    }
}

impl Store for MemoryStore {
    fn apply(&self, operations: &[Operation<'_>]) -> Applying {
        Box::pin(std::future::ready(Ok(self.apply_now(operations))))
    }

    fn try_apply(&self, operations: &[Operation<'_>]) -> Option<Verdicts> {
        Some(self.apply_now(operations))
    }

    fn secret(&self) -> Telling<'_> {
        Box::pin(std::future::ready(Ok(self.derive_secret())))
    }
}
