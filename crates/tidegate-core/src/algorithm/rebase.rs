//! Moves a counter back in time after its clock has stepped back.
//!
//! A counter's usage is preserved, and starts to expire from the new time. Without this the key would
//! regain nothing for the length of the step. `transact.lua` does the same on Redis.

use super::{
    Action, CounterAccess, Record, State, apply_slow_path, custom, fixed_window, sliding_counter,
};
use crate::base::clock::{MAX_SKEW_MS, Millis};
use tidegate_limit::{Algorithm, Quota};

/// Returns whether a counter last written at `written_at` must be rebased before use at `now`.
#[inline(always)]
pub(super) fn is_needed(written_at: Millis, now: Millis) -> bool {
    written_at > now + MAX_SKEW_MS
}

/// Rewrites `counter` as if its last write had happened at `now`.
#[cold]
pub(super) fn rebase_counter(quota: &Quota, counter: &mut impl CounterAccess, now: Millis) {
    let stored = counter.state();
    let step_ms = stored.at.since(now);
    let mut state = State { at: now, ..stored };
    match quota.algorithm() {
        Algorithm::TokenBucket | Algorithm::LeakyBucket | Algorithm::IntervalBucket => {
            // The reservations refer to charge times that no longer exist.
            if counter.has_extended() {
                counter.extended().reservations = None;
            }
        }
        Algorithm::FixedWindow => state = fixed_window::rebase_state(quota, stored, now),
        Algorithm::SlidingWindowCounter => {
            state = sliding_counter::rebase_state(quota, stored, now);
        }
        Algorithm::SlidingWindowLog => counter.extended().log.shift_back(step_ms),
        Algorithm::Concurrent => {
            for slot in &mut counter.reservations().0 {
                slot.at = Millis(slot.at.0.saturating_sub(step_ms));
            }
        }
        Algorithm::Timer => state.extra = stored.extra.saturating_sub(step_ms),
        Algorithm::Custom(_) => custom::add_clock_offset(counter, step_ms),
    }
    // Only the algorithm can compute the expiry, and it reads the state from the counter.
    counter.write(Record { state, expires: now });
    let reset_ms = apply_slow_path(quota, counter, now, Action::Look(0)).reset_ms;
    counter.write(Record { state, expires: now + reset_ms });
}
