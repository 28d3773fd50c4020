//! How much one node may admit on one counter while the store is unavailable.

use foldhash::HashSet;

use super::replies::{KnownUsage, drains_continuously};
use crate::algorithm::{Action, Fit, OwnedCounter, Verdict, apply_action, is_rate};
use crate::clock::Millis;
use crate::store::Meter;
use tidegate_limit::{Algorithm, Quota};

/// A reply up to this age is trusted for the remaining quota.
const RECENT_REPLY_MS: u64 = 60_000;
/// Without a recent reply, a key's allowance is its limit prorated to this duration: under 1% of a
/// month.
pub const UNKNOWN_KEY_ALLOWANCE_MS: u64 = 6 * 3_600_000;
const MAX_ADJUSTED_TICKETS: usize = 65_536;

/// The time and the node count that an allowance is evaluated with.
#[derive(Clone, Copy)]
pub struct Conditions {
    pub now: Millis,
    pub node_count: u64,
}

pub struct Allowance {
    pub meter: Meter,
    /// Usage of this node's share of the limit. It starts with the part that is not allowed.
    pub share: OwnedCounter,
    /// A lower bound on the key's usage of the full limit. The store would refuse whatever it
    /// refuses.
    pub minimum_usage: OwnedCounter,
    /// A first request of up to this cost passes even if it exceeds the share.
    pub first_request_limit: u64,
    /// Holds that were settled against this allowance, as a caller may retry a settlement.
    pub adjusted_tickets: HashSet<u64>,
}

pub enum Evaluation {
    Fits(Verdict),
    /// The key is known to lack the capacity.
    Exhausted(Verdict),
    /// Only this node's allowance lacks the capacity. The verdict is that of the full limit.
    AboveAllowance(Verdict),
}

/// Returns `quota` prorated to [`UNKNOWN_KEY_ALLOWANCE_MS`], rounded up, and at most its capacity.
pub fn get_unknown_key_allowance(quota: &Quota) -> u64 {
    if quota.period_ms() <= UNKNOWN_KEY_ALLOWANCE_MS {
        return quota.capacity();
    }
    let scaled_count = u128::from(quota.count()) * u128::from(UNKNOWN_KEY_ALLOWANCE_MS);
    quota.capacity().min(scaled_count.div_ceil(quota.period_ms().into()) as u64)
}

/// Returns an action that charges `cost` whether or not it fits.
pub fn build_debt(cost: u64, now: Millis) -> Action {
    Action::Adjust { charged: 0, owed: cost, charged_at: now, ticket: 0 }
}

pub fn add_debt(quota: &Quota, counter: &mut OwnedCounter, cost: u64, now: Millis) -> Verdict {
    apply_action(quota, counter, now, build_debt(cost, now))
}

pub fn peek(quota: &Quota, counter: &mut OwnedCounter, now: Millis) -> Verdict {
    apply_action(quota, counter, now, Action::Look(0))
}

impl Allowance {
    /// Starts an allowance from `known` usage, plus `pending_units` that this node admitted and the
    /// store has not been charged for.
    pub fn new(
        meter: Meter,
        known: Option<KnownUsage>,
        pending_units: u64,
        Conditions { now, node_count }: Conditions,
    ) -> Self {
        let mut allowance = Self {
            meter,
            share: OwnedCounter::default(),
            minimum_usage: OwnedCounter::default(),
            first_request_limit: 0,
            adjusted_tickets: HashSet::default(),
        };
        let quota = &meter.quota;
        if !is_rate(quota) {
            return allowance;
        }
        let share_quota = &quota.share(node_count);
        let mut usage = OwnedCounter::default();
        if let Some(KnownUsage { used, received_at, .. }) =
            known.filter(|known| now < known.expires_at)
        {
            let remaining = quota.capacity().saturating_sub(used).div_ceil(node_count);
            let debt = used.saturating_sub(quota.capacity()).div_ceil(node_count);
            let share_used = share_quota.capacity() - remaining + debt;
            add_debt(share_quota, &mut allowance.share, share_used, received_at);
            add_debt(quota, &mut usage, used, received_at);
        }
        if !known.is_some_and(|known| now.since(known.received_at) < RECENT_REPLY_MS) {
            let allowed = get_unknown_key_allowance(quota).div_ceil(node_count);
            let remaining = peek(share_quota, &mut allowance.share, now).remaining;
            add_debt(share_quota, &mut allowance.share, remaining.saturating_sub(allowed), now);
            if pending_units == 0 {
                allowance.first_request_limit = peek(quota, &mut usage, now).remaining;
            }
        }
        add_debt(share_quota, &mut allowance.share, pending_units, now);
        // For other algorithms a reply does not say when the usage expires, so it is no lower bound.
        if drains_continuously(quota) || quota.algorithm() == Algorithm::FixedWindow {
            allowance.minimum_usage = usage;
        }
        allowance
    }

    fn share_quota(&self, conditions: Conditions) -> Quota {
        self.meter.quota.share(conditions.node_count)
    }

    /// Evaluates `cost` without charging it.
    pub fn evaluate(&mut self, cost: u64, conditions: Conditions) -> Evaluation {
        let dry_run = Action::Look(cost);
        let full =
            apply_action(&self.meter.quota, &mut self.minimum_usage, conditions.now, dry_run);
        let share =
            apply_action(&self.share_quota(conditions), &mut self.share, conditions.now, dry_run);
        if full.fit != Fit::Now {
            Evaluation::Exhausted(full)
        } else if share.fit == Fit::Now {
            Evaluation::Fits(share)
        } else if (1..=self.first_request_limit).contains(&cost) {
            Evaluation::Fits(Verdict { fit: Fit::Now, wait_ms: 0, ..share })
        } else {
            Evaluation::AboveAllowance(full)
        }
    }

    /// Applies the charge of an admitted request, as debt if it exceeds the share.
    pub fn admit(&mut self, charge: Action, conditions: Conditions) -> Verdict {
        let share_quota = &self.share_quota(conditions);
        let cost = charge.charge_cost().unwrap_or(0);
        apply_action(&self.meter.quota, &mut self.minimum_usage, conditions.now, charge);
        let mut verdict = apply_action(share_quota, &mut self.share, conditions.now, charge);
        if verdict.fit != Fit::Now && cost <= self.first_request_limit {
            verdict = add_debt(share_quota, &mut self.share, cost, conditions.now);
        }
        if cost > 0 {
            self.first_request_limit = 0;
        }
        verdict
    }

    /// Applies a settlement or a renewal. A second settlement of one hold changes nothing.
    pub fn edit(&mut self, action: Action, conditions: Conditions) {
        if let Action::Adjust { ticket: ticket @ 1.., .. } = action
            && self.meter.is_rate()
        {
            if self.adjusted_tickets.len() == MAX_ADJUSTED_TICKETS {
                self.adjusted_tickets.clear();
            }
            if !self.adjusted_tickets.insert(ticket) {
                return;
            }
        }
        apply_action(&self.meter.quota, &mut self.minimum_usage, conditions.now, action);
        apply_action(&self.share_quota(conditions), &mut self.share, conditions.now, action);
    }

    /// Returns whether this node assigned a slot of a `concurrent` limit to the hold `ticket`.
    pub fn has_slot(&self, ticket: u64) -> bool {
        let mut slots =
            self.share.extended.reservations.iter().flat_map(|reservations| &reservations.0);
        !self.meter.is_rate() && slots.any(|slot| slot.id == ticket)
    }

    /// Returns whether all of the allowance's usage has expired.
    pub fn is_expired(&mut self, conditions: Conditions) -> bool {
        peek(&self.share_quota(conditions), &mut self.share, conditions.now).reset_ms == 0
    }
}
