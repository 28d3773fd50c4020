//! Periods: fixed durations such as `500ms`, `1m` or `hour`, and calendar units.

use std::fmt;
use std::time::Duration;

use crate::number::Fraction;
use crate::{Invalid, MAX_EXACT};

/// The milliseconds and names of each unit, in descending order. `Display` uses the first name.
const UNITS: [(u64, &[&str]); 6] = [
    (604_800_000, &["w", "week", "weeks", "wk", "wks"]),
    (86_400_000, &["d", "day", "days"]),
    (3_600_000, &["h", "hr", "hour", "hours", "hrs", "hourly"]),
    (60_000, &["m", "min", "mins", "minute", "minutes"]),
    (1_000, &["s", "sec", "secs", "second", "seconds"]),
    (1, &["ms", "millisecond", "milliseconds", "msec"]),
];

/// A calendar unit, at whose boundaries a quota resets.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Calendar {
    /// A day, which starts at midnight.
    Day,
    /// A week, which starts on Monday.
    Week,
    /// A month, which starts on its first day.
    Month,
    /// A year, which starts on 1 January.
    Year,
}

impl Calendar {
    pub(crate) fn from_name(text: &str) -> Option<Self> {
        match text.trim().to_ascii_lowercase().as_str() {
            "day" | "daily" => Some(Self::Day),
            "week" | "weekly" => Some(Self::Week),
            "month" | "monthly" | "mo" => Some(Self::Month),
            "year" | "yearly" | "annually" | "yr" => Some(Self::Year),
            _ => None,
        }
    }

    /// Returns the unit's name in the string form of a limit, such as `month`.
    pub fn name(self) -> &'static str {
        ["day", "week", "month", "year"][self as usize]
    }

    /// Returns the unit's mean length in the Gregorian calendar, in milliseconds.
    pub fn mean_ms(self) -> u64 {
        [86_400_000, 604_800_000, 2_629_746_000, 31_556_952_000][self as usize]
    }
}

/// Parses a period such as `500ms`, `1.5s`, `1h30m` or `hour`, and returns it in milliseconds.
///
/// # Errors
///
/// Returns an error if a unit is missing, unknown, out of order or a calendar unit, or if the period
/// is not an integer number of milliseconds from 1 to 2^53.
pub fn parse_period(text: &str) -> Result<u64, Invalid> {
    let mut rest = text.trim();
    let mut total_ms = 0;
    let mut previous_unit_ms = None;
    loop {
        let (number, tail) = rest.split_at(rest.find(char::is_alphabetic).unwrap_or(rest.len()));
        let unit_length = tail.find(|next: char| !next.is_alphabetic()).unwrap_or(tail.len());
        let (unit, tail) = tail.split_at(unit_length);
        rest = tail.trim_start();
        let unit_ms = parse_unit(unit, !number.is_empty())?;
        let is_compound = previous_unit_ms.is_some() || !rest.is_empty();
        if previous_unit_ms.is_some_and(|previous| previous <= unit_ms)
            || (is_compound && number.is_empty())
        {
            return Err(Invalid::new(
                "write a number before each unit, and the longest unit first, as in `1h30m`",
            ));
        }
        let number = Fraction::parse("period", if number.is_empty() { "1" } else { number })?;
        let part_ms = number.multiply(unit_ms).to_integer();
        total_ms += part_ms.ok_or_else(|| Invalid::new("the period must be a multiple of 1ms"))?;
        if rest.is_empty() {
            return check_period_ms(total_ms);
        }
        previous_unit_ms = Some(unit_ms);
    }
}

/// Converts `period` to milliseconds, and checks that it is a valid period.
pub(crate) fn convert_period(period: Duration) -> Result<u64, Invalid> {
    if !period.subsec_nanos().is_multiple_of(1_000_000) {
        return Err(Invalid::new(format!("the period must be a multiple of 1ms, not {period:?}")));
    }
    check_period_ms(period.as_millis())
}

pub(crate) fn check_period_ms(period_ms: u128) -> Result<u64, Invalid> {
    match u64::try_from(period_ms) {
        Ok(0) => Err(Invalid::new("the period must be at least 1ms")),
        Ok(period_ms @ ..=MAX_EXACT) => Ok(period_ms),
        _ => Err(Invalid::new("the period is too long; the maximum is 2^53 ms")),
    }
}

fn parse_unit(unit: &str, has_number: bool) -> Result<u64, Invalid> {
    let lowercase = unit.to_lowercase();
    let is_calendar = match lowercase.as_str() {
        "day" | "days" | "week" | "weeks" => !has_number,
        "months" | "y" | "years" => true,
        name => Calendar::from_name(name).is_some(),
    };
    let message = if unit.is_empty() {
        "the time needs a unit: ms, s, m, h, d or w"
    } else if unit == "M" {
        "`M` could mean minutes or months; write `m` for minutes, or days such as `30d`"
    } else if is_calendar {
        "write a fixed length such as `1d`, `1w` or `30d`; a limit may also be by `/day`, `/week`, \
         `/month` or `/year` of the calendar, with no number"
    } else {
        let found = UNITS.iter().find(|(_, names)| names.contains(&lowercase.as_str()));
        return found.map(|&(ms, _)| ms).ok_or_else(|| create_unit_error(&lowercase));
    };
    Err(Invalid::new(message))
}

fn create_unit_error(unit: &str) -> Invalid {
    const SUGGESTIONS: [&str; 14] = [
        "w", "week", "d", "day", "h", "hr", "hour", "m", "min", "minute", "s", "sec", "second",
        "ms",
    ];
    Invalid::unknown("unit", unit, SUGGESTIONS.into_iter().chain(["millisecond", "month", "year"]))
}

/// Formats milliseconds in the longest unit that divides them.
pub(super) struct Period(pub u64);

impl fmt::Display for Period {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (ms, names) =
            UNITS.iter().find(|(ms, _)| self.0.is_multiple_of(*ms)).ok_or(fmt::Error)?;
        write!(f, "{}{}", self.0 / ms, names[0])
    }
}
