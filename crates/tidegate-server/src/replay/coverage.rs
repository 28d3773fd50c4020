//! Finds the differences between two sets of rules that no request of a log tests.

use std::collections::{BTreeSet, HashSet};

use serde_json::Value;
use tidegate::admin::Definitions;
use tidegate::policy::{Policy, Rule};
use tidegate::{Algorithm, Limit, Quota};

use super::counts::Counts;
use super::simulation::Simulation;
use super::traffic::Request;
use crate::base::mutex::lock;

/// The keys of a rule that are compared as parsed limits, or that affect no decision of a replay.
const IGNORED_KEYS: [&str; 6] = ["limit", "plans", "audit", "response", "engine", "on_failure"];
/// Each request is matched against each probe, so more entries than this share one.
const MAX_PROBES_PER_LIST: usize = 32;
const SIDES: [&str; 2] = ["old", "new"];

/// An added or removed entry of `exempt` or `deny` that no request has matched yet.
struct Probe {
    description: String,
    /// The index in [`SIDES`] of the rules that have the entry.
    side: usize,
    /// Exempts exactly the requests that match the entry.
    policy: Policy,
}

pub struct Coverage {
    /// Indexed like [`SIDES`].
    definitions: [Definitions; 2],
    probes: Vec<Probe>,
}

impl Coverage {
    /// `policies` are the old and the new rules.
    pub fn new(policies: [&Policy; 2]) -> Self {
        let definitions = policies.map(Definitions::from_policy);
        let mut probes = Vec::new();
        for (list_index, list_name) in ["exempt", "deny"].into_iter().enumerate() {
            for (side, policy) in policies.into_iter().enumerate() {
                let others = HashSet::<_>::from_iter(&definitions[1 - side].lists[list_index]);
                let entries = definitions[side].lists[list_index].iter();
                let entries = (1..).zip(entries.zip(policy.lists()[list_index]));
                let changed = Vec::from_iter(entries.filter(|(_, (id, _))| !others.contains(id)));
                let group_size =
                    if changed.len() > MAX_PROBES_PER_LIST { changed.len() } else { 1 };
                probes.extend(changed.chunks(group_size).map(|group| {
                    let subject = match group {
                        [(number, _)] => format!("`{list_name}` entry {number}"),
                        _ => format!("{} changed `{list_name}` entries", group.len()),
                    };
                    let entries = group.iter().map(|&(_, (_, entry))| entry.clone());
                    Probe {
                        description: format!("{subject} of the {} rules", SIDES[side]),
                        side,
                        policy: entries
                            .fold(Policy::builder(), |all, entry| all.exempt(entry))
                            .build(),
                    }
                }));
            }
        }
        Self { definitions, probes }
    }

    pub fn record(&mut self, request: Request<'_>, simulations: [&Simulation; 2]) {
        for (side, simulation) in simulations.into_iter().enumerate() {
            if self.probes.iter().any(|probe| probe.side == side) {
                simulation.inspect_check(request, |check, _| {
                    // Every policy exempts a CORS preflight request, whatever its entries.
                    if check.get("header.access-control-request-method").is_some() {
                        return;
                    }
                    self.probes
                        .retain(|probe| probe.side != side || !probe.policy.exempts_check(check));
                });
            }
        }
    }

    /// Describes each change that no request reached under either set of rules.
    pub fn list_untested(&self, simulations: [&Simulation; 2]) -> Vec<String> {
        let counts = simulations.map(|simulation| lock(&simulation.counter.0));
        let mut used_tiers = HashSet::new();
        counts.iter().for_each(|counts| used_tiers.extend(Counts::iter_used_tiers(counts)));
        let used_rules = HashSet::<_>::from_iter(used_tiers.iter().map(|&(rule, _)| rule));
        let rules = simulations.iter().flat_map(|simulation| simulation.policy.rules());
        let mut untested = Vec::new();
        for name in BTreeSet::from_iter(rules.map(Rule::name)) {
            let versions = simulations.map(|simulation| simulation.policy.rule(name));
            let changed_tiers = list_changed_tiers(versions);
            if !used_rules.contains(name) {
                let [old, new] = self.definitions.each_ref().map(|all| all.rules.get(name));
                if !changed_tiers.is_empty() || list_settings(old) != list_settings(new) {
                    untested.push(format!("rule `{name}`"));
                }
                continue;
            }
            for plan in changed_tiers {
                let tier = plan.map_or("the base limit".into(), |plan| format!("plan `{plan}`"));
                let [old, new] = versions.map(|rule| find_concurrency(find_limit(rule, plan)));
                if !used_tiers.contains(&(name, plan)) {
                    untested.push(format!("{tier} of rule `{name}`"));
                } else if old != new {
                    untested.push(format!("`concurrent` in {tier} of rule `{name}`"));
                }
            }
        }
        untested.extend(self.probes.iter().map(|probe| probe.description.clone()));
        untested
    }
}

fn list_settings(rule: Option<&Value>) -> Vec<(&String, &Value)> {
    let entries = rule.and_then(Value::as_object).into_iter().flatten();
    let mut settings =
        Vec::from_iter(entries.filter(|(key, _)| !IGNORED_KEYS.contains(&key.as_str())));
    settings.sort_unstable_by_key(|&(key, _)| key);
    settings
}

/// Returns each plan whose limit differs between the versions of a rule. `None` is the base limit.
fn list_changed_tiers(versions: [Option<&Rule>; 2]) -> Vec<Option<&str>> {
    let plans = versions.into_iter().flatten().flat_map(Rule::plans).map(|(plan, _)| Some(plan));
    let tiers = BTreeSet::from_iter(plans.chain([None])).into_iter();
    tiers.filter(|&plan| find_limit(versions[0], plan) != find_limit(versions[1], plan)).collect()
}

fn find_limit<'a>(rule: Option<&'a Rule>, plan: Option<&str>) -> Option<&'a Limit> {
    let rule = rule?;
    let Some(plan) = plan else { return Some(rule.limit()) };
    rule.plans().find(|&(name, _)| name == plan).map(|(_, limit)| limit)
}

/// A replay ends each request at once, so no log tests a `concurrent` limit.
fn find_concurrency(limit: Option<&Limit>) -> Option<&Quota> {
    limit?.quotas().iter().find(|quota| quota.algorithm() == Algorithm::Concurrent)
}
