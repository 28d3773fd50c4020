//! Detected losses of usage: events after which some counters are lower than they should be.

mod counter_layout;
mod rule_changes;

use std::collections::BTreeMap;
use std::sync::Mutex;

pub use counter_layout::CounterLayout;
use rule_changes::RuleChanges;

use crate::clock::Millis;
use crate::lock;

/// How long a loss is reported after its last occurrence.
const RETENTION_MS: u64 = 3_600_000;
/// The minimum interval between log lines for a loss that repeats.
const LOG_INTERVAL_MS: u64 = 60_000;

/// The cause of a [`UsageLoss`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub enum UsageLossKind {
    /// The shared store lost counters, for example in a restart without persistence.
    StoreDataLost,
    /// Charges that this node admitted during an outage will never reach the store.
    ChargesDropped,
    /// Saved counters could not be restored.
    SnapshotDamaged,
    /// A rule's name, key, period or algorithm changed, so its counters restarted from zero.
    RuleChanged,
    /// Another node on the same database also counts in its own memory, so each admits the whole limit.
    CountersNotShared,
}

impl UsageLossKind {
    /// Returns the kind's name in `/health`.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::StoreDataLost => "store-data-lost",
            Self::ChargesDropped => "charges-dropped",
            Self::SnapshotDamaged => "snapshot-damaged",
            Self::RuleChanged => "rule-changed",
            Self::CountersNotShared => "counters-not-shared",
        }
    }
}

/// A detected loss of usage, from [`Gate::usage_losses`](crate::Gate::usage_losses).
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct UsageLoss {
    /// The cause.
    pub kind: UsageLossKind,
    /// When it was last detected, by this node's clock.
    pub at: Millis,
    /// What was lost, for an operator. It contains no keys.
    pub message: String,
}

/// The most recent loss of each kind.
#[derive(Debug, Default)]
pub(crate) struct UsageLossLog {
    entries: Mutex<BTreeMap<UsageLossKind, Entry>>,
    pub rule_changes: Mutex<RuleChanges>,
}

#[derive(Debug)]
struct Entry {
    loss: UsageLoss,
    logged_at: Millis,
}

impl UsageLossLog {
    /// Records a loss, and logs it unless the same `message` was logged within the last minute.
    pub fn record(&self, kind: UsageLossKind, message: String, now: Millis) {
        let mut entries = lock(&self.entries);
        let recently_logged_at = (entries.get(&kind))
            .filter(|entry| entry.loss.message == message)
            .map(|entry| entry.logged_at)
            .filter(|&logged_at| now.since(logged_at) < LOG_INTERVAL_MS);
        if recently_logged_at.is_none() {
            tracing::warn!(kind = kind.as_str(), "usage lost: {message}");
        }
        let logged_at = recently_logged_at.unwrap_or(now);
        entries.insert(kind, Entry { loss: UsageLoss { kind, at: now, message }, logged_at });
    }

    /// Returns the losses detected in the hour before `now`.
    pub fn list_recent(&self, now: Millis) -> Vec<UsageLoss> {
        let entries = lock(&self.entries);
        let losses = entries.values().map(|entry| &entry.loss);
        losses.filter(|loss| now.since(loss.at) < RETENTION_MS).cloned().collect()
    }
}
