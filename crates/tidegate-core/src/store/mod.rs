//! The [`Store`] trait, which applies transactions to counters, and its implementation in memory.

mod calendar;
mod error;
mod memory;
mod meter;
mod status;
#[doc(hidden)]
pub mod transaction;

use std::fmt;
use std::pin::Pin;
use std::time::Instant;

pub use error::{StoreError, StoreErrorKind};
pub use memory::{ClockMode, MemoryStats, MemoryStore, RestoreError, TransactionItem};
pub use meter::Meter;
use smallvec::SmallVec;
pub use status::{BreakerState, StoreStatus};
use tidegate_limit::Algorithm;

pub use crate::algorithm::{Action, Fit, Phase, Verdict};

/// One step of a transaction.
#[derive(Clone, Copy)]
pub struct Operation<'a> {
    /// The limit.
    pub meter: &'a Meter,
    /// The key of the counter. It may be a secret, so a store keeps only its digest.
    pub key: &'a [u8],
    /// The action to apply to the counter.
    pub action: Action,
}

/// Omits the key, which may be a secret.
impl fmt::Debug for Operation<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Operation")
            .field("meter", self.meter)
            .field("action", &self.action)
            .finish_non_exhaustive()
    }
}

/// The results of a transaction, one for each operation.
pub type Verdicts = SmallVec<Verdict, 4>;

/// The future that [`Store::apply`] returns.
pub type Applying = Pin<Box<dyn Future<Output = Result<Verdicts, StoreError>> + Send>>;

/// The key with which the nodes of one store encrypt hold ids.
pub type Secret = [u8; 32];

/// The future that [`Store::secret`] returns.
pub type Telling<'a> = Pin<Box<dyn Future<Output = Result<Secret, StoreError>> + Send + 'a>>;

/// The future that [`Store::strangers`] returns.
pub type Counting<'a> = Pin<Box<dyn Future<Output = Result<u64, StoreError>> + Send + 'a>>;

/// The future that [`Store::close`] returns.
pub type Closing<'a> = Pin<Box<dyn Future<Output = ()> + Send + 'a>>;

/// Stores counters, and applies transactions to them.
pub trait Store: Send + Sync + 'static {
    /// Applies `operations` atomically. Unless every charge and expectation fits, no usage changes.
    /// Charges to one counter are evaluated by their sum; a counter that is edited takes no other write.
    ///
    /// The transaction is queued when this method is called, not when its future is awaited. It
    /// completes or fails within the store's timeout.
    fn apply(&self, operations: &[Operation<'_>]) -> Applying;

    /// Like [`apply`](Self::apply), if the result is known without waiting. Otherwise it returns `None`
    /// and changes nothing. A gate tries this first, as it needs no future.
    fn try_apply(&self, _operations: &[Operation<'_>]) -> Option<Verdicts> {
        None
    }

    /// Like [`apply`](Self::apply), for a caller that stops waiting at `deadline`. A store with a
    /// queue can then drop the transaction unsent. The gate enforces `deadline` either way.
    fn apply_with_deadline(&self, operations: &[Operation<'_>], _deadline: Instant) -> Applying {
        self.apply(operations)
    }

    /// Returns random bytes that are the same on all of the store's nodes, and last as long as its
    /// counters.
    fn secret(&self) -> Telling<'_>;

    /// Checks that the store can run `algorithm`.
    ///
    /// # Errors
    ///
    /// Fails, with a hint for the operator, if it cannot. Rules that need `algorithm` then do not load.
    fn check_algorithm(&self, _algorithm: Algorithm) -> Result<(), StoreError> {
        Ok(())
    }

    /// Returns the refusal that `operation` would get from its counter's last known state, if any.
    fn known_refusal(&self, _operation: &Operation<'_>) -> Option<Verdict> {
        None
    }

    /// Returns how many nodes were last seen using the store.
    fn nodes(&self) -> u64 {
        1
    }

    /// Publishes `database_id` in this node's heartbeats. Returns the number of nodes that publish a
    /// different id or none.
    fn strangers(&self, _database_id: u64) -> Counting<'_> {
        Box::pin(std::future::ready(Ok(0)))
    }

    /// Returns the store's health and call counts.
    fn status(&self) -> StoreStatus {
        StoreStatus::default()
    }

    /// Stops the store's background tasks.
    fn close(&self) -> Closing<'_> {
        Box::pin(async {})
    }
}
