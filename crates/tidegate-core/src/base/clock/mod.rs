//! Time in integer milliseconds since the Unix epoch, and its sources.

mod step_filter;
mod system;

use std::fmt::Debug;
use std::ops::Add;
use std::str::FromStr;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

pub use step_filter::{STEP_CONFIRMATION, Sample, StepFilter};
pub use system::coarse_now;
pub use system::read_uptime;

use crate::base::error::Invalid;

/// The largest difference between two clock readings that is attributed to skew or a thread race.
/// A larger one means that the clock has stepped.
pub const MAX_SKEW_MS: u64 = 5_000;

/// A point in time, in milliseconds since the Unix epoch.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Millis(pub u64);

impl Millis {
    /// The latest time that a store can record, in the year 2527.
    pub const LATEST: Self = Self((1 << 44) - 1);

    /// Returns the milliseconds since `earlier`, or 0 if `earlier` is later than `self`.
    #[inline]
    pub fn since(self, earlier: Self) -> u64 {
        self.0.saturating_sub(earlier.0)
    }
}

/// Parses an RFC 3339 timestamp, such as `2030-01-31T12:00:00Z`.
impl FromStr for Millis {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        let timestamp = text.trim().parse::<jiff::Timestamp>().ok();
        let millis = timestamp.and_then(|timestamp| timestamp.as_millisecond().try_into().ok());
        millis.map(Self).ok_or_else(|| {
            Invalid::new(
                "expected an RFC 3339 timestamp in 1970 or later, such as 2030-01-31T12:00:00Z",
            )
        })
    }
}

impl Add<u64> for Millis {
    type Output = Self;

    #[inline]
    fn add(self, milliseconds: u64) -> Self {
        Self(self.0 + milliseconds)
    }
}

/// A time source that replaces the system clock.
pub trait Clock: Debug + Send + Sync + 'static {
    /// Returns the current time.
    fn now(&self) -> Millis;
}

/// A clock that changes only when it is set or advanced, for tests and replays. Clones share the
/// time.
#[derive(Clone, Debug, Default)]
pub struct ManualClock(Arc<AtomicU64>);

impl ManualClock {
    /// Creates a clock whose time is `start`.
    pub fn starting_at(start: Millis) -> Self {
        Self(Arc::new(AtomicU64::new(start.0)))
    }

    /// Sets the clock to `now`, which may be earlier than its current time.
    pub fn set(&self, now: Millis) {
        self.0.store(now.0, Relaxed);
    }

    /// Advances the clock by `duration`, rounded down to milliseconds.
    pub fn advance(&self, duration: Duration) {
        self.0.fetch_add(duration.as_millis() as u64, Relaxed);
    }
}

impl Clock for ManualClock {
    fn now(&self) -> Millis {
        Millis(self.0.load(Relaxed))
    }
}

/// The system's clock, or an injected one.
#[doc(hidden)]
#[derive(Clone, Debug)]
pub struct TimeSource {
    injected: Option<Arc<dyn Clock>>,
    tick_ms: u64,
}

impl Default for TimeSource {
    fn default() -> Self {
        Self { injected: None, tick_ms: system::tick_ms() }
    }
}

impl TimeSource {
    pub fn injected(clock: impl Clock) -> Self {
        Self { injected: Some(Arc::new(clock)), tick_ms: u64::MAX }
    }

    #[inline]
    pub fn now(&self) -> Millis {
        match &self.injected {
            None => system::precise_now(),
            Some(clock) => clock.now().min(Millis::LATEST),
        }
    }

    /// Returns a time for measuring intervals: it has an arbitrary origin, and ignores steps of the
    /// system's clock. An injected clock is returned unchanged.
    #[inline]
    pub fn monotonic_now(&self) -> Millis {
        match &self.injected {
            None => Millis(system::read_uptime().as_millis() as u64),
            Some(_) => self.now(),
        }
    }

    /// Returns the resolution of [`coarse_now`], or `u64::MAX` if the clock is injected.
    #[inline]
    pub fn tick_ms(&self) -> u64 {
        self.tick_ms
    }
}
