//! The actions that can be applied to a counter.

use super::Verdict;
use crate::base::clock::Millis;

/// An operation on a counter. If the counter's algorithm does not support it, it only reads.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Action {
    /// Charges this cost if it fits.
    Charge(u64),
    /// Reports whether this cost would fit, and writes nothing.
    Look(u64),
    /// A charge that will be adjusted later. A bucket records a reservation for it, and a
    /// `concurrent` limit assigns it one slot.
    Hold {
        /// The cost to charge.
        cost: u64,
        /// The hold's unique id, from 1 to 2^53.
        ticket: u64,
        /// The lifetime of the slot.
        for_ms: u64,
    },
    /// Corrects a charge, and releases its slot. An increase becomes debt. A decrease is refunded
    /// to the extent that the charge still counts.
    Adjust {
        /// The cost that was charged.
        charged: u64,
        /// The actual cost.
        owed: u64,
        /// The [`Verdict::at`] of the charge, or a future time to refund the most recent usage.
        charged_at: Millis,
        /// The hold's ticket, or 0 if the charge was not a hold.
        ticket: u64,
    },
    /// Charges this cost whether or not it fits. On a bucket or a sliding log, the debt is capped
    /// at one capacity.
    Overdraw(u64),
    /// Extends a slot that has not expired.
    Renew {
        /// The hold's ticket.
        ticket: u64,
        /// The new lifetime of the slot, from the current time.
        for_ms: u64,
    },
    /// Fits only if a timer is in this phase. The verdict's `remaining` is the timer's start count.
    Expect(Phase),
    /// Starts a timer that runs for this many milliseconds.
    Start(u64),
    /// Clears all usage.
    Reset,
}

/// The state of a timer. Timers implement bans, and the markers of open holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Phase {
    /// The timer has not expired.
    Running,
    /// The timer is running, or expired less than one period ago.
    Remembered,
    /// The timer has expired, or was never started.
    Stopped,
}

impl Action {
    /// Creates an action that refunds all of a charge that was not a hold.
    pub fn refund(cost: u64, charged_at: Millis) -> Self {
        Self::Adjust { charged: cost, owed: 0, charged_at, ticket: 0 }
    }

    /// Returns the cost of a `Charge` or a `Hold`, and `None` for any other action.
    #[inline(always)]
    #[doc(hidden)]
    pub fn charge_cost(self) -> Option<u64> {
        match self {
            Self::Charge(cost) | Self::Hold { cost, .. } => Some(cost),
            _ => None,
        }
    }

    /// Returns the same kind of charge with a different `cost`.
    #[inline(always)]
    #[doc(hidden)]
    pub fn with_cost(self, cost: u64) -> Self {
        match self {
            Self::Hold { ticket, for_ms, .. } => Self::Hold { cost, ticket, for_ms },
            _ => Self::Charge(cost),
        }
    }

    /// Returns whether the action writes to a counter regardless of its state.
    #[doc(hidden)]
    pub fn is_edit(self) -> bool {
        matches!(
            self,
            Self::Adjust { .. }
                | Self::Overdraw(_)
                | Self::Renew { .. }
                | Self::Start(_)
                | Self::Reset
        )
    }

    /// Returns an action that has the same verdict and writes nothing.
    #[doc(hidden)]
    pub fn dry_run(self) -> Self {
        match self {
            Self::Charge(cost) | Self::Hold { cost, .. } => Self::Look(cost),
            _ if self.is_edit() => Self::Look(0),
            _ => self,
        }
    }

    /// Returns the action that reverts this one, which was applied with `verdict`.
    #[doc(hidden)]
    pub fn undo(self, verdict: &Verdict) -> Self {
        match self {
            Self::Charge(cost @ 1..) => Self::refund(cost, verdict.at),
            Self::Hold { cost: charged @ 1.., ticket, .. } => {
                Self::Adjust { charged, owed: 0, charged_at: verdict.at, ticket }
            }
            Self::Start(_) => Self::Reset,
            Self::Expect(_) => self,
            _ => Self::Look(0),
        }
    }
}
