//! Observing decisions, for metrics and reports.

use std::fmt;
use std::time::Duration;

use tidegate_limit::{Algorithm, Quota};

use super::Gate;
use super::latency::LatencySample;
use crate::clock::Millis;
use crate::decision::Decision;
use crate::policy::{Evaluation, Policy, Rule, RuleView};
use crate::store::Verdict;

/// Is notified of every decision, on the caller's thread and before the caller. It must not block.
pub trait Observer: Send + Sync + 'static {
    /// Records one decision.
    fn observe(&self, observation: &Observation<'_>);
}

/// A decision, with the outcome of each rule.
pub struct Observation<'a> {
    pub(super) gate: &'a Gate,
    pub(crate) policy: &'a Policy,
    pub(crate) evaluation: &'a Evaluation<'a>,
    pub(super) decision: &'a Decision,
    pub(super) latency_sample: Option<&'a LatencySample>,
}

impl Observation<'_> {
    /// Returns the decision that the caller receives.
    #[inline]
    pub fn decision(&self) -> &Decision {
        self.decision
    }

    /// Reads this node's clock.
    pub fn now(&self) -> Millis {
        self.gate.now()
    }

    /// Returns the outcome of each rule whose limits were evaluated.
    #[inline]
    pub fn rules(&self) -> impl Iterator<Item = RuleOutcome<'_>> {
        let evaluated = self.evaluation.iter_rules().filter(RuleView::is_evaluated);
        evaluated.map(|view| RuleOutcome { policy: self.policy, view })
    }

    /// If the decision is timed, returns how long it has taken and how many decisions it represents.
    #[inline]
    pub(crate) fn measure_latency(&self) -> Option<(Duration, u32)> {
        self.latency_sample.map(|sample| (sample.started_at.elapsed(), sample.weight))
    }
}

impl fmt::Debug for Observation<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Observation").field("decision", self.decision).finish_non_exhaustive()
    }
}

/// One rule's outcome in a decision.
pub struct RuleOutcome<'a> {
    policy: &'a Policy,
    view: RuleView<'a, 'a>,
}

impl RuleOutcome<'_> {
    /// Returns the rule's name.
    #[inline]
    pub fn name(&self) -> &'static str {
        self.view.rule().name()
    }

    /// Returns a small number that identifies the rule's name in this process, for use as an array index.
    #[inline]
    pub fn number(&self) -> usize {
        self.view.rule().name.index()
    }

    /// Returns whether the rule only reports.
    #[inline]
    pub fn is_shadow(&self) -> bool {
        self.view.rule().is_shadow()
    }

    /// Returns whether the rule had capacity for the request, regardless of the other rules.
    #[inline]
    pub fn had_room(&self) -> bool {
        self.view.has_capacity()
    }

    /// Returns the rule.
    #[inline]
    pub fn rule(&self) -> &Rule {
        self.view.rule()
    }

    /// Returns the request's plan, if the rule lists it.
    #[inline]
    pub fn plan(&self) -> Option<&str> {
        self.view.matched.tier.plan.as_deref()
    }

    /// Returns the rule's cost. It was charged if the rule had capacity and the request was allowed.
    #[inline]
    pub fn cost(&self) -> u64 {
        self.view.matched.cost
    }

    /// Returns each limit that applied to the key, with its verdict.
    pub fn limits(&self) -> impl Iterator<Item = (&Quota, &Verdict)> {
        let entries =
            self.view.limits().iter().filter(|entry| entry.algorithm() != Algorithm::Timer);
        entries.filter_map(|entry| Some((entry.quota(), entry.verdict.as_ref()?)))
    }

    /// Formats the key that the rule counted, with a digest instead of each secret.
    pub fn subject(&self) -> String {
        self.view.format_key(self.policy)
    }
}

impl fmt::Debug for RuleOutcome<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RuleOutcome")
            .field("name", &self.name())
            .field("had_room", &self.had_room())
            .finish_non_exhaustive()
    }
}
