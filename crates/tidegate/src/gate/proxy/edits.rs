//! A proxy's unconditional changes to counters: charges for finished work, and refunds.

use std::time::Duration;

use foldhash::HashMap;

use super::{ProxyCheck, create_options, evaluate_checks};
use crate::clock::Millis;
use crate::decision::Decision;
use crate::error::CheckError;
use crate::gate::charges::Operations;
use crate::gate::{Execution, Gate, Options};
use crate::policy::{Evaluation, EvaluationArena, MatchedRule, Rule};
use crate::runtime::{await_or_detach, with_deadline};
use crate::store::{Action, Operation};

/// These fail, with nothing changed, if a check lacks an attribute that a rule needs or has an invalid
/// one.
#[doc(hidden)]
impl Gate {
    /// Charges each check's cost to all its limits, as debt if it does not fit. It ignores bans and
    /// `deny`. A rule with `audit: all` logs the charge as allowed.
    ///
    /// It waits at most `timeout` for the store; the charge is still applied afterwards. A failure of the
    /// store is not an error.
    pub async fn charge_for_proxy(
        &self,
        checks: &[ProxyCheck<'_>],
        timeout: Option<Duration>,
    ) -> Result<(), CheckError> {
        let active = self.load_policy();
        let mut arena = EvaluationArena::default();
        let mut evaluation = Evaluation::new(&mut arena);
        evaluate_checks(&active.policy, checks, &mut evaluation)?;
        evaluation.is_denied = false;
        let options = create_options(timeout);
        self.resolve_limits(&active, &mut evaluation, &options).await;
        let commit_ack = self.0.extensions.audit_sink.as_ref().and_then(|sink| {
            let execution = Execution::new(self, &active, &mut evaluation, &options);
            sink.record_decision(&execution.to_observation(&Decision::unlimited()))
        });
        let to_action =
            |owed| Action::Adjust { charged: 0, owed, charged_at: self.now(), ticket: 0 };
        self.apply_late_charges(&evaluation, &options, |_| true, to_action).await;
        if let Some(commit_ack) = commit_ack {
            with_deadline(options.deadline, commit_ack).await;
        }
        Ok(())
    }

    /// Charges costs that [`check_for_proxy`](Self::check_for_proxy) has refused, as
    /// [`Action::Overdraw`] does. `is_selected` receives a check's index and a rule that applies to it,
    /// and returns whether to charge that rule.
    ///
    /// It waits as [`charge_for_proxy`](Self::charge_for_proxy) does, and logs nothing.
    pub async fn overdraw_for_proxy(
        &self,
        checks: &[ProxyCheck<'_>],
        is_selected: impl Fn(usize, &Rule) -> bool,
        timeout: Option<Duration>,
    ) -> Result<(), CheckError> {
        let active = self.load_policy();
        let mut arena = EvaluationArena::default();
        let mut evaluation = Evaluation::new(&mut arena);
        evaluate_checks(&active.policy, checks, &mut evaluation)?;
        let options = create_options(timeout);
        self.resolve_limits(&active, &mut evaluation, &options).await;
        let is_selected =
            |matched: &MatchedRule<'_>| is_selected(matched.check_index as usize, matched.rule);
        self.apply_late_charges(&evaluation, &options, is_selected, Action::Overdraw).await;
        Ok(())
    }

    /// Subtracts each check's cost from its limits' current usage, down to zero. It also fails if the
    /// store does.
    pub async fn refund_for_proxy(&self, checks: &[ProxyCheck<'_>]) -> Result<(), CheckError> {
        let active = self.load_policy();
        let mut arena = EvaluationArena::default();
        let mut evaluation = Evaluation::new(&mut arena);
        evaluate_checks(&active.policy, checks, &mut evaluation)?;
        self.resolve_limits(&active, &mut evaluation, &create_options(None)).await;
        for is_shared in [false, true] {
            let to_action = |cost| Action::refund(cost, Millis::LATEST);
            // It is never deferred: after an outage, a refund of the latest usage would create quota.
            let reply =
                self.apply(is_shared, &build_edits(&evaluation, is_shared, |_| true, to_action));
            await_or_detach(None, reply).await.transpose().map_err(CheckError::from_store)?;
        }
        Ok(())
    }

    /// Applies `to_action(cost)` to each rate limit of the selected rules, and waits for the store until
    /// the deadline of `options`.
    async fn apply_late_charges(
        &self,
        evaluation: &Evaluation<'_>,
        options: &Options,
        is_selected: impl Fn(&MatchedRule<'_>) -> bool,
        to_action: impl Fn(u64) -> Action,
    ) {
        for is_shared in [false, true] {
            let edits = build_edits(evaluation, is_shared, &is_selected, &to_action);
            await_or_detach(options.deadline, self.apply_or_defer(is_shared, &edits)).await;
        }
    }
}

/// Builds one edit for each counter, from the sum of its costs: a transaction may edit a counter
/// only once.
fn build_edits<'e>(
    evaluation: &'e Evaluation<'_>,
    is_shared: bool,
    is_selected: impl Fn(&MatchedRule<'_>) -> bool,
    to_action: impl Fn(u64) -> Action,
) -> Operations<'e> {
    let mut costs = HashMap::default();
    for entry in evaluation.select_limits(|entry| entry.is_shared == is_shared) {
        let Operation { meter, key, .. } = entry.operation;
        let matched = &evaluation.rules[entry.rule_index as usize];
        if meter.is_rate() && matched.cost > 0 && is_selected(matched) {
            let (_, cost) = costs.entry((meter.id, key)).or_insert((meter, 0u64));
            *cost = cost.saturating_add(matched.cost);
        }
    }
    let edits = costs.into_iter();
    edits
        .map(|((_, key), (meter, cost))| Operation { meter, key, action: to_action(cost) })
        .collect()
}
