//! Parses the timestamps of access logs.

use jiff::Timestamp;

const INVALID_TIME: &str = "the time is not like 17/May/2015:10:05:03 +0000, \
                            2015-05-17T10:05:03Z or a Unix timestamp";

/// Caches the last minute, because a full date costs more than the rest of a line.
#[derive(Default)]
pub struct TimeParser {
    minute: String,
    zone: String,
    minute_ms: i64,
}

impl TimeParser {
    /// Returns the epoch milliseconds of `text`.
    pub fn parse(&mut self, text: &str) -> Result<i64, &'static str> {
        let time_ms = match text.as_bytes() {
            [_, _, b'/', ..] | [_, b'/', ..] => self.parse_common(text),
            [_, _, _, _, b'-', ..] => text.parse().ok().map(Timestamp::as_millisecond),
            _ => parse_epoch(text),
        };
        time_ms.ok_or(INVALID_TIME)
    }

    fn parse_common(&mut self, text: &str) -> Option<i64> {
        let (local, zone) = match text.bytes().rposition(|byte| byte == b' ') {
            Some(index) => text.split_at(index),
            // HAProxy writes milliseconds, and no offset.
            None if text.contains('.') => (text, " +0000"),
            None => return None,
        };
        let (minute, seconds) = local.split_at(local.bytes().rposition(|byte| byte == b':')? + 1);
        if (minute, zone) != (&self.minute, &self.zone) {
            let start = Timestamp::strptime("%d/%b/%Y:%H:%M:%S %z", [minute, "00", zone].concat());
            let minute_ms = start.ok()?.as_millisecond();
            *self = Self { minute: minute.into(), zone: zone.into(), minute_ms };
        }
        // A leap second is 60.
        Some(self.minute_ms + parse_seconds(seconds).filter(|&offset_ms| offset_ms < 61_000)?)
    }
}

/// Converts decimal seconds to milliseconds.
fn parse_seconds(text: &str) -> Option<i64> {
    let (seconds, fraction) = match text.bytes().position(|byte| byte == b'.') {
        Some(index) => (&text[..index], &text[index + 1..]),
        None => (text, ""),
    };
    let mut fraction_ms = 0;
    for (digit, weight_ms) in fraction.chars().zip([100, 10, 1].into_iter().chain([0; 9])) {
        fraction_ms += i64::from(digit.to_digit(10)?) * weight_ms;
    }
    Some(i64::from(seconds.parse::<u32>().ok()?) * 1_000 + fraction_ms)
}

/// The number of digits determines the unit of any time from September 2001 on.
fn parse_epoch(text: &str) -> Option<i64> {
    let integer = text.split('.').next()?;
    match integer.len() {
        10 => parse_seconds(text),
        13 | 16 | 19 if integer.bytes().all(|byte| byte.is_ascii_digit()) => {
            integer[..13].parse().ok()
        }
        _ => None,
    }
}
