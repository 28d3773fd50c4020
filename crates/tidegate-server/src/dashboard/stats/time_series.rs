//! This node's statistics, as a fixed number of steps for each time range.

use std::collections::VecDeque;
use std::hash::Hash;

use foldhash::HashMap;
use tidegate::Millis;
use tidegate::store::BreakerState;
use tidegate::telemetry::Latency;

use super::shadow::KeyCounts;

pub const STEP_COUNT: usize = 60;
/// The limits per step, which bound memory under any traffic.
const MAX_RULES: usize = 256;
const MAX_KEYS: usize = 128;

#[derive(Clone, Copy, PartialEq, Eq)]
pub struct TimeRange {
    pub name: &'static str,
    pub label: &'static str,
    pub step_ms: u64,
}

impl TimeRange {
    pub const ALL: [Self; 3] = [
        Self { name: "5m", label: "5 minutes", step_ms: 5_000 },
        Self { name: "1h", label: "hour", step_ms: 60_000 },
        Self { name: "24h", label: "24 hours", step_ms: 24 * 60_000 },
    ];

    pub fn from_name(name: &str) -> Self {
        Self::ALL.into_iter().find(|range| range.name == name).unwrap_or(Self::ALL[0])
    }

    pub fn length_ms(self) -> u64 {
        self.step_ms * STEP_COUNT as u64
    }
}

/// The numbers of successes and failures: allowed and refused decisions, or store calls.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct OutcomeCounts {
    pub passed: u64,
    pub failed: u64,
}

impl OutcomeCounts {
    pub fn total(self) -> u64 {
        self.passed + self.failed
    }

    pub fn add(&mut self, other: Self) {
        self.passed += other.passed;
        self.failed += other.failed;
    }

    pub fn since(self, earlier: Self) -> Self {
        Self {
            passed: self.passed.saturating_sub(earlier.passed),
            failed: self.failed.saturating_sub(earlier.failed),
        }
    }
}

/// The outcomes of the requests that matched one rule.
#[derive(Clone, Copy, Default)]
pub struct RuleCounts {
    pub passed: u64,
    pub refused: u64,
    /// The requests that it would have refused while it was a shadow rule.
    pub would_refuse: u64,
}

impl RuleCounts {
    pub fn total(self) -> u64 {
        self.passed + self.refused + self.would_refuse
    }

    /// Returns a sort key that is higher for a rule with more actual or shadow refusals.
    pub fn rank(self) -> (u64, u64) {
        (self.refused + self.would_refuse, self.passed)
    }

    pub fn combine(self, other: Self, operation: fn(u64, u64) -> u64) -> Self {
        Self {
            passed: operation(self.passed, other.passed),
            refused: operation(self.refused, other.refused),
            would_refuse: operation(self.would_refuse, other.would_refuse),
        }
    }
}

/// The statistics of one interval.
#[derive(Clone, Default)]
pub struct IntervalCounts {
    /// The part of the interval that was sampled.
    pub sampled_ms: u64,
    pub decisions: OutcomeCounts,
    pub rules: HashMap<&'static str, RuleCounts>,
    pub shadow_keys: KeyCounts,
    pub latency: Latency,
    pub store_calls: OutcomeCounts,
    /// The worst breaker state in the interval.
    pub breaker: BreakerState,
    /// The highest node count in the interval.
    pub nodes: u64,
}

impl IntervalCounts {
    pub fn add(&mut self, other: &Self) {
        self.sampled_ms += other.sampled_ms;
        self.decisions.add(other.decisions);
        for (rule, counts) in &other.rules {
            self.rules.insert(rule, self.for_rule(rule).combine(*counts, u64::saturating_add));
        }
        for (key, count) in &other.shadow_keys {
            *self.shadow_keys.entry(key.clone()).or_default() += count;
        }
        self.latency.add(&other.latency);
        self.store_calls.add(other.store_calls);
        self.breaker = self.breaker.max(other.breaker);
        self.nodes = self.nodes.max(other.nodes);
    }

    pub fn sum(intervals: &[Self]) -> Self {
        let mut sum = Self::default();
        intervals.iter().for_each(|counts| sum.add(counts));
        sum
    }

    pub fn per_second(&self, count: u64) -> f64 {
        count as f64 * 1_000.0 / self.sampled_ms.max(1) as f64
    }

    pub fn for_rule(&self, rule: &str) -> RuleCounts {
        self.rules.get(rule).copied().unwrap_or_default()
    }

    pub fn retain_rules(&mut self, is_active: impl Fn(&str) -> bool) {
        self.rules.retain(|name, _| is_active(name));
        self.shadow_keys.retain(|(name, _), _| is_active(name));
    }

    fn trim(&mut self) {
        retain_largest(&mut self.rules, MAX_RULES, |counts| counts.rank());
        retain_largest(&mut self.shadow_keys, MAX_KEYS, |&count| count);
    }
}

fn retain_largest<K: Eq + Hash, V, R: Ord>(
    map: &mut HashMap<K, V>,
    limit: usize,
    rank: impl Fn(&V) -> R,
) {
    if map.len() > limit {
        let mut entries = Vec::from_iter(std::mem::take(map));
        entries.select_nth_unstable_by(limit, |(_, a), (_, b)| rank(b).cmp(&rank(a)));
        map.extend(entries.into_iter().take(limit));
    }
}

/// The steps of a range, oldest first. The last one is incomplete.
pub struct Timeline {
    pub range: TimeRange,
    pub start: Millis,
    pub steps: Vec<IntervalCounts>,
    pub total: IntervalCounts,
}

/// For each range, the counts by step index since the epoch.
#[derive(Default)]
pub struct History([VecDeque<(u64, IntervalCounts)>; TimeRange::ALL.len()]);

impl History {
    /// Drops the statistics of every rule whose name fails `is_active`.
    pub fn retain_rules(&mut self, is_active: impl Fn(&str) -> bool) {
        for (_, counts) in self.0.iter_mut().flatten() {
            counts.retain_rules(&is_active);
        }
    }

    pub fn add(&mut self, now: Millis, mut sample: IntervalCounts) {
        sample.trim();
        for (range, steps) in TimeRange::ALL.iter().zip(&mut self.0) {
            let index = now.0 / range.step_ms;
            // After the clock steps back, later steps would absorb every sample until it caught up.
            steps.retain(|(stored, _)| *stored <= index + 1);
            match steps.back_mut().filter(|(last, _)| *last >= index) {
                Some((_, counts)) => {
                    counts.add(&sample);
                    counts.trim();
                }
                None => steps.push_back((index, sample.clone())),
            }
            steps.retain(|(stored, _)| stored + STEP_COUNT as u64 > index);
        }
    }

    /// Returns the steps of `range`, ending with the latest sample.
    pub fn timeline(&self, range: TimeRange) -> Timeline {
        let stored = &self.0[TimeRange::ALL.iter().position(|other| *other == range).unwrap_or(0)];
        let first =
            stored.back().map_or(0, |(last, _)| (last + 1).saturating_sub(STEP_COUNT as u64));
        let mut steps = vec![IntervalCounts::default(); STEP_COUNT];
        for (index, counts) in stored {
            steps[(index - first) as usize] = counts.clone();
        }
        let total = IntervalCounts::sum(&steps);
        Timeline { range, start: Millis(first * range.step_ms), total, steps }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MIDNIGHT: u64 = 20_000 * 86_400_000;

    #[test]
    fn each_range_retains_its_own_duration() {
        let mut history = History::default();
        let decisions = OutcomeCounts { passed: 3, failed: 1 };
        for second in 0..7_200 {
            let sample =
                IntervalCounts { sampled_ms: 1_000, decisions, ..IntervalCounts::default() };
            history.add(Millis(MIDNIGHT + second * 1_000), sample);
        }
        for (name, seconds) in [("5m", 300), ("1h", 3_600), ("24h", 7_200)] {
            let Timeline { steps, total, .. } = history.timeline(TimeRange::from_name(name));
            assert_eq!(total.decisions, OutcomeCounts { passed: 3 * seconds, failed: seconds });
            assert_eq!(
                steps[STEP_COUNT - 1].per_second(steps[STEP_COUNT - 1].decisions.passed),
                3.0
            );
        }
    }

    #[test]
    fn timeline_follows_a_backward_clock_step() {
        let mut history = History::default();
        for now in [MIDNIGHT + 3_600_000, MIDNIGHT] {
            history.add(Millis(now), IntervalCounts::default());
        }
        assert!(history.timeline(TimeRange::from_name("5m")).start < Millis(MIDNIGHT));
    }

    #[test]
    fn step_retains_the_most_refused_keys() {
        let mut history = History::default();
        let shadow_keys = (0..1_000).map(|count| (("rule", count.to_string()), count)).collect();
        history.add(Millis(MIDNIGHT), IntervalCounts { shadow_keys, ..IntervalCounts::default() });
        let stored = history.timeline(TimeRange::from_name("1h")).total.shadow_keys;
        assert_eq!((stored.len(), stored.values().min()), (128, Some(&872)));
    }
}
