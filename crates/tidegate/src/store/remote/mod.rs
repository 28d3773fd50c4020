//! Code shared by the Redis and SQL stores: queuing, health tracking and the refusal cache.

mod breaker;
mod health;
mod queue;
mod refusal_cache;

use std::collections::VecDeque;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

pub use crate::runtime::CallTimer;
use arc_swap::ArcSwapOption;
pub use health::Health;
pub use queue::{CallError, Job, JobResult, Queue, Timing, fail, fail_with_late_reply};
use refusal_cache::RefusalCache;
use tokio::time::Instant;

use super::hashed_operation::HashedOperation;
use super::{Operation, Secret, StoreError, StoreOptions, StoreStatus, Verdict, Verdicts};
use crate::clock::Clock;

/// Connecting takes several round trips, so it has a longer timeout than the call that starts it.
pub const CONNECT_TIMEOUT: Duration = Duration::from_secs(3);
/// The interval between a node's heartbeats.
pub const MAINTENANCE_INTERVAL: Duration = Duration::from_secs(1);
pub const NODE_EXPIRY_SECONDS: usize = 5;

/// One node's options for a store, and its cached knowledge of that store.
pub struct Remote {
    pub options: StoreOptions,
    /// Replaces the store's clock, in tests.
    pub clock: Option<Box<dyn Clock>>,
    pub refusal_cache: RefusalCache,
    /// `None` until a hold needs it.
    pub secret: ArcSwapOption<Secret>,
    nodes: AtomicU64,
    answered: AtomicU64,
    failures: AtomicU64,
}

/// The most recent node counts. The first node to reconnect after an outage briefly counts only
/// itself, and must not take the full limit if another outage follows.
#[derive(Default)]
pub struct RecentNodeCounts(VecDeque<u64>);

impl Remote {
    pub fn new(options: StoreOptions, clock: Option<Box<dyn Clock>>) -> Self {
        Self {
            options,
            clock,
            refusal_cache: RefusalCache::default(),
            secret: ArcSwapOption::empty(),
            nodes: AtomicU64::new(1),
            answered: AtomicU64::new(0),
            failures: AtomicU64::new(0),
        }
    }

    /// Returns the timing of a transaction that is submitted now.
    #[inline]
    pub fn start_timing(&self, caller_deadline: Option<std::time::Instant>) -> Timing {
        let caller_deadline = caller_deadline.map(Instant::from_std);
        Timing { caller_deadline, ..Timing::starting_now(self.options.timeout) }
    }

    /// Returns how long a key is retained after its state expires.
    pub fn expiry_margin(&self) -> Duration {
        // An injected clock may be stopped while the store's clock advances.
        Duration::from_secs(if self.clock.is_some() { 3_600 } else { 1 })
    }

    /// Returns the verdicts of a transaction that the refusal cache refuses, so it need not be
    /// sent.
    #[inline]
    pub fn get_refusal(&self, ops: &[HashedOperation], now: Instant) -> Option<Verdicts> {
        self.refusal_cache.get_refusal(ops, now, self.clock.as_deref())
    }

    /// Implements [`Store::try_apply`](super::Store::try_apply) from the refusal cache.
    #[inline]
    pub fn try_refuse(&self, operations: &[Operation<'_>]) -> Option<Verdicts> {
        if !self.refusal_cache.has_recent_refusal() {
            return None;
        }
        self.get_refusal(&HashedOperation::from_operations(operations), Instant::now())
    }

    pub fn known_refusal(&self, operation: &Operation<'_>) -> Option<Verdict> {
        self.refusal_cache.get_last_known_refusal(
            &HashedOperation::new(operation),
            Instant::now(),
            self.clock.as_deref(),
        )
    }

    /// Counts a call as answered or failed, and returns `outcome`.
    pub fn record_outcome<T>(&self, outcome: Result<T, StoreError>) -> Result<T, StoreError> {
        if outcome.is_ok() { &self.answered } else { &self.failures }.fetch_add(1, Relaxed);
        outcome
    }

    /// Returns a status in which only the call counts are set.
    pub fn status(&self) -> StoreStatus {
        let mut status = StoreStatus::default();
        status.answered = self.answered.load(Relaxed);
        status.failures = self.failures.load(Relaxed);
        status
    }

    pub fn nodes(&self) -> u64 {
        self.nodes.load(Relaxed)
    }

    pub fn record_node_count(&self, RecentNodeCounts(counts): &mut RecentNodeCounts, count: u64) {
        counts.truncate(NODE_EXPIRY_SECONDS - 1);
        counts.push_front(count);
        self.nodes.store(counts.iter().copied().fold(1, u64::max), Relaxed);
    }

    /// Returns the secret to write to a store that has none: the one that it lost, or a new one.
    pub fn get_candidate_secret(&self) -> Vec<u8> {
        let generate = || [(); 2].map(|()| crate::random_u128().to_le_bytes()).concat();
        self.secret.load().as_deref().map_or_else(generate, |secret| secret.to_vec())
    }

    /// Returns the secret, and awaits `sync` to fetch it if it is not cached.
    pub async fn secret(&self, sync: impl Future<Output = ()>) -> Result<Secret, StoreError> {
        if self.secret.load().is_none() {
            sync.await;
        }
        self.secret.load().as_deref().copied().ok_or_else(|| {
            StoreError::not_run(
                "cannot read the encryption key for hold ids: the store is unavailable",
            )
        })
    }
}
