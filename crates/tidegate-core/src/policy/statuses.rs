//! The outcomes that a rule charges for.

use std::ops::RangeInclusive;
use std::str::FromStr;

use crate::base::error::Invalid;

/// HTTP statuses. Parses from one, such as `401`, or from a class, such as `4xx`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Statuses(#[doc(hidden)] pub RangeInclusive<u16>);

impl From<u16> for Statuses {
    fn from(status: u16) -> Self {
        Self(status..=status)
    }
}

impl FromStr for Statuses {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        let text = text.trim().to_ascii_lowercase();
        match ["00", "99"].map(|digits| text.replace("xx", digits).parse()) {
            [Ok(first @ 100..600), Ok(last)] if !text.starts_with('x') => Ok(Self(first..=last)),
            _ => Err(Invalid::new("write an HTTP status such as `401`, or a class such as `4xx`")),
        }
    }
}
