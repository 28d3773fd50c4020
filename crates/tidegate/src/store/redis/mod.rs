//! Counters on Redis, shared by any number of nodes.
//!
//! Each Redis primary has a [`Dispatcher`](dispatcher::Dispatcher), which combines its queued
//! transactions into one [`Batch`](batch::Batch) per script call.

mod batch;
mod cross_slot;
mod dispatcher;
mod key;
mod maintenance;
mod script;
mod server;
mod topology;
mod url;

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Instant;

use arc_swap::{ArcSwap, ArcSwapOption};
use maintenance::MaintenanceTask;
use tokio::sync::Notify;
use topology::Routes;
pub use url::RedisUrl;

use super::hashed_operation::{HashedOperation, HashedOperations};
use super::remote::{Remote, Timing};
use super::{
    Applying, Closing, Counting, Operation, Store, StoreError, StoreOptions, StoreStatus, Telling,
    Verdict,
};
use crate::clock::Clock;

/// A store on Redis 7 or later, or Valkey: standalone, behind Sentinel, or on Cluster.
///
/// ```no_run
/// use tidegate::store::{RedisStore, StoreOptions};
///
/// # #[tokio::main] async fn main() -> Result<(), tidegate::Invalid> {
/// let store = RedisStore::connect("redis://127.0.0.1:6379".parse()?, StoreOptions::default()).await;
/// let gate = tidegate::Gate::builder().store(store).build();
/// # Ok(()) }
/// ```
#[derive(Clone)]
pub struct RedisStore {
    shared: Arc<Shared>,
    maintenance: Arc<MaintenanceTask>,
}

struct Shared {
    url: Arc<RedisUrl>,
    remote: Remote,
    routes: ArcSwap<Routes>,
    /// The error of the last topology refresh, if it failed.
    routes_error: ArcSwapOption<String>,
    routes_are_stale: Notify,
    /// The id of this node's database, or 0 if it has none.
    database_id: AtomicU64,
}

impl RedisStore {
    /// Attempts to connect, and retries in the background on the current Tokio runtime. While Redis
    /// is unavailable, transactions fail and a gate applies each rule's `on_failure`.
    pub async fn connect(url: RedisUrl, options: StoreOptions) -> Self {
        Self::start(url, options, None).await
    }

    /// Like [`connect`](Self::connect), but reads the time from `clock`. It is meant for tests:
    /// nodes normally share the clock of Redis.
    pub async fn connect_with_clock(
        url: RedisUrl,
        options: StoreOptions,
        clock: impl Clock,
    ) -> Self {
        Self::start(url, options, Some(Box::new(clock))).await
    }

    async fn start(url: RedisUrl, options: StoreOptions, clock: Option<Box<dyn Clock>>) -> Self {
        let shared = Arc::new(Shared {
            url: Arc::new(url),
            remote: Remote::new(options, clock),
            routes: ArcSwap::default(),
            routes_error: ArcSwapOption::empty(),
            routes_are_stale: Notify::new(),
            database_id: AtomicU64::new(0),
        });
        Self { maintenance: Arc::new(MaintenanceTask::start(shared.clone()).await), shared }
    }
}

impl Shared {
    /// Queues operations that share a slot.
    fn send(&self, ops: HashedOperations, timing: Timing) -> Applying {
        self.remote.refusal_cache.mark_in_flight(&ops);
        let routes = self.routes.load();
        if let Some(dispatcher) =
            routes.get_dispatcher(ops.first().map_or(0, HashedOperation::slot))
        {
            return dispatcher.queue.submit(ops, timing);
        }
        Box::pin(std::future::ready(Err(StoreError::not_run(match &*self.routes_error.load() {
            Some(error) => error.as_str(),
            None => "no server of the cluster owns this key's slot",
        }))))
    }
}

impl RedisStore {
    #[inline]
    fn submit(&self, operations: &[Operation<'_>], deadline: Option<Instant>) -> Applying {
        let mut algorithms = operations.iter().map(|operation| operation.meter.quota.algorithm());
        if let Err(error) = algorithms.try_for_each(|algorithm| self.check_algorithm(algorithm)) {
            return Box::pin(std::future::ready(Err(error)));
        }
        let shared = &self.shared;
        let ops = HashedOperation::from_operations(operations);
        let timing = shared.remote.start_timing(deadline);
        if let Some(verdicts) = shared.remote.get_refusal(&ops, timing.queued_at) {
            return Box::pin(std::future::ready(Ok(verdicts)));
        }
        if shared.url.is_cluster() && ops.iter().any(|op| op.slot() != ops[0].slot()) {
            Box::pin(cross_slot::apply_across_slots(shared.clone(), ops, timing))
        } else {
            shared.send(ops, timing)
        }
    }
}

impl Store for RedisStore {
    fn check_algorithm(&self, algorithm: crate::Algorithm) -> Result<(), StoreError> {
        if algorithm.is_custom() {
            return Err(StoreError::not_run(format_args!(
                "Redis cannot run the custom algorithm `{}`; set `engine: local` on the rule, or use a \
                 SQL store",
                algorithm.name()
            )));
        }
        Ok(())
    }

    fn apply(&self, operations: &[Operation<'_>]) -> Applying {
        self.submit(operations, None)
    }

    fn apply_with_deadline(&self, operations: &[Operation<'_>], deadline: Instant) -> Applying {
        self.submit(operations, Some(deadline))
    }

    fn secret(&self) -> Telling<'_> {
        Box::pin(self.shared.remote.secret(maintenance::sync_secret(&self.shared)))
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
        self.shared.database_id.store(database_id, Relaxed);
        Box::pin(async {
            let counts = maintenance::announce(&self.shared, &self.maintenance.node).await;
            counts
                .map(|(_, mismatched_count)| mismatched_count)
                .ok_or_else(|| StoreError::not_run("Redis is unavailable"))
        })
    }

    fn status(&self) -> StoreStatus {
        let (shared, routes) = (&self.shared, self.shared.routes.load());
        let servers = || routes.dispatchers().map(|dispatcher| &dispatcher.server);
        let routes_error = || shared.routes_error.load().as_deref().cloned();
        let mut status = shared.remote.status();
        let breakers = servers().map(|server| server.health.breaker());
        status.breaker = breakers.max().unwrap_or(super::BreakerState::Open);
        status.error = servers().find_map(|server| server.health.error()).or_else(routes_error);
        status.warning = servers().find_map(|server| server.warning());
        status.servers = servers().count() as u64;
        status
    }

    fn close(&self) -> Closing<'_> {
        Box::pin(self.maintenance.leave(&self.shared))
    }
}

impl std::fmt::Debug for RedisStore {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("RedisStore").field(&self.shared.url).finish()
    }
}
