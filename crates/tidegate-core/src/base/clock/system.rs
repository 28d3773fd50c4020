//! The system's time: the monotonic clock plus an offset that is aligned with the wall clock once a
//! second.

use std::sync::Mutex;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::time::{Duration, SystemTime};

use super::step_filter::{Sample, StepFilter};
use super::{MAX_SKEW_MS, Millis};
use crate::base::lock;

const NS_PER_MS: u64 = 1_000_000;
const ALIGNMENT_INTERVAL_NS: u64 = 1_000 * NS_PER_MS;
/// The maximum error of a measured offset. A slower measurement is discarded.
const MAX_MEASUREMENT_NS: u64 = NS_PER_MS;
/// A small step back is absorbed by running slower, by one part in this many.
const SLEW_DIVISOR: u64 = 100;

static WALL_OFFSET_NS: AtomicU64 = AtomicU64::new(0);
static NEXT_ALIGNMENT_NS: AtomicU64 = AtomicU64::new(0);
static STEP_FILTER: Mutex<StepFilter> = Mutex::new(StepFilter::new());

/// Returns the system's time, to the millisecond.
#[inline]
pub(super) fn precise_now() -> Millis {
    to_wall_time(monotonic::precise_ns())
}

/// Returns the system's time to the kernel's tick, at a tenth of the cost.
#[inline(always)]
pub fn coarse_now() -> Millis {
    to_wall_time(monotonic::coarse_ns())
}

/// Returns the length of the tick of [`coarse_now`], rounded up.
pub(super) fn tick_ms() -> u64 {
    monotonic::tick_ns().div_ceil(NS_PER_MS)
}

/// Returns the time of a clock that never steps. On Linux it includes time spent suspended.
pub fn read_uptime() -> Duration {
    Duration::from_nanos(monotonic::uptime_ns())
}

#[inline]
fn to_wall_time(monotonic_ns: u64) -> Millis {
    if monotonic_ns >= NEXT_ALIGNMENT_NS.load(Acquire) {
        align_with_wall_clock();
    }
    Millis((monotonic_ns + WALL_OFFSET_NS.load(Relaxed)) / NS_PER_MS)
}

#[cold]
#[expect(clippy::disallowed_methods, reason = "this is the clock")]
fn align_with_wall_clock() {
    let mut filter = lock(&STEP_FILTER);
    let due_ns = NEXT_ALIGNMENT_NS.load(Relaxed);
    let started_ns = monotonic::precise_ns();
    if started_ns < due_ns {
        // Another thread held the lock, and has done the alignment.
        return;
    }
    let wall = SystemTime::now().duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default();
    let sample = Sample { wall, uptime: read_uptime() };
    // Read last, so that a pause between the readings cannot put the result ahead of the wall clock.
    let finished_ns = monotonic::precise_ns();

    let is_first_alignment = due_ns == 0;
    if is_first_alignment || finished_ns - started_ns <= MAX_MEASUREMENT_NS {
        let wall_ns = filter.filter_sample(sample).as_nanos() as u64;
        let offset_ns = compute_offset(
            WALL_OFFSET_NS.load(Relaxed),
            wall_ns.saturating_sub(finished_ns),
            finished_ns - due_ns + ALIGNMENT_INTERVAL_NS,
        );
        WALL_OFFSET_NS.store(offset_ns, Relaxed);
    }
    NEXT_ALIGNMENT_NS.store(finished_ns + ALIGNMENT_INTERVAL_NS, Release);
}

/// Returns the offset that replaces `current_ns`, `elapsed_ns` after the previous alignment.
///
/// A counter waits for a clock that goes back by up to [`MAX_SKEW_MS`], so such a step is slewed.
fn compute_offset(current_ns: u64, measured_ns: u64, elapsed_ns: u64) -> u64 {
    match current_ns.checked_sub(measured_ns) {
        Some(lead_ns) if lead_ns <= MAX_MEASUREMENT_NS => current_ns,
        Some(lead_ns) if lead_ns <= MAX_SKEW_MS * NS_PER_MS => {
            current_ns - lead_ns.min(elapsed_ns / SLEW_DIVISOR)
        }
        _ => measured_ns,
    }
}

#[cfg(target_os = "linux")]
mod monotonic {
    use rustix::time::{ClockId, Timespec, clock_getres, clock_gettime};

    #[inline]
    fn nanoseconds(time: Timespec) -> u64 {
        time.tv_sec as u64 * 1_000_000_000 + time.tv_nsec as u64
    }

    #[inline]
    pub fn precise_ns() -> u64 {
        nanoseconds(clock_gettime(ClockId::Monotonic))
    }

    #[inline]
    pub fn coarse_ns() -> u64 {
        nanoseconds(clock_gettime(ClockId::MonotonicCoarse))
    }

    pub fn uptime_ns() -> u64 {
        nanoseconds(clock_gettime(ClockId::Boottime))
    }

    pub fn tick_ns() -> u64 {
        nanoseconds(clock_getres(ClockId::MonotonicCoarse))
    }
}

#[cfg(not(target_os = "linux"))]
mod monotonic {
    use std::sync::LazyLock;
    use std::time::Instant;

    pub use {precise_ns as coarse_ns, precise_ns as uptime_ns};

    pub fn precise_ns() -> u64 {
        static START: LazyLock<Instant> = LazyLock::new(Instant::now);
        START.elapsed().as_nanos() as u64
    }

    pub fn tick_ns() -> u64 {
        0
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_small_step_back_is_slewed() {
        // (measured offset, elapsed time, expected offset), in milliseconds
        for (measured, elapsed, expected) in [
            (10_001, 1_000, 10_001),
            (9_999, 1_000, 10_000),
            (9_000, 1_000, 9_990),
            (9_000, 500_000, 9_000),
            (4_000, 1_000, 4_000),
        ] {
            let offset_ns =
                compute_offset(10_000 * NS_PER_MS, measured * NS_PER_MS, elapsed * NS_PER_MS);
            assert_eq!(offset_ns / NS_PER_MS, expected, "measured {measured} ms");
        }
    }
}
