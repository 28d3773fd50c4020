//! Matches a check against a policy's lists and rules.

use std::time::Duration;

use smallvec::SmallVec;

use super::indexed_list::Candidates;
use super::key_builder::Missing;
use super::normalized_check::{NormalizedCheck, Template};
use super::path::Path;
use super::{Attribute, CostSource, Evaluation, MatchedRule, Policy, Rule};
use crate::base::attribute_slot::{Slot, SlotSet};
use crate::base::check::Check;
use crate::base::clock::Millis;
use crate::base::error::CheckError;
use crate::base::rule_name::RuleName;

pub const DEFAULT_HOLD_MS: u64 = 30_000;
const MAX_HOLD_MS: u128 = 24 * 3_600_000;

/// Returns `duration` in milliseconds, if a hold may last that long.
pub fn validate_hold_duration(duration: Duration) -> Result<u64, CheckError> {
    match duration.as_millis() {
        milliseconds @ 1..=MAX_HOLD_MS => Ok(milliseconds as u64),
        _ => Err(CheckError::new("`holdFor` must be from 1ms to 24h")),
    }
}

/// A group selects one rule for each form of the path. This has the group and the forms of each so far.
#[derive(Default)]
struct GroupSelections(SmallVec<(RuleName, [bool; 2]), 4>);

impl GroupSelections {
    /// Returns whether `group` has selected no rule for one of `forms`.
    fn has_open_form(&self, group: RuleName, forms: [bool; 2]) -> bool {
        let is_closed =
            |form: usize| self.0.iter().any(|(other, forms)| *other == group && forms[form]);
        (0..2).any(|form| forms[form] && !is_closed(form))
    }
}

#[doc(hidden)]
impl Policy {
    /// Adds the rules that apply to `check` to `evaluation`. `check_index` identifies it among the
    /// checks of one decision.
    #[inline]
    pub fn evaluate<'a>(
        &'a self,
        check: &'a Check<'a>,
        check_index: usize,
        evaluation: &mut Evaluation<'a>,
    ) -> Result<(), CheckError> {
        self.match_check(check, check_index, evaluation)
            .map_err(|error| error.with_index(check_index))
    }

    /// Like [`evaluate`](Self::evaluate), for one `rule` from outside the policy. The policy's `deny`
    /// and `exempt` apply.
    pub fn evaluate_external_rule<'a>(
        &self,
        rule: &'a Rule,
        check: &'a Check<'a>,
        evaluation: &mut Evaluation<'a>,
    ) -> Result<(), CheckError> {
        let check = &NormalizedCheck::new(check, 0, SlotSet::ALL)?;
        evaluation.is_denied |= self.is_denied(check);
        if !evaluation.is_denied && !self.is_exempt(check) {
            self.add_rule(rule, check, None, evaluation)?;
        }
        Ok(())
    }

    /// Returns whether `check` matches `exempt`, or is a CORS preflight request.
    pub fn exempts_check(&self, check: &Check<'_>) -> bool {
        self.normalize_check(check).is_ok_and(|check| self.is_exempt(&check))
    }
}

impl Policy {
    pub(super) fn normalize_check<'a>(
        &self,
        check: &'a Check<'a>,
    ) -> Result<NormalizedCheck<'a>, CheckError> {
        NormalizedCheck::new(check, 0, self.summary.attribute_slots)
    }

    fn match_check<'a>(
        &'a self,
        check: &'a Check<'a>,
        check_index: usize,
        evaluation: &mut Evaluation<'a>,
    ) -> Result<(), CheckError> {
        if let Some(duration) = check.hold_duration {
            evaluation.hold_for_ms = Some(validate_hold_duration(duration)?);
        }
        if !self.is_enabled() {
            return Ok(());
        }
        evaluation.has_detail |= check.has_detail;
        let has_derivations = !self.summary.derivations.is_empty();
        let check = if has_derivations { self.complete_check(check, evaluation) } else { check };
        let check = &NormalizedCheck::new(check, check_index, self.summary.attribute_slots)?;
        evaluation.is_denied |= self.is_denied(check);
        if !evaluation.is_denied && self.is_exempt(check) {
            return Ok(());
        }
        if self.summary.reads_renews {
            validate_renews(check)?;
        }
        let result = if check.original.names_rules() {
            self.add_named_rules(check, evaluation)
        } else {
            self.add_matching_rules(check, evaluation)
        };
        // A denied check is matched only so that its rules can log it.
        if evaluation.is_denied { Ok(()) } else { result }
    }

    #[inline(never)]
    fn complete_check<'a>(
        &self,
        check: &'a Check<'a>,
        evaluation: &mut Evaluation<'a>,
    ) -> &'a Check<'a> {
        self.derive_attributes(check).map_or(check, |derived| evaluation.store_check(derived))
    }

    #[inline(always)]
    fn is_denied(&self, check: &NormalizedCheck<'_>) -> bool {
        self.deny.has_match(check, |entry| entry.matches_leniently(check))
    }

    #[inline(always)]
    fn is_exempt(&self, check: &NormalizedCheck<'_>) -> bool {
        self.exempt.has_match(check, |entry| entry.matches_strictly(check, None))
            || check.is_preflight()
    }

    #[inline(always)]
    fn add_matching_rules<'a>(
        &'a self,
        check: &NormalizedCheck<'a>,
        evaluation: &mut Evaluation<'a>,
    ) -> Result<(), CheckError> {
        let mut selections = GroupSelections::default();
        let is_normal_path = check.path.as_ref().is_some_and(Path::has_only_normal_segments);
        let mut candidates = Candidates::default();
        self.rules.find_candidates(check, &mut candidates);
        for rule in &mut candidates {
            if rule.is_by_name || (rule.is_fallback && check.original.skips_fallback_rules) {
                continue;
            }
            let mut template = None;
            let mut matched_forms = [true; 2];
            if rule.is_path_proven && is_normal_path {
                if !rule.matching.matches_after_first(check) {
                    continue;
                }
            } else if !rule.matching.conditions.is_empty() {
                let matches = rule.matching.match_each_form(check);
                let Some(first_template) = matches[0].or(matches[1]) else { continue };
                template = first_template;
                matched_forms = matches.map(|template| template.is_some());
            }
            if let Some(group) = rule.group
                && !selections.has_open_form(group, matched_forms)
            {
                continue;
            }
            if self.add_rule(rule, check, template, evaluation)?
                && let Some(group) = rule.group
                && !rule.is_shadow()
            {
                selections.0.push((group, matched_forms));
            }
        }
        Ok(())
    }

    #[inline(never)]
    fn add_named_rules<'a>(
        &'a self,
        check: &NormalizedCheck<'a>,
        evaluation: &mut Evaluation<'a>,
    ) -> Result<(), CheckError> {
        let names = check.original.iter_named_rules();
        for (index, name) in names.clone().enumerate() {
            let rule = self.require_rule(name).map_err(CheckError::new)?;
            if names.clone().take(index).all(|earlier| earlier != name) {
                let [normal, raw] = rule.matching.match_each_form(check);
                self.add_rule(rule, check, normal.or(raw).flatten(), evaluation)?;
            }
        }
        Ok(())
    }

    /// Adds `rule` with its key and cost, and returns whether it applies.
    #[inline(always)]
    fn add_rule<'a>(
        &self,
        rule: &'a Rule,
        check: &NormalizedCheck<'a>,
        template: Template<'_>,
        evaluation: &mut Evaluation<'a>,
    ) -> Result<bool, CheckError> {
        if !rule.except.is_empty() && is_excepted(rule, check, template) {
            return Ok(false);
        }
        let key = match rule.build_key(self, check, template, &mut evaluation.key_allocator) {
            Ok(key) => key,
            Err(_) if rule.missing == Missing::Skip || rule.is_shadow() => return Ok(false),
            Err(attribute) => return Err(create_missing_key_error(rule, attribute)),
        };
        let check_cost = check.original.cost;
        let is_peek = check_cost == 0 && evaluation.hold_for_ms.is_none();
        let cost = match rule.cost_source() {
            None => check_cost,
            Some(_) if is_peek => 0,
            Some(CostSource::Constant(cost)) => *cost,
            Some(CostSource::Attribute(attribute)) => {
                match read_cost(rule, attribute, check, template, evaluation.assumes_cost) {
                    Err(_) if rule.is_shadow() => return Ok(false),
                    result => result?,
                }
            }
        };
        let tier = rule.find_tier(check.original);
        evaluation.rules.push(MatchedRule {
            is_peek,
            check_index: check.index as u32,
            check: Some(check.original),
            ..MatchedRule::new(rule, tier, key, cost)
        });
        Ok(true)
    }
}

#[cold]
fn create_missing_key_error(rule: &Rule, attribute: &Attribute) -> CheckError {
    let fallback = if rule.missing == Missing::Ip { " or else `ip`" } else { "" };
    CheckError::new(format_args!(
        "rule `{}` counts by the attribute `{attribute}`{fallback}, which is missing or blank",
        rule.name()
    ))
}

#[inline(never)]
fn is_excepted(rule: &Rule, check: &NormalizedCheck<'_>, template: Template<'_>) -> bool {
    rule.except.iter().any(|exception| exception.matches_strictly(check, template))
}

#[inline(never)]
fn read_cost(
    rule: &Rule,
    attribute: &Attribute,
    check: &NormalizedCheck<'_>,
    template: Template<'_>,
    assumes_cost: bool,
) -> Result<u64, CheckError> {
    let value = check.get_value(attribute, template);
    if value.is_none() && assumes_cost {
        return Ok(check.original.cost);
    }
    value.as_ref().and_then(|text| text.trim().parse().ok()).ok_or_else(|| {
        let problem =
            if value.is_some() { "must be a non-negative integer" } else { "is missing or blank" };
        CheckError::new(format_args!(
            "rule `{}` takes its cost from the attribute `{attribute}`, which {problem}",
            rule.name()
        ))
    })
}

fn validate_renews(check: &NormalizedCheck<'_>) -> Result<(), CheckError> {
    match check.original.get_non_blank(Slot::Other, "renews").map(str::parse::<Millis>) {
        Some(Err(cause)) => Err(CheckError::new(format_args!("the attribute `renews`: {cause}"))),
        _ => Ok(()),
    }
}
