//! Rules: which limits apply to a check, and under which keys.
//!
//! A rules file builds a [`Policy`], and so can code:
//!
//! ```
//! use tidegate::policy::{By, Match, Missing, Policy, Rule};
//!
//! let api = Rule::new("api", By::new(["user"])?, "20/1h".parse()?)?
//!     .matching(Match::new("path", ["/api/**"])?)
//!     .missing(Missing::Ip)
//!     .plan("business", "40/1h".parse()?)?;
//! let policy = Policy::builder().rule(api)?.exempt(Match::new("ip", ["10.0.0.0/8"])?).build();
//! assert_eq!(policy.rules().len(), 1);
//! # Ok::<(), tidegate::Invalid>(())
//! ```

pub use tidegate_core::base::address::Networks;
pub(crate) use tidegate_core::base::rule_name::RuleName;
pub(crate) use tidegate_core::policy::*;
pub use tidegate_core::policy::{
    Audit, Ban, By, Cost, Engine, HeaderSet, Identification, Match, Missing, OnFailure, Policy,
    PolicyBuilder, Response, Rule, Statuses,
};
