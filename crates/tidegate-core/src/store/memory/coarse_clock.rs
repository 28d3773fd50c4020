//! Chooses the kernel's coarse clock where its error cannot matter, as the precise clock doubles the
//! cost of a check.

use tidegate_limit::{Algorithm, Quota};

use super::MemoryStore;
use crate::base::clock::{Millis, coarse_now};
use crate::store::{Fit, Meter, Verdict};

/// The coarse clock serves a quota that takes at least this many ticks to drain.
const MIN_TICKS_TO_DRAIN: u64 = 100;
/// Below this capacity a limit paces calls or guards a login, where each request's time matters.
const MIN_CAPACITY: u64 = 10;
/// The coarse clock normally lags by one tick at most, but a busy host can deliver a tick late.
const MAX_LAG_TICKS: u64 = 8;

/// The source of a transaction's time.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ClockMode {
    /// The current time, to the millisecond.
    Precise,
    /// The current time, to the kernel's tick if every limit of the transaction allows that.
    Coarse,
    /// A time that the caller has read.
    At(Millis),
}

/// Returns the longest clock tick that is precise enough for `quota`.
pub fn get_max_tick_ms(quota: &Quota) -> u64 {
    let needs_precise_time =
        matches!(quota.algorithm(), Algorithm::LeakyBucket | Algorithm::Custom(_));
    if needs_precise_time || quota.capacity() < MIN_CAPACITY {
        return 0;
    }
    quota.capacity().min(quota.count()).saturating_mul(quota.period_ms())
        / quota.count()
        / MIN_TICKS_TO_DRAIN
}

impl MemoryStore {
    #[inline(always)]
    pub(super) fn allows_coarse_clock(&self, meter: &Meter) -> bool {
        self.time.tick_ms() <= meter.max_tick_ms
    }

    /// Returns whether `verdict` may be a refusal only because the coarse clock lags. It must then be
    /// repeated on the precise clock, so that a caller who has waited the advertised time is admitted.
    #[inline(always)]
    pub(super) fn may_be_due_to_lag(&self, verdict: &Verdict) -> bool {
        verdict.fit == Fit::Later && verdict.wait_ms <= self.time.tick_ms() * MAX_LAG_TICKS
    }

    /// Charges `cost` to one counter, and passes the verdict to `on_verdict`.
    #[doc(hidden)]
    #[inline(always)]
    #[expect(clippy::redundant_closure, reason = "a function passed by name is not inlined")]
    pub fn charge<T>(
        &self,
        meter: &Meter,
        key: &[u8],
        cost: u64,
        clock: ClockMode,
        on_verdict: impl FnOnce(Verdict) -> T,
    ) -> T {
        if clock != ClockMode::Coarse || !self.allows_coarse_clock(meter) {
            return self.charge_precisely(meter, key, cost, clock, on_verdict);
        }
        self.charge_at(
            meter,
            key,
            cost,
            #[inline(always)]
            || coarse_now(),
            #[inline(always)]
            move |verdict| {
                if self.may_be_due_to_lag(&verdict) {
                    return self.charge_precisely(meter, key, cost, clock, on_verdict);
                }
                on_verdict(verdict)
            },
        )
    }

    #[inline(never)]
    fn charge_precisely<T>(
        &self,
        meter: &Meter,
        key: &[u8],
        cost: u64,
        clock: ClockMode,
        on_verdict: impl FnOnce(Verdict) -> T,
    ) -> T {
        self.charge_at(meter, key, cost, || self.read_precise_time(clock), on_verdict)
    }

    /// Returns the time of `clock`, to the millisecond.
    #[doc(hidden)]
    #[inline(always)]
    pub fn read_precise_time(&self, clock: ClockMode) -> Millis {
        match clock {
            ClockMode::At(now) => now,
            ClockMode::Precise | ClockMode::Coarse => self.time.now(),
        }
    }
}
