//! Decides and settles without the store.

use smallvec::SmallVec;

use super::Shared;
use super::allowance::{Allowance, Conditions, Evaluation, build_debt};
use super::operation::{OwnedOperation, OwnedOperations};
use super::pending::{Edits, PendingTransaction, is_idempotent};
use super::table::TableGuard;
use crate::algorithm::{Action, Fit, Phase, Verdict};
use crate::clock::Millis;
use crate::policy::OnFailure;
use crate::store::{StoreError, Verdicts};
use tidegate_limit::Algorithm;

/// One counter of a decision, with the sum of the decision's charges to it.
struct Entry<'a> {
    operation: &'a OwnedOperation,
    cost: u64,
    allowance: Allowance,
    is_new: bool,
    verdict: Verdict,
}

impl Shared {
    /// Decides on `operations` after the store failed with `error`, by their `on_failure`. An error
    /// means that the request is unavailable; it is an overload if a retry may soon succeed.
    pub(super) fn decide_locally(
        &self,
        operations: &[OwnedOperation],
        error: &StoreError,
    ) -> Result<Verdicts, StoreError> {
        let needs_store = |operation: &OwnedOperation| match operation.on_failure {
            OnFailure::Refuse => true,
            OnFailure::Local => error.is_overloaded(),
            OnFailure::Allow => false,
        };
        if operations.iter().any(needs_store) {
            return Err(error.without_late_reply());
        }
        let conditions = self.get_conditions();
        let mut table = self.table.lock();
        let is_table_full = table.is_full();
        let mut entries = self.take_entries(&mut table, operations, conditions);
        let mut is_above_allowance = false;
        for entry in &mut entries {
            let is_limited = entry.operation.on_failure == OnFailure::Local;
            entry.verdict = match self.evaluate(entry, conditions) {
                Evaluation::Exhausted(verdict) if is_limited => verdict,
                Evaluation::Fits(verdict) => verdict,
                Evaluation::Exhausted(verdict) | Evaluation::AboveAllowance(verdict) => {
                    is_above_allowance |= is_limited;
                    Verdict { fit: Fit::Now, wait_ms: 0, ..verdict }
                }
            };
            is_above_allowance |= is_limited && entry.is_new && is_table_full;
        }
        let ban_verdict = |operation| self.get_ban_verdict(operation, conditions.now);
        let is_refused = entries.iter().any(|entry| entry.verdict.fit != Fit::Now)
            || operations.iter().any(|operation| ban_verdict(operation).fit != Fit::Now);
        let is_admitted = !is_refused && !is_above_allowance;

        let mut verdicts: Verdicts = operations.iter().map(ban_verdict).collect();
        for mut entry in entries {
            let can_store = !entry.is_new || !is_table_full;
            if is_admitted {
                entry.admit(conditions);
            }
            for (operation, verdict) in operations.iter().zip(&mut verdicts) {
                if operation.counter_id() == entry.operation.counter_id() {
                    *verdict = Verdict { degraded: true, ..entry.verdict };
                }
            }
            if !entry.is_new || (is_admitted && can_store) {
                table.upsert(entry.operation, |state| state.allowances.push(entry.allowance));
            }
        }
        if is_admitted {
            self.mark_changed();
        }
        if is_admitted && !error.may_have_run() {
            self.defer_charges(&mut table, operations, conditions.now);
        }
        if is_admitted || is_refused {
            return Ok(verdicts);
        }
        Err(StoreError::overloaded(format_args!("the outage allowance is exhausted: {error}")))
    }

    /// Takes the allowance of each distinct counter out of `table`, or starts one.
    fn take_entries<'a>(
        &self,
        table: &mut TableGuard<'_>,
        operations: &'a [OwnedOperation],
        conditions: Conditions,
    ) -> SmallVec<Entry<'a>, 2> {
        let mut entries = SmallVec::<Entry<'_>, 2>::new();
        for operation in operations {
            let Action::Look(cost) = operation.action.dry_run() else { continue };
            if operation.algorithm() == Algorithm::Timer {
                continue;
            }
            let is_same_counter =
                |entry: &&mut Entry<'_>| entry.operation.counter_id() == operation.counter_id();
            if let Some(entry) = entries.iter_mut().find(is_same_counter) {
                entry.cost = entry.cost.saturating_add(cost);
                continue;
            }
            let is_new = !table.contains(operation.key_id);
            let allowance = self.take_allowance(table, operation, conditions);
            let verdict = build_verdict(Fit::Now, 0, conditions.now);
            entries.push(Entry { operation, cost, allowance, is_new, verdict });
        }
        entries
    }

    fn take_allowance(
        &self,
        table: &mut TableGuard<'_>,
        operation: &OwnedOperation,
        conditions: Conditions,
    ) -> Allowance {
        let meter = &operation.meter;
        table.upsert(operation, |state| {
            state.take_allowance(meter, conditions).unwrap_or_else(|| {
                let known = self.replies.get_usage(operation.counter_id());
                let pending_units = state.count_pending_units(meter, conditions.now);
                Allowance::new(*meter, known, pending_units, conditions)
            })
        })
    }

    fn evaluate(&self, entry: &mut Entry<'_>, conditions: Conditions) -> Evaluation {
        // The store's refusal cache has the counter's exact state, and so an exact retry time.
        match self.inner.known_refusal(&entry.operation.as_operation()) {
            Some(verdict) => Evaluation::Exhausted(verdict),
            None => entry.allowance.evaluate(entry.cost, conditions),
        }
    }

    /// Returns a refusal if `operation` tests a ban that is known to be running.
    fn get_ban_verdict(&self, operation: &OwnedOperation, now: Millis) -> Verdict {
        let is_enforced = operation.action == Action::Expect(Phase::Stopped)
            && operation.on_failure == OnFailure::Local;
        match self.replies.get_ban(operation.counter_id(), now).filter(|_| is_enforced) {
            Some(ends_at) => build_verdict(Fit::Later, ends_at.since(now), now),
            None => build_verdict(Fit::Now, 0, now),
        }
    }

    /// Adds the charges of an admitted request to the pending charges.
    pub(super) fn defer_charges(
        &self,
        table: &mut TableGuard<'_>,
        operations: &[OwnedOperation],
        now: Millis,
    ) {
        for operation in operations.iter().filter(|operation| operation.meter.is_rate()) {
            let Some(mut cost) = operation.action.charge_cost() else { continue };
            if !table.contains(operation.key_id) && table.is_full() {
                self.report_full_table();
                continue;
            }
            table.upsert(operation, |state| {
                if operation.on_failure == OnFailure::Allow {
                    cost = state.cap_unlimited_cost(&operation.meter, cost, now);
                }
                if cost > 0 || matches!(operation.action, Action::Hold { .. }) {
                    state.add_charge(&operation.meter, operation.action.with_cost(cost), now);
                }
            });
        }
    }

    /// Applies the settlements and renewals among `operations` that concern only this node: those of
    /// its own slots, and of estimates that it has not sent. Removes the settlements from the list.
    pub(super) fn edit_local_holds(&self, operations: &mut OwnedOperations) {
        let conditions = self.get_conditions();
        let mut table = self.table.lock();
        operations.retain(|operation| {
            let OwnedOperation { meter, action, .. } = operation;
            let (Action::Adjust { ticket, .. } | Action::Renew { ticket, .. }) = *action else {
                return true;
            };
            let is_local = table.update(operation.key_id, |state| {
                let is_unsent = state.adjust_unsent_hold(meter, *action, conditions.now);
                let allowance = (state.allowances.iter_mut())
                    .find(|allowance| allowance.meter.id == meter.id)
                    .filter(|allowance| is_unsent || allowance.has_slot(ticket));
                allowance.map(|allowance| allowance.edit(*action, conditions)).is_some()
                    || is_unsent
            });
            if is_local == Some(true) {
                self.mark_changed();
            }
            is_local != Some(true) || matches!(action, Action::Renew { .. })
        });
    }

    /// Applies the adjustments among `operations`, which the store did not confirm, to this node's
    /// allowances.
    pub(super) fn adjust_allowances(&self, operations: &[OwnedOperation]) {
        let conditions = self.get_conditions();
        let mut table = self.table.lock();
        for operation in operations.iter().filter(|operation| operation.meter.is_rate()) {
            if table.contains(operation.key_id) || !table.is_full() {
                let mut allowance = self.take_allowance(&mut table, operation, conditions);
                allowance.edit(operation.action, conditions);
                table.upsert(operation, |state| state.allowances.push(allowance));
            }
        }
    }

    /// Queues the edits among `operations` until the store accepts them. If it `may_have_run` them
    /// already, only those that are safe to repeat are queued.
    pub(super) fn defer_edits(&self, operations: &[OwnedOperation], may_have_run: bool) {
        let now = self.time.now();
        let mut table = self.table.lock();
        let mut operations: Vec<_> = operations.iter().collect();
        operations.sort_by_key(|operation| operation.key_id);
        for operations in operations.chunk_by(|left, right| left.key_id == right.key_id) {
            if table.is_full() {
                self.report_full_table();
                return;
            }
            let (slot_releases, mut edits): (Edits, Edits) = (operations.iter())
                .map(|operation| (operation.meter, operation.action))
                .partition(|(meter, _)| meter.quota.algorithm() == Algorithm::Concurrent);
            table.upsert(operations[0], |state| {
                if !is_idempotent(&edits) {
                    edits.retain(|&(meter, action)| match action {
                        _ if may_have_run => false,
                        Action::Adjust { charged, owed, .. } if owed > charged => {
                            state.add_charge(&meter, build_debt(owed - charged, now), now);
                            false
                        }
                        Action::Overdraw(cost) => {
                            let cost = state.cap_unlimited_cost(&meter, cost, now);
                            state.add_charge(&meter, build_debt(cost, now), now);
                            false
                        }
                        _ => true,
                    });
                }
                for edits in [edits, slot_releases].into_iter().filter(|edits| !edits.is_empty()) {
                    state.transactions.push_back(PendingTransaction::new(edits, now));
                }
            });
            self.mark_changed();
        }
    }
}

impl Entry<'_> {
    fn admit(&mut self, conditions: Conditions) {
        if self.operation.action.charge_cost().is_none() {
            return;
        }
        let verdict = self.allowance.admit(self.operation.action.with_cost(self.cost), conditions);
        if verdict.fit == Fit::Now {
            self.verdict = verdict;
        }
    }
}

fn build_verdict(fit: Fit, wait_ms: u64, at: Millis) -> Verdict {
    Verdict { fit, remaining: 0, wait_ms, reset_ms: 0, at, degraded: true }
}
