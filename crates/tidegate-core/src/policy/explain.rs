//! Describes why rules did or did not apply to a check. The text names attributes but no patterns,
//! which may be secrets.

use super::indexed_list::IndexedList;
use super::normalized_check::NormalizedCheck;
use super::{Evaluation, Match, Missing, Policy, Position, Rule};
use crate::base::arena::Arena;
use crate::base::check::Check;
use crate::base::error::CheckError;

/// What decides a check before any rule is evaluated.
#[derive(Clone, Copy, Debug)]
pub enum ShortCircuit {
    Disabled,
    /// The `deny` entry at this position.
    Denied(Position),
    /// The `exempt` entry at this position.
    Exempt(Position),
    Preflight,
}

/// A rule that was considered for a check, and does not apply.
#[derive(Debug)]
pub struct SkippedRule<'p> {
    pub rule: &'p Rule,
    pub reason: String,
    /// The attribute whose absence is the reason, if it is.
    pub missing_attribute: Option<String>,
}

fn find_first(list: &IndexedList<Match>, matches: impl Fn(&Match) -> bool) -> Option<Position> {
    list.iter().filter(|(_, entry)| matches(entry)).map(|(position, _)| position).min()
}

#[doc(hidden)]
impl Policy {
    pub fn find_short_circuit(
        &self,
        check: &Check<'_>,
    ) -> Result<Option<ShortCircuit>, CheckError> {
        if !self.is_enabled() {
            return Ok(Some(ShortCircuit::Disabled));
        }
        let check = &self.normalize_check(check)?;
        if let Some(position) = find_first(&self.deny, |entry| entry.matches_leniently(check)) {
            return Ok(Some(ShortCircuit::Denied(position)));
        }
        Ok(match find_first(&self.exempt, |entry| entry.matches_strictly(check, None)) {
            Some(position) => Some(ShortCircuit::Exempt(position)),
            None => check.is_preflight().then_some(ShortCircuit::Preflight),
        })
    }

    /// Returns each rule that was considered for `check` and is not in `evaluation`.
    pub fn list_skipped_rules(
        &self,
        check: &Check<'_>,
        evaluation: &Evaluation<'_>,
    ) -> Result<Vec<SkippedRule<'_>>, CheckError> {
        let normalized = &self.normalize_check(check)?;
        let is_skipped = |rule: &&Rule| {
            (!check.names_rules() || check.iter_named_rules().any(|name| name == rule.name()))
                && evaluation.rules.iter().all(|matched| matched.rule.name != rule.name)
        };
        let explain_rule = |rule| {
            let (reason, missing_attribute) = self.explain_skip(rule, normalized, evaluation);
            SkippedRule { rule, reason, missing_attribute }
        };
        Ok(self.rules().iter().filter(is_skipped).map(explain_rule).collect())
    }

    /// Returns whether `rule`, which applies to `check`, would also apply if the check named no rule and
    /// had any further attributes.
    pub fn always_applies(&self, rule: &Rule, check: &Check<'_>) -> bool {
        let Ok(check) = &self.normalize_check(check) else { return false };
        let is_decided = |entry: &Match| entry.attributes().all(|name| check.has_attribute(name));
        let mut earlier_rules = self.rules().iter().take_while(|other| other.name != rule.name);
        let has_earlier_group_member = rule.group.is_some()
            && earlier_rules.any(|other| other.group == rule.group && !other.is_shadow());
        !rule.is_by_name
            && rule.matching.matches_leniently(check)
            && rule.except.iter().all(is_decided)
            && !has_earlier_group_member
    }

    /// Returns why `rule` was skipped, and the missing attribute if that is the reason.
    fn explain_skip(
        &self,
        rule: &Rule,
        check: &NormalizedCheck<'_>,
        evaluation: &Evaluation<'_>,
    ) -> (String, Option<String>) {
        let is_named = check.original.names_rules();
        if !is_named && rule.is_by_name {
            return ("it applies only to checks that name it".into(), None);
        }
        if !is_named && let Some(attribute) = rule.matching.find_failed_attribute(check) {
            if !check.has_attribute(attribute) && !attribute.starts_with("param.") {
                let reason = format!("its `match` needs `{attribute}`, which the check lacks");
                return (reason, Some(attribute.into()));
            }
            return (format!("`{attribute}` does not satisfy its `match`"), None);
        }
        let [normal, raw] = rule.matching.match_each_form(check);
        let template = normal.or(raw).flatten();
        if rule.except.iter().any(|exception| exception.matches_strictly(check, template)) {
            return ("its `except` excludes the request".into(), None);
        }
        if let Err(attribute) =
            rule.build_key(self, check, template, &mut Arena::<_, 0>::default().to_allocator())
        {
            let is_list = check.original.get_list(&attribute.name).is_some();
            let problem = if is_list { "is a list" } else { "the check lacks" };
            let reason = format!("it counts by `{attribute}`, which {problem}");
            return (reason, Some(attribute.to_string()));
        }
        let is_group_member =
            |other: &&Rule| rule.group.is_some() && other.group == rule.group && !other.is_shadow();
        match evaluation.rules.iter().map(|matched| matched.rule).find(is_group_member) {
            Some(first) if !is_named => {
                (format!("rule `{}` comes first in its group", first.name()), None)
            }
            _ => ("its cost is not an integer".into(), None),
        }
    }
}

#[doc(hidden)]
impl Rule {
    pub fn falls_back_to_ip(&self) -> bool {
        self.missing == Missing::Ip
    }

    /// Returns why the rule applies to `check`, given that it does.
    pub fn explain_match(&self, check: &Check<'_>) -> String {
        match &*Vec::from_iter(self.matching.attributes()) {
            _ if check.names_rules() => "the check names it".into(),
            [] => "it matches every request".into(),
            [attribute] => format!("`{attribute}` satisfies its `match`"),
            attributes => format!("`{}` satisfy its `match`", attributes.join("` and `")),
        }
    }
}

impl Match {
    /// Returns the attribute of the first condition that `check` fails.
    fn find_failed_attribute(&self, check: &NormalizedCheck<'_>) -> Option<&str> {
        let fails_up_to = |&last: &usize| {
            !Self { conditions: self.conditions[..=last].to_vec() }.matches_leniently(check)
        };
        Some(&self.conditions[(0..self.conditions.len()).find(fails_up_to)?].0.name)
    }
}
