//! The algorithms, and their names.

use std::str::FromStr;

use crate::{Custom, Invalid, choose};

/// The algorithm that determines how a limit's quota is replenished.
// This order lets the memory store identify each group of algorithms with one comparison.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum Algorithm {
    /// A token bucket that refills continuously.
    #[default]
    TokenBucket,
    /// A token bucket that refills once per period. A rules file selects it with `refill:
    /// interval`.
    IntervalBucket,
    /// A queue that gives each request the delay that spaces requests evenly.
    LeakyBucket,
    /// A counter that resets at each multiple of the period since the Unix epoch.
    FixedWindow,
    /// A counter of the current window, plus a linearly decreasing share of the previous window.
    SlidingWindowCounter,
    /// A log in which each charge counts for exactly one period.
    SlidingWindowLog,
    /// An algorithm that the application has registered.
    Custom(Custom),
    /// A counter of operations in flight. Every `N concurrent` limit uses it.
    Concurrent,
    /// The stored form of bans and open holds. No limit uses it.
    #[doc(hidden)]
    Timer,
}

impl Algorithm {
    /// Hold ids encode a built-in algorithm as its index here, so the order must never change.
    const BUILT_IN: [Self; 8] = [
        Self::TokenBucket,
        Self::IntervalBucket,
        Self::LeakyBucket,
        Self::FixedWindow,
        Self::SlidingWindowLog,
        Self::SlidingWindowCounter,
        Self::Concurrent,
        Self::Timer,
    ];

    pub(crate) fn all() -> impl Iterator<Item = Self> {
        Self::BUILT_IN.into_iter().chain(Custom::all().map(Self::Custom))
    }

    /// Returns the id that identifies this algorithm in stored data.
    pub(crate) fn id(self) -> u64 {
        match self {
            Self::Custom(custom) => custom.id(),
            _ => Self::BUILT_IN.iter().take_while(|&&other| other != self).count() as u64,
        }
    }

    /// Returns the algorithm's name. Stored keys derive from it, so it never changes.
    pub fn name(self) -> &'static str {
        match self {
            Self::TokenBucket => "token-bucket",
            Self::IntervalBucket => "interval-bucket",
            Self::LeakyBucket => "leaky-bucket",
            Self::FixedWindow => "fixed-window",
            Self::SlidingWindowLog => "sliding-window-log",
            Self::SlidingWindowCounter => "sliding-window-counter",
            Self::Custom(custom) => custom.name(),
            Self::Concurrent => "concurrent",
            Self::Timer => "timer",
        }
    }

    /// Returns whether the application registered this algorithm.
    #[inline]
    pub fn is_custom(self) -> bool {
        matches!(self, Self::Custom(_))
    }

    /// Returns whether this is a bucket, which has a burst and drains its oldest charges first.
    #[inline]
    pub fn is_bucket(self) -> bool {
        matches!(self, Self::TokenBucket | Self::IntervalBucket | Self::LeakyBucket)
    }

    /// Returns whether a node may lease quota in advance. The other algorithms depend on the time
    /// of each request.
    pub fn can_be_leased(self) -> bool {
        matches!(self, Self::TokenBucket | Self::IntervalBucket | Self::FixedWindow)
    }
}

/// Parses the value of a rules file's `algorithm` key: one of the five built-in names, or a
/// registered name.
impl FromStr for Algorithm {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        let is_selectable = |algorithm: &Self| {
            !matches!(algorithm, Self::IntervalBucket | Self::Concurrent | Self::Timer)
        };
        let choices = Vec::from_iter(
            Self::all().filter(is_selectable).map(|algorithm| (algorithm.name(), algorithm)),
        );
        // A name that resembles another may be an unregistered algorithm, so list all names too.
        choose("algorithm", text, &choices).map_err(|error| match error.to_string() {
            message if message.ends_with('?') => {
                let known = Vec::from_iter(choices.iter().map(|&(name, _)| name)).join("`, `");
                Invalid::new(format!("{message} There are `{known}`"))
            }
            _ => error,
        })
    }
}
