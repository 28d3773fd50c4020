//! A limit, which is a stack of quotas.

use std::fmt;
use std::str::FromStr;

use crate::number::is_digits;
use crate::parse::parse_quota;
use crate::{Algorithm, Invalid, Quota};

/// Validation compares every pair of stacked quotas, and each check locks all of them.
const MAX_STACKED_QUOTAS: usize = 64;

/// A rate limit: a stack of [`Quota`]s that must all admit a request. An empty stack is
/// `unlimited`.
///
/// Parse a limit from its string form, or use a typed constructor such as [`Limit::per_second`].
///
/// ```
/// # use tidegate_limit as tidegate;
/// use tidegate::{Algorithm, Limit};
///
/// let bucket: Limit = "5/60s burst 10".parse()?;
/// assert_eq!(bucket, Limit::per_minute(5).with_burst(10)?);
///
/// let window = Limit::new("100/1m", Algorithm::FixedWindow)?;
/// let stacked = Limit::new("1/3s", Algorithm::TokenBucket)?.and(window)?;
/// assert_eq!(stacked.to_string(), "1/3s, 100/1m");
/// # Ok::<(), tidegate::Invalid>(())
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Limit(pub(crate) Vec<Quota>);

impl Limit {
    /// The limit that admits every request and counts nothing.
    pub const UNLIMITED: Self = Self(Vec::new());

    /// Parses a limit such as `100/1m`, `5/s`, `5/60s burst 10`, `5000/month`, `8 concurrent` or
    /// `unlimited`. Other unambiguous spellings are accepted too, such as `100 per minute`, `10r/s`,
    /// `1k/h` and `0.5/s`. A calendar quota is a fixed window, regardless of `algorithm`.
    ///
    /// # Errors
    ///
    /// Returns an error if `text` is malformed, or if its count, period or burst is out of range
    /// for `algorithm`.
    pub fn new(text: &str, algorithm: Algorithm) -> Result<Self, Invalid> {
        let text = text.trim();
        if text.eq_ignore_ascii_case("unlimited") {
            return Ok(Self::UNLIMITED);
        }
        match parse_quota(text, algorithm) {
            Ok(quota) => Ok(Self(vec![quota])),
            Err(cause) => Err(Invalid::new(format!("`{}`: {cause}", text.escape_debug()))),
        }
    }

    /// Parses each of `texts` as [`Limit::new`] does, and stacks the results.
    ///
    /// # Errors
    ///
    /// Returns an error if `texts` is empty, if one of them is invalid, if `unlimited` is combined
    /// with another limit, or if [`Limit::and`] rejects the combination.
    pub fn stack(texts: &[impl AsRef<str>], algorithm: Algorithm) -> Result<Self, Invalid> {
        if texts.is_empty() {
            return Err(Invalid::new("the list is empty; write `unlimited` for no limit"));
        }
        // In a YAML list in brackets, `1,000/h` is the items `1` and `000/h`.
        let is_split_number = |[first, second]: &[_; 2]| {
            is_digits(AsRef::<str>::as_ref(first))
                && AsRef::<str>::as_ref(second).get(..3).is_some_and(is_digits)
        };
        if texts.array_windows().any(is_split_number) {
            return Err(Invalid::new(
                "in brackets, a comma separates items; quote the limit, or write `1000` for `1,000`",
            ));
        }
        texts.iter().try_fold(Self::UNLIMITED, |stack, text| {
            match Self::new(text.as_ref(), algorithm)? {
                limit if limit == Self::UNLIMITED && texts.len() > 1 => {
                    Err(Invalid::new("`unlimited` cannot be stacked with other limits"))
                }
                limit => stack.and(limit),
            }
        })
    }

    /// Stacks this limit with `other`. A request is admitted only if both have enough remaining
    /// quota, and is then charged to both.
    ///
    /// # Errors
    ///
    /// Returns an error if two quotas have the same period, or if there are more than 64 quotas.
    pub fn and(mut self, other: Self) -> Result<Self, Invalid> {
        if self.0.len() + other.0.len() > MAX_STACKED_QUOTAS {
            return Err(Invalid::new(format!(
                "at most {MAX_STACKED_QUOTAS} limits can be stacked"
            )));
        }
        for quota in other.0 {
            if let Some(duplicate) = self.0.iter().find(|existing| {
                (existing.period_ms, existing.calendar) == (quota.period_ms, quota.calendar)
            }) {
                return Err(Invalid::new(format!(
                    "`{duplicate}` and `{quota}` have the same period; keep the stricter one"
                )));
            }
            self.0.push(quota);
        }
        Ok(self)
    }

    /// Returns the stacked quotas, in the order in which they were added.
    pub fn quotas(&self) -> &[Quota] {
        &self.0
    }
}

/// Parses a token-bucket limit. Use [`Limit::new`] for another algorithm.
impl FromStr for Limit {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        Self::new(text, Algorithm::default())
    }
}

impl fmt::Display for Limit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Some((first, rest)) = self.0.split_first() else { return f.write_str("unlimited") };
        write!(f, "{first}")?;
        rest.iter().try_for_each(|quota| write!(f, ", {quota}"))
    }
}
