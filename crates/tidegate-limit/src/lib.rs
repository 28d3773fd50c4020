//! Rate limits and their string syntax. Use these types through the `tidegate` crate. This crate is
//! separate so that `#[rate_limit]` can validate limits at compile time.
#![forbid(unsafe_code)]
#![warn(missing_debug_implementations, clippy::missing_errors_doc, clippy::missing_panics_doc)]

mod algorithm;
mod constructors;
mod custom;
mod error;
mod limit;
mod number;
mod parse;
mod period;
mod quota;

pub use algorithm::Algorithm;
pub use custom::{Custom, MAX_CUSTOM_ALGORITHMS};
pub use error::{Invalid, check_attribute_name, choose};
pub use limit::Limit;
pub use number::parse_integer;
pub use period::{Calendar, parse_period};
pub use quota::{MAX_EXACT, Quota};
