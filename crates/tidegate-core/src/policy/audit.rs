//! Which of a rule's decisions are logged.

use std::str::FromStr;

use tidegate_limit::{Invalid, choose};

/// Which of a rule's decisions go in the audit log, if the gate has a database.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Audit {
    /// Its refusals, with one row for each key and second. No reply waits for the log.
    #[default]
    Refusals,
    /// Every decision, before it is returned. One that cannot be logged is
    /// [unavailable](crate::base::decision::Reason::Unavailable).
    All,
    /// No decision.
    Off,
}

impl FromStr for Audit {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        choose(
            "choice",
            text,
            &[("refusals", Self::Refusals), ("all", Self::All), ("off", Self::Off)],
        )
    }
}
