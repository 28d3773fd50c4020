//! `--suggest`: the first pass measures each key's peak usage, and the second simulates the
//! suggested limits.

mod demand;
mod peaks;
mod percentile;

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;

use anyhow::{Result, ensure};
use demand::Demand;
pub use percentile::{LimitSuggestion, Percentile};
use serde::Serialize;
use tidegate::config::Config;
use tidegate::policy::Rule;
use tidegate::{Gate, Limit, ManualClock};

use super::report::Summary;
use super::simulation::Simulation;
use super::traffic::{Request, Traffic};
use crate::base::mutex::lock;

/// The rules to measure if there is no rules file. Only the periods of their limits matter.
pub const STARTER_RULES: &str =
    "rules: [{ name: per-address, by: ip, limit: [1/10s, 1/1m, 1/1h] }]";

pub struct Suggester {
    pub simulation: Simulation,
    config: Config,
    demand: Arc<Demand>,
    percentile: Percentile,
}

#[derive(Serialize)]
pub struct Suggestion {
    pub percentile: Percentile,
    pub limits: Vec<LimitSuggestion>,
    /// The results of the suggested rules on the same traffic.
    #[serde(flatten)]
    pub summary: Summary,
    pub yaml: String,
}

impl Suggester {
    pub fn new(config: Config, percentile: Percentile, clock: &ManualClock) -> Result<Self> {
        // A sample could lack the busiest key.
        let demand =
            Arc::new(Demand { measurements: Default::default(), may_sample: !percentile.is_all() });
        let simulation = Simulation::new(&config, clock, Gate::builder().observer(demand.clone()))?;
        Ok(Self { simulation, config, demand, percentile })
    }

    pub async fn measure(&self, request: Request<'_>) {
        lock(&self.demand.measurements).status = request.status;
        let _ = self.simulation.decide(Ok(request)).await;
    }

    pub async fn suggest(self, traffic: &Traffic, top: usize) -> Result<Suggestion> {
        let Self { mut config, percentile, .. } = self;
        let peaks = std::mem::take(&mut lock(&self.demand.measurements).peaks);
        let mut limits = Vec::new();
        let mut revised = BTreeMap::new();
        for (rule, plan, limit) in config.policy.rules().iter().flat_map(list_tiers) {
            let mut texts = Vec::new();
            let previous_count = limits.len();
            for (index, quota) in limit.quotas().iter().enumerate() {
                let peaks = peaks.get(&(rule, plan.map(str::to_owned), index));
                let measure =
                    peaks.map(|peaks| LimitSuggestion::new(rule, plan, quota, peaks, percentile));
                texts.push(
                    measure
                        .as_ref()
                        .map_or(quota.to_string(), |suggestion| suggestion.limit.clone()),
                );
                limits.extend(measure);
            }
            if limits.len() > previous_count {
                revised.insert((rule, plan.map(str::to_owned)), texts);
            }
        }
        ensure!(
            !limits.is_empty(),
            "no limit counted any request, so there is nothing to suggest; write a rule whose \
             `match` and `by` apply to the log, with any limit"
        );
        drop(peaks);

        let yaml;
        (config.policy, yaml) = tidegate::admin::replace_limits(&config.policy, &revised)?;
        let simulation = Simulation::new(&config, &traffic.clock, Gate::builder())?;
        traffic
            .replay_requests(std::slice::from_ref(&simulation.policy), async |request| {
                Ok(simulation.decide(request).await.err())
            })
            .await?;
        Ok(Suggestion { percentile, limits, summary: Summary::new(&simulation, top), yaml })
    }
}

/// Lists the base limit of `rule` and the limit of each plan.
fn list_tiers(rule: &Rule) -> impl Iterator<Item = (&'static str, Option<&str>, &Limit)> {
    let plans = rule.plans().map(|(plan, limit)| (rule.name(), Some(plan), limit));
    [(rule.name(), None, rule.limit())].into_iter().chain(plans)
}

impl fmt::Display for Suggestion {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let percentile = self.percentile;
        writeln!(f, "Peak usage per key, and a limit that covers {percentile}% of keys:\n")?;
        let rows: Vec<_> = [LimitSuggestion::HEADINGS.map(String::from)]
            .into_iter()
            .chain(self.limits.iter().map(LimitSuggestion::cells))
            .collect();
        let widths: [usize; LimitSuggestion::HEADINGS.len()] = std::array::from_fn(|column| {
            rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0)
        });
        for [name, cells @ ..] in &rows {
            write!(f, "  {name:0$}", widths[0])?;
            cells
                .iter()
                .zip(&widths[1..])
                .try_for_each(|(cell, width)| write!(f, "  {cell:>width$}"))?;
            writeln!(f)?;
        }
        write!(f, "\nWith the suggested limits, {}", self.summary)
    }
}
