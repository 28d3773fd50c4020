//! `--against`: finds the requests on which two sets of rules decide differently.

use std::fmt;
use std::sync::{Arc, Mutex};

use anyhow::Result;
use indicatif::HumanCount;
use serde::Serialize;
use tidegate::config::Config;
use tidegate::policy::Policy;
use tidegate::{Check, Decision, Gate, GateBuilder, ManualClock, Observation, Observer};

use super::counts::KeyCounts;
use super::format::{
    escape_unprintable, format_count, format_key_count, format_percentage, truncate_key,
};
use super::simulation::Simulation;
use super::traffic::Request;
use crate::base::format::format_quantity;
use crate::base::mutex::lock;

/// The rule that refused a request, and the refused key.
type Refusal = (&'static str, String);

/// Records the key of the latest refusal by a rule.
#[derive(Default)]
struct LastRefused(Mutex<String>);

impl Observer for LastRefused {
    fn observe(&self, observation: &Observation<'_>) {
        let decision = observation.decision();
        if !decision.is_allowed()
            && let Some(rule) =
                observation.rules().find(|rule| Some(rule.name()) == decision.rule())
        {
            *lock(&self.0) = rule.subject();
        }
    }
}

#[derive(Clone, Copy)]
pub enum Change {
    NewlyRefused,
    NewlyAllowed,
}

pub struct Comparison {
    pub old: Simulation,
    name: String,
    /// Observes both gates. When their decisions differ, exactly one has refused.
    last_refused: Arc<LastRefused>,
    /// Request counts, indexed by whether the request is valid under the old rules and under the
    /// new.
    requests: [[u64; 2]; 2],
    /// Indexed by [`Change`].
    changes: [KeyCounts<Refusal>; 2],
}

impl Comparison {
    pub fn new(name: String, old: &Config, clock: &ManualClock) -> Result<Self> {
        let last_refused = Arc::<LastRefused>::default();
        let old = Simulation::new(old, clock, Gate::builder().observer(last_refused.clone()))?;
        Ok(Self { old, name, last_refused, requests: [[0; 2]; 2], changes: Default::default() })
    }

    /// Returns the builder for the gate of the new rules.
    pub fn new_gate(&self) -> GateBuilder {
        Gate::builder().observer(self.last_refused.clone())
    }

    /// Evaluates `request` under the old rules, and compares the result with `new`, the decision of
    /// `policy`.
    pub async fn compare(
        &mut self,
        request: Request<'_>,
        policy: &Policy,
        new: &Result<Decision, String>,
    ) -> Option<Change> {
        let old = &self.old.decide(Ok(request)).await;
        self.requests[usize::from(old.is_ok())][usize::from(new.is_ok())] += 1;
        let (change, refusal, policy) =
            match [old, new].map(|result| result.as_ref().is_ok_and(Decision::is_allowed)) {
                [true, false] => (Change::NewlyRefused, new, policy),
                [false, true] => (Change::NewlyAllowed, old, &*self.old.policy),
                _ => return None,
            };
        self.changes[change as usize].record(match refusal.as_ref().map(Decision::rule) {
            Ok(Some(rule)) => (rule, std::mem::take(&mut *lock(&self.last_refused.0))),
            Ok(None) => ("(deny)", identify_client(request.check, policy)),
            // A server would respond with 400, which also blocks the request.
            Err(_) => ("(invalid)", identify_client(request.check, policy)),
        });
        Some(change)
    }

    pub fn build_report(&self, unreadable: u64, top: usize) -> ComparisonReport {
        let [newly_refused, newly_allowed] = self.changes.each_ref().map(|counts| Changes {
            requests: counts.total,
            keys: counts.key_count(),
            most: (counts.find_top(top))
                .map(|((rule, key), requests)| ChangedKey { rule, key: key.clone(), requests })
                .collect(),
            approximate: counts.is_approximate,
        });
        let [[neither, only_new], [only_old, both]] = self.requests;
        ComparisonReport {
            file: self.name.clone(),
            requests: both + only_old + only_new,
            invalid: only_old,
            untested: unreadable + neither,
            newly_refused,
            newly_allowed,
        }
    }
}

/// Identifies the client of a request that no rule counted. Attributes that the rules do not read
/// are skipped, because they may be undeclared secrets.
fn identify_client(check: &Check<'_>, policy: &Policy) -> String {
    let is_read = |name: &&str| policy.attributes().iter().any(|attribute| attribute == name);
    let mut names = ["user", "key", "tenant"].into_iter().filter(is_read).chain(["ip"]);
    let shown = names.find_map(|name| Some(policy.show(name, check.get(name)?.as_bytes())));
    shown.unwrap_or("(unidentified)".into()).into_owned()
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct ComparisonReport {
    pub file: String,
    /// The requests that are valid under at least one set of rules.
    pub requests: u64,
    /// The part of `requests` that is valid only under the old rules, which the summary omits.
    pub invalid: u64,
    /// Unreadable lines, and requests that are invalid under both sets of rules.
    pub untested: u64,
    pub newly_refused: Changes,
    pub newly_allowed: Changes,
}

#[derive(Serialize)]
pub struct Changes {
    pub requests: u64,
    pub keys: u64,
    pub most: Vec<ChangedKey>,
    /// Whether `keys` and the counts of `most` are lower bounds.
    pub approximate: bool,
}

#[derive(Serialize)]
pub struct ChangedKey {
    pub rule: &'static str,
    pub key: String,
    pub requests: u64,
}

impl ComparisonReport {
    /// Returns a note if the percentages cover more requests than the summary does.
    pub fn invalid_note(&self) -> Option<String> {
        let total = format_quantity(self.requests, "request");
        let invalid = HumanCount(self.invalid);
        (self.invalid > 0).then(|| {
            format!("Percentages are of {total}, including {invalid} that only the old rules can evaluate.")
        })
    }

    pub fn directions(&self) -> [(&'static str, &Changes); 2] {
        [("Newly refused", &self.newly_refused), ("Newly allowed", &self.newly_allowed)]
    }
}

impl fmt::Display for ComparisonReport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "Against {}:", escape_unprintable(&self.file))?;
        self.invalid_note().map_or(Ok(()), |note| writeln!(f, "{note}"))?;
        for (title, Changes { requests, keys: key_count, most, approximate }) in self.directions() {
            if *requests == 0 {
                writeln!(f, "\n{title}: none")?;
                continue;
            }
            let percentage = format_percentage(*requests, self.requests);
            let key_text = format_key_count(*key_count, *approximate);
            writeln!(
                f,
                "\n{title}: {} ({percentage}), from {key_text}",
                format_quantity(*requests, "request")
            )?;
            let width = most.iter().map(|changed| changed.rule.chars().count()).max().unwrap_or(0);
            for ChangedKey { rule, key, requests } in most {
                let count = format_count(*requests, *approximate);
                writeln!(f, "  {count:>9}  {rule:width$}  {}", truncate_key(key))?;
            }
            if let more @ 1.. = key_count - most.len() as u64 {
                writeln!(f, "  and {} more, which --top lists", HumanCount(more))?;
            }
        }
        Ok(())
    }
}
