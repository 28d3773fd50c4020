//! Writes that the store has not confirmed: charges for local admissions, and failed settlements.

use foldhash::HashSet;

use super::allowance::{add_debt, build_debt, peek};
use crate::algorithm::{Action, OwnedCounter, Phase, apply_action};
use crate::clock::Millis;
use crate::store::Meter;
use tidegate_limit::Quota;

/// How long the store remembers that a write was applied. Within this time a write whose reply was
/// lost can be retried without being applied twice.
const MARKER_LIFETIME_MS: u64 = 600_000;
/// A hold lasts 24 hours at most, and can be settled for an hour after that.
pub const MAX_SETTLEMENT_AGE_MS: u64 = 25 * 3_600_000;
const MAX_TICKETS: usize = 65_536;

/// The operations of one transaction on one key.
pub type Edits = Vec<(Meter, Action)>;

/// The progress of one write.
#[derive(Clone, Copy)]
pub struct Delivery {
    /// Identifies the write, and names its marker in the store.
    pub nonce: u64,
    pub is_in_flight: bool,
    /// When the write was first sent without getting a reply.
    pub unanswered_since: Option<Millis>,
}

impl Delivery {
    fn new() -> Self {
        Self { nonce: crate::generate_nonce() as u64, is_in_flight: false, unanswered_since: None }
    }

    /// Returns whether an earlier attempt may have been applied and its marker may have expired.
    fn is_unsafe_to_retry(&self, now: Millis) -> bool {
        self.unanswered_since.is_some_and(|since| now.since(since) >= MARKER_LIFETIME_MS)
    }

    /// Returns operations that make the rest of their transaction apply at most once.
    fn build_marker(&self, lifetime_ms: u64) -> Edits {
        let marker = Meter::marker(self.nonce, *b"deferred", 0);
        let lifetime_ms = lifetime_ms.min(MARKER_LIFETIME_MS);
        vec![(marker, Action::Expect(Phase::Stopped)), (marker, Action::Start(lifetime_ms))]
    }
}

/// What to do with a write that is not in flight.
pub enum NextStep {
    Send(Edits),
    /// All of its usage has expired.
    Expire,
    /// It would still count, but can no longer be applied exactly once.
    Abandon,
}

/// What this node admitted on one counter. It ages by the limit's own algorithm, so that the store
/// is charged only what would still count.
pub struct PendingCharge {
    pub meter: Meter,
    pub usage: OwnedCounter,
    /// The open holds whose estimates are part of `usage`.
    pub tickets: HashSet<u64>,
    pub delivery: Delivery,
    /// Whether a snapshot contains it, from which a restarted node would send it again.
    pub is_saved: bool,
}

/// Returns the units of `usage` that count at `now`, rounded up.
fn count_units(meter: &Meter, usage: &mut OwnedCounter, now: Millis) -> u64 {
    let quota = meter.quota.without_capacity_limit();
    quota.capacity() - peek(&quota, usage, now).remaining
}

/// Returns how much of `cost`, charged at `charged_at`, still counts at `now`.
pub fn age_cost(meter: &Meter, cost: u64, charged_at: Millis, now: Millis) -> u64 {
    let mut usage = OwnedCounter::default();
    add_debt(&meter.quota, &mut usage, cost, charged_at);
    count_units(meter, &mut usage, now)
}

impl PendingCharge {
    pub fn new(meter: Meter) -> Self {
        Self {
            meter,
            usage: OwnedCounter::default(),
            tickets: HashSet::default(),
            delivery: Delivery::new(),
            is_saved: false,
        }
    }

    fn quota(&self) -> Quota {
        self.meter.quota.without_capacity_limit()
    }

    /// Returns whether the amount can still change, because the store cannot have applied it.
    pub fn is_open(&self) -> bool {
        !self.delivery.is_in_flight && self.delivery.unanswered_since.is_none()
    }

    pub fn count_units(&mut self, now: Millis) -> u64 {
        count_units(&self.meter, &mut self.usage, now)
    }

    /// Adds a charge, or applies an adjustment.
    pub fn apply(&mut self, action: Action, now: Millis) {
        match action {
            Action::Hold { ticket, .. } if self.tickets.len() < MAX_TICKETS => {
                self.tickets.insert(ticket);
            }
            Action::Adjust { ticket, .. } => {
                self.tickets.remove(&ticket);
            }
            _ => {}
        }
        apply_action(&self.quota(), &mut self.usage, now, action);
    }

    pub fn absorb(&mut self, mut other: Self, now: Millis) {
        self.apply(Action::Charge(other.count_units(now)), now);
        self.tickets.extend(other.tickets);
    }

    pub fn get_next_step(&mut self, now: Millis) -> NextStep {
        let owed = self.count_units(now);
        if owed == 0 {
            return NextStep::Expire;
        }
        if self.delivery.is_unsafe_to_retry(now) {
            return NextStep::Abandon;
        }
        let lifetime_ms = peek(&self.quota(), &mut self.usage, now).reset_ms;
        let mut edits = self.delivery.build_marker(lifetime_ms);
        edits.push((self.meter, build_debt(owed, now)));
        NextStep::Send(edits)
    }
}

/// A refund, a settlement by id or a slot release that the store has not accepted.
pub struct PendingTransaction {
    pub edits: Edits,
    pub deferred_at: Millis,
    pub delivery: Delivery,
}

impl PendingTransaction {
    pub fn new(edits: Edits, now: Millis) -> Self {
        Self { edits, deferred_at: now, delivery: Delivery::new() }
    }

    pub fn get_next_step(&self, now: Millis) -> NextStep {
        if now.since(self.deferred_at) >= MAX_SETTLEMENT_AGE_MS {
            return NextStep::Abandon;
        }
        let mut edits = Edits::new();
        if !is_idempotent(&self.edits) {
            if self.delivery.is_unsafe_to_retry(now) {
                return NextStep::Abandon;
            }
            edits = self.delivery.build_marker(MARKER_LIFETIME_MS);
        }
        edits.extend(self.edits.iter().map(|&(meter, action)| {
            let action = match action {
                Action::Adjust { charged, owed, charged_at, ticket } if owed > charged => {
                    let overrun = age_cost(&meter, owed - charged, self.deferred_at, now);
                    Action::Adjust { charged, owed: charged + overrun, charged_at, ticket }
                }
                // The caller reported in time, even if the hold has expired since.
                Action::Expect(Phase::Running) => Action::Expect(Phase::Remembered),
                _ => action,
            };
            (meter, action)
        }));
        NextStep::Send(edits)
    }
}

/// Returns whether a transaction is guarded by its own marker, or only releases slots.
pub fn is_idempotent(edits: &[(Meter, Action)]) -> bool {
    edits.iter().any(|(_, action)| matches!(action, Action::Expect(_)))
        || edits.iter().all(|(meter, _)| !meter.is_rate())
}
