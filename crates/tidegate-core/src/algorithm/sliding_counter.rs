//! The sliding window counter: the current window's count, plus the previous window's count
//! weighted by its overlap with the last period.

use super::{Refund, Reservations, State, Usage};
use crate::base::clock::Millis;
use tidegate_limit::{MAX_EXACT, Quota};

pub(super) struct SlidingCounter<'a> {
    quota: &'a Quota,
    now: Millis,
    /// The time until the current window ends, which is also the previous window's weight × period.
    remaining_ms: u64,
    current: u64,
    /// The previous window's count, stored in `extra`.
    previous: u64,
}

impl<'a> SlidingCounter<'a> {
    #[inline(always)]
    pub fn new(quota: &'a Quota, state: State, now: Millis) -> Self {
        let remaining_ms = quota.period_ms() - now.0 % quota.period_ms();
        let mut counter = Self { quota, now, remaining_ms, current: 0, previous: 0 };
        match counter.windows_since(state.at) {
            0 => (counter.current, counter.previous) = (state.used, state.extra),
            1 => counter.previous = state.used,
            _ => {}
        }
        counter
    }

    /// Returns how many window boundaries lie between `time` and now, capped at 2.
    #[inline(always)]
    fn windows_since(&self, time: Millis) -> u8 {
        let until_end = (self.now + self.remaining_ms).since(time);
        u8::from(until_end > self.quota.period_ms())
            + u8::from(until_end > 2 * self.quota.period_ms())
    }

    /// Returns the usage × `period_ms`, so that the weight needs no rounding.
    #[inline(always)]
    fn scaled_usage(&self) -> u64 {
        self.previous * self.remaining_ms + self.current * self.quota.period_ms()
    }
}

/// Returns `stored` moved back to `now`.
///
/// In another window the previous count would have an unrelated weight, so the part of it that still
/// counted is added to the current count.
pub(super) fn rebase_state(quota: &Quota, stored: State, now: Millis) -> State {
    let period_ms = quota.period_ms();
    let elapsed_ms = stored.at.0 % period_ms;
    if stored.at.since(now) <= elapsed_ms {
        return State { at: now, ..stored };
    }
    let carried = stored.extra.saturating_mul(period_ms - elapsed_ms).div_ceil(period_ms);
    State { at: now, used: (stored.used + carried).min(MAX_EXACT / period_ms), extra: 0 }
}

impl Usage for SlidingCounter<'_> {
    #[inline(always)]
    fn fits(&self, cost: u64) -> bool {
        self.scaled_usage() <= (self.quota.capacity() - cost) * self.quota.period_ms()
    }

    #[inline(always)]
    fn remaining(&self) -> u64 {
        let period = self.quota.period_ms();
        (self.quota.capacity() * period).saturating_sub(self.scaled_usage()) / period
    }

    #[inline(always)]
    fn get_wait_ms(&self, cost: u64) -> u64 {
        let (period, max_usage) = (self.quota.period_ms(), self.quota.capacity() - cost);
        match max_usage.checked_sub(self.current) {
            Some(max_previous) => self.remaining_ms - max_previous * period / self.previous,
            // The current window must first become the previous one, and then lose enough weight.
            None => self.remaining_ms + period - max_usage * period / self.current,
        }
    }

    #[inline(always)]
    fn reset_after(&self) -> u64 {
        match (self.current, self.previous) {
            (0, 0) => 0,
            (0, _) => self.remaining_ms,
            _ => self.remaining_ms + self.quota.period_ms(),
        }
    }

    #[inline(always)]
    fn charge(&mut self, cost: u64) {
        self.current += cost;
    }

    fn get_max_debt(&self, max_usage: u64) -> u64 {
        (MAX_EXACT / self.quota.period_ms()).min(max_usage).saturating_sub(self.current)
    }

    fn refund(&mut self, Refund { amount: cost, charged_at, .. }: Refund, _: &mut Reservations) {
        match self.windows_since(charged_at) {
            0 => self.current = self.current.saturating_sub(cost),
            1 => self.previous = self.previous.saturating_sub(cost),
            _ => {}
        }
    }

    #[inline(always)]
    fn state(&self) -> State {
        State { at: self.now, used: self.current, extra: self.previous }
    }
}
