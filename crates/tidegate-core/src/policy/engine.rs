//! Where a rule's counters are stored, and what it does when they are unreachable.

use std::str::FromStr;

use tidegate_limit::{Invalid, choose};

/// Where a rule's counters are stored.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Engine {
    /// In the gate's store, or in memory if it has none.
    #[default]
    Shared,
    /// In this process's memory, so that each node allows the whole limit.
    Local,
    /// In the gate's store, from which each node takes quota for its busy keys ahead of use, to
    /// decide in memory. For token buckets and fixed windows.
    Leased,
}

impl Engine {
    /// Returns the engine's name in the rules file.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Shared => "shared",
            Self::Local => "local",
            Self::Leased => "leased",
        }
    }
}

impl FromStr for Engine {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        let engines = [Self::Shared, Self::Local, Self::Leased];
        choose("engine", text, &engines.map(|engine| (engine.as_str(), engine)))
    }
}

/// What a rule does while the store is slow or down. The decision is marked degraded.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum OnFailure {
    /// Each node allows its share of what is known to remain, so exhausted keys stay refused.
    #[default]
    Local,
    /// The rule fails open: it allows every request.
    Allow,
    /// The rule fails closed: it refuses every request as
    /// [unavailable](crate::base::decision::Reason::Unavailable).
    Refuse,
}

impl FromStr for OnFailure {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        choose(
            "choice",
            text,
            &[("local", Self::Local), ("allow", Self::Allow), ("refuse", Self::Refuse)],
        )
    }
}
