//! Stores, which hold the counters.
//!
//! A store applies one *transaction*, a list of [`Operation`]s, atomically and on its own clock.
//! A custom store only needs to store bytes: [`Counters`] runs the algorithms over them, and the
//! `conformance` feature has the tests that it must pass.

#[cfg(feature = "conformance")]
pub mod conformance;
mod counters;
pub(crate) mod encoding;
pub(crate) mod fallback;
mod hashed_operation;
pub(crate) mod leased;
mod options;
#[cfg(feature = "redis")]
mod redis;
#[cfg(any(feature = "redis", feature = "database"))]
pub(crate) mod remote;
#[cfg(feature = "database")]
mod sql;

pub use counters::{Change, Counters, Transaction};
pub use fallback::OutageState;
pub use options::StoreOptions;
#[cfg(feature = "database")]
pub use sql::SqlStore;
pub(crate) use tidegate_core::base::verdict::all_fit;
pub use tidegate_core::store::{
    Action, Applying, BreakerState, Closing, Counting, Fit, MemoryStats, MemoryStore, Meter,
    Operation, Phase, RestoreError, Secret, Store, StoreError, StoreErrorKind, StoreStatus,
    Telling, Verdict, Verdicts,
};
pub(crate) use tidegate_core::store::{ClockMode, transaction};

#[cfg(feature = "redis")]
pub use self::redis::{RedisStore, RedisUrl};

/// The result of a transaction, which needs a future only if it has to wait.
pub(crate) enum Reply {
    Ready(Verdicts),
    Pending(Applying),
}

impl Reply {
    pub async fn into_result(self) -> Result<Verdicts, StoreError> {
        match self {
            Self::Ready(verdicts) => Ok(verdicts),
            Self::Pending(reply) => reply.await,
        }
    }
}
