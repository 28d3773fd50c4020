//! The steps of a decision that opens a hold.

use tidegate_limit::{Algorithm, MAX_EXACT};

use super::record::{HoldRecord, create_marker};
use super::{Hold, id};
use crate::clock::Millis;
use crate::decision::Decision;
use crate::gate::charges::Operations;
use crate::gate::{Execution, HoldMode};
use crate::generate_nonce;
use crate::policy::{DEFAULT_HOLD_MS, LimitEntry, RuleView};
use crate::runtime::poll_once;
use crate::store::{Action, Meter, Operation};

/// A hold whose decision is not final.
pub struct PendingHold {
    pub ticket: u64,
    pub for_ms: u64,
    /// Whether even constant costs may be refunded.
    includes_constant_costs: bool,
    /// For a hold that is settled by id, the timer under each key that marks it as open.
    marker: Option<Meter>,
}

impl PendingHold {
    /// Returns whether settling could change the charge to `limit`.
    fn includes(&self, entry: &LimitEntry<'_>) -> bool {
        match entry.algorithm() {
            Algorithm::Timer => false,
            Algorithm::Concurrent => entry.operation.action != Action::Charge(0),
            _ => self.includes_constant_costs || entry.rule.is_adjustable(),
        }
    }

    /// Appends a marker for each held key, as only one key's counters are sure to be on one server.
    pub fn push_markers<'a>(&'a self, operations: &mut Operations<'a>) {
        let Some(meter) = &self.marker else { return };
        let charge_count = operations.len();
        for index in 0..charge_count {
            let Operation { key, action, .. } = operations[index];
            if matches!(action, Action::Hold { .. })
                && operations[charge_count..].iter().all(|marker| marker.key != key)
            {
                operations.push(Operation { meter, key, action: Action::Start(self.for_ms) });
            }
        }
    }
}

fn is_slot(entry: &LimitEntry) -> bool {
    entry.algorithm() == Algorithm::Concurrent
}

/// Returns whether the rule opens a hold even if none was requested.
fn requires_hold(view: &RuleView<'_, '_>) -> bool {
    !view.matched.is_peek
        && (!view.rule().charge_on.is_empty() || view.limits().iter().any(is_slot))
}

impl Execution<'_, '_> {
    /// Creates the pending hold, if the decision opens one.
    #[inline(never)]
    pub(in crate::gate) fn prepare_hold(&mut self) {
        let iter_holding_rules = || self.evaluation.iter_rules().filter(requires_hold);
        if self.options.hold_mode == HoldMode::Disabled {
            return iter_holding_rules().for_each(|view| view.rule().warn_of_proxy());
        }
        if self.evaluation.hold_for_ms.is_none() && iter_holding_rules().next().is_none() {
            return;
        }
        let nonce = generate_nonce();
        let is_by_id = self.options.hold_mode == HoldMode::ById;
        let pending = PendingHold {
            ticket: nonce as u64 % MAX_EXACT + 1,
            for_ms: self.evaluation.hold_for_ms.unwrap_or(DEFAULT_HOLD_MS),
            includes_constant_costs: self.options.hold_mode == HoldMode::Waiting,
            marker: is_by_id.then(|| create_marker((nonce >> 64) as u64)),
        };
        let PendingHold { ticket, for_ms, .. } = pending;
        let mut slots = HoldRecord::new(ticket);
        for entry in self.evaluation.limits.iter_mut().filter(|entry| pending.includes(entry)) {
            let Some(cost) = entry.operation.action.charge_cost() else { continue };
            entry.operation.action = Action::Hold { cost, ticket, for_ms };
            if is_slot(entry) {
                slots.add_charge(entry, *entry.operation.meter, cost, Millis::LATEST);
            }
        }
        self.hold = Hold::new(self.gate, slots);
        self.pending_hold = Some(Box::new(pending));
    }

    /// Gives an admission its hold, or its hold's id.
    pub(in crate::gate) async fn open_hold(&mut self, decision: &mut Decision) {
        let Some(pending) = self.pending_hold.take() else { return };
        let mut record = HoldRecord::new(pending.ticket);
        if decision.is_allowed() {
            self.record_charges(&mut record);
        }
        // The new guard takes over any slots that the earlier one would release on cancellation.
        std::mem::replace(&mut self.hold, Hold::new(self.gate, record)).take_record();
        let Some(marker) = pending.marker else { return self.hold.start_renewing(pending.for_ms) };
        if self.hold.is_empty() {
            return;
        }
        let is_degraded = self.fault.is_some();
        let shared_secret = match self.gate.store() {
            Some(store) if is_degraded => poll_once(store.secret()).and_then(Result::ok),
            Some(store) => store.secret().await.ok(),
            None => None,
        };
        if let Some(mut record) = self.hold.take_record() {
            // During an outage the store has received no marker.
            record.marker = (!is_degraded).then_some((marker.id >> 64) as u64);
            let secret = shared_secret.unwrap_or_else(|| self.gate.memory().derive_secret());
            decision.set_hold_id(id::encrypt_record(&record, &secret));
        }
    }

    fn record_charges(&self, record: &mut HoldRecord) {
        for entry in self.evaluation.select_limits(|entry| self.evaluation.was_charged(entry)) {
            let Action::Hold { cost, .. } = entry.operation.action else { continue };
            let Some(verdict) = entry.verdict else { continue };
            let mut meter = *entry.operation.meter;
            // The period that was charged may end at another time than the subject's next ones will.
            if meter.quota.calendar().is_some() && verdict.reset_ms > 0 {
                let period_end_ms = verdict.at.0 + verdict.reset_ms;
                meter.quota = meter.quota.with_window_start(period_end_ms, meter.quota.period_ms());
            }
            record.add_charge(entry, meter, cost, verdict.at);
        }
    }
}
