//! Parses the string form of a quota.

use crate::number::{Fraction, create_number_error};
use crate::period::{Period, check_period_ms};
use crate::{Algorithm, Calendar, Invalid, Quota, parse_period};

/// The words that mean `/`.
const SEPARATOR_WORDS: [&str; 6] = ["per", "every", "each", "in", "a", "an"];
/// The suffixes that name a period without a separator, and that period.
const RATE_SUFFIXES: [(&str, &str); 11] = [
    ("rps", "s"),
    ("qps", "s"),
    ("rpm", "m"),
    ("qpm", "m"),
    ("rph", "h"),
    ("hourly", "h"),
    ("daily", "day"),
    ("weekly", "week"),
    ("monthly", "month"),
    ("yearly", "year"),
    ("annually", "year"),
];
const REQUEST_NOUNS: [&str; 7] = ["requests", "request", "reqs", "req", "calls", "call", "r"];
const MULTIPLIERS: [(&str, u64); 3] = [("k", 1_000), ("m", 1_000_000), ("million", 1_000_000)];

pub(crate) fn parse_quota(text: &str, algorithm: Algorithm) -> Result<Quota, Invalid> {
    if let Some(count) = strip_suffix_ignoring_case(strip_request_noun(text), "concurrent") {
        return Quota::new(Algorithm::Concurrent, parse_integer_count("count", count)?, 0, None);
    }
    if matches!(algorithm, Algorithm::Concurrent | Algorithm::Timer) {
        return Err(Invalid::new("write a count of slots, such as `8 concurrent`"));
    }
    if text.split_once('/').is_some_and(|(_, rest)| rest.contains('/')) {
        return Err(create_list_error());
    }
    let (rate, burst) = split_burst(text)?;
    let (count, period) = split_rate(rate).ok_or_else(|| {
        Invalid::new(
            "write a count and a period, such as `100/1m`; or `8 concurrent`, or `unlimited`",
        )
    })?;
    if period.contains(';') || period.contains(", ") || split_at_separator_word(period).is_some() {
        return Err(create_list_error());
    }
    let count = strip_request_noun(count);
    if let Some(calendar) = Calendar::from_name(period) {
        return Quota::per_calendar(parse_integer_count("count", count)?, calendar, burst);
    }
    create_quota(algorithm, parse_count("count", count)?, parse_period(period)?, burst)
}

fn create_list_error() -> Invalid {
    Invalid::new("write several limits as a list, such as `[1/3s, 10/1m]`")
}

/// Converts a fractional `count` to an integer count in a longer period: `0.5/s` is `1/2s`.
fn create_quota(
    algorithm: Algorithm,
    count: Fraction,
    period_ms: u64,
    mut burst: Option<u64>,
) -> Result<Quota, Invalid> {
    let numerator = u64::try_from(count.numerator)
        .map_err(|_| create_number_error("count", "smaller", &count.numerator.to_string()))?;
    let period_ms = check_period_ms(u128::from(period_ms) * count.denominator)?;
    // The longer period must not allow a larger burst than the count as it was written.
    if count.denominator > 1 && numerator > 1 {
        match algorithm {
            Algorithm::TokenBucket => {
                burst = burst.or(Some(numerator.div_ceil(count.denominator as u64)));
            }
            Algorithm::LeakyBucket => {}
            _ => {
                return Err(Invalid::new(format!(
                    "this algorithm needs an integer count; `{numerator}/{}` has the same rate",
                    Period(period_ms)
                )));
            }
        }
    }
    Quota::new(algorithm, numerator, period_ms, burst)
}

/// Splits `5/1s burst 10` into the rate and the burst.
fn split_burst(text: &str) -> Result<(&str, Option<u64>), Invalid> {
    let Some(index) = text.to_ascii_lowercase().find("burst") else { return Ok((text, None)) };
    let rate = text[..index].trim_end().trim_end_matches([',', ';']);
    let burst = text[index + "burst".len()..].trim_start().trim_start_matches(['=', ':']);
    if strip_suffix_ignoring_case(burst, "nodelay").is_some() {
        return Err(Invalid::new("remove `nodelay`; only a leaky-bucket delays requests"));
    }
    Ok((rate, Some(parse_integer_count("burst", burst)?)))
}

/// Splits `100/1m`, `100 per minute` or `100rpm` into the count and the period.
fn split_rate(text: &str) -> Option<(&str, &str)> {
    text.split_once('/').or_else(|| split_at_separator_word(text)).or_else(|| {
        let mut suffixes = RATE_SUFFIXES.into_iter();
        suffixes.find_map(|(suffix, unit)| Some((strip_suffix_ignoring_case(text, suffix)?, unit)))
    })
}

fn split_at_separator_word(text: &str) -> Option<(&str, &str)> {
    let mut start = 0;
    for word in text.split_inclusive(char::is_whitespace) {
        let end = start + word.len();
        if SEPARATOR_WORDS.iter().any(|separator| word.trim().eq_ignore_ascii_case(separator)) {
            return Some((&text[..start], &text[end..]));
        }
        start = end;
    }
    None
}

fn strip_request_noun(text: &str) -> &str {
    REQUEST_NOUNS.iter().find_map(|noun| strip_suffix_ignoring_case(text, noun)).unwrap_or(text)
}

fn strip_suffix_ignoring_case<'a>(text: &'a str, suffix: &str) -> Option<&'a str> {
    let text = text.trim_end();
    let (rest, end) = text.split_at_checked(text.len().checked_sub(suffix.len())?)?;
    end.eq_ignore_ascii_case(suffix).then_some(rest)
}

/// Parses a number that may end in a multiplier, such as `1.5k`.
fn parse_count(name: &str, text: &str) -> Result<Fraction, Invalid> {
    let split_multiplier = |(suffix, multiplier)| {
        let number = strip_suffix_ignoring_case(text, suffix)?.trim_end();
        number.ends_with(|last: char| last.is_ascii_digit()).then_some((number, multiplier))
    };
    let (number, multiplier) =
        MULTIPLIERS.into_iter().find_map(split_multiplier).unwrap_or((text, 1));
    Ok(Fraction::parse(name, number)?.multiply(multiplier))
}

fn parse_integer_count(name: &str, text: &str) -> Result<u64, Invalid> {
    let count = parse_count(name, text)?.to_integer();
    let count = count.ok_or_else(|| create_number_error(name, "a non-negative integer", text))?;
    count.try_into().map_err(|_| create_number_error(name, "smaller", text))
}
