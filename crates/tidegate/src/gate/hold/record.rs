//! What a hold has charged, and the transactions that settle and renew it.

use serde::{Deserialize, Serialize};
use smallvec::SmallVec;
use tidegate_limit::Algorithm;

use super::Settlement;
use crate::clock::Millis;
use crate::error::CheckError;
use crate::gate::Gate;
use crate::gate::charges::Operations;
use crate::key::KeyBytes;
use crate::policy::{CostSource, LimitEntry};
use crate::store::fallback::MAX_SETTLEMENT_AGE_MS;
use crate::store::{Action, Applying, Fit, Meter, Operation, Phase};

/// How long after its expiry a hold can still be charged an overrun.
const GRACE_PERIOD_MS: u64 = 3_600_000;

/// One transaction for each key. With a marker, its first verdict says whether it was applied.
pub type PendingTransactions = SmallVec<Applying, 1>;

/// The order of its fields, and of those of the types in it, is part of the format of a hold id.
#[derive(Serialize, Deserialize)]
pub struct HoldRecord {
    ticket: u64,
    /// Identifies the marker that says that an id's hold is open. An id from an outage has none, as the
    /// store never received it: a marker identified by `ticket` says that it is settled instead.
    pub marker: Option<u64>,
    pub keys: SmallVec<KeyCharges, 1>,
}

/// The charges under one key, in one store.
#[derive(Serialize, Deserialize)]
pub struct KeyCharges {
    pub is_shared: bool,
    key: KeyBytes,
    charges: SmallVec<Charge, 1>,
}

#[derive(Serialize, Deserialize)]
struct Charge {
    #[serde(with = "crate::store::encoding::meter")]
    meter: Meter,
    cost: u64,
    at_ms: u64,
    source: Source,
    /// Inclusive ranges of statuses.
    charge_on: Vec<(u16, u16)>,
}

#[derive(Serialize, Deserialize)]
enum Source {
    Constant,
    Check,
    Attribute(String),
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Stage {
    /// A guard settles or renews, so no marker is needed.
    Guarded,
    /// An id that was issued during an outage is settled or renewed.
    Unregistered,
    OnTime,
    /// The hold has expired: its slots are released and its charges stay.
    Late,
}

pub fn create_marker(number: u64) -> Meter {
    Meter::marker(number, *b"open key", GRACE_PERIOD_MS)
}

/// A condition on a marker, and what happens to the marker if that is met.
struct Condition {
    marker: Meter,
    phase: Phase,
    action: Action,
}

impl Charge {
    fn is_slot(&self) -> bool {
        self.meter.quota.algorithm() == Algorithm::Concurrent
    }

    fn compute_final_cost(&self, settlement: &Settlement) -> Result<u64, CheckError> {
        let is_charged_status =
            |status| self.charge_on.iter().any(|&(first, last)| (first..=last).contains(&status));
        let is_refunded = !self.charge_on.is_empty()
            && settlement.status.is_some_and(|status| !is_charged_status(status));
        let corrected_cost = match &self.source {
            _ if self.is_slot() || is_refunded || settlement.is_cancelled => Some(0),
            Source::Constant => None,
            Source::Check => settlement.cost,
            Source::Attribute(name) => settlement.parse_cost(name)?,
        };
        Ok(corrected_cost.unwrap_or(self.cost))
    }
}

impl HoldRecord {
    pub fn new(ticket: u64) -> Self {
        Self { ticket, marker: None, keys: SmallVec::new() }
    }

    pub fn add_charge(&mut self, entry: &LimitEntry<'_>, meter: Meter, cost: u64, at: Millis) {
        let LimitEntry { rule, is_shared, operation: Operation { key, .. }, .. } = *entry;
        let source = match rule.cost_source() {
            None => Source::Check,
            Some(CostSource::Constant(_)) => Source::Constant,
            Some(CostSource::Attribute(attribute)) => Source::Attribute(attribute.to_string()),
        };
        let charge_on = rule.charge_on.iter().map(|range| range.0.clone().into_inner()).collect();
        let charge = Charge { meter, cost, at_ms: at.0, source, charge_on };
        match self.keys.iter_mut().find(|other| other.is_shared == is_shared && *other.key == *key)
        {
            Some(key_charges) => key_charges.charges.push(charge),
            None => {
                let charges = SmallVec::inline([charge]);
                self.keys.push(KeyCharges { is_shared, key: key.into(), charges });
            }
        }
    }

    fn iter_charges(&self) -> impl Iterator<Item = &Charge> {
        self.keys.iter().flat_map(|key_charges| &key_charges.charges)
    }

    pub fn has_slots(&self) -> bool {
        self.iter_charges().any(Charge::is_slot)
    }

    pub fn needs_status(&self) -> bool {
        self.iter_charges().any(|charge| !charge.charge_on.is_empty())
    }

    pub fn validate(&self, gate: &Gate, settlement: &Settlement) -> Result<(), CheckError> {
        for charge in self.iter_charges() {
            charge.compute_final_cost(settlement)?;
        }
        self.check_attribute_names(gate, settlement)
    }

    /// Fails if `settlement` lacks an attribute that a charge takes its cost from, and has one that no
    /// rule reads. That is probably a typo, which would leave the estimate charged.
    fn check_attribute_names(
        &self,
        gate: &Gate,
        settlement: &Settlement,
    ) -> Result<(), CheckError> {
        let mut given_names = settlement.list_attribute_names();
        let list_cost_names = || {
            self.iter_charges().filter_map(|charge| match &charge.source {
                Source::Attribute(name) => Some(name),
                Source::Constant | Source::Check => None,
            })
        };
        let is_given =
            |name: &str| given_names.clone().any(|given| given.eq_ignore_ascii_case(name));
        let Some(missing) = list_cost_names().find(|name| !is_given(name)) else { return Ok(()) };
        let is_read = |name: &str| {
            let is_same = |other: &String| other.eq_ignore_ascii_case(name);
            list_cost_names().any(is_same) || gate.policy().attributes().iter().any(is_same)
        };
        match given_names.find(|name| !is_read(name)) {
            Some(unread) => Err(CheckError::new(format_args!(
                "the settlement lacks the attribute `{missing}`, which a rule takes its cost from, and \
                 has `{}`, which no rule reads",
                unread.escape_debug()
            ))),
            None => Ok(()),
        }
    }

    /// Sends `settlement`, which must be [valid](Self::validate).
    pub fn settle(
        &self,
        gate: &Gate,
        settlement: &Settlement,
        stage: Stage,
    ) -> PendingTransactions {
        let condition = match stage {
            Stage::Guarded => None,
            Stage::Unregistered => {
                Some(self.require_unsettled(Action::Start(MAX_SETTLEMENT_AGE_MS)))
            }
            Stage::OnTime => self.require_open(Phase::Running, Action::Reset),
            Stage::Late => self.require_open(Phase::Remembered, Action::Reset),
        };
        self.send_actions(gate, Gate::apply_or_defer, condition, |charges| {
            // A counter that several checks charged takes one adjustment.
            let (mut charged, mut owed) = (0u64, 0u64);
            for charge in charges {
                charged = charged.saturating_add(charge.cost);
                owed = owed
                    .saturating_add(charge.compute_final_cost(settlement).unwrap_or(charge.cost));
            }
            let Charge { meter, at_ms, .. } = charges[0];
            let is_needed = match stage {
                Stage::Late => owed > charged,
                // Even an unchanged charge must give up its reservation in a bucket.
                _ => owed != charged || (charged > 0 && meter.quota.algorithm().is_bucket()),
            };
            let charged_at = Millis(*at_ms);
            is_needed.then_some(Action::Adjust { charged, owed, charged_at, ticket: self.ticket })
        })
    }

    pub fn renew(&self, gate: &Gate, for_ms: u64, stage: Stage) -> PendingTransactions {
        let condition = match stage {
            Stage::Unregistered => Some(self.require_unsettled(Action::Look(0))),
            _ => self.require_open(Phase::Running, Action::Start(for_ms)),
        };
        let renewal = Action::Renew { ticket: self.ticket, for_ms };
        self.send_actions(gate, Gate::apply, condition, |charges| {
            charges[0].is_slot().then_some(renewal)
        })
    }

    fn require_open(&self, phase: Phase, action: Action) -> Option<Condition> {
        self.marker.map(|number| Condition { marker: create_marker(number), phase, action })
    }

    fn require_unsettled(&self, action: Action) -> Condition {
        let marker = Meter::marker(self.ticket, *b"settled.", 0);
        Condition { marker, phase: Phase::Stopped, action }
    }

    /// For an id from an outage, returns whether this node has not settled it and it is not too old.
    /// With `is_settling`, it also records that this node has settled it.
    pub fn check_unsettled_locally(&self, gate: &Gate, is_settling: bool) -> bool {
        let now = gate.now();
        if self
            .iter_charges()
            .any(|charge| now.since(Millis(charge.at_ms)) >= MAX_SETTLEMENT_AGE_MS)
        {
            return false;
        }
        let meter = &Meter::marker(self.ticket, *b"settled!", 0);
        let actions = [Action::Expect(Phase::Stopped), Action::Start(MAX_SETTLEMENT_AGE_MS)];
        let operations = actions.map(|action| Operation { meter, key: b"", action });
        gate.memory().apply_now(&operations[..if is_settling { 2 } else { 1 }])[0].fit == Fit::Now
    }

    /// Sends each key's actions through `apply`, subject to `condition`. `get_action` receives the
    /// charges to one counter.
    fn send_actions(
        &self,
        gate: &Gate,
        apply: fn(&Gate, bool, &[Operation<'_>]) -> Applying,
        condition: Option<Condition>,
        get_action: impl Fn(&[&Charge]) -> Option<Action>,
    ) -> PendingTransactions {
        let mut transactions = PendingTransactions::new();
        for KeyCharges { is_shared, key, charges } in &self.keys {
            let mut operations = Operations::new();
            if let Some(Condition { marker: meter, phase, action }) = &condition {
                let actions = [Action::Expect(*phase), *action];
                operations.extend(actions.map(|action| Operation { meter, key, action }));
            }
            let mut charges: SmallVec<_, 4> = charges.iter().collect();
            charges.sort_by_key(|charge| charge.meter.id);
            for charges in charges.chunk_by(|left, right| left.meter.id == right.meter.id) {
                if let Some(action) = get_action(charges) {
                    operations.push(Operation { meter: &charges[0].meter, key, action });
                }
            }
            if !operations.is_empty() {
                transactions.push(apply(gate, *is_shared, &operations));
            }
        }
        transactions
    }
}
