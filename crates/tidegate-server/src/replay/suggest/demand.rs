//! Measures the demand on each limit, including requests that the current limits refuse.

use std::collections::BTreeMap;
use std::hash::{DefaultHasher, Hasher};
use std::sync::Mutex;

use tidegate::{Algorithm, Observation, Observer, Quota};

use super::peaks::Peaks;
use crate::base::mutex::lock;

pub struct Demand {
    pub measurements: Mutex<Measurements>,
    pub may_sample: bool,
}

#[derive(Default)]
pub struct Measurements {
    /// The HTTP status of the current request.
    pub status: Option<u16>,
    /// Keyed by rule, plan and index in the list of limits.
    pub peaks: BTreeMap<(&'static str, Option<String>, usize), Peaks>,
}

/// A log has no data on concurrency, and a limit of 0 refuses deliberately.
fn is_measurable(quota: &Quota) -> bool {
    quota.algorithm() != Algorithm::Concurrent && quota.count() > 0
}

impl Observer for Demand {
    fn observe(&self, observation: &Observation<'_>) {
        let Measurements { status, peaks } = &mut *lock(&self.measurements);
        for outcome in observation.rules() {
            let rule = outcome.rule();
            if outcome.cost() == 0 {
                continue;
            }
            let is_refunded = status.is_some_and(|status| !rule.charges_for(status));
            // This hasher has no random seed, so a log yields the same sample on every run.
            let mut key = DefaultHasher::new();
            key.write(outcome.subject().as_bytes());
            // Use the configured limits, because the resolved ones have, for example, this month's
            // length.
            let plan = rule.plans().find(|&(plan, _)| Some(plan) == outcome.plan());
            let quotas = plan.map_or(rule.limit(), |(_, limit)| limit).quotas();
            for (index, quota) in
                quotas.iter().enumerate().filter(|(_, quota)| is_measurable(quota))
            {
                let limit = (rule.name(), outcome.plan().map(str::to_owned), index);
                if is_refunded && !peaks.contains_key(&limit) {
                    continue;
                }
                let is_estimated = quota.algorithm() == Algorithm::SlidingWindowCounter;
                let new =
                    || Peaks::new(rule.longest_period_ms(quota), is_estimated, self.may_sample);
                let peaks = peaks.entry(limit).or_insert_with(new);
                peaks.add(key.finish(), observation.now(), outcome.cost(), is_refunded);
            }
        }
    }
}
