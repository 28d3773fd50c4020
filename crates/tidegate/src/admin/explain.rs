//! Explains the decision on a check.

use std::time::Duration;

use super::item::Kind;
use super::{Admin, AdminError, Entry, run_blocking};
use crate::check::Check;
use crate::clock::Millis;
use crate::decision::{Decision, LimitOutcome, Reason};
use crate::gate::{ActivePolicy, Options};
use crate::policy::{
    Evaluation, EvaluationArena, Features, Policy, Rule, RuleView, ShortCircuit, SkippedRule,
};
use tidegate_limit::Algorithm;

const MAX_NAMED_RULES: usize = 5;

/// The decision that a check would get now, and its causes.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Explanation {
    /// The decision. Its remaining quota is the current one, as nothing is charged.
    pub decision: Decision,
    /// The decision and its cause, in one sentence.
    pub summary: String,
    /// The `deny` entry that refuses the check.
    pub denied_by: Option<Entry>,
    /// The `exempt` entry that allows the check without counting it.
    pub exempt_by: Option<Entry>,
    /// The rules that apply.
    pub rules: Vec<RuleReport>,
    /// The rules that were considered and do not apply.
    pub skipped: Vec<Skipped>,
}

/// One rule's part in a decision.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct RuleReport {
    /// The rule's name.
    pub name: String,
    /// Why the rule applies.
    pub why: String,
    /// The key that it counts, with a digest instead of each secret.
    pub client: String,
    /// Whether it would also apply if the check named no rule and had further attributes, such as a
    /// path.
    pub always_applies: bool,
    /// Whether it is a shadow rule, which only reports.
    pub is_shadow: bool,
    /// The cost that it would charge. If its cost attribute is absent, this is the check's cost.
    pub cost: u64,
    /// The client's plan.
    pub plan: Option<Assigned>,
    /// The client's override, which replaces the limits of its plan.
    pub overridden: Option<Assigned>,
    /// Each limit, with its remaining quota.
    pub limits: Vec<LimitOutcome>,
    /// How much longer the client is banned.
    pub banned_for: Option<Duration>,
    /// What forward-auth and Envoy do differently, as they never learn how a request ended.
    pub behind_proxy: Option<String>,
}

/// A plan or an override, and its source.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Assigned {
    /// The plan's name, or the limits.
    pub value: String,
    /// The subject or the attribute that assigns it.
    pub from: String,
    /// When it expires.
    pub expires: Option<Millis>,
    /// False for a plan that the rule does not list, so that its base limit applies.
    pub is_listed: bool,
}

/// A rule that does not apply.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Skipped {
    /// The rule's name.
    pub name: String,
    /// Why the rule does not apply.
    pub why: String,
}

impl Admin {
    /// Returns the decision that `check` would get, and why. It charges, logs and counts nothing.
    ///
    /// # Errors
    ///
    /// Fails if `check` is invalid, or if the store is unavailable.
    pub async fn explain(&self, check: &Check<'_>) -> Result<Explanation, AdminError> {
        let gate = &self.gate;
        let overlay = self.fetch_overlay().await;
        let check = &self.resolve_check(check).await?;
        let active = ActivePolicy::new(overlay.policy.clone());
        let policy = &*active.policy;
        let mut arena = EvaluationArena::default();
        let mut evaluation = Evaluation::new(&mut arena);
        evaluation.assumes_cost = true;
        evaluation.has_detail = true;
        policy.evaluate(check, 0, &mut evaluation)?;
        gate.resolve_limits(&active, &mut evaluation, &Options::DEFAULT).await;
        gate.dry_run(&mut evaluation).await?;
        let mut decision = evaluation.to_decision();

        let mut rules = Vec::new();
        for view in Vec::from_iter(evaluation.iter_rules()) {
            let rule = view.rule();
            gate.database().inspect(|database| database.queue_secrets(policy, view, || gate.now()));
            let is_own = |limit: &&LimitOutcome| limit.decision.rule() == Some(rule.name());
            let (plan, overridden) =
                self.find_assignments(policy, check, view, evaluation.is_denied).await;
            let ban = view.limits().last().and_then(|entry| entry.running_ban());
            rules.push(RuleReport {
                name: rule.name().into(),
                why: rule.explain_match(check),
                client: view.format_key(policy),
                always_applies: policy.always_applies(rule, check),
                is_shadow: rule.is_shadow(),
                cost: view.matched.cost,
                plan,
                overridden,
                limits: decision.limits().iter().filter(is_own).cloned().collect(),
                banned_for: ban.map(|timer| Duration::from_millis(timer.wait_ms)),
                behind_proxy: describe_proxy_differences(view),
            });
        }
        if evaluation.is_denied {
            decision = Decision::refused(Reason::Denied, 0);
        } else if evaluation.features.intersects(Features::UNKNOWN_PLAN) {
            decision.mark_degraded();
        }

        let short_circuit = policy.find_short_circuit(check)?;
        let skipped = match short_circuit {
            None => policy.list_skipped_rules(check, &evaluation)?,
            Some(_) => Vec::new(),
        };
        let mut caveat = describe_missing_attributes(check, &skipped)
            .filter(|_| decision.is_allowed())
            .unwrap_or_default();
        if evaluation.features.intersects(Features::UNKNOWN_PLAN) {
            caveat += " The lookup of the client's plan failed, so the limits shown may be those of a \
                       larger plan, and a real check may be `unavailable`.";
        }
        let to_skipped =
            |SkippedRule { rule, reason, .. }| Skipped { name: rule.name().into(), why: reason };
        let skipped = skipped.into_iter().map(to_skipped).collect();
        let find_entry = |kind, position| {
            run_blocking(move || {
                let item = overlay.list_active_items(kind).find(|item| item.position == position);
                Ok(item.map(|item| overlay.to_entry(item)))
            })
        };
        let (denied_by, exempt_by) = match short_circuit {
            Some(ShortCircuit::Denied(position)) => (find_entry(Kind::Deny, position).await?, None),
            Some(ShortCircuit::Exempt(position)) => {
                (None, find_entry(Kind::Exempt, position).await?)
            }
            _ => (None, None),
        };
        let summary = String::new();
        let explanation = Explanation { decision, summary, denied_by, exempt_by, rules, skipped };
        Ok(Explanation { summary: explanation.summarize(short_circuit) + &caveat, ..explanation })
    }

    /// Returns the plan and the override that apply to `view`.
    async fn find_assignments(
        &self,
        policy: &Policy,
        check: &Check<'_>,
        view: RuleView<'_, '_>,
        is_denied: bool,
    ) -> (Option<Assigned>, Option<Assigned>) {
        let rule = view.rule();
        let is_listed = view.matched.tier.plan.is_some();
        let plan_from_list = check.get_list("plan").and(view.matched.tier.plan.as_deref());
        let requested_plan =
            check.get("plan").filter(|plan| !plan.trim().is_empty()).or(plan_from_list).map(
                |plan| Assigned {
                    value: policy.show("plan", plan.as_bytes()).into(),
                    from: "the attribute `plan`".into(),
                    expires: None,
                    is_listed,
                },
            );
        let found = self.gate.find_deciding_subject(view).await;
        let Some(((attribute, value), subject)) = found.filter(|_| !is_denied) else {
            return (requested_plan, None);
        };
        let from = format!("{attribute} `{}`", policy.show(attribute, value.as_bytes()));
        let active_override = subject.get_override(rule.name(), self.gate.now());
        let overridden = active_override
            .filter(|limits| rule.compile_override(limits).is_ok())
            .map(|limits| Assigned {
                value: limits.join(", "),
                from: from.clone(),
                expires: subject
                    .expires
                    .iter()
                    .chain(subject.overrides_expire.get(rule.name()))
                    .copied()
                    .min(),
                is_listed: true,
            });
        let to_assigned = |value| Assigned { value, from, expires: subject.expires, is_listed };
        (subject.plan.clone().map(to_assigned).or(requested_plan), overridden)
    }
}

/// Returns a sentence about the rules that count this client, and were skipped for a missing
/// attribute.
fn describe_missing_attributes(
    check: &Check<'_>,
    skipped_rules: &[SkippedRule<'_>],
) -> Option<String> {
    let is_given = |name: &str| check.get(name).is_some_and(|value| !value.trim().is_empty());
    let counts_by_address = |rule: &Rule| rule.falls_back_to_ip() && is_given("ip");
    let counts_client = |rule: &Rule| {
        !rule.is_shadow() && (rule.counts_by().any(is_given) || counts_by_address(rule))
    };
    let relevant = skipped_rules.iter().filter(|skipped| counts_client(skipped.rule));
    let incomplete = Vec::from_iter(
        relevant.filter_map(|skipped| Some((skipped.rule, skipped.missing_attribute.as_deref()?))),
    );
    let &(first, attribute) = incomplete.first()?;
    let names =
        incomplete.iter().take(MAX_NAMED_RULES).map(|(rule, _)| format!("`{}`", rule.name()));
    let names = Vec::from_iter(names).join(", ");
    let rules = match incomplete.len() {
        1 => format!("rule {names} was"),
        ..=MAX_NAMED_RULES => format!("rules {names} were"),
        count => {
            format!("rules {names} and {} more were", count - MAX_NAMED_RULES)
        }
    };
    // Naming a rule bypasses its `match`, but does not supply its key.
    let hint = (first.counts_by().all(is_given) || counts_by_address(first)).then(|| first.name());
    let hint = hint.map_or(String::new(), |name| format!(", or name the rule (`-r {name}`)"));
    Some(format!(
        " But {rules} skipped because an attribute is missing: pass it (`-a {attribute}=…`){hint}."
    ))
}

fn describe_proxy_differences(view: RuleView<'_, '_>) -> Option<String> {
    let has_slots = view.limits().iter().any(|entry| entry.algorithm() == Algorithm::Concurrent);
    let differences = [
        has_slots.then_some("skip its `concurrent` limit"),
        (!view.rule().charge_on.is_empty())
            .then_some("charge every attempt, whatever its `charge_on`"),
        (!view.rule().charge_on.is_empty() && view.rule().ban.is_some()).then_some("start no ban"),
    ];
    let differences = Vec::from_iter(differences.into_iter().flatten());
    (!differences.is_empty())
        .then(|| format!("forward-auth and Envoy {}", differences.join(", and ")))
}

impl Explanation {
    fn summarize(&self, short_circuit: Option<ShortCircuit>) -> String {
        let entry =
            self.denied_by.iter().chain(&self.exempt_by).next().map_or("", |entry| &entry.text);
        let rule = self.rules.iter().find(|rule| self.decision.rule() == Some(&rule.name));
        let rule = match (short_circuit, rule) {
            (Some(ShortCircuit::Disabled), _) => return "Allowed: `enabled` is false.".into(),
            (Some(ShortCircuit::Preflight), _) => {
                return "Allowed: a CORS preflight is exempt.".into();
            }
            (Some(ShortCircuit::Exempt(_)), _) => {
                return format!("Allowed by the `exempt` entry {entry}.");
            }
            (Some(ShortCircuit::Denied(_)), _) => {
                return format!("Refused by the `deny` entry {entry}.");
            }
            (None, None) => return "Allowed: no limit applies.".into(),
            (None, Some(rule)) => rule,
        };
        let RuleReport { name, client, cost, .. } = rule;
        let decision = &self.decision;
        let is_described = |limit: &&LimitOutcome| {
            (limit.decision.limit(), limit.decision.reset_after())
                == (decision.limit(), decision.reset_after())
        };
        let limit = rule.limits.iter().find(is_described);
        let remaining = limit.map_or(0, |limit| limit.decision.remaining());
        let limit = limit.map_or(String::new(), |limit| limit.quota.to_string());
        let source = match (&rule.overridden, &rule.plan) {
            (Some(active_override), _) => format!(", an override of {}", active_override.from),
            (_, Some(plan)) if plan.is_listed => format!(" on the plan `{}`", plan.value),
            _ => String::new(),
        };
        let seconds = decision.retry_after().map_or(0, |wait| wait.as_millis().div_ceil(1_000));
        let wait = jiff::SignedDuration::from_secs(seconds as i64);
        let usage = format!("`{client}` has {remaining} left of {limit}{source}");
        match decision.reason() {
            None => format!("Allowed: under rule `{name}`, {usage}."),
            Some(Reason::Banned) => {
                let name = self
                    .rules
                    .iter()
                    .find(|report| report.banned_for.is_some())
                    .map_or(name, |report| &report.name);
                format!("Refused by rule `{name}`, which has banned the client; retry in {wait:#}.")
            }
            Some(Reason::Limit) => {
                format!("Refused by rule `{name}`: {usage}; retry in {wait:#}.")
            }
            Some(_) => {
                format!(
                    "Refused by rule `{name}`: a cost of {cost} exceeds the capacity of {limit}{source}."
                )
            }
        }
    }
}
