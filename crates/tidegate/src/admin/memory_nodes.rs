//! Detects nodes that share a database but count in their own memory, so that each admits the whole
//! limit.
//!
//! One row names the last such node to claim it. A node claims the row whenever it names another, so
//! two running nodes keep claiming it from each other. That needs no common clock, leaves nothing to
//! clean up after a crash, and costs a single node one write.

use std::time::Duration;

use tokio::time::Instant;

use crate::gate::Gate;
use crate::usage_loss::UsageLossKind;

/// One lost claim may be a brief overlap in a deployment, or a database restored from a backup. Two
/// within this time show that another node is running.
const CONFIRMATION_WINDOW: Duration = Duration::from_secs(15);
/// The row that names the last node to report that it counts in its own memory.
const ROW_NAME: &str = "memory-node";

pub(crate) struct MemoryNodeDetector {
    node_id: i64,
    has_claim: bool,
    claim_lost_at: Option<Instant>,
}

impl Default for MemoryNodeDetector {
    fn default() -> Self {
        Self { node_id: crate::random_u128() as i64, has_claim: false, claim_lost_at: None }
    }
}

impl MemoryNodeDetector {
    pub const POLL_INTERVAL: Duration = Duration::from_secs(2);

    /// Claims the row for `gate`, which has no shared store, and reports another node that does too.
    pub async fn poll_database(&mut self, gate: &Gate) {
        // `engine: local` requests a separate limit on each node.
        if !gate.policy().has_shared_rules() {
            self.has_claim = false;
            return;
        }
        let Some(database) = gate.database() else { return };
        // The other background tasks report a database that fails.
        let Ok(owner_id) = database.read_named_value(ROW_NAME).await else { return };
        if owner_id == Some(self.node_id) {
            return;
        }
        if self.has_claim
            && let Some(previous_loss) = self.claim_lost_at.replace(Instant::now())
            && previous_loss.elapsed() < CONFIRMATION_WINDOW
        {
            gate.report_usage_loss(
                UsageLossKind::CountersNotShared,
                "another node on this database also counts in its own memory, so each admits the \
                 whole limit; give them one shared `store`, or give the rules `engine: local`",
            );
        }
        self.has_claim = database.write_named_value(ROW_NAME, self.node_id).await.is_ok();
    }
}
