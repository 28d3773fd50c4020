//! Envoy's units of time. Its months and years have fixed lengths, and start at the Unix epoch.

use tidegate::{Algorithm, Calendar, Invalid, Limit, Quota};
use tidegate_rls::{RateLimit, RateLimitOverride, Unit};

const DAY_SECONDS: u64 = 86_400;
const UNIT_SECONDS: [(Unit, u64); 7] = [
    (Unit::Second, 1),
    (Unit::Minute, 60),
    (Unit::Hour, 3_600),
    (Unit::Day, DAY_SECONDS),
    (Unit::Week, 7 * DAY_SECONDS),
    (Unit::Month, 30 * DAY_SECONDS),
    (Unit::Year, 365 * DAY_SECONDS),
];

/// Parses a unit's name, ignoring letter case.
pub fn parse_unit(name: &str) -> Option<Unit> {
    Unit::from_str_name(&name.to_ascii_uppercase()).filter(|&unit| unit != Unit::Unknown)
}

/// Creates a fixed window of `count` requests in `multiplier` units.
pub fn create_window(count: u32, unit: Unit, multiplier: u32) -> Result<Limit, Invalid> {
    let Some((_, seconds)) = UNIT_SECONDS.iter().find(|(known, _)| *known == unit) else {
        return Err(Invalid::new("`unit` is missing or unknown"));
    };
    Limit::new(&format!("{count}/{}s", seconds * u64::from(multiplier)), Algorithm::FixedWindow)
}

/// Describes `quota` to Envoy, in the longest unit that divides its period. A period that no unit
/// divides has the unit `UNKNOWN`.
pub fn describe(quota: &Quota, name: &str) -> RateLimit {
    let (unit, multiplier) = split_period(quota).unwrap_or((Unit::Unknown, 1));
    RateLimit {
        requests_per_unit: quota.count().try_into().unwrap_or(u32::MAX),
        unit: unit.into(),
        name: name.to_owned(),
        unit_multiplier: (multiplier > 1).then_some(multiplier),
    }
}

/// Describes an override in the unit in which Envoy sent it.
pub fn describe_override(limit: &RateLimitOverride) -> RateLimit {
    let RateLimitOverride { requests_per_unit, unit, unit_multiplier } = *limit;
    RateLimit { requests_per_unit, unit, name: String::new(), unit_multiplier }
}

fn split_period(quota: &Quota) -> Option<(Unit, u32)> {
    // Calendar periods vary in length, but the reported unit must not.
    let unit = match quota.calendar() {
        Some(Calendar::Day) => Unit::Day,
        Some(Calendar::Week) => Unit::Week,
        Some(Calendar::Month) => Unit::Month,
        Some(Calendar::Year) => Unit::Year,
        None => {
            let divides_period = |seconds: u64| quota.period_ms().is_multiple_of(seconds * 1_000);
            let &(unit, seconds) =
                UNIT_SECONDS.iter().rfind(|&&(_, seconds)| divides_period(seconds))?;
            return Some((unit, (quota.period_ms() / (seconds * 1_000)).try_into().ok()?));
        }
    };
    Some((unit, 1))
}
