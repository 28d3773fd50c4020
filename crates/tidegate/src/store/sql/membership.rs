//! Counts the nodes that share the store.
//!
//! Each node holds a slot of one `concurrent` limit, and a second slot among the nodes with the
//! same `database_id`. A heartbeat renews them in an ordinary transaction, so it also updates the
//! breaker when there is no traffic, and serves as its trial call.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use crate::clock::Millis;
use crate::digest;
use crate::store::hashed_operation::{HashedOperation, HashedOperations};
use crate::store::remote::{JobResult, NODE_EXPIRY_SECONDS, Queue, Timing};
use crate::store::{Action, Meter, Operation, StoreError};
use tidegate_limit::Limit;

pub struct Membership {
    /// The id of this node's database, or 0 if it has none.
    pub database_id: AtomicU64,
    queue: Queue,
    meter: Meter,
    ticket: u64,
}

pub struct NodeCounts {
    pub node_count: u64,
    /// The number of nodes that have a different database, or none.
    pub mismatched_count: u64,
}

impl Membership {
    pub fn new(queue: Queue) -> Self {
        let slots: Limit =
            "100000 concurrent".parse().expect("100000 is a valid concurrency limit");
        let meter = Meter::from_id(digest(b"nodes"), slots.quotas()[0]);
        Self {
            database_id: 0.into(),
            queue,
            meter,
            ticket: (crate::random_u128() as u64 >> 12) + 1,
        }
    }

    pub async fn announce(&self, timeout: Duration) -> Result<NodeCounts, StoreError> {
        let for_ms = NODE_EXPIRY_SECONDS as u64 * 1_000;
        let acquire = Action::Hold { cost: 1, ticket: self.ticket, for_ms };
        let verdicts = self.send(&[self.build_release(), acquire], timeout).await?;
        let [node_count, peer_count] = [1, verdicts.len() - 1]
            .map(|index| self.meter.quota.capacity() - verdicts[index].remaining);
        Ok(NodeCounts { node_count, mismatched_count: node_count.saturating_sub(peer_count) })
    }

    /// Removes this node from the count, so that the other nodes' shares grow immediately.
    pub async fn leave(&self, timeout: Duration) {
        let _ = self.send(&[self.build_release()], timeout).await;
    }

    fn build_release(&self) -> Action {
        Action::Adjust { charged: 1, owed: 0, charged_at: Millis(0), ticket: self.ticket }
    }

    /// Applies `actions` to the group of all nodes, and then to the group of this node's database.
    async fn send(&self, actions: &[Action], timeout: Duration) -> JobResult {
        let (database_id, mut ops) =
            (Some(self.database_id.load(Relaxed)).filter(|&id| id != 0), HashedOperations::new());
        for group in std::iter::once(0).chain(database_id) {
            let op = |&action| {
                HashedOperation::new(&Operation {
                    meter: &self.meter,
                    key: &group.to_le_bytes(),
                    action,
                })
            };
            ops.extend(actions.iter().map(op));
        }
        self.queue.submit(ops, Timing::starting_now(timeout)).await
    }
}
