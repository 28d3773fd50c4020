//! Decisions for a proxy, which sends several checks at once and never reports how a request ended.

mod edits;

use std::time::{Duration, Instant};

use tidegate_limit::Quota;

use super::charges::get_charge_action;

use super::{Execution, Gate, HoldMode, Options};
use crate::check::Check;
use crate::decision::Decision;
use crate::error::CheckError;
use crate::policy::{Evaluation, EvaluationArena, LimitEntry, Policy, Rule};
use crate::runtime::with_deadline;
use crate::store::Meter;

/// One part of a proxy's request.
#[derive(Clone, Copy)]
pub enum ProxyCheck<'a> {
    /// A check against the gate's policy.
    Check(&'a Check<'a>),
    /// A charge under a rule from outside the policy. The rule's `match` is not tested.
    Charge {
        /// The rule. Its `by` only names the key in the audit log.
        rule: &'a Rule,
        /// Replaces the rule's limit.
        quota: Option<Quota>,
        /// The counter's key.
        key: &'a str,
        /// The units to charge.
        cost: u64,
    },
}

/// The options of [`Gate::check_for_proxy`].
#[derive(Clone, Copy, Debug, Default)]
#[must_use]
pub struct ProxyOptions {
    timeout: Option<Duration>,
    is_dry_run: bool,
    enforces_zero_limits: bool,
}

impl ProxyOptions {
    /// Treats a store or database that takes longer than `timeout` as unavailable.
    pub fn timeout(self, timeout: Option<Duration>) -> Self {
        Self { timeout, ..self }
    }

    /// With `true`, tests whether each cost fits and charges nothing. As with a cost of 0, a refusal is
    /// not logged and does not count towards a ban.
    pub fn dry_run(self, is_dry_run: bool) -> Self {
        Self { is_dry_run, ..self }
    }

    /// With `true`, a limit of 0 refuses a cost of 0 too.
    pub fn enforce_zero_limits(self, enforces_zero_limits: bool) -> Self {
        Self { enforces_zero_limits, ..self }
    }
}

#[doc(hidden)]
impl Gate {
    /// Makes one decision of `checks`, and charges either all of them or none. Each of its
    /// [`limits`](Decision::limits) has the index of its check.
    pub async fn check_for_proxy(
        &self,
        checks: &[ProxyCheck<'_>],
        proxy_options: ProxyOptions,
    ) -> Result<Decision, CheckError> {
        let active = self.load_policy();
        let mut arena = EvaluationArena::default();
        let mut evaluation = Evaluation::new(&mut arena);
        evaluate_checks(&active.policy, checks, &mut evaluation)?;
        if proxy_options.is_dry_run {
            evaluation.rules.iter_mut().for_each(|matched| matched.is_peek = true);
        }
        let options = create_options(proxy_options.timeout);
        let mut execution = Execution::new(self, &active, &mut evaluation, &options);
        if !execution.try_resolve_limits() {
            Box::pin(execution.resolve_limits()).await;
        }
        if proxy_options.enforces_zero_limits {
            enforce_zero_limits(execution.evaluation);
        }
        Ok(match execution.try_complete() {
            Some(decision) => decision,
            None => execution.resume().await,
        })
    }

    /// Returns what the limits and bans of `checks` would decide, or `None` if the store fails or takes
    /// longer than `timeout`. A limit of 0 refuses a cost of 0.
    ///
    /// Unlike a [dry run](ProxyOptions::dry_run) it is not a decision: it ignores `deny` and
    /// `on_failure`, and observers are not notified.
    pub async fn preview_for_proxy(
        &self,
        checks: &[ProxyCheck<'_>],
        timeout: Option<Duration>,
    ) -> Result<Option<Decision>, CheckError> {
        let active = self.load_policy();
        let mut arena = EvaluationArena::default();
        let mut evaluation = Evaluation::new(&mut arena);
        evaluate_checks(&active.policy, checks, &mut evaluation)?;
        let options = create_options(timeout);
        self.resolve_limits(&active, &mut evaluation, &options).await;
        enforce_zero_limits(&mut evaluation);
        let result = with_deadline(options.deadline, self.dry_run(&mut evaluation)).await;
        Ok(matches!(result, Some(Ok(()))).then(|| evaluation.to_decision()))
    }
}

#[inline]
fn create_options(timeout: Option<Duration>) -> Options {
    let deadline = timeout.and_then(|timeout| Instant::now().checked_add(timeout));
    Options { hold_mode: HoldMode::Disabled, deadline, ..Options::DEFAULT }
}

/// Raises a cost of 0 to 1 under each rule that has a limit of 0, which then refuses. The limits of
/// `evaluation` must be resolved.
fn enforce_zero_limits(evaluation: &mut Evaluation<'_>) {
    let is_dry_run = evaluation.rules.iter().all(|matched| matched.is_peek);
    let is_zero =
        |entry: &LimitEntry<'_>| entry.operation.meter.is_rate() && entry.quota().capacity() == 0;
    for matched in evaluation.rules.iter_mut().filter(|matched| matched.cost == 0) {
        let limits = matched.limits.start as usize..matched.limits.end as usize;
        let entries = &mut evaluation.limits[limits];
        if entries.iter().any(is_zero) {
            matched.cost = 1;
            // Only a charge that does not fit stops the other charges of its transaction.
            matched.is_peek = is_dry_run;
            for entry in entries {
                entry.operation.action = get_charge_action(matched, entry.algorithm());
            }
        }
    }
}

fn evaluate_checks<'a>(
    policy: &'a Policy,
    checks: &[ProxyCheck<'a>],
    evaluation: &mut Evaluation<'a>,
) -> Result<(), CheckError> {
    evaluation.has_detail = true;
    for (index, check) in checks.iter().enumerate() {
        match *check {
            ProxyCheck::Check(check) => policy.evaluate(check, index, evaluation)?,
            ProxyCheck::Charge { rule, key, cost, quota } if policy.is_enabled() => {
                let meter = quota.map(|quota| Meter::new(rule.name(), quota));
                let meters = meter.map(|meter| evaluation.meter_allocator.copy_slice(&[meter]));
                let matched = evaluation.push_rule(rule, key.as_bytes(), cost);
                matched.check_index = index as u32;
                matched.meters = meters.unwrap_or(matched.meters);
            }
            ProxyCheck::Charge { .. } => {}
        }
    }
    Ok(())
}
