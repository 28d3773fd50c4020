//! Reports that the table is full.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use crate::base::clock::Millis;

/// How long the table is reported as full after an overflow, and the minimum interval between
/// log lines.
const REPORT_INTERVAL_MS: u64 = 60_000;
const NEVER: u64 = u64::MAX;

pub const TABLE_FULL: &str = "the memory table is full, so new keys share overflow counters and may \
                              be refused early; raise `store.max_keys`";

pub struct OverflowMonitor {
    overflowed_at: AtomicU64,
    logged_at: AtomicU64,
}

impl Default for OverflowMonitor {
    fn default() -> Self {
        Self { overflowed_at: NEVER.into(), logged_at: NEVER.into() }
    }
}

impl OverflowMonitor {
    /// Records that a key was sent to an overflow counter at `now`, and logs it once a minute.
    pub fn record_overflow(&self, now: Millis) {
        self.overflowed_at.store(now.0, Relaxed);
        let claim_interval = |logged_at| (!is_recent(logged_at, now)).then_some(now.0);
        if self.logged_at.try_update(Relaxed, Relaxed, claim_interval).is_ok() {
            tracing::warn!("{TABLE_FULL}");
        }
    }

    /// Returns whether a key was sent to an overflow counter within a minute of `now`.
    pub fn has_recent_overflow(&self, now: Millis) -> bool {
        is_recent(self.overflowed_at.load(Relaxed), now)
    }
}

/// The difference is absolute, so that a clock that steps back cannot prolong a report.
fn is_recent(time_ms: u64, now: Millis) -> bool {
    time_ms.abs_diff(now.0) < REPORT_INTERVAL_MS
}
