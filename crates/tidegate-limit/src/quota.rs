//! A single count per period, within the bounds that keep every store's arithmetic exact.

use std::fmt;
use std::time::Duration;

use super::Algorithm;
use super::period::{Calendar, Period};
use crate::Invalid;

/// The largest value in a quota's arithmetic. Redis scripts compute in doubles, which represent
/// every integer up to this one exactly.
pub const MAX_EXACT: u64 = 1 << 53;
const MAX_FIXED_WINDOW_COUNT: u64 = 10u64.pow(15);
const MAX_SLIDING_LOG_COUNT: u64 = 100_000;
const MAX_CONCURRENT: u64 = 100_000;

/// One count per period under one algorithm. A [`Limit`](super::Limit) is a stack of quotas.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Quota {
    pub(crate) algorithm: Algorithm,
    pub(crate) count: u64,
    pub(crate) period_ms: u64,
    pub(crate) capacity: u64,
    pub(crate) calendar: Option<Calendar>,
    pub(crate) window_start_ms: u64,
}

impl Quota {
    pub(super) fn new(
        algorithm: Algorithm,
        count: u64,
        period_ms: u64,
        burst: Option<u64>,
    ) -> Result<Self, Invalid> {
        let capacity = burst.unwrap_or_else(|| default_capacity(algorithm, count, period_ms));
        if burst.is_some() && !algorithm.is_bucket() && !algorithm.is_custom() {
            let name = algorithm.name();
            return Err(Invalid::new(format!("a {name} has no burst; remove it, or use a bucket")));
        }
        let quota =
            Self { algorithm, count, period_ms, capacity, calendar: None, window_start_ms: 0 };
        match quota.find_range_error() {
            Some(message) => Err(Invalid::new(message)),
            None => Ok(quota),
        }
    }

    pub(super) fn per_calendar(
        count: u64,
        calendar: Calendar,
        burst: Option<u64>,
    ) -> Result<Self, Invalid> {
        if burst.is_some() {
            return Err(Invalid::new("a calendar quota has no burst; remove it"));
        }
        let window = Self::new(Algorithm::FixedWindow, count, calendar.mean_ms(), None)?;
        Ok(Self { calendar: Some(calendar), ..window })
    }

    fn find_range_error(&self) -> Option<String> {
        let Self { algorithm, count, period_ms, capacity, .. } = *self;
        let scaled_capacity = capacity.saturating_mul(period_ms);
        Some(match algorithm {
            Algorithm::SlidingWindowLog if count <= MAX_SLIDING_LOG_COUNT => return None,
            Algorithm::SlidingWindowLog => format!(
                "a sliding-window-log counts at most {MAX_SLIDING_LOG_COUNT}; use a sliding-window-counter"
            ),
            Algorithm::Concurrent if count <= MAX_CONCURRENT => return None,
            Algorithm::Concurrent => format!("a limit has at most {MAX_CONCURRENT} slots"),
            Algorithm::FixedWindow if count <= MAX_FIXED_WINDOW_COUNT => return None,
            Algorithm::FixedWindow if scaled_capacity > MAX_EXACT => {
                "a fixed-window counts at most 10^15; count in larger units".into()
            }
            _ if count == 0 && capacity > 0 => {
                "a count of 0 refuses everything and takes no burst; remove the burst".into()
            }
            _ if scaled_capacity > MAX_EXACT => {
                "it cannot be computed exactly, as capacity × period in ms is above 2^53; \
                 use a fixed-window, a shorter period or larger units"
                    .into()
            }
            _ if scaled_capacity < count => format!(
                "the burst is below one millisecond's worth, so the rate could never be reached; \
                 raise it to {} or more",
                count.div_ceil(period_ms)
            ),
            _ => return None,
        })
    }

    /// Returns an error if `engine: leased` does not support this quota's algorithm.
    #[doc(hidden)]
    pub fn check_leased(&self) -> Result<(), Invalid> {
        let name = self.algorithm.name();
        self.algorithm.can_be_leased().ok_or_else(|| {
            Invalid::new(format!(
                "a {name} limit cannot be leased; use a token-bucket, a fixed-window or the shared engine"
            ))
        })
    }

    /// Returns one of `node_count` equal shares of this quota, rounded up.
    #[doc(hidden)]
    pub fn share(self, node_count: u64) -> Self {
        let [count, capacity] =
            [self.count, self.capacity].map(|total| total.div_ceil(node_count.max(1)));
        Self { count, capacity, ..self }
    }

    /// Returns this quota with its capacity reduced to at most `capacity`.
    #[doc(hidden)]
    pub fn with_max_capacity(self, capacity: u64) -> Self {
        Self { capacity: self.capacity.min(capacity), ..self }
    }

    /// Returns this quota with the largest capacity that its algorithm can compute exactly.
    #[doc(hidden)]
    pub fn without_capacity_limit(self) -> Self {
        let capacity = match self.algorithm {
            Algorithm::Concurrent | Algorithm::Timer | Algorithm::Custom(_) => self.capacity,
            Algorithm::FixedWindow => MAX_EXACT,
            Algorithm::SlidingWindowLog => u32::MAX.into(),
            _ => MAX_EXACT / self.period_ms,
        };
        Self { capacity, ..self }
    }

    /// Returns a fixed window of `count` with the same period.
    #[doc(hidden)]
    pub fn to_fixed_window(self, count: u64) -> Self {
        Self { algorithm: Algorithm::FixedWindow, count, capacity: count, ..self }
    }

    /// Creates the quota of a timer whose state is retained for `period_ms`.
    #[doc(hidden)]
    pub fn timer(period_ms: u64) -> Self {
        Self {
            algorithm: Algorithm::Timer,
            count: 0,
            period_ms,
            capacity: 0,
            calendar: None,
            window_start_ms: 0,
        }
    }

    /// Returns this fixed window with boundaries at `window_start_ms` and every `period_ms` after it.
    #[doc(hidden)]
    pub fn with_window_start(self, window_start_ms: u64, period_ms: u64) -> Self {
        Self { window_start_ms, period_ms, ..self }
    }

    /// Returns the time of a fixed window's first boundary, in Unix milliseconds.
    #[doc(hidden)]
    #[inline]
    pub fn window_start_ms(&self) -> u64 {
        self.window_start_ms
    }

    /// Returns the fields that a store needs. Hold ids contain them, so their order must not
    /// change.
    #[doc(hidden)]
    pub fn to_parts(self) -> [u64; 5] {
        [self.algorithm.id(), self.count, self.period_ms, self.capacity, self.window_start_ms]
    }

    /// Reverses [`to_parts`](Self::to_parts), or returns `None` if the algorithm is not registered.
    #[doc(hidden)]
    pub fn from_parts(
        [algorithm_id, count, period_ms, capacity, window_start_ms]: [u64; 5],
    ) -> Option<Self> {
        let algorithm = Algorithm::all().find(|algorithm| algorithm.id() == algorithm_id)?;
        Some(Self { algorithm, count, period_ms, capacity, calendar: None, window_start_ms })
    }

    /// Returns the calendar unit, or `None` if the period has a fixed length.
    #[inline]
    pub fn calendar(&self) -> Option<Calendar> {
        self.calendar
    }

    /// Returns the [`period`](Self::period) in milliseconds.
    #[inline]
    pub fn period_ms(&self) -> u64 {
        self.period_ms
    }

    /// Returns the algorithm that replenishes the quota.
    #[inline]
    pub fn algorithm(&self) -> Algorithm {
        self.algorithm
    }

    /// Returns the number of units that are allowed per period.
    #[inline]
    pub fn count(&self) -> u64 {
        self.count
    }

    /// Returns the period. It is the mean length for a calendar quota, and zero for a `concurrent`
    /// limit.
    pub fn period(&self) -> Duration {
        Duration::from_millis(self.period_ms)
    }

    /// Returns the maximum number of units in use at one time: a bucket's burst, or a window's
    /// count.
    #[inline]
    pub fn capacity(&self) -> u64 {
        self.capacity
    }
}

fn default_capacity(algorithm: Algorithm, count: u64, period_ms: u64) -> u64 {
    if algorithm != Algorithm::LeakyBucket || count == 0 {
        return count;
    }
    let count_per_second = u128::from(count) * 1_000 / u128::from(period_ms);
    count_per_second.try_into().unwrap_or(u64::MAX).max(1)
}

impl fmt::Display for Quota {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (self.algorithm, self.calendar) {
            (Algorithm::Concurrent, _) => write!(f, "{} concurrent", self.count)?,
            (_, Some(unit)) => write!(f, "{}/{}", self.count, unit.name())?,
            _ => write!(f, "{}/{}", self.count, Period(self.period_ms))?,
        }
        if self.capacity != default_capacity(self.algorithm, self.count, self.period_ms) {
            write!(f, " burst {}", self.capacity)?;
        }
        Ok(())
    }
}
