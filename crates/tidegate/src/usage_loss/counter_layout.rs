//! The properties of rules that determine their counters. A change to one restarts usage from zero.

use std::collections::{BTreeMap, BTreeSet};

use crate::digest;
use crate::policy::{Engine, Policy, Rule};
use tidegate_core::store::Meter;

/// The key of a rule's base limit among its plans.
const BASE_PLAN: u64 = 0;

/// The names, keys, periods and algorithms of a gate's rules, from
/// [`Gate::get_counter_layout`](crate::Gate::get_counter_layout).
///
/// It can be serialized, and compared after a restart. It contains text from environment variables
/// only as digests.
#[derive(Clone, Debug, Default, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct CounterLayout {
    /// The rules, by the digest of their names.
    rules: BTreeMap<u64, RuleLayout>,
}

#[derive(Clone, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub(crate) struct RuleLayout {
    /// The name, with environment variables redacted.
    pub display_name: String,
    /// The digest of the attributes in `by`.
    key_digest: u64,
    is_shared: bool,
    /// For the digest of each plan's name, the digests of its periods and algorithms.
    plans: Vec<(u64, Vec<u64>)>,
}

/// The differences between two layouts.
#[derive(Default)]
pub(crate) struct LayoutDiff<'a> {
    /// The rules whose usage restarts, each with the cause.
    pub reset: Vec<(&'a RuleLayout, &'static str)>,
    pub removed: Vec<&'a RuleLayout>,
    pub added: Vec<&'a RuleLayout>,
}

fn digest_text(text: &str) -> u64 {
    digest(text.as_bytes()) as u64
}

impl CounterLayout {
    /// Creates the layout of `rules`, which are from `policy`. `has_shared_store` says whether
    /// rules that are not `engine: local` count outside the process.
    pub(crate) fn new<'a>(
        policy: &Policy,
        rules: impl Iterator<Item = &'a Rule>,
        has_shared_store: bool,
    ) -> Self {
        let describe_rule = |rule: &Rule| {
            (digest_text(rule.name()), RuleLayout::new(policy, rule, has_shared_store))
        };
        Self { rules: rules.map(describe_rule).collect() }
    }

    pub(crate) fn compare_with<'a>(&'a self, new: &'a Self) -> LayoutDiff<'a> {
        let mut diff = LayoutDiff::default();
        for (name, old_rule) in &self.rules {
            match new.rules.get(name) {
                Some(new_rule) => {
                    diff.reset.extend(old_rule.find_reset(new_rule).map(|cause| (new_rule, cause)));
                }
                None => diff.removed.push(old_rule),
            }
        }
        let added = new.rules.iter().filter(|(name, _)| !self.rules.contains_key(name));
        diff.added.extend(added.map(|(_, rule)| rule));
        diff
    }
}

impl RuleLayout {
    fn new(policy: &Policy, rule: &Rule, has_shared_store: bool) -> Self {
        let plans = rule.plans().map(|(plan, limit)| (digest_text(plan), limit));
        let plans = std::iter::once((BASE_PLAN, rule.limit())).chain(plans).map(|(plan, limit)| {
            let meters = limit.quotas().iter().map(|&quota| Meter::new("", quota).id as u64);
            (plan, meters.collect())
        });
        Self {
            display_name: policy.name_redactor.redact(rule.name()),
            key_digest: digest_text(&Vec::from_iter(rule.counts_by()).join("\n")),
            is_shared: has_shared_store && rule.engine != Engine::Local,
            plans: plans.collect(),
        }
    }

    /// Returns what a rename preserves: the key, and the periods and algorithms of the base limit.
    pub fn signature(&self) -> (u64, BTreeSet<u64>) {
        (self.key_digest, self.get_meters(BASE_PLAN))
    }

    /// A plan that the rule does not list has the base limit.
    fn get_meters(&self, plan: u64) -> BTreeSet<u64> {
        let tier = self.plans.iter().find(|(listed, _)| *listed == plan).or(self.plans.first());
        tier.into_iter().flat_map(|(_, meters)| meters).copied().collect()
    }

    /// Returns why `new` does not continue this rule's usage, if it does not.
    fn find_reset(&self, new: &Self) -> Option<&'static str> {
        // A limit that is only added, or only removed, replaces none.
        let has_replaced_limit = |&(plan, _): &(u64, _)| {
            let [old_meters, new_meters] = [self, new].map(|rule| rule.get_meters(plan));
            !old_meters.is_subset(&new_meters) && !new_meters.is_subset(&old_meters)
        };
        if self.key_digest != new.key_digest {
            Some("its `by` changed")
        } else if self.is_shared != new.is_shared {
            Some("it moved between memory and the shared store")
        } else if self.plans != new.plans
            && self.plans.iter().chain(&new.plans).any(has_replaced_limit)
        {
            Some("its period or algorithm changed")
        } else {
            None
        }
    }
}
