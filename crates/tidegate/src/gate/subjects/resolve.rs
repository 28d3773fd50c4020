//! Expands matched rules into limits. Each rule gets the plan or override of its subject, and each
//! calendar quota that subject's current period.

use std::sync::Arc;
use std::time::Instant;

use tidegate_limit::Algorithm;

use super::terms::{CompiledSubject, SubjectKey, Terms};
use super::{Found, Lookup, Subject};
use crate::arena::Allocator;
use crate::attribute_slot::Slot;
use crate::clock::Millis;
use crate::gate::charges::get_charge_action;
use crate::gate::unknown_plan::widen_meter;
use crate::gate::{ActivePolicy, Gate, HoldMode, Options};
use crate::policy::{
    Engine, Evaluation, Features, LimitEntry, MatchedRule, Rule, RuleView, Scope, Tier,
};
use crate::runtime::{poll_once, with_deadline};
use crate::store::{Action, ClockMode, Meter, Operation};

#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
enum Certainty {
    /// A lookup failed.
    Unknown,
    /// A lookup failed, and an earlier result stands in for it.
    Stale,
    #[default]
    Current,
}

/// What a rule's subjects contribute to its limits. The first one with a plan or a usable override
/// decides, and the first one with a billing period gives that.
#[derive(Default)]
struct Resolution<'a, 't> {
    tier: Option<&'a Tier>,
    override_meters: Option<&'t [Meter]>,
    renews: Option<Millis>,
    certainty: Certainty,
}

impl<'a, 't> Resolution<'a, 't> {
    #[inline(always)]
    fn is_decided(&self) -> bool {
        self.tier.is_some() || self.override_meters.is_some()
    }

    #[inline(always)]
    fn include(&mut self, rule: &'a Rule, subject: CompiledSubject<'t>, certainty: Certainty) {
        self.renews = self.renews.or(subject.renews);
        if self.is_decided() {
            return;
        }
        self.certainty = self.certainty.min(certainty);
        if let Some(terms) = subject.terms {
            self.tier = terms.tier_id.map(|id| rule.get_tier(id));
            self.override_meters = terms.override_meters.as_deref();
        }
    }
}

/// Calls `visit` with each subject that may apply to a rule, in order of precedence: those in its key,
/// then the tenant. It stops at the first `None`.
#[inline(always)]
fn visit_subjects<'e>(
    view: RuleView<'e, '_>,
    mut visit: impl FnMut(SubjectKey<'e>) -> Option<()>,
) -> Option<()> {
    let rule = view.rule();
    let mut tenant = view.matched.tenant();
    let mut key_values = view.key_values();
    loop {
        let key = match key_values.next() {
            Some((_, [])) => continue,
            Some((attribute, value)) => {
                SubjectKey { rule, slot: attribute.slot, attribute: &attribute.name, value }
            }
            None if let Some(tenant) = tenant.take() => SubjectKey {
                rule,
                slot: Slot::Tenant,
                attribute: "tenant",
                value: tenant.as_bytes(),
            },
            None => return Some(()),
        };
        visit(key)?;
    }
}

/// Subject lookups in flight, each with the index of its rule.
pub struct PendingLookups(Vec<(usize, Lookup)>);

impl Gate {
    #[inline(always)]
    pub(crate) fn has_subjects_in(&self, slot: Slot) -> bool {
        self.0.subjects.slots().contains(slot)
    }

    /// Fills in the limits of `evaluation`, waiting for subjects if necessary.
    pub(crate) async fn resolve_limits<'a>(
        &self,
        active: &'a ActivePolicy,
        evaluation: &mut Evaluation<'a>,
        options: &Options,
    ) {
        if !self.try_resolve_limits(active, evaluation, options, &mut { options.clock }) {
            self.start_subject_lookups(evaluation).resolve_limits(self, evaluation, options).await;
        }
    }

    /// Fills in the limits of `evaluation` if every subject is cached, and returns whether it did. If it
    /// reads the time, it stores that in `clock`.
    #[inline(always)]
    pub(crate) fn try_resolve_limits<'a>(
        &self,
        active: &'a ActivePolicy,
        evaluation: &mut Evaluation<'a>,
        options: &Options,
        clock: &mut ClockMode,
    ) -> bool {
        let has_subjects = !self.0.subjects.slots().is_empty() && !evaluation.is_denied;
        for rule_index in 0..evaluation.rules.len() {
            let mut resolution = Resolution::default();
            if has_subjects {
                let view = evaluation.get_rule(rule_index);
                if self.include_cached_subjects(active, view, clock, &mut resolution).is_none() {
                    evaluation.limits.clear();
                    return false;
                }
            }
            self.push_limits(evaluation, rule_index, &resolution, options, clock);
        }
        true
    }

    #[inline(never)]
    fn include_cached_subjects<'a, 't>(
        &self,
        active: &'t ActivePolicy,
        view: RuleView<'_, 'a>,
        clock: &mut ClockMode,
        resolution: &mut Resolution<'a, 't>,
    ) -> Option<()> {
        visit_subjects(
            view,
            #[inline(always)]
            |key| {
                for provider in &self.0.subjects.0 {
                    if provider.state.slots().contains(key.slot) {
                        let subject = active.terms.get(provider, key, self.read_time(clock))?;
                        resolution.include(view.rule(), subject, Certainty::Current);
                    }
                }
                Some(())
            },
        )
    }

    /// Reads the time once for a whole decision.
    #[inline(always)]
    fn read_time(&self, clock: &mut ClockMode) -> Millis {
        let now = self.0.memory.read_precise_time(*clock);
        *clock = ClockMode::At(now);
        now
    }

    /// Starts every lookup, so that a batch has them all in flight before it waits for any.
    pub(crate) fn start_subject_lookups(&self, evaluation: &Evaluation<'_>) -> PendingLookups {
        let mut lookups = Vec::new();
        for (rule_index, view) in evaluation.iter_rules().enumerate() {
            self.look_up_subjects(view, |_, lookup| lookups.push((rule_index, lookup)));
        }
        PendingLookups(lookups)
    }

    fn look_up_subjects<'e>(
        &self,
        view: RuleView<'e, '_>,
        mut on_lookup: impl FnMut((&'e str, &'e str), Lookup),
    ) {
        visit_subjects(view, |SubjectKey { attribute, value, .. }| {
            let Ok(value) = str::from_utf8(value) else { return Some(()) };
            let sources = self.0.subjects.0.iter().map(|provider| &provider.source);
            for source in sources.filter(|source| source.has_attribute(attribute)) {
                on_lookup((attribute, value), source.clone().look_up(attribute, value));
            }
            Some(())
        });
    }

    /// Returns the subject whose plan or override applies to a rule, with its attribute and value.
    pub(crate) async fn find_deciding_subject<'e>(
        &self,
        view: RuleView<'e, '_>,
    ) -> Option<((&'e str, &'e str), Arc<Subject>)> {
        let mut lookups = Vec::new();
        self.look_up_subjects(view, |key, lookup| lookups.push((key, lookup)));
        for (key, lookup) in lookups {
            let Some(subject) = await_lookup(self, lookup, None).await.0 else { continue };
            if Terms::new(view.rule(), &subject, self.now()).is_some() {
                return Some((key, subject));
            }
        }
        None
    }

    #[inline(always)]
    fn push_limits<'a>(
        &self,
        evaluation: &mut Evaluation<'a>,
        rule_index: usize,
        resolution: &Resolution<'a, 'a>,
        options: &Options,
        clock: &mut ClockMode,
    ) {
        let matched = &mut evaluation.rules[rule_index];
        if let Some(tier) = resolution.tier
            && !std::ptr::eq(tier, matched.tier)
        {
            matched.tier = tier;
            matched.meters = &tier.meters;
        }
        let rule = matched.rule;
        let is_shared = self.has_shared_store() && rule.engine != Engine::Local;
        let scope = if rule.is_shadow() { Scope::Shadow } else { Scope::Enforced };
        let mut features = rule.features();
        features |= if is_shared { Features::SHARED } else { Features::LOCAL };
        matched.limits.start = evaluation.limits.len() as u32;
        for meter in resolution.override_meters.unwrap_or(matched.meters) {
            let entry = evaluation.limits.push_mut(LimitEntry {
                operation: Operation {
                    meter,
                    key: matched.key,
                    action: Action::Charge(matched.cost),
                },
                verdict: None,
                rule,
                rule_index: rule_index as u32,
                scope,
                is_shared,
                known_capacity: None,
            });
            let is_plain = meter.is_rate() && meter.quota.calendar().is_none() && !matched.is_peek;
            if !is_plain || resolution.certainty != Certainty::Current {
                let allocator = &mut evaluation.meter_allocator;
                features |=
                    self.adjust_limit(entry, matched, resolution, allocator, options, clock);
            }
        }
        matched.limits.end = evaluation.limits.len() as u32;
        evaluation.features |= features;
    }

    /// Handles everything but a plain charge to a rate limit, and returns the features that `entry` adds.
    #[inline(never)]
    fn adjust_limit<'a>(
        &self,
        entry: &mut LimitEntry<'a>,
        matched: &MatchedRule<'a>,
        resolution: &Resolution<'_, '_>,
        allocator: &mut Allocator<'a, Meter>,
        options: &Options,
        clock: &mut ClockMode,
    ) -> Features {
        entry.operation.action = get_charge_action(matched, entry.algorithm());
        let mut features = Features::NONE;
        match entry.algorithm() {
            Algorithm::Timer => {
                if entry.scope == Scope::Shadow {
                    entry.scope = Scope::Skipped;
                }
                return features;
            }
            Algorithm::Concurrent => {
                features |= Features::HOLD;
                if options.hold_mode == HoldMode::Disabled {
                    entry.scope = Scope::Skipped;
                }
            }
            _ => {}
        }
        let meter = &mut entry.operation.meter;
        if resolution.certainty != Certainty::Current {
            features |= Features::UNKNOWN_PLAN;
            entry.known_capacity = Some(meter.quota.capacity());
        }
        if resolution.certainty == Certainty::Unknown {
            *meter = widen_meter(matched.rule, meter);
        }
        if meter.quota.calendar().is_some() {
            let renews = resolution.renews.or_else(|| matched.renews());
            let now = self.read_time(clock);
            *meter =
                allocator.copy_value(meter.with_calendar_period(&matched.rule.zone, renews, now));
        }
        features
    }
}

/// Returns the subject, unless it has expired. It waits until `deadline` at most.
async fn await_lookup(
    gate: &Gate,
    lookup: Lookup,
    deadline: Option<Instant>,
) -> (Found, Certainty) {
    let (current, last_known) = match lookup {
        Lookup::Ready(found) => (Some(found), None),
        Lookup::Pending { result, last_known } => {
            (with_deadline(deadline, result).await.flatten(), last_known)
        }
        Lookup::Failed { last_known } => (None, last_known),
    };
    let (found, certainty) = match (current, last_known) {
        (Some(found), _) => (found, Certainty::Current),
        (None, Some(found)) => (found, Certainty::Stale),
        (None, None) => (None, Certainty::Unknown),
    };
    (found.filter(|subject| !subject.has_expired(gate.now())), certainty)
}

impl PendingLookups {
    /// Awaits the lookups, and fills in the limits of `evaluation`.
    pub async fn resolve_limits(
        self,
        gate: &Gate,
        evaluation: &mut Evaluation<'_>,
        options: &Options,
    ) {
        // Half of the caller's remaining time is left for the store.
        let deadline = options.deadline.map(|end| end - end.duration_since(Instant::now()) / 2);
        let mut results = Vec::with_capacity(self.0.len());
        for (rule_index, lookup) in self.0 {
            let (found, certainty) = await_lookup(gate, lookup, deadline).await;
            let rule = evaluation.rules[rule_index].rule;
            let terms = found.as_ref().and_then(|subject| Terms::new(rule, subject, gate.now()));
            results.push((rule_index, terms, found.and_then(|subject| subject.renews), certainty));
        }
        let mut results = results.iter().peekable();
        let mut clock = options.clock;
        for rule_index in 0..evaluation.rules.len() {
            let mut resolution = Resolution::default();
            while let Some((_, terms, renews, certainty)) =
                results.next_if(|result| result.0 == rule_index)
            {
                let subject = CompiledSubject { terms: terms.as_ref(), renews: *renews };
                resolution.include(evaluation.rules[rule_index].rule, subject, *certainty);
            }
            let Resolution { tier, override_meters, renews, certainty } = resolution;
            let allocator = &mut evaluation.meter_allocator;
            let override_meters = override_meters.map(|meters| allocator.copy_slice(meters));
            let resolution = Resolution { tier, override_meters, renews, certainty };
            gate.push_limits(evaluation, rule_index, &resolution, options, &mut clock);
        }
    }

    /// Like [`resolve_limits`](Self::resolve_limits), but treats a pending lookup as failed.
    pub fn resolve_limits_now(
        mut self,
        gate: &Gate,
        evaluation: &mut Evaluation<'_>,
        options: &Options,
    ) {
        for (_, lookup) in &mut self.0 {
            if let Lookup::Pending { last_known, .. } = lookup {
                *lookup = Lookup::Failed { last_known: last_known.take() };
            }
        }
        poll_once(self.resolve_limits(gate, evaluation, options)).expect("no lookup is pending");
    }
}
