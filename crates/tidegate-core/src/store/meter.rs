//! The identity of a limit's counters.

use tidegate_limit::Quota;

use super::memory::get_max_tick_ms;
use crate::base::digest;

/// A quota under a rule's name. Together with a key, it identifies one counter.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Meter {
    #[doc(hidden)]
    pub quota: Quota,
    /// Part of every stored format.
    #[doc(hidden)]
    pub id: u128,
    /// The longest clock tick that is precise enough for `quota`.
    pub(super) max_tick_ms: u64,
    /// Whether the key of an operation on this meter is already the 16-byte digest of the real key.
    #[doc(hidden)]
    pub has_hashed_key: bool,
}

impl Meter {
    /// Creates the meter of `quota` in the rule named `rule`.
    pub fn new(rule: &str, quota: Quota) -> Self {
        // The count and burst are omitted, so that usage carries over when they change.
        let period = match quota.calendar() {
            Some(unit) => unit.name().to_owned(),
            None => quota.period_ms().to_string(),
        };
        let name = format!("{}\n{period}\n{rule}", quota.algorithm().name());
        Self {
            max_tick_ms: get_max_tick_ms(&quota),
            ..Self::from_id(digest(name.as_bytes()), quota)
        }
    }

    /// Returns the quota that applies to the counter.
    #[inline]
    pub fn quota(&self) -> &Quota {
        &self.quota
    }
}

#[doc(hidden)]
impl Meter {
    #[inline]
    pub fn from_id(id: u128, quota: Quota) -> Self {
        Self { quota, id, max_tick_ms: 0, has_hashed_key: false }
    }

    /// Creates a timer outside any rule, which is remembered for `period_ms` after it expires. All
    /// markers of one `kind` share their overflow counters in a full table.
    pub fn marker(number: u64, kind: [u8; 8], period_ms: u64) -> Self {
        let id = u128::from(number) << 64 | u128::from(u64::from_be_bytes(kind));
        Self::from_id(id, Quota::timer(period_ms))
    }

    pub fn with_hashed_key(self, has_hashed_key: bool) -> Self {
        Self { has_hashed_key, ..self }
    }

    /// Returns a meter that applies `quota` to the same counters.
    #[inline]
    pub fn with_quota(&self, quota: Quota) -> Self {
        Self::from_id(self.id, quota)
    }

    /// Returns whether the meter counts costs over time, unlike a `concurrent` limit or a timer.
    #[inline]
    pub fn is_rate(&self) -> bool {
        crate::algorithm::is_rate(&self.quota)
    }
}
