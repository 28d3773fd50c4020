//! Ignores a step of a wall clock until the step has persisted.
//!
//! A counter that sees a step forward releases its usage, which a later correction cannot restore.
//! So the clock is compared with one that never steps, and time continues from that one meanwhile.

use std::time::Duration;

use super::MAX_SKEW_MS;

/// How long a step must persist before it is accepted.
pub const STEP_CONFIRMATION: Duration = Duration::from_secs(30);

const MAX_SKEW: Duration = Duration::from_millis(MAX_SKEW_MS);

/// Two simultaneous clock readings.
#[derive(Clone, Copy, Debug)]
pub struct Sample {
    /// The wall clock's time since the Unix epoch.
    pub wall: Duration,
    /// The time of a clock that never steps, since any fixed origin.
    pub uptime: Duration,
}

/// The state of the filter for one wall clock.
#[derive(Debug, Default)]
pub struct StepFilter {
    accepted: Option<Sample>,
    /// The uptime at which the unconfirmed step was first seen.
    step_seen_at: Option<Duration>,
}

impl StepFilter {
    /// Creates a filter that accepts its first sample, whatever its value.
    pub const fn new() -> Self {
        Self { accepted: None, step_seen_at: None }
    }

    /// Extrapolates the last accepted sample to `uptime`. Returns `None` before the first sample.
    pub fn estimate_time(&self, uptime: Duration) -> Option<Duration> {
        self.accepted.map(|accepted| accepted.wall + uptime.saturating_sub(accepted.uptime))
    }

    /// Returns `sample.wall`, or the estimated time while the wall clock is in an unconfirmed step.
    pub fn filter_sample(&mut self, sample: Sample) -> Duration {
        if let Some(estimate) = self.estimate_time(sample.uptime)
            && estimate.abs_diff(sample.wall) > MAX_SKEW
            && sample.uptime < *self.step_seen_at.get_or_insert(sample.uptime) + STEP_CONFIRMATION
        {
            return estimate;
        }
        self.accept_sample(sample)
    }

    /// Accepts `sample` without confirmation, and returns its wall time.
    pub fn accept_sample(&mut self, sample: Sample) -> Duration {
        self.accepted = Some(sample);
        self.step_seen_at = None;
        sample.wall
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each row is the uptime, the wall clock and the expected result, in seconds.
    #[track_caller]
    fn assert_timeline(rows: &[(u64, u64, u64)]) {
        let mut filter = StepFilter::new();
        for &(uptime, wall, expected) in rows {
            let sample =
                Sample { wall: Duration::from_secs(wall), uptime: Duration::from_secs(uptime) };
            assert_eq!(filter.filter_sample(sample).as_secs(), expected, "at uptime {uptime}");
        }
    }

    #[test]
    fn small_differences_are_accepted_immediately() {
        assert_timeline(&[(0, 1_000, 1_000), (1, 1_006, 1_006), (2, 1_002, 1_002)]);
    }

    #[test]
    fn a_step_is_accepted_after_thirty_seconds() {
        for wall in [100, 9_000] {
            assert_timeline(&[
                (0, 1_000, 1_000),
                (1, wall, 1_001),
                (30, wall + 29, 1_030),
                (31, wall + 30, wall + 30),
                (32, wall + 31, wall + 31),
            ]);
        }
    }

    #[test]
    fn a_corrected_step_does_not_shorten_the_next_confirmation() {
        assert_timeline(&[
            (0, 1_000, 1_000),
            (1, 9_001, 1_001),
            (2, 1_002, 1_002),
            (40, 9_040, 1_040),
            (41, 1_041, 1_041),
        ]);
    }
}
