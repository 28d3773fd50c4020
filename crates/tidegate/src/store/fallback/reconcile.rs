//! Corrects the store after a transaction that was sent and timed out.

use std::sync::Arc;

use super::Shared;
use super::operation::{OwnedOperation, OwnedOperations};
use super::pending::age_cost;
use crate::algorithm::{Action, Verdict};
use crate::clock::Millis;
use crate::runtime::spawn;
use crate::store::{StoreError, Verdicts, all_fit};
use tidegate_limit::Algorithm;

impl Shared {
    /// Calls `handle` with the final result of a transaction that failed with `error`: immediately,
    /// or in the background when its late reply arrives.
    fn on_final_result(
        self: &Arc<Self>,
        error: StoreError,
        handle: impl FnOnce(&Self, Result<Verdicts, StoreError>) + Send + 'static,
    ) {
        if !error.has_late_reply() {
            return handle(self, Err(error));
        }
        let shared = Arc::downgrade(self);
        spawn(async move {
            let result = error.resolve().await;
            if let Some(shared) = shared.upgrade() {
                handle(&shared, result);
            }
        });
    }

    /// Makes the store consistent with the caller's result for `operations`, which may have run.
    pub(super) fn reconcile_charges(
        self: &Arc<Self>,
        operations: OwnedOperations,
        error: StoreError,
        is_admitted: bool,
    ) {
        let decided_at = self.time.now();
        self.on_final_result(error, move |shared, result| match result {
            Ok(verdicts) if all_fit(&verdicts) => {
                // An admitted request keeps its charges, but its slot is this node's own.
                let undone = operations
                    .iter()
                    .zip(&verdicts)
                    .filter(|(operation, _)| !is_admitted || !operation.meter.is_rate());
                let undone: Vec<_> = undone.filter_map(build_undo).collect();
                shared.defer_edits(&undone, false);
            }
            Err(error) if error.may_have_run() => {
                let releases: Vec<_> = operations.iter().filter_map(build_slot_release).collect();
                shared.defer_edits(&releases, false);
            }
            _ if is_admitted => shared.defer_aged_charges(operations, decided_at),
            _ => {}
        });
    }

    fn defer_aged_charges(&self, mut operations: OwnedOperations, charged_at: Millis) {
        let now = self.time.now();
        for operation in operations.iter_mut().filter(|operation| operation.meter.is_rate()) {
            let cost = operation.action.charge_cost().unwrap_or(0);
            operation.action = Action::Charge(age_cost(&operation.meter, cost, charged_at, now));
        }
        self.defer_charges(&mut self.table.lock(), &operations, now);
        self.mark_changed();
    }

    /// Queues the edits in `operations`, unless a late reply shows that the store applied them.
    pub(super) fn reconcile_edits(
        self: &Arc<Self>,
        operations: OwnedOperations,
        error: StoreError,
    ) {
        self.on_final_result(error, move |shared, result| {
            if let Err(error) = result {
                shared.defer_edits(&operations, error.may_have_run());
            }
        });
    }
}

fn build_undo((operation, verdict): (&OwnedOperation, &Verdict)) -> Option<OwnedOperation> {
    let undo = operation.action.undo(verdict);
    undo.is_edit().then(|| operation.with_action(undo))
}

fn build_slot_release(operation: &OwnedOperation) -> Option<OwnedOperation> {
    let Action::Hold { cost: charged @ 1.., ticket, .. } = operation.action else { return None };
    let release = Action::Adjust { charged, owed: 0, charged_at: Millis::LATEST, ticket };
    (operation.algorithm() == Algorithm::Concurrent).then(|| operation.with_action(release))
}
