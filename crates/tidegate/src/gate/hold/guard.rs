//! A hold that this process owns.

use std::sync::Arc;
use std::time::Duration;

use super::record::{HoldRecord, PendingTransactions, Stage};
use super::{Settlement, await_markers};
use crate::error::CheckError;
use crate::gate::Gate;
use crate::runtime::{Runtime, Task, sleep};

/// Keeps a decision's slots, and settles its charges when it is dropped, including on a panic or a
/// cancelled request. Inside a Tokio runtime it renews the slots for as long as it lives.
///
/// It comes from [`Gate::hold`], or as an extractor in an axum or actix-web handler, which then settles
/// instead of the middleware. The default holds nothing.
#[derive(Default)]
#[must_use = "dropping a hold settles it, and releases its slots"]
pub struct Hold(Option<Box<Node>>);

/// One decision in the list of a request's decisions.
struct Node {
    /// `None` for a request that was charged without a hold.
    open_hold: Option<OpenHold>,
    settlement: Settlement,
    next: Hold,
}

struct OpenHold {
    gate: Gate,
    record: Arc<HoldRecord>,
    /// For a drop on a thread without a runtime.
    runtime: Option<Runtime>,
    renewal_task: Option<Task>,
}

impl Hold {
    fn from_open_hold(open_hold: Option<OpenHold>) -> Self {
        Self(Some(Box::new(Node {
            open_hold,
            settlement: Settlement::default(),
            next: Self(None),
        })))
    }

    pub(super) fn new(gate: &Gate, record: HoldRecord) -> Self {
        if record.keys.is_empty() {
            return Self(None);
        }
        Self::from_open_hold(Some(OpenHold {
            gate: gate.clone(),
            record: record.into(),
            runtime: Runtime::current(),
            renewal_task: None,
        }))
    }

    /// Creates the hold of a request that was charged without one, so that its cost cannot be corrected.
    pub(crate) fn unopened() -> Self {
        Self::from_open_hold(None)
    }

    /// Returns whether there is nothing to settle.
    pub fn is_empty(&self) -> bool {
        self.iter_open_holds().next().is_none()
    }

    /// Records the `settlement` that applies when this hold is dropped. Each call replaces the last.
    pub fn record(&mut self, settlement: Settlement) {
        if let Some(node) = &mut self.0 {
            node.next.record(settlement.clone());
            node.settlement = settlement;
        }
    }

    /// Settles now, and waits for the store. Dropping the hold does the same in the background, and logs
    /// any error. If the store is unavailable, the settlement is queued and applied when it recovers.
    ///
    /// # Errors
    ///
    /// Fails if a cost in `settlement` is not a non-negative integer, or if it corrects the cost of a
    /// request that opened no hold. Slots are still released.
    pub async fn settle(mut self, settlement: Settlement) -> Result<(), CheckError> {
        self.record(settlement);
        // If this future is dropped, the transactions must still reach the store.
        let mut detached = DetachedTransactions(PendingTransactions::new(), Runtime::current());
        let mut result = Ok(());
        while let Some(mut node) = self.0.take() {
            result = result.and(node.send_settlement(&mut detached.0));
            self = std::mem::take(&mut node.next);
        }
        while let Some(reply) = detached.0.last_mut() {
            drop(reply.await);
            detached.0.pop();
        }
        result
    }

    #[inline]
    fn iter_open_holds(&self) -> impl Iterator<Item = &OpenHold> {
        let nodes = std::iter::successors(self.0.as_deref(), |node| node.next.0.as_deref());
        nodes.flat_map(|node| &node.open_hold)
    }

    /// Returns whether some rule's charge depends on the response's status.
    #[inline]
    pub(crate) fn needs_status(&self) -> bool {
        self.0.is_some() && self.iter_open_holds().any(|open_hold| open_hold.record.needs_status())
    }

    /// Makes this hold settle `other` too.
    pub(crate) fn append(&mut self, other: Self) {
        match &mut self.0 {
            Some(node) => node.next.append(other),
            None => *self = other,
        }
    }

    /// Empties the hold without settling it, and returns its record.
    pub(super) fn take_record(&mut self) -> Option<HoldRecord> {
        Arc::into_inner(self.0.take()?.open_hold.take()?.record)
    }

    pub(super) fn start_renewing(&mut self, for_ms: u64) {
        let open_hold = self.0.as_mut().and_then(|node| node.open_hold.as_mut());
        let Some(open_hold) = open_hold.filter(|open_hold| open_hold.record.has_slots()) else {
            return;
        };
        let (gate, record) = (open_hold.gate.clone(), open_hold.record.clone());
        let renew = async move {
            loop {
                // Two renewals in a row may fail before the slots expire.
                sleep(Duration::from_millis(for_ms.div_ceil(3))).await;
                let _ = await_markers(record.renew(&gate, for_ms, Stage::Guarded)).await;
            }
        };
        open_hold.renewal_task = open_hold.runtime.as_ref().map(|runtime| runtime.spawn(renew));
    }
}

impl Node {
    /// Sends the settlement. If that is invalid, it only releases the slots.
    fn send_settlement(
        &mut self,
        transactions: &mut PendingTransactions,
    ) -> Result<(), CheckError> {
        let mut settlement = std::mem::take(&mut self.settlement);
        let Some(OpenHold { gate, record, renewal_task, .. }) = self.open_hold.take() else {
            return (!settlement.corrects_a_cost()).ok_or_else(|| {
                CheckError::new(
                    "this request opened no hold, so its cost cannot be corrected; call `holding` on \
                     the middleware",
                )
            });
        };
        renewal_task.iter().for_each(Task::abort);
        let result = record.validate(&gate, &settlement);
        if result.is_err() {
            settlement = Settlement::default();
        }
        transactions.extend(record.settle(&gate, &settlement, Stage::Guarded));
        result
    }
}

impl Drop for Node {
    fn drop(&mut self) {
        let is_shared =
            |open_hold: &&OpenHold| open_hold.record.keys.iter().any(|key| key.is_shared);
        let runtime =
            self.open_hold.as_ref().filter(is_shared).and_then(|hold| hold.runtime.clone());
        let mut detached = DetachedTransactions(PendingTransactions::new(), runtime);
        if let Err(error) = self.send_settlement(&mut detached.0) {
            tracing::error!("cannot settle a hold: {error}");
        }
    }
}

/// Transactions that complete in the background once this is dropped. The store logs any failure.
struct DetachedTransactions(PendingTransactions, Option<Runtime>);

impl Drop for DetachedTransactions {
    fn drop(&mut self) {
        if let Some(runtime) = &self.1
            && !self.0.is_empty()
        {
            let transactions = std::mem::take(&mut self.0);
            runtime.spawn(async { drop(await_markers(transactions).await) });
        }
    }
}

impl std::fmt::Debug for Hold {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Hold").field("is_empty", &self.is_empty()).finish_non_exhaustive()
    }
}
