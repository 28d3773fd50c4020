//! The background task that refreshes the topology, probes each primary and sends a heartbeat, once
//! per second.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use futures_util::future::{join, join_all};
use redis::{Cmd, FromRedisValue, ToRedisArgs};
use tokio::task::AbortHandle;
use tokio::time::{sleep, timeout};

use super::Shared;
use super::key::{get_slot, nodes_name, secret_name};
use super::topology::TopologyRefresher;
use crate::store::hashed_operation::HashedOperations;
use crate::store::remote::{
    CONNECT_TIMEOUT, MAINTENANCE_INTERVAL, NODE_EXPIRY_SECONDS, RecentNodeCounts, Timing,
};

/// The minimum interval between topology refreshes, however many calls fail or are redirected.
const MIN_REFRESH_INTERVAL: Duration = Duration::from_millis(50);
/// This exceeds the longest time until a hold is settled.
const SECRET_TTL_SECONDS: u64 = 26 * 3_600;

/// Dropping it aborts the task.
pub struct MaintenanceTask {
    task: AbortHandle,
    pub node: String,
}

impl MaintenanceTask {
    /// Returns after the first heartbeat, so that an available store is ready for use.
    pub async fn start(shared: Arc<Shared>) -> Self {
        let node = format!("{:016x}", crate::random_u128() as u64);
        let (mut refresher, mut heartbeat) = (
            TopologyRefresher::default(),
            Heartbeat { node: node.clone(), counts: RecentNodeCounts::default() },
        );
        refresher.refresh(&shared).await;
        heartbeat.send(&shared, CONNECT_TIMEOUT.max(shared.remote.options.timeout)).await;
        let task = tokio::spawn(async move {
            let refreshes = async {
                loop {
                    sleep(MIN_REFRESH_INTERVAL).await;
                    let _ = timeout(MAINTENANCE_INTERVAL, shared.routes_are_stale.notified()).await;
                    refresher.refresh(&shared).await;
                }
            };
            let heartbeats = async {
                loop {
                    sleep(MAINTENANCE_INTERVAL).await;
                    heartbeat.send(&shared, shared.remote.options.timeout).await;
                    if shared.remote.secret.load().is_some() {
                        sync_secret(&shared).await;
                    }
                }
            };
            join(refreshes, heartbeats).await
        });
        Self { task: task.abort_handle(), node }
    }

    /// Removes this node from the count, so that the other nodes' shares grow immediately.
    pub async fn leave(&self, shared: &Shared) {
        self.task.abort();
        let with_database = format!("{} {}", self.node, shared.database_id.load(Relaxed));
        query_metadata_key::<()>(shared, nodes_name, |name| {
            redis::cmd("ZREM").arg(name).arg(&self.node).arg(with_database).take()
        })
        .await;
    }
}

impl Drop for MaintenanceTask {
    fn drop(&mut self) {
        self.task.abort();
    }
}

struct Heartbeat {
    node: String,
    counts: RecentNodeCounts,
}

impl Heartbeat {
    async fn send(&mut self, shared: &Shared, timeout: Duration) {
        // An empty transaction updates the breaker when there is no traffic, and serves as its
        // trial call.
        let routes = shared.routes.load_full();
        let timing = Timing::starting_now(timeout);
        join_all(
            routes
                .dispatchers()
                .map(|dispatcher| dispatcher.queue.submit(HashedOperations::new(), timing)),
        )
        .await;
        if let Some((count, _)) = announce(shared, &self.node).await {
            shared.remote.record_node_count(&mut self.counts, count);
        }
    }
}

/// Sends the heartbeat of `node`. Returns the number of live nodes, and how many of them have a
/// different database.
pub async fn announce(shared: &Shared, node: &str) -> Option<(u64, u64)> {
    let arguments = (node, NODE_EXPIRY_SECONDS, shared.database_id.load(Relaxed));
    let announce = |key: &str| build_eval(include_str!("heartbeat.lua"), key, arguments);
    query_metadata_key(shared, nodes_name, announce).await
}

/// Stores this node's secret unless Redis has one, and caches the one that is stored.
pub async fn sync_secret(shared: &Shared) {
    let arguments = (shared.remote.get_candidate_secret(), SECRET_TTL_SECONDS);
    let offer = |key: &str| build_eval(include_str!("secret.lua"), key, arguments);
    if let Some(secret) = query_metadata_key::<Vec<u8>>(shared, secret_name, offer).await {
        shared.remote.secret.store(secret.try_into().ok().map(Arc::new));
    }
}

fn build_eval(script: &str, key: &str, arguments: impl ToRedisArgs) -> Cmd {
    redis::cmd("EVAL").arg(script).arg(1).arg(key).arg(arguments).take()
}

/// Runs `command` on the metadata key that `get_name` returns, unless its server has an error.
async fn query_metadata_key<T: FromRedisValue>(
    shared: &Shared,
    get_name: fn(&str) -> String,
    command: impl FnOnce(&str) -> Cmd,
) -> Option<T> {
    let name = get_name(&shared.remote.options.prefix);
    let server = shared.routes.load().get_dispatcher(get_slot(name.as_bytes()))?.server.clone();
    let command = server.health.error().is_none().then(|| command(&name))?;
    let run = async { command.query_async(&mut server.connection().await.ok()?.0).await.ok() };
    timeout(shared.remote.options.timeout, run).await.ok()?
}
