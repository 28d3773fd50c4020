//! Detects nodes that share the store but not the database, which a change would not reach.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use super::{Admin, AdminError, ErrorKind, Result};
use crate::database::Database;
use crate::gate::Gate;

/// A node that has just started publishes its database id in the store within this time.
const ANNOUNCEMENT_DELAY: Duration = Duration::from_millis(1_200);

fn describe_mismatch(node_count: u64) -> String {
    let nodes = if node_count == 1 { "node that has" } else { "nodes that have" };
    format!(
        "this node shares its store with {node_count} {nodes} another database or none, so a \
         change would not reach every node; give them all the same `database`"
    )
}

fn check_no_mismatch(node_count: u64) -> Result<()> {
    (node_count == 0).ok_or_else(|| AdminError::conflict(describe_mismatch(node_count)))
}

impl Gate {
    /// Returns how many nodes share the store but not the database, if that is known.
    pub(super) async fn count_mismatched_nodes(&self) -> Option<u64> {
        let database_id = self.database()?.0.replica.database_id.load(Relaxed);
        match self.store() {
            _ if database_id == 0 => None,
            Some(store) => store.strangers(database_id).await.ok(),
            None => Some(0),
        }
    }

    /// Updates the count of mismatched nodes, and logs when a mismatch starts or ends.
    pub(super) async fn update_mismatched_nodes(&self) {
        let Some(sync) = self.policy_sync() else { return };
        let last_count = &sync.mismatched_node_count;
        let mut count = self.count_mismatched_nodes().await;
        if count.is_some_and(|count| count > last_count.load(Relaxed)) {
            tokio::time::sleep(ANNOUNCEMENT_DELAY).await;
            count = self.count_mismatched_nodes().await;
        }
        let Some(count) = count else { return };
        match (last_count.swap(count, Relaxed), count) {
            (0, 1..) => tracing::warn!("changes are refused: {}", describe_mismatch(count)),
            (1.., 0) => tracing::info!("every node of the store has this database again"),
            _ => {}
        }
    }
}

impl Admin {
    /// Checks that a change would reach every node. While the store is unavailable that is unknown, and
    /// changes are accepted.
    ///
    /// # Errors
    ///
    /// Fails if the gate has no database, or if some node shares the store but not the database.
    pub async fn check_writable(&self) -> Result<(), AdminError> {
        self.database()?;
        check_no_mismatch(self.gate.count_mismatched_nodes().await.unwrap_or(0))
    }

    /// Returns the result of [`check_writable`](Self::check_writable) in the last few seconds, with no I/O.
    #[doc(hidden)]
    pub fn was_writable(&self) -> Result<(), AdminError> {
        check_no_mismatch(self.policy_sync()?.mismatched_node_count.load(Relaxed))
    }

    pub(super) async fn require_writable_database(&self) -> Result<&Database> {
        if self.check_writable().await.is_err_and(|error| error.kind() == ErrorKind::Conflict) {
            tokio::time::sleep(ANNOUNCEMENT_DELAY).await;
            self.check_writable().await?;
        }
        self.database()
    }
}
