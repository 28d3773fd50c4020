//! Counts decisions by outcome and by rule, never by key.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::fmt;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::{Arc, Mutex, OnceLock};

use foldhash::HashMap;
use thread_local::ThreadLocal;

use super::Latency;
use crate::decision::Reason;
use crate::gate::{Gate, Observation, Observer, WeakGate};
use crate::lock;
use crate::policy::{Policy, Rule};

pub const OUTCOMES: [Option<Reason>; 6] = [
    None,
    Some(Reason::Limit),
    Some(Reason::Never),
    Some(Reason::Banned),
    Some(Reason::Denied),
    Some(Reason::Unavailable),
];

/// Without snapshots, removed rules are dropped once the names number this many more than twice the
/// active ones.
const MIN_PRUNED_RULES: usize = 256;

pub fn outcome_name(reason: Option<Reason>) -> &'static str {
    reason.map_or("allowed", Reason::as_str)
}

#[inline]
fn outcome_index(reason: Option<Reason>) -> usize {
    OUTCOMES.iter().position(|outcome| *outcome == reason).expect("every reason is listed")
}

/// A gate's running totals, from [`GateBuilder::metrics`](crate::GateBuilder::metrics).
///
/// Each thread has its own counters, so counting takes no lock. A rule's counts are dropped after the
/// rule is removed from the gate's policy.
#[derive(Default)]
pub struct Metrics {
    threads: ThreadLocal<ThreadState>,
    registry: Mutex<Registry>,
    /// It is incremented whenever rules are dropped from `registry`.
    generation: AtomicU64,
    gate: OnceLock<WeakGate>,
}

/// A counter that only one thread writes, so that it needs no atomic addition.
#[derive(Default)]
struct Counter(AtomicU64);

#[derive(Default)]
#[repr(align(64))]
struct ThreadTotals {
    outcomes: [Counter; OUTCOMES.len()],
    degraded: Counter,
    /// It is locked only for the decisions that are timed.
    latency: Mutex<Latency>,
}

#[derive(Default)]
struct RuleCounters {
    passed: Counter,
    refused: Counter,
    would_refuse: Counter,
}

/// One thread's references to its own counters.
#[repr(align(64))]
struct ThreadState {
    totals: Arc<ThreadTotals>,
    rules: RefCell<RuleCache>,
}

#[derive(Default)]
struct RuleCache {
    generation: u64,
    by_number: HashMap<usize, Arc<RuleCounters>>,
}

/// The counters of all threads.
#[derive(Default)]
struct Registry {
    totals: Vec<Arc<ThreadTotals>>,
    rules: BTreeMap<&'static str, RegisteredRule>,
    rule_count_after_pruning: usize,
    external_rules: Arc<RulesByName>,
    /// Decisions that are in flight may still use these.
    previous_external_rules: Arc<RulesByName>,
}

struct RegisteredRule {
    /// False for a rule in neither the policy nor the external rules, such as a `#[rate_limit]`'s own.
    is_removable: bool,
    counters: Vec<Arc<RuleCounters>>,
}

type RulesByName = BTreeMap<&'static str, Rule>;

/// A rule's own outcomes, regardless of the other rules.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct RuleCounts {
    /// The checks for which the rule had capacity.
    pub passed: u64,
    /// The checks for which it had none.
    pub refused: u64,
    /// The checks for which it had none while it was a shadow rule.
    pub would_refuse: u64,
}

/// The totals since the gate was built.
#[derive(Clone, Debug, Default)]
pub struct Snapshot {
    outcomes: [u64; OUTCOMES.len()],
    /// The number of degraded decisions.
    pub degraded: u64,
    /// The counts of each active rule that has been evaluated, by name.
    pub rules: BTreeMap<&'static str, RuleCounts>,
    /// The latency of the decisions.
    pub latency: Latency,
    pub(super) external_rules: Arc<RulesByName>,
}

impl Counter {
    #[inline]
    fn increment(&self) {
        self.0.store(self.get() + 1, Relaxed);
    }

    #[inline]
    fn get(&self) -> u64 {
        self.0.load(Relaxed)
    }
}

impl Observer for Metrics {
    fn observe(&self, observation: &Observation<'_>) {
        let ThreadState { totals, rules } = self.threads.get_or(|| self.register_thread());
        let decision = observation.decision();
        totals.outcomes[outcome_index(decision.reason())].increment();
        if decision.is_degraded() {
            totals.degraded.increment();
        }
        if let Some((latency, weight)) = observation.measure_latency() {
            lock(&totals.latency).record(latency, weight);
        }
        let mut cache = rules.borrow_mut();
        let generation = self.generation.load(Acquire);
        if cache.generation != generation {
            cache.drop_unregistered(generation);
        }
        for rule in observation.rules() {
            let register = || self.register_rule(rule.name(), observation.policy);
            let counters = cache.by_number.entry(rule.number()).or_insert_with(register);
            match (rule.had_room(), rule.is_shadow()) {
                (true, _) => counters.passed.increment(),
                (false, false) => counters.refused.increment(),
                (false, true) => counters.would_refuse.increment(),
            }
        }
    }
}

impl RuleCache {
    #[cold]
    fn drop_unregistered(&mut self, generation: u64) {
        self.by_number.retain(|_, counters| Arc::strong_count(counters) > 1);
        self.by_number.shrink_to_fit();
        self.generation = generation;
    }
}

impl Metrics {
    /// Returns the number of decisions. It is cheaper than a snapshot.
    pub fn decisions(&self) -> u64 {
        let registry = lock(&self.registry);
        registry.totals.iter().flat_map(|totals| &totals.outcomes).map(Counter::get).sum()
    }

    /// Returns the sum of every thread's counts.
    pub fn snapshot(&self) -> Snapshot {
        let mut registry = lock(&self.registry);
        self.prune_rules(&mut registry);
        let mut snapshot =
            Snapshot { external_rules: registry.external_rules.clone(), ..Snapshot::default() };
        for totals in &registry.totals {
            for (sum, counter) in snapshot.outcomes.iter_mut().zip(&totals.outcomes) {
                *sum += counter.get();
            }
            snapshot.degraded += totals.degraded.get();
            snapshot.latency.add(&lock(&totals.latency));
        }
        let rules = registry.rules.iter().map(|(&name, rule)| (name, rule.sum_counts()));
        Snapshot { rules: rules.collect(), ..snapshot }
    }

    /// Replaces the set of active rules from outside the policy, before any new one is evaluated. They
    /// have series before their first use, and lose their counts when they leave the set.
    #[doc(hidden)]
    pub fn set_external_rules(&self, rules: RulesByName) {
        let mut registry = lock(&self.registry);
        registry.previous_external_rules =
            std::mem::replace(&mut registry.external_rules, rules.into());
    }

    pub(super) fn attach_gate(&self, gate: &Gate) {
        self.gate.get_or_init(|| gate.downgrade());
    }

    #[cold]
    fn register_thread(&self) -> ThreadState {
        let totals = Arc::<ThreadTotals>::default();
        lock(&self.registry).totals.push(totals.clone());
        ThreadState { totals, rules: RefCell::default() }
    }

    /// Creates this thread's counters for the rule `name`, which was evaluated under `policy`.
    #[cold]
    fn register_rule(&self, name: &'static str, policy: &Policy) -> Arc<RuleCounters> {
        let mut registry = lock(&self.registry);
        if registry.rules.len() >= 2 * registry.rule_count_after_pruning + MIN_PRUNED_RULES {
            self.prune_rules(&mut registry);
        }
        let is_removable = policy.rule(name).is_some()
            || registry.external_rules.contains_key(name)
            || registry.previous_external_rules.contains_key(name);
        let counters = Arc::<RuleCounters>::default();
        let rule = RegisteredRule { is_removable, counters: Vec::new() };
        registry.rules.entry(name).or_insert(rule).counters.push(counters.clone());
        counters
    }

    /// Drops the rules that are no longer active. Each thread drops its references at its next decision.
    fn prune_rules(&self, registry: &mut Registry) {
        let Some(gate) = self.gate.get().and_then(WeakGate::upgrade) else { return };
        let policy = gate.policy();
        let Registry { rules, external_rules, .. } = registry;
        let previous_count = rules.len();
        rules.retain(|name, rule| {
            !rule.is_removable || policy.rule(name).is_some() || external_rules.contains_key(name)
        });
        if rules.len() < previous_count {
            self.generation.fetch_add(1, Release);
        }
        registry.rule_count_after_pruning = registry.rules.len();
    }
}

impl fmt::Debug for Metrics {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Metrics").field("decisions", &self.decisions()).finish_non_exhaustive()
    }
}

impl RegisteredRule {
    fn sum_counts(&self) -> RuleCounts {
        self.counters.iter().fold(RuleCounts::default(), |sum, counters| RuleCounts {
            passed: sum.passed + counters.passed.get(),
            refused: sum.refused + counters.refused.get(),
            would_refuse: sum.would_refuse + counters.would_refuse.get(),
        })
    }
}

impl Snapshot {
    /// Returns the number of decisions.
    pub fn decisions(&self) -> u64 {
        self.outcomes.iter().sum()
    }

    /// Returns the number of decisions refused for `reason`, or with `None` the number allowed.
    pub fn outcome(&self, reason: Option<Reason>) -> u64 {
        self.outcomes[outcome_index(reason)]
    }
}

#[cfg(test)]
mod tests;
