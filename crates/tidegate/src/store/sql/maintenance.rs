//! The background task that sends heartbeats and deletes expired rows, once per second.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join;
use tokio::task::AbortHandle;
use tokio::time::sleep;

use super::Shared;
use super::membership::Membership;
use super::statements::{self, ROWS_PER_SWEEP, STRIPES};
use super::write_connection::WriteConnection;
use crate::sql::error_state::ErrorState;
use crate::sql::{QUERY_TIMEOUT, Result};
use crate::store::remote::{CONNECT_TIMEOUT, MAINTENANCE_INTERVAL, Queue, RecentNodeCounts};

/// Dropping it aborts the task.
pub struct MaintenanceTask {
    task: AbortHandle,
    pub membership: Arc<Membership>,
}

impl MaintenanceTask {
    /// Returns after the first heartbeat, so that an available store is ready for use.
    pub async fn start(shared: Arc<Shared>, writer: Arc<WriteConnection>, queue: Queue) -> Self {
        let (membership, mut counts) =
            (Arc::new(Membership::new(queue)), RecentNodeCounts::default());
        let timeout = shared.remote.options.timeout;
        send_heartbeat(&shared, &membership, &mut counts, CONNECT_TIMEOUT.max(timeout)).await;
        let task_membership = membership.clone();
        let task = tokio::spawn(async move {
            let heartbeats = async {
                loop {
                    sleep(MAINTENANCE_INTERVAL).await;
                    send_heartbeat(&shared, &task_membership, &mut counts, timeout).await;
                    if shared.remote.secret.load().is_some() {
                        sync_secret(&shared, &writer).await;
                    }
                }
            };
            let sweeps = async {
                let fault = ErrorState::new("delete expired counters");
                loop {
                    sleep(MAINTENANCE_INTERVAL).await;
                    if shared.health.error().is_none() {
                        fault.record(&sweep(&shared, &writer).await);
                    }
                }
            };
            join(heartbeats, sweeps).await
        });
        Self { task: task.abort_handle(), membership }
    }

    pub async fn leave(&self, shared: &Shared) {
        self.task.abort();
        self.membership.leave(shared.remote.options.timeout).await;
    }
}

impl Drop for MaintenanceTask {
    fn drop(&mut self) {
        self.task.abort();
    }
}

async fn send_heartbeat(
    shared: &Shared,
    membership: &Membership,
    counts: &mut RecentNodeCounts,
    timeout: Duration,
) {
    if let Ok(node_counts) = membership.announce(timeout).await {
        shared.remote.record_node_count(counts, node_counts.node_count);
    }
}

/// Deletes the expired rows of every prefix in pages, so that decisions can run between them.
async fn sweep(shared: &Shared, writer: &WriteConnection) -> Result<()> {
    let stripes = Vec::from_iter(0..STRIPES);
    let timeout = CONNECT_TIMEOUT.max(shared.remote.options.timeout);
    loop {
        let cutoff = shared.clock.estimate_time();
        let query = async {
            let mut connection = writer.pool.connection().await?;
            let rows = connection
                .run_batch(statements::count_expired(connection.dialect(), cutoff), false)
                .await?;
            rows.iter().map(|row| row.number(0)).sum()
        };
        let expired_count: i64 = writer.pool.with_timeout(QUERY_TIMEOUT, query).await?;
        if expired_count > 0 {
            let delete = async {
                let mut guard = writer.lock().await?;
                let dialect = guard.connection.dialect();
                let sql = statements::lock(dialect, &stripes, timeout)
                    + &statements::sweep(dialect, cutoff);
                guard.connection.run_batch(sql, false).await?;
                guard.release();
                Ok(())
            };
            writer.pool.with_timeout(timeout, delete).await?;
        }
        if expired_count < ROWS_PER_SWEEP {
            return Ok(());
        }
    }
}

/// Stores this node's secret unless the database has one, and caches the one that is stored.
pub async fn sync_secret(shared: &Shared, writer: &WriteConnection) {
    let remote = &shared.remote;
    let (prefix, candidate) = (&*remote.options.prefix, hex::encode(remote.get_candidate_secret()));
    let offer = async {
        let mut guard = writer.lock().await?;
        let offer = statements::insert_secret(guard.connection.dialect());
        guard.connection.run(offer, &[prefix.into(), candidate.as_str().into()]).await?;
        let rows = guard.connection.run(statements::READ_SECRET, &[prefix.into()]).await?;
        guard.release();
        Ok(rows.first().and_then(|row| hex::decode(row.text(0).ok()?).ok()?.try_into().ok()))
    };
    if shared.health.error().is_none()
        && let Ok(Some(secret)) = writer.pool.with_timeout(remote.options.timeout, offer).await
    {
        remote.secret.store(Some(Arc::new(secret)));
    }
}
