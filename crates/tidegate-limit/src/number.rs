//! Exact decimal numbers, with the digit separators that people type.

use crate::Invalid;

/// Keeps the product of a number and any unit within a `u128`.
const MAX_FRACTION_DIGITS: usize = 6;
/// The separators that are valid only between groups of three digits.
const THOUSANDS_SEPARATORS: [char; 6] = [',', '\'', ' ', '\u{a0}', '\u{2009}', '\u{202f}'];

/// A non-negative fraction in lowest terms.
#[derive(Clone, Copy)]
pub(crate) struct Fraction {
    pub numerator: u128,
    pub denominator: u128,
}

impl Fraction {
    fn new(numerator: u128, denominator: u128) -> Self {
        let mut divisor = denominator;
        let mut remainder = numerator;
        while remainder != 0 {
            (divisor, remainder) = (remainder, divisor % remainder);
        }
        Self { numerator: numerator / divisor, denominator: denominator / divisor }
    }

    /// Parses a number such as `1,000` or `0.5`. An error calls the value `name`.
    pub fn parse(name: &str, text: &str) -> Result<Self, Invalid> {
        let text = text.trim();
        let Some((integer, fraction)) = text.split_once('.') else {
            return Ok(Self::new(parse_integer(name, text)?.into(), 1));
        };
        if !(1..=MAX_FRACTION_DIGITS).contains(&fraction.len()) || !is_digits(fraction) {
            return Err(create_number_error(name, "a number such as `1000` or `0.5`", text));
        }
        let digit_count = integer.len();
        let integer = if integer.is_empty() { 0 } else { parse_integer(name, integer)? };
        if integer > 0 && digit_count <= 3 && fraction.len() == 3 {
            return Err(Invalid::new(format!(
                "in the {name}, `.` could be a decimal point or a thousands separator; \
                 write `{integer}{fraction}`, or `{integer}.{fraction}0` for the fraction"
            )));
        }
        let denominator = 10u128.pow(fraction.len() as u32);
        let fraction = u128::from(parse_integer(name, fraction)?);
        Ok(Self::new(u128::from(integer) * denominator + fraction, denominator))
    }

    pub fn multiply(self, factor: u64) -> Self {
        Self::new(self.numerator * u128::from(factor), self.denominator)
    }

    pub fn to_integer(self) -> Option<u128> {
        (self.denominator == 1).then_some(self.numerator)
    }
}

pub(crate) fn is_digits(text: &str) -> bool {
    !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_digit())
}

pub(crate) fn create_number_error(name: &str, expected: &str, text: &str) -> Invalid {
    Invalid::new(format!("the {name} must be {expected}, not `{}`", text.trim().escape_debug()))
}

fn has_thousands_groups(text: &str) -> bool {
    let mut groups = text.split(THOUSANDS_SEPARATORS);
    let is_first_group = |group: &str| (1..=3).contains(&group.len()) && !group.starts_with('0');
    groups.next().is_some_and(is_first_group) && groups.all(|group| group.len() == 3)
}

/// Parses a non-negative integer. `_` may separate any digits, and a comma, an apostrophe or a space
/// may separate thousands.
///
/// # Errors
///
/// Returns an error that calls the value `name` if `text` is not an integer that fits in a `u64`.
pub fn parse_integer(name: &str, text: &str) -> Result<u64, Invalid> {
    let text = text.trim();
    let mut digits = text.replace('_', "");
    if has_thousands_groups(&digits) {
        digits = digits.replace(THOUSANDS_SEPARATORS, "");
    }
    digits.parse().map_err(|error: std::num::ParseIntError| {
        let expected = match error.kind() {
            std::num::IntErrorKind::PosOverflow => "smaller",
            _ if text.contains(',') => "a number in which `,` separates only thousands",
            _ => "a non-negative integer",
        };
        create_number_error(name, expected, text)
    })
}
