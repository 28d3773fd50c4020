//! Parses a line of JSON Lines: a `/check` body with additional log fields.

use std::borrow::Cow;

use serde::de::{Error, IgnoredAny, MapAccess};
use tidegate::Check;

use crate::web::request::{ExtraFields, Status, Text, read_check_with, read_value};

const MAX_COUNT: u64 = 100_000_000;

/// The fields of a log line that are not part of its check.
pub struct LogFields<'a> {
    /// The unparsed time.
    pub time: Option<Cow<'a, str>>,
    pub status: Option<u16>,
    pub count: u64,
}

/// Returns the time of `line` in epoch milliseconds.
pub fn parse_check_time(line: &str) -> Result<i64, String> {
    let time = read_logged_check(line.as_bytes())?.1.time.ok_or("`time` is required")?;
    let rfc_3339 = |_| time.parse().map(jiff::Timestamp::as_millisecond);
    let to_error =
        |_| "`time` must be RFC 3339, such as 2030-01-31T12:00:00Z, or epoch milliseconds".into();
    match time.parse() {
        // As milliseconds, these values would be within the first months of 1970.
        Ok(1_000_000_000..10_000_000_000) => {
            Err("`time` looks like epoch seconds; expected milliseconds".into())
        }
        number => number.or_else(rfc_3339).map_err(to_error),
    }
}

pub fn read_logged_check(line: &[u8]) -> Result<(Check<'_>, LogFields<'_>), String> {
    let mut logged = LogFields { time: None, status: None, count: 1 };
    Ok((read_check_with(line, &mut logged)?, logged))
}

impl<'a> ExtraFields<'a> for LogFields<'a> {
    const NAMES: &'static [&'static str] =
        &["time", "status", "count", "id", "clientId", "allowed", "reason"];

    fn read_field<M: MapAccess<'a>>(&mut self, name: &str, map: &mut M) -> Result<(), M::Error> {
        match name {
            "time" => {
                let time = read_value(map, name, "RFC 3339 text, or integer epoch milliseconds")?;
                self.time = time.map(|Text(time)| time);
            }
            "status" => {
                self.status = read_value(map, name, "an HTTP status")?.map(|Status(status)| status)
            }
            "count" => match read_value(map, name, "an integer")?.unwrap_or(1) {
                count @ 1..=MAX_COUNT => self.count = count,
                _ => return Err(Error::custom(format!("`count` must be from 1 to {MAX_COUNT}"))),
            },
            // The original decision does not affect a replay.
            _ => _ = map.next_value::<IgnoredAny>()?,
        }
        Ok(())
    }
}
