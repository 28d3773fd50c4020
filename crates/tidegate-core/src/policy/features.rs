//! Flags for what a decision must do besides charging its limits.

use std::ops::{BitOr, BitOrAssign};

/// A set of flags. A decision tests the union of its rules' flags once, instead of each rule's settings.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Features(u8);

impl Features {
    pub const NONE: Self = Self(0);
    /// A rule counts in memory and is enforced.
    pub const LOCAL: Self = Self(1);
    /// A rule counts in the shared store.
    pub const SHARED: Self = Self(1 << 1);
    pub const SHADOW: Self = Self(1 << 2);
    pub const BAN: Self = Self(1 << 3);
    /// A rule has `charge_on` or a `concurrent` limit.
    pub const HOLD: Self = Self(1 << 4);
    pub const AUDIT_ALL: Self = Self(1 << 5);
    /// A subject could not be looked up.
    pub const UNKNOWN_PLAN: Self = Self(1 << 6);

    /// Returns whether the sets have a flag in common.
    #[inline(always)]
    pub fn intersects(self, other: Self) -> bool {
        self.0 & other.0 != 0
    }

    pub(super) fn with(self, flag: Self, is_set: bool) -> Self {
        Self(if is_set { self.0 | flag.0 } else { self.0 & !flag.0 })
    }
}

impl BitOr for Features {
    type Output = Self;

    #[inline(always)]
    fn bitor(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }
}

impl BitOrAssign for Features {
    #[inline(always)]
    fn bitor_assign(&mut self, other: Self) {
        self.0 |= other.0;
    }
}
