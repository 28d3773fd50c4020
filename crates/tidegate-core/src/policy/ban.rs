//! Bans of keys that a rule refuses repeatedly.

use std::time::Duration;

use crate::store::Meter;
use tidegate_limit::{Algorithm, Invalid, Limit, Quota};

const MAX_DURATION: Duration = Duration::from_hours(10 * 366 * 24);
const DEFAULT_FORGET: Duration = Duration::from_hours(24);

/// The rules file's `ban` keys.
#[derive(Clone, Debug)]
#[must_use]
pub struct Ban {
    after: Quota,
    durations: Box<[Duration]>,
    forget: Option<Duration>,
}

/// A ban's counters under one rule.
#[doc(hidden)]
#[derive(Clone, Debug)]
pub struct BanMeters {
    pub timer: Meter,
    /// Admits one refusal a second to `violations`, so that a burst is one violation.
    pub throttle: Meter,
    pub violations: Meter,
    durations: Box<[Duration]>,
}

fn validate_duration(duration: Duration) -> Result<Duration, Invalid> {
    let is_valid = (Duration::from_millis(1)..=MAX_DURATION).contains(&duration);
    is_valid
        .then_some(duration)
        .ok_or_else(|| Invalid::new("the time must be from 1ms to ten years"))
}

impl Ban {
    /// Bans a key `after` a number of the rule's refusals, such as `3/10m`. Its first ban lasts for the
    /// first of `durations`, its second for the second, and so on; the last duration repeats.
    ///
    /// # Errors
    ///
    /// Fails if `after` is invalid or unreachable, or if `durations` is empty or has one outside 1 ms to
    /// ten years.
    pub fn new(
        after: &str,
        durations: impl IntoIterator<Item = Duration>,
    ) -> Result<Self, Invalid> {
        let after = match *Limit::new(after, Algorithm::SlidingWindowLog)?.quotas() {
            [quota] if quota.algorithm() == Algorithm::SlidingWindowLog && quota.count() > 0 => {
                quota
            }
            _ => {
                return Err(Invalid::new(
                    "write a count of refusals and a length of time, such as `3/10m`",
                ));
            }
        };
        if (after.count() - 1) * 1_000 >= after.period_ms() {
            return Err(Invalid::new(format!(
                "`{after}` can never be reached, as one refusal a second counts; lengthen the time"
            )));
        }
        let durations: Box<[_]> =
            durations.into_iter().map(validate_duration).collect::<Result<_, _>>()?;
        if durations.is_empty() {
            return Err(Invalid::new("a ban needs a length, such as `10m`"));
        }
        Ok(Self { after, durations, forget: None })
    }

    /// Sets how long after a ban's end the next one counts as a first ban again. The default is a day, or
    /// the longest ban if that is longer.
    ///
    /// # Errors
    ///
    /// Fails unless `forget` is from 1 ms to ten years.
    pub fn forget(self, forget: Duration) -> Result<Self, Invalid> {
        Ok(Self { forget: Some(validate_duration(forget)?), ..self })
    }

    pub(super) fn into_meters(self, rule: &str) -> BanMeters {
        let forget = self
            .forget
            .unwrap_or(self.durations.iter().copied().fold(DEFAULT_FORGET, Duration::max));
        // These names are part of the stored keys. No rule's own name has a line break.
        let [timer, throttle, violations] =
            ["ban", "pace", "strikes"].map(|suffix| format!("{rule}\n{suffix}"));
        let once_a_second =
            Limit::new("1/1s", Algorithm::SlidingWindowLog).expect("the limit is valid");
        BanMeters {
            // The timer's id omits its period, so that changing `forget` lifts no ban.
            timer: Meter::new(&timer, Quota::timer(0))
                .with_quota(Quota::timer(forget.as_millis() as u64)),
            throttle: Meter::new(&throttle, once_a_second.quotas()[0]),
            violations: Meter::new(&violations, self.after),
            durations: self.durations,
        }
    }
}

#[doc(hidden)]
impl BanMeters {
    pub fn get_duration_ms(&self, earlier_bans: u64) -> u64 {
        self.durations[(earlier_bans as usize).min(self.durations.len() - 1)].as_millis() as u64
    }
}
