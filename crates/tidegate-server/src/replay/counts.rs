//! Counts a replay's decisions in bounded memory.

use std::sync::Mutex;

use tidegate::{Observation, Observer, Reason};

use crate::base::heavy_hitters::HeavyHitters;
use crate::base::mutex::lock;

/// Counts by key, which are exact for up to 100,000 keys.
pub type KeyCounts<K> = HeavyHitters<K, 100_000>;

#[derive(Default)]
pub struct DecisionCounter(pub Mutex<Counts>);

#[derive(Default)]
pub struct Counts {
    pub requests: u64,
    pub allowed: u64,
    pub denied: u64,
    /// Indexed by rule number.
    pub rules: Vec<RuleCounts>,
}

#[derive(Default)]
pub struct RuleCounts {
    pub name: &'static str,
    pub requests: u64,
    pub refused: KeyCounts<String>,
    /// The plans that a request had. `None` is the base limit.
    used_tiers: Vec<Option<String>>,
}

impl Counts {
    /// Returns each rule and plan that counted a request.
    pub fn iter_used_tiers(&self) -> impl Iterator<Item = (&'static str, Option<&str>)> {
        let rules = self.rules.iter();
        rules.flat_map(|rule| rule.used_tiers.iter().map(|plan| (rule.name, plan.as_deref())))
    }
}

impl Observer for DecisionCounter {
    fn observe(&self, observation: &Observation<'_>) {
        let mut counts = lock(&self.0);
        let decision = observation.decision();
        counts.requests += 1;
        counts.allowed += u64::from(decision.is_allowed());
        counts.denied += u64::from(decision.reason() == Some(Reason::Denied));
        for outcome in observation.rules() {
            if counts.rules.len() <= outcome.number() {
                counts.rules.resize_with(outcome.number() + 1, RuleCounts::default);
            }
            let rule = &mut counts.rules[outcome.number()];
            rule.name = outcome.name();
            rule.requests += 1;
            if rule.used_tiers.iter().all(|plan| plan.as_deref() != outcome.plan()) {
                rule.used_tiers.push(outcome.plan().map(String::from));
            }
            if !outcome.had_room() {
                rule.refused.record(outcome.subject());
            }
        }
    }
}
