//! The health of a store.

/// The state of the circuit breaker in front of a store's server.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum BreakerState {
    /// Calls are sent to the server.
    #[default]
    Closed,
    /// One call at a time is sent, to test whether the server has recovered.
    HalfOpen,
    /// Calls fail immediately.
    Open,
}

impl BreakerState {
    /// Returns the state's name in the HTTP API.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Closed => "closed",
            Self::HalfOpen => "half-open",
            Self::Open => "open",
        }
    }
}

/// A store's health and call counts.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct StoreStatus {
    /// The worst state among its servers' breakers.
    pub breaker: BreakerState,
    /// The error of the last failed call to a server, until a call to it succeeds.
    pub error: Option<String>,
    /// A server setting that can lose counters.
    pub warning: Option<String>,
    /// The number of calls that got a reply. One call may carry many transactions.
    pub answered: u64,
    /// The number of calls that failed.
    pub failures: u64,
    /// The number of primaries that hold the counters, if the store has several.
    pub servers: u64,
}
