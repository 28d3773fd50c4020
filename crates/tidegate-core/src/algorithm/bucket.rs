//! The token bucket and the leaky bucket. Both drain continuously; only the leaky bucket delays
//! requests.

use super::{Refund, Reservation, Reservations, State, Usage, steps_to_drain};
use crate::base::clock::Millis;
use tidegate_limit::{Algorithm, MAX_EXACT, Quota};

pub(super) struct Bucket<'a> {
    quota: &'a Quota,
    now: Millis,
    /// The usage in units × `period_ms`. At this scale one millisecond drains exactly `rate`, so
    /// there is no rounding.
    level: u64,
    /// The count per period at the last charge, stored in `extra` so that a plan change is not
    /// retroactive.
    rate: u64,
}

impl<'a> Bucket<'a> {
    #[inline(always)]
    pub fn new(quota: &'a Quota, state: State, now: Millis) -> Self {
        let drained = now.since(state.at).saturating_mul(state.extra);
        Self { quota, now, level: state.used.saturating_sub(drained), rate: state.extra }
    }

    /// Returns the amount drained since `time`, at the higher rate if the plan has changed.
    fn drained_since(&self, time: Millis) -> u64 {
        self.now.since(time).saturating_mul(self.rate.max(self.quota.count()))
    }

    #[inline(always)]
    fn get_max_level(&self, cost: u64) -> u64 {
        (self.quota.capacity() - cost) * self.quota.period_ms()
    }
}

impl Usage for Bucket<'_> {
    #[inline(always)]
    fn fits(&self, cost: u64) -> bool {
        self.level <= self.get_max_level(cost)
    }

    #[inline(always)]
    fn remaining(&self) -> u64 {
        self.get_max_level(0).saturating_sub(self.level) / self.quota.period_ms()
    }

    #[inline(always)]
    fn get_wait_ms(&self, cost: u64) -> u64 {
        steps_to_drain(self.level - self.get_max_level(cost), self.rate)
    }

    #[inline(always)]
    fn reset_after(&self) -> u64 {
        steps_to_drain(self.level, self.rate)
    }

    #[inline(always)]
    fn delay(&self) -> u64 {
        if self.quota.algorithm() == Algorithm::LeakyBucket { self.reset_after() } else { 0 }
    }

    #[inline(always)]
    fn charge(&mut self, cost: u64) {
        self.level += cost * self.quota.period_ms();
        self.rate = self.quota.count();
    }

    fn get_max_debt(&self, max_usage: u64) -> u64 {
        let max_level = max_usage.saturating_mul(self.quota.period_ms()).min(MAX_EXACT);
        max_level.saturating_sub(self.level) / self.quota.period_ms()
    }

    fn refund(&mut self, refund: Refund, reservations: &mut Reservations) {
        let period_ms = self.quota.period_ms();
        let scaled = Refund {
            charged: refund.charged * period_ms,
            amount: refund.amount * period_ms,
            ..refund
        };
        let refunded = reservations.apply_refund(scaled, |at| self.drained_since(at));
        self.level = self.level.saturating_sub(refunded);
    }

    fn add_reservation(&self, id: u64, cost: u64, reservations: &mut Reservations) {
        if self.level > cost * self.quota.period_ms() {
            reservations.add(Reservation { id, at: self.now, level: self.level }, |at| {
                self.drained_since(at)
            });
        }
    }

    #[inline(always)]
    fn state(&self) -> State {
        State { at: self.now, used: self.level, extra: self.rate }
    }
}
