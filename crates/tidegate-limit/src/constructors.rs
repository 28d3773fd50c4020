//! Typed constructors of [`Limit`]. Each result equals the limit that its string form parses to.

use std::time::Duration;

use crate::period::convert_period;
use crate::{Algorithm, Calendar, Invalid, Limit, Quota};

impl Limit {
    /// Creates a token bucket of `count` per second, like `"{count}/1s"`.
    ///
    /// # Panics
    ///
    /// Panics if `count` exceeds 9,007,199,254,740. [`Limit::per_period`] returns an error instead.
    #[track_caller]
    pub fn per_second(count: u64) -> Self {
        Self::per_period_or_panic(count, Duration::from_secs(1))
    }

    /// Creates a token bucket of `count` per minute, like `"{count}/1m"`.
    ///
    /// # Panics
    ///
    /// Panics if `count` exceeds 150,119,987,579. [`Limit::per_period`] returns an error instead.
    #[track_caller]
    pub fn per_minute(count: u64) -> Self {
        Self::per_period_or_panic(count, Duration::from_mins(1))
    }

    /// Creates a token bucket of `count` per hour, like `"{count}/1h"`.
    ///
    /// # Panics
    ///
    /// Panics if `count` exceeds 2,501,999,792. [`Limit::per_period`] returns an error instead.
    #[track_caller]
    pub fn per_hour(count: u64) -> Self {
        Self::per_period_or_panic(count, Duration::from_hours(1))
    }

    /// Creates a token bucket of `count` per 24 hours, like `"{count}/1d"`. For a quota that resets
    /// at midnight, use [`Limit::per_calendar`].
    ///
    /// # Panics
    ///
    /// Panics if `count` exceeds 104,249,991. [`Limit::per_period`] returns an error instead.
    #[track_caller]
    pub fn per_day(count: u64) -> Self {
        Self::per_period_or_panic(count, Duration::from_hours(24))
    }

    /// Creates a token bucket of `count` per `period`.
    ///
    /// # Errors
    ///
    /// Returns an error if `period` is not a positive multiple of one millisecond, or if `count`
    /// times `period` in milliseconds exceeds 2^53.
    pub fn per_period(count: u64, period: Duration) -> Result<Self, Invalid> {
        Self::per_period_with_algorithm(count, period, Algorithm::default())
    }

    /// Creates a limit of `count` per `period` that uses `algorithm`.
    ///
    /// ```
    /// # use tidegate_limit as tidegate;
    /// use std::time::Duration;
    /// use tidegate::{Algorithm, Limit};
    ///
    /// let algorithm = Algorithm::SlidingWindowLog;
    /// let login = Limit::per_period_with_algorithm(5, Duration::from_mins(3), algorithm)?;
    /// assert_eq!(login, Limit::new("5/3m", algorithm)?);
    /// # Ok::<(), tidegate::Invalid>(())
    /// ```
    ///
    /// # Errors
    ///
    /// Returns an error if `period` is not a positive multiple of one millisecond, if `count` is out
    /// of range for `algorithm` and `period`, or if `algorithm` is [`Algorithm::Concurrent`], which
    /// has no period.
    pub fn per_period_with_algorithm(
        count: u64,
        period: Duration,
        algorithm: Algorithm,
    ) -> Result<Self, Invalid> {
        if matches!(algorithm, Algorithm::Concurrent | Algorithm::Timer) {
            return Err(Invalid::new(format!(
                "the algorithm `{}` has no period; use `Limit::concurrent`",
                algorithm.name()
            )));
        }
        Quota::new(algorithm, count, convert_period(period)?, None).map(Self::from_quota)
    }

    /// Creates a quota of `count` that resets at each boundary of `calendar`, like `"{count}/month"`.
    /// Its algorithm is [`Algorithm::FixedWindow`].
    ///
    /// # Errors
    ///
    /// Returns an error if `count` exceeds 10^15.
    pub fn per_calendar(count: u64, calendar: Calendar) -> Result<Self, Invalid> {
        Quota::per_calendar(count, calendar, None).map(Self::from_quota)
    }

    /// Creates a limit of `count` operations in flight, like `"{count} concurrent"`.
    ///
    /// # Errors
    ///
    /// Returns an error if `count` exceeds 100,000.
    pub fn concurrent(count: u64) -> Result<Self, Invalid> {
        Quota::new(Algorithm::Concurrent, count, 0, None).map(Self::from_quota)
    }

    /// Sets the capacity of a bucket to `burst`, like `"5/1m burst {burst}"`. To stack limits with
    /// bursts, set each burst before calling [`Limit::and`].
    ///
    /// # Errors
    ///
    /// Returns an error if this limit does not have exactly one quota, if its algorithm is neither a
    /// bucket nor custom, or if `burst` is out of range for its rate.
    pub fn with_burst(self, burst: u64) -> Result<Self, Invalid> {
        let [quota] = self.quotas() else {
            return Err(Invalid::new(format!(
                "cannot set the burst of `{self}`: expected exactly one quota"
            )));
        };
        let quota = match quota.calendar {
            Some(calendar) => Quota::per_calendar(quota.count, calendar, Some(burst)),
            None => Quota::new(quota.algorithm, quota.count, quota.period_ms, Some(burst)),
        };
        quota.map(Self::from_quota)
    }

    #[track_caller]
    fn per_period_or_panic(count: u64, period: Duration) -> Self {
        match Self::per_period(count, period) {
            Ok(limit) => limit,
            Err(error) => panic!("invalid limit of {count} per {period:?}: {error}"),
        }
    }

    fn from_quota(quota: Quota) -> Self {
        Self(vec![quota])
    }
}
