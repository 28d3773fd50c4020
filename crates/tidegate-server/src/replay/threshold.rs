//! The number of changed decisions that a CI job tolerates.

use std::fmt;
use std::str::FromStr;

#[derive(Clone, Copy)]
pub enum Threshold {
    Requests(u64),
    Percent(f64),
}

impl Threshold {
    pub fn is_exceeded(self, changed: u64, requests: u64) -> bool {
        match self {
            Self::Requests(max) => changed > max,
            // A single division rounds like the parsed percentage, so that equal values compare
            // equal.
            Self::Percent(max) => 100.0 * changed as f64 / requests as f64 > max,
        }
    }
}

impl FromStr for Threshold {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let is_in_range = |percent: &f64| (0.0..=100.0).contains(percent);
        match text.trim().strip_suffix('%') {
            Some(percent) => percent.trim().parse().ok().filter(is_in_range).map(Self::Percent),
            None => text.trim().parse().ok().map(Self::Requests),
        }
        .ok_or("expected a number of requests, such as `0`, or a percentage up to 100%, such as `0.5%`")
    }
}

impl fmt::Display for Threshold {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Requests(max) => write!(f, "{max}"),
            Self::Percent(max) => write!(f, "{max}%"),
        }
    }
}
