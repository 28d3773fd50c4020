//! The token bucket that refills in batches, once per period, starting at the first charge to a
//! full bucket.

use super::{Refund, Reservation, Reservations, State, Usage, steps_to_drain};
use crate::base::clock::Millis;
use tidegate_limit::{MAX_EXACT, Quota};

pub(super) struct IntervalBucket<'a> {
    quota: &'a Quota,
    now: Millis,
    /// The start of the current interval, stored in `at`.
    started_at: Millis,
    used: u64,
    /// The count per period at the last charge, stored in `extra`.
    rate: u64,
}

impl<'a> IntervalBucket<'a> {
    #[inline(always)]
    pub fn new(quota: &'a Quota, state: State, now: Millis) -> Self {
        let refills = now.since(state.at) / quota.period_ms();
        let used = state.used.saturating_sub(refills.saturating_mul(state.extra));
        let started_at = if used == 0 { now } else { state.at + refills * quota.period_ms() };
        Self { quota, now, started_at, used, rate: state.extra }
    }

    /// Returns the units refilled since `time`, at the higher rate if the plan has changed.
    fn drained_since(&self, time: Millis) -> u64 {
        let refills = self.started_at.since(time).div_ceil(self.quota.period_ms());
        refills.saturating_mul(self.rate.max(self.quota.count()))
    }

    #[inline(always)]
    fn time_to_refill(&self, units: u64) -> u64 {
        (self.started_at + steps_to_drain(units, self.rate) * self.quota.period_ms())
            .since(self.now)
    }
}

impl Usage for IntervalBucket<'_> {
    #[inline(always)]
    fn fits(&self, cost: u64) -> bool {
        self.used + cost <= self.quota.capacity()
    }

    #[inline(always)]
    fn remaining(&self) -> u64 {
        self.quota.capacity().saturating_sub(self.used)
    }

    #[inline(always)]
    fn get_wait_ms(&self, cost: u64) -> u64 {
        self.time_to_refill(self.used + cost - self.quota.capacity())
    }

    #[inline(always)]
    fn reset_after(&self) -> u64 {
        self.time_to_refill(self.used)
    }

    #[inline(always)]
    fn charge(&mut self, cost: u64) {
        self.used += cost;
        self.rate = self.quota.count();
    }

    fn get_max_debt(&self, max_usage: u64) -> u64 {
        (MAX_EXACT / self.quota.period_ms()).min(max_usage).saturating_sub(self.used)
    }

    fn refund(&mut self, refund: Refund, reservations: &mut Reservations) {
        self.used = self
            .used
            .saturating_sub(reservations.apply_refund(refund, |at| self.drained_since(at)));
    }

    fn add_reservation(&self, id: u64, cost: u64, reservations: &mut Reservations) {
        if self.used > cost {
            reservations.add(Reservation { id, at: self.now, level: self.used }, |at| {
                self.drained_since(at)
            });
        }
    }

    #[inline(always)]
    fn state(&self) -> State {
        State { at: self.started_at, used: self.used, extra: self.rate }
    }
}
