//! Counters in PostgreSQL, MySQL or SQLite, shared by any number of nodes.
//!
//! Queued transactions are batched into one SQL transaction, which locks and reads their counters,
//! runs the algorithms in this process, and writes the changes.

mod batch;
mod clock;
mod maintenance;
mod membership;
mod statements;
mod write_connection;

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Weak};
use std::time::Instant;

use maintenance::MaintenanceTask;
use write_connection::WriteConnection;

use super::hashed_operation::HashedOperation;
use super::remote::{Health, Queue, Remote};
use super::{
    Applying, Closing, Counting, Operation, Store, StoreError, StoreOptions, StoreStatus, Telling,
    Verdict, Verdicts,
};
use crate::clock::Clock;
use crate::digest;
use crate::sql::{self, DatabaseError, DatabaseUrl};

/// A second call would only wait for the first call's locks, and could overtake it.
const CALLS_IN_FLIGHT: usize = 1;

/// A store in PostgreSQL, MySQL or SQLite. A decision returns after its charge is committed.
///
/// ```
/// use tidegate::store::{SqlStore, StoreOptions};
///
/// # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
/// # let directory = tempfile::tempdir()?;
/// # let url = format!("sqlite://{}/counters.db", directory.path().display());
/// let store = SqlStore::connect(url.parse()?, StoreOptions::default()).await?;
/// let gate = tidegate::Gate::builder().store(store).build();
/// # Ok(()) }
/// ```
#[derive(Clone)]
pub struct SqlStore {
    shared: Arc<Shared>,
    /// Only the store's tasks own it, because a connection must be dropped inside its runtime.
    writer: Weak<WriteConnection>,
    queue: Queue,
    maintenance: Arc<MaintenanceTask>,
}

struct Shared {
    remote: Remote,
    health: Arc<Health>,
    /// The digest of the prefix.
    prefix_digest: u128,
    has_logged_unreadable: AtomicBool,
    clock: clock::DatabaseClock,
}

impl SqlStore {
    /// Connects on the current Tokio runtime, and creates the tables. An unreachable server is not
    /// an error: until it is reachable, transactions fail and a gate applies each rule's
    /// `on_failure`.
    ///
    /// # Errors
    ///
    /// Fails if `url` names a SQLite file that cannot be used.
    pub async fn connect(url: DatabaseUrl, options: StoreOptions) -> Result<Self, DatabaseError> {
        Self::start(url, Remote::new(options, None)).await
    }

    /// Like [`connect`](Self::connect), but reads the time from `clock`. It is meant for tests:
    /// nodes normally share the database's clock.
    ///
    /// # Errors
    ///
    /// Fails as [`connect`](Self::connect) does.
    pub async fn connect_with_clock(
        url: DatabaseUrl,
        options: StoreOptions,
        clock: impl Clock,
    ) -> Result<Self, DatabaseError> {
        Self::start(url, Remote::new(options, Some(Box::new(clock)))).await
    }

    pub(crate) async fn check_file(url: DatabaseUrl) -> Result<(), DatabaseError> {
        sql::open_pool(url, &[statements::SCHEMA]).await?.close().await;
        Ok(())
    }

    async fn start(url: DatabaseUrl, remote: Remote) -> Result<Self, DatabaseError> {
        tracing::info!("the store is {url}");
        let writer = Arc::new(WriteConnection::new(
            sql::open_pool(url.clone(), &[statements::SCHEMA]).await?,
        ));
        let shared = Arc::new(Shared {
            health: Arc::new(Health::new(url.to_string(), &remote.options)),
            prefix_digest: digest(remote.options.prefix.as_bytes()),
            has_logged_unreadable: false.into(),
            clock: Default::default(),
            remote,
        });
        let call = {
            let (shared, writer) = (shared.clone(), writer.clone());
            move |jobs| Some(batch::dispatch(shared.clone(), writer.clone(), jobs))
        };
        let queue = Queue::open(shared.health.clone(), CALLS_IN_FLIGHT, call);
        let maintenance =
            Arc::new(MaintenanceTask::start(shared.clone(), writer.clone(), queue.clone()).await);
        Ok(Self { shared, writer: Arc::downgrade(&writer), queue, maintenance })
    }
}

impl Shared {
    /// Returns the row id of `counter`. With XOR instead of addition, swapping a key and a prefix
    /// would collide.
    fn to_row_id(&self, counter: u128) -> u128 {
        counter.wrapping_add(self.prefix_digest)
    }

    fn to_counter_id(&self, row: u128) -> u128 {
        row.wrapping_sub(self.prefix_digest)
    }

    fn report_unreadable(&self, row: u128, error: &StoreError) {
        if !self.has_logged_unreadable.swap(true, Relaxed) {
            tracing::error!(
                "{error} (row {row:032x} of tidegate_counters); decisions on such a row use their rule's on_failure"
            );
        }
    }
}

impl SqlStore {
    fn submit(&self, operations: &[Operation<'_>], deadline: Option<Instant>) -> Applying {
        let remote = &self.shared.remote;
        let ops = HashedOperation::from_operations(operations);
        let timing = remote.start_timing(deadline);
        let cached = if ops.is_empty() {
            Some(Verdicts::new())
        } else {
            remote.get_refusal(&ops, timing.queued_at)
        };
        if let Some(verdicts) = cached {
            return Box::pin(std::future::ready(Ok(verdicts)));
        }
        remote.refusal_cache.mark_in_flight(&ops);
        self.queue.submit(ops, timing)
    }
}

impl Store for SqlStore {
    fn apply(&self, operations: &[Operation<'_>]) -> Applying {
        self.submit(operations, None)
    }

    fn apply_with_deadline(&self, operations: &[Operation<'_>], deadline: Instant) -> Applying {
        self.submit(operations, Some(deadline))
    }

    fn secret(&self) -> Telling<'_> {
        Box::pin(self.shared.remote.secret(async {
            if let Some(writer) = self.writer.upgrade() {
                maintenance::sync_secret(&self.shared, &writer).await;
            }
        }))
    }

    fn try_apply(&self, operations: &[Operation<'_>]) -> Option<super::Verdicts> {
        self.shared.remote.try_refuse(operations)
    }

    fn known_refusal(&self, operation: &Operation<'_>) -> Option<Verdict> {
        self.shared.remote.known_refusal(operation)
    }

    fn nodes(&self) -> u64 {
        self.shared.remote.nodes()
    }

    fn strangers(&self, database_id: u64) -> Counting<'_> {
        let (membership, timeout) =
            (&self.maintenance.membership, self.shared.remote.options.timeout);
        membership.database_id.store(database_id, Relaxed);
        Box::pin(async move { Ok(membership.announce(timeout).await?.mismatched_count) })
    }

    fn status(&self) -> StoreStatus {
        let Shared { remote, health, .. } = &*self.shared;
        let mut status = remote.status();
        status.breaker = health.breaker();
        status.error = health.error();
        status
    }

    fn close(&self) -> Closing<'_> {
        Box::pin(self.maintenance.leave(&self.shared))
    }
}

impl std::fmt::Debug for SqlStore {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("SqlStore").field(&self.shared.health.server).finish()
    }
}
