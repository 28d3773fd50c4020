//! Deciding for a subject whose plan could not be looked up.
//!
//! The key is charged against the largest limit of any plan. What goes beyond its known limit in a
//! period of a day or longer must also fit a small allowance, which this node counts in memory.

use super::execution::{Execution, Fault};
use crate::decision::DEGRADED_RETRY_MS;
use crate::digest;
use crate::policy::{LimitEntry, OnFailure, Rule, Scope};
use crate::store::fallback::get_unknown_key_allowance;
use crate::store::{Action, Fit, Meter, Operation, all_fit};

const DAY_MS: u64 = 86_400_000;

/// Returns `meter` with the largest finite quota that a plan of `rule` has for its period.
pub(super) fn widen_meter<'a>(rule: &'a Rule, meter: &'a Meter) -> &'a Meter {
    let same_period = rule.plan_meters().filter(|other| other.id == meter.id);
    same_period.chain([meter]).max_by_key(|other| other.quota.count()).unwrap_or(meter)
}

fn has_unknown_plan(entry: &LimitEntry) -> bool {
    entry.known_capacity.is_some() && entry.scope == Scope::Enforced
}

impl Execution<'_, '_> {
    /// Marks the verdicts of limits with an unknown plan as degraded, and refuses an admitted request
    /// that goes too far beyond its known limits.
    pub(super) async fn limit_unknown_plans(&mut self) {
        let mut fault = if self.is_admitted { self.charge_excesses() } else { None };
        for entry in self.evaluation.limits.iter_mut().filter(|entry| has_unknown_plan(entry)) {
            let Some(verdict) = &mut entry.verdict else { continue };
            // Without plans, only an override could differ, and that cannot make an admission wrong.
            verdict.degraded |= verdict.fit != Fit::Now || entry.rule.has_plans();
            match verdict.fit {
                Fit::Never => fault = Some(Fault::TemporarilyUnavailable),
                Fit::Later => verdict.wait_ms = verdict.wait_ms.min(DEGRADED_RETRY_MS),
                Fit::Now => {}
            }
        }
        if fault.is_some() && std::mem::replace(&mut self.is_admitted, false) {
            self.roll_back_charges().await;
        }
        self.fault = fault.or(self.fault);
    }

    /// Charges each limit's excess to its allowance, all or none, and returns why not if none.
    fn charge_excesses(&self) -> Option<Fault> {
        let outage_number = self.gate.0.subjects.count_recoveries();
        let mut charges = Vec::new();
        for entry in self.evaluation.select_limits(has_unknown_plan) {
            let Some(excess @ 1..) = count_excess(entry) else { continue };
            if self.policy().on_failure(entry.rule) == OnFailure::Refuse {
                return Some(Fault::Unavailable);
            }
            let Meter { id, quota, .. } = *entry.operation.meter;
            if quota.calendar().is_some() || quota.period_ms() >= DAY_MS {
                let store = self.gate.store().filter(|_| entry.is_shared);
                let node_count = store.map_or(1, |store| store.nodes());
                let allowance = get_unknown_key_allowance(&quota).div_ceil(node_count);
                // Each outage has its own counter, and so a new allowance.
                let id = id ^ digest(&outage_number.to_le_bytes());
                let meter = Meter::from_id(id, quota.to_fixed_window(allowance));
                charges.push((meter, entry.operation.key, Action::Charge(excess)));
            }
        }
        let operations: Vec<_> = charges
            .iter()
            .map(|&(ref meter, key, action)| Operation { meter, key, action })
            .collect();
        let verdicts = self.gate.0.memory.apply_now(&operations);
        (!all_fit(&verdicts)).then_some(Fault::TemporarilyUnavailable)
    }
}

/// Returns how much of an admitted charge lies above the limit's known capacity.
fn count_excess(entry: &LimitEntry<'_>) -> Option<u64> {
    // With the store down too, `remaining` is of an allowance that is no larger.
    let verdict = entry.verdict.filter(|verdict| !verdict.degraded)?;
    let used = entry.quota().capacity().saturating_sub(verdict.remaining);
    let cost = entry.operation.action.charge_cost()?;
    Some(used.saturating_sub(entry.known_capacity?).min(cost))
}
