//! The fixed window: usage resets at each multiple of the period since the Unix epoch, or since the
//! start of a calendar quota's period.

use super::{Refund, Reservations, State, Usage};
use crate::base::clock::Millis;
use tidegate_limit::Quota;

pub(super) struct FixedWindow<'a> {
    quota: &'a Quota,
    now: Millis,
    used: u64,
    /// The end of the window, stored in `extra` so that it does not depend on when the key is
    /// evicted.
    ends_at: Millis,
}

impl<'a> FixedWindow<'a> {
    #[inline(always)]
    pub fn new(quota: &'a Quota, state: State, now: Millis) -> Self {
        if now.0 < state.extra {
            return Self { quota, now, used: state.used, ends_at: Millis(state.extra) };
        }
        Self { quota, now, used: 0, ends_at: get_window_end(quota, now) }
    }
}

#[inline(always)]
fn get_window_end(quota: &Quota, time: Millis) -> Millis {
    match time.0.checked_sub(quota.window_start_ms()) {
        Some(elapsed_ms) => time + (quota.period_ms() - elapsed_ms % quota.period_ms()),
        None => Millis(quota.window_start_ms()),
    }
}

/// Returns `stored` moved back to `now`.
///
/// After a step shorter than the period the window keeps its end. Otherwise a step across a boundary
/// would start the same window twice.
pub(super) fn rebase_state(quota: &Quota, stored: State, now: Millis) -> State {
    let mut state = State { at: now, ..stored };
    if stored.at.since(now) >= quota.period_ms() {
        state.extra = stored.extra.min(get_window_end(quota, now).0);
    }
    state
}

impl Usage for FixedWindow<'_> {
    #[inline(always)]
    fn fits(&self, cost: u64) -> bool {
        self.used + cost <= self.quota.capacity()
    }

    #[inline(always)]
    fn remaining(&self) -> u64 {
        self.quota.capacity().saturating_sub(self.used)
    }

    #[inline(always)]
    fn get_wait_ms(&self, _cost: u64) -> u64 {
        self.reset_after()
    }

    #[inline(always)]
    fn reset_after(&self) -> u64 {
        if self.used == 0 { 0 } else { self.ends_at.since(self.now) }
    }

    #[inline(always)]
    fn charge(&mut self, cost: u64) {
        self.used += cost;
    }

    fn get_max_debt(&self, max_usage: u64) -> u64 {
        max_usage.saturating_sub(self.used)
    }

    fn refund(&mut self, refund: Refund, _: &mut Reservations) {
        if refund.charged_at > self.now
            || get_window_end(self.quota, refund.charged_at) == self.ends_at
        {
            self.used = self.used.saturating_sub(refund.amount);
        }
    }

    #[inline(always)]
    fn state(&self) -> State {
        State { at: self.now, used: self.used, extra: self.ends_at.0 }
    }
}
