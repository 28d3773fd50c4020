//! A replay's report, as text and as JSON.

use std::fmt;

use foldhash::HashMap;
use indicatif::HumanCount;
use serde::Serialize;
use tidegate::policy::Rule;

use super::comparison::ComparisonReport;
use super::counts::RuleCounts;
use super::format::{format_count, format_percentage, truncate_key};
use super::simulation::Simulation;
use super::suggest::Suggestion;
use crate::base::format::format_quantity;
use crate::base::mutex::lock;

#[derive(Serialize)]
pub struct Report {
    #[serde(flatten)]
    pub summary: Summary,
    pub skipped: u64,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub against: Option<ComparisonReport>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub suggested: Option<Suggestion>,
}

/// The results of one set of rules.
#[derive(Serialize)]
pub struct Summary {
    pub requests: u64,
    pub allowed: u64,
    pub refused: u64,
    /// The part of `refused` that matched a `deny` entry.
    pub denied: u64,
    pub rules: Vec<RuleReport>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct RuleReport {
    pub name: &'static str,
    pub limit: String,
    pub shadow: bool,
    pub requests: u64,
    pub refused: u64,
    pub refused_keys: u64,
    pub most_refused: Vec<RefusedKey>,
    /// Whether `refused_keys` and the counts of `most_refused` are lower bounds.
    pub approximate: bool,
}

#[derive(Serialize)]
pub struct RefusedKey {
    pub key: String,
    pub refused: u64,
}

impl Summary {
    pub fn new(simulation: &Simulation, top: usize) -> Self {
        let counts = lock(&simulation.counter.0);
        let unused = RuleCounts::default();
        let by_name: HashMap<_, _> = counts.rules.iter().map(|rule| (rule.name, rule)).collect();
        let report =
            |rule: &Rule| RuleReport::new(rule, by_name.get(rule.name()).unwrap_or(&&unused), top);
        Self {
            requests: counts.requests,
            allowed: counts.allowed,
            refused: counts.requests - counts.allowed,
            denied: counts.denied,
            rules: simulation.policy.rules().iter().map(report).collect(),
        }
    }

    pub fn used_rules(&self) -> impl Iterator<Item = &RuleReport> {
        self.rules.iter().filter(|rule| rule.requests > 0)
    }

    /// Returns the names of the rules that counted no request, if there are any.
    pub fn unused_rules(&self) -> Option<String> {
        let unused = self.rules.iter().filter(|rule| rule.requests == 0);
        Some(unused.map(|rule| rule.name).collect::<Vec<_>>().join(", "))
            .filter(|names| !names.is_empty())
    }
}

impl RuleReport {
    fn new(rule: &Rule, RuleCounts { requests, refused, .. }: &RuleCounts, top: usize) -> Self {
        Self {
            name: rule.name(),
            limit: rule.limit().to_string(),
            shadow: rule.is_shadow(),
            requests: *requests,
            refused: refused.total,
            refused_keys: refused.key_count(),
            most_refused: (refused.find_top(top))
                .map(|(key, refused)| RefusedKey { key: key.clone(), refused })
                .collect(),
            approximate: refused.is_approximate,
        }
    }

    /// Formats the outcome, as in `refuses 3 of 5 (60.0%)`.
    pub fn format_outcome(&self) -> String {
        let verb = if self.shadow { "would refuse" } else { "refuses" };
        let (refused, requests) = (HumanCount(self.refused), HumanCount(self.requests));
        format!(
            "{verb} {refused} of {requests} ({})",
            format_percentage(self.refused, self.requests)
        )
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut text = self.summary.to_string();
        text.extend(self.against.as_ref().map(|against| format!("\n{against}")));
        let Some(suggested) = &self.suggested else { return f.write_str(&text) };
        // Everything but the rules is a comment, so that the output loads as it is.
        for line in format!("With the current limits, {text}\n{suggested}").lines() {
            writeln!(f, "#{}{line}", if line.is_empty() { "" } else { " " })?;
        }
        writeln!(
            f,
            "\n# Replace these top-level keys in your rules file, and keep the other keys."
        )?;
        f.write_str(&suggested.yaml)
    }
}

impl fmt::Display for Summary {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (allowed, refused) = (HumanCount(self.allowed), HumanCount(self.refused));
        let requests = format_quantity(self.requests, "request");
        let refused_share = format_percentage(self.refused, self.requests);
        writeln!(f, "{requests}: {allowed} allowed, {refused} refused ({refused_share})")?;
        if self.denied > 0 {
            writeln!(f, "\ndeny: refuses {}", format_quantity(self.denied, "request"))?;
        }
        self.used_rules().try_for_each(|rule| write!(f, "\n{rule}"))?;
        self.unused_rules().map_or(Ok(()), |names| writeln!(f, "\nUnused rules: {names}"))
    }
}

impl fmt::Display for RuleReport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "{} ({}): {}", self.name, self.limit, self.format_outcome())?;
        self.most_refused.iter().try_for_each(|RefusedKey { key, refused }| {
            writeln!(f, "  {:>9}  {}", format_count(*refused, self.approximate), truncate_key(key))
        })
    }
}
