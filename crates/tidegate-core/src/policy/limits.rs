//! The limits of one decision, and how their verdicts are combined.

use tidegate_limit::{Algorithm, Quota};

use super::{Evaluation, Features, Rule, RuleView};
use crate::base::decision::{Decision, LimitOutcome};
use crate::base::verdict::{Fit, Verdict, all_fit};
use crate::store::{Operation, TransactionItem};

/// The effect of a limit on the decision.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scope {
    Enforced,
    /// It is evaluated and reported, but refuses nothing.
    Shadow,
    /// It is not evaluated: it is a shadow rule's ban, or a `concurrent` limit that nobody could release.
    Skipped,
}

/// One limit of a matched rule, or the timer of its ban.
pub struct LimitEntry<'a> {
    /// What charges the limit.
    pub operation: Operation<'a>,
    /// `None` unless a store has evaluated the limit.
    pub verdict: Option<Verdict>,
    pub rule: &'a Rule,
    /// An index into [`Evaluation::rules`].
    pub rule_index: u32,
    pub scope: Scope,
    /// Whether the counter is in the shared store.
    pub is_shared: bool,
    /// If the subject could not be looked up, the capacity that the key is sure to have. The meter may
    /// then have the largest capacity of any plan.
    pub known_capacity: Option<u64>,
}

impl<'a> LimitEntry<'a> {
    #[inline(always)]
    pub fn quota(&self) -> &'a Quota {
        &self.operation.meter.quota
    }

    #[inline(always)]
    pub fn algorithm(&self) -> Algorithm {
        self.quota().algorithm()
    }

    /// Returns the verdict, if this is the timer of a running ban.
    pub fn running_ban(&self) -> Option<&Verdict> {
        let verdict = self.verdict.as_ref()?;
        (self.algorithm() == Algorithm::Timer && verdict.fit != Fit::Now).then_some(verdict)
    }
}

impl TransactionItem for LimitEntry<'_> {
    #[inline(always)]
    fn operation(&self) -> &Operation<'_> {
        &self.operation
    }

    #[inline(always)]
    fn set_verdict(&mut self, verdict: Verdict) {
        self.verdict = Some(verdict);
    }
}

impl RuleView<'_, '_> {
    /// Returns whether a store has evaluated any of the rule's limits.
    #[inline(always)]
    pub fn is_evaluated(&self) -> bool {
        if self.evaluation.is_fully_charged {
            return !self.matched.limits.is_empty();
        }
        self.limits().iter().any(|entry| entry.verdict.is_some())
    }

    /// Returns whether every limit that was evaluated had capacity for the cost.
    #[inline(always)]
    pub fn has_capacity(&self) -> bool {
        self.evaluation.is_fully_charged
            || all_fit(self.limits().iter().flat_map(|entry| &entry.verdict))
    }

    /// Returns whether the rule's counters are in the shared store.
    pub fn is_shared(&self) -> bool {
        self.limits().iter().any(|entry| entry.is_shared)
    }
}

impl<'a> Evaluation<'a> {
    /// Returns the limits that are not skipped and for which `is_selected` is true.
    #[inline(always)]
    pub fn select_limits(
        &self,
        is_selected: impl Fn(&LimitEntry<'_>) -> bool,
    ) -> impl Iterator<Item = &LimitEntry<'a>> {
        self.limits.iter().filter(move |entry| is_selected(entry) && entry.scope != Scope::Skipped)
    }

    /// Assigns `verdicts`, in order, to the limits that [`select_limits`](Self::select_limits) returns.
    #[inline(always)]
    pub fn set_verdicts(
        &mut self,
        is_selected: impl Fn(&LimitEntry<'_>) -> bool,
        verdicts: &[Verdict],
    ) {
        let mut verdicts = verdicts.iter();
        for entry in &mut self.limits {
            if is_selected(entry) && entry.scope != Scope::Skipped {
                entry.verdict = verdicts.next().copied();
            }
        }
    }

    /// Returns whether the rule of `entry` was charged, given that the request was admitted. A shadow rule
    /// may have had no capacity, or no reply from the store.
    pub fn was_charged(&self, entry: &LimitEntry<'_>) -> bool {
        let view = self.get_rule(entry.rule_index as usize);
        view.is_evaluated() && view.has_capacity()
    }

    /// Combines the verdicts into a decision.
    #[inline(always)]
    pub fn to_decision(&self) -> Decision {
        if self.has_detail || self.features.intersects(Features::SHADOW | Features::BAN) {
            return self.to_detailed_decision();
        }
        combine_verdicts(self.limits.iter())
    }

    #[inline(never)]
    fn to_detailed_decision(&self) -> Decision {
        let is_limit = |entry: &&LimitEntry<'_>| entry.algorithm() != Algorithm::Timer;
        let limits = || self.limits.iter().filter(is_limit);
        let mut decision = combine_verdicts(limits().filter(|entry| entry.scope != Scope::Shadow));
        for entry in limits().filter(|_| self.has_detail) {
            let Some(verdict) = &entry.verdict else { continue };
            decision.details_mut().limits.push(LimitOutcome {
                quota: *entry.quota(),
                check: self.rules[entry.rule_index as usize].check_index as usize,
                is_shadow: entry.rule.is_shadow(),
                decision: Decision::from_verdict(Some(entry.rule.name), entry.quota(), verdict),
            });
        }
        let mut longest_ban = None::<Decision>;
        for view in self.iter_rules().filter(|view| !view.has_capacity()) {
            let name = view.rule().name;
            if view.rule().is_shadow() {
                decision.details_mut().shadow_rules.push(name);
            } else if let [first, .., last] = view.limits()
                && let Some(timer) = last.running_ban()
            {
                let refusal = Verdict { remaining: 0, reset_ms: timer.wait_ms, ..*timer };
                let ban = longest_ban.get_or_insert_with(Decision::unlimited);
                ban.include(Some(name), first.quota(), &refusal);
            }
        }
        if let Some(ban) = longest_ban {
            decision.include_ban(&ban);
        }
        decision
    }
}

#[inline(always)]
fn combine_verdicts<'e>(entries: impl Iterator<Item = &'e LimitEntry<'e>>) -> Decision {
    Decision::from_verdicts(
        entries.filter_map(|entry| {
            Some((Some(entry.rule.name), entry.quota(), entry.verdict.as_ref()?))
        }),
    )
}
