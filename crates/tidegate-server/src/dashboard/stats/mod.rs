//! Statistics for the charts, sampled once per second from existing counters.

mod shadow;
mod time_series;
mod top_keys;

use std::sync::{Arc, Mutex};
use std::time::Duration;

use foldhash::HashMap;
pub use shadow::ShadowObserver;
use tidegate::store::Store;
use tidegate::telemetry::{self, Latency};
use tidegate::{Gate, Millis};
use time_series::History;
pub use time_series::{IntervalCounts, OutcomeCounts, RuleCounts, STEP_COUNT, TimeRange, Timeline};
use tokio::task::JoinSet;
pub use top_keys::TopKeysCache;

use super::access::generate_random_bytes;
use crate::base::mutex::lock;
use crate::web::{Metrics, ServerState};

const SAMPLE_INTERVAL: Duration = Duration::from_secs(1);

pub struct NodeStats {
    /// Distinguishes this process's statistics from those of other nodes and earlier runs.
    pub id: String,
    history: Arc<Mutex<History>>,
    /// Aborts the sampling task on drop.
    _sampling: JoinSet<()>,
}

impl NodeStats {
    pub fn start(state: Arc<ServerState>, shadow_observer: Arc<ShadowObserver>) -> Self {
        let history = Arc::<Mutex<History>>::default();
        let mut previous = Counters::read(&state.gate, &state.metrics);

        lock(&history).add(previous.time, IntervalCounts::default());
        let shared_history = history.clone();
        let mut sampling = JoinSet::new();
        sampling.spawn(async move {
            let ServerState { gate, metrics, .. } = &*state;
            loop {
                tokio::time::sleep(SAMPLE_INTERVAL).await;
                let shadow_keys = shadow_observer.take_counts();
                let current = Counters::read(gate, metrics);
                let mut sample = IntervalCounts {
                    shadow_keys,
                    breaker: gate.store().map(|store| store.status().breaker).unwrap_or_default(),
                    nodes: gate.store().map_or(1, Store::nodes),
                    ..current.since(&previous)
                };
                // The gate's metrics drop the rules that were removed.
                let is_active = |name: &str| current.rules.contains_key(name);
                sample.retain_rules(is_active);
                let mut history = lock(&shared_history);
                if !previous.rules.keys().all(|name| is_active(name)) {
                    history.retain_rules(is_active);
                }
                history.add(current.time, sample);
                previous = current;
            }
        });
        let id = format!("{:x}", u64::from_le_bytes(generate_random_bytes()));
        Self { id, history, _sampling: sampling }
    }

    pub fn timeline(&self, range: TimeRange) -> Timeline {
        lock(&self.history).timeline(range)
    }
}

/// The totals since the node started.
struct Counters {
    time: Millis,
    decisions: OutcomeCounts,
    rules: HashMap<&'static str, RuleCounts>,
    latency: Latency,
    store_calls: OutcomeCounts,
}

impl Counters {
    fn read(gate: &Gate, metrics: &Metrics) -> Self {
        let store = gate.store().map(Store::status).unwrap_or_default();
        let snapshot = metrics.snapshot();
        let allowed = snapshot.outcome(None);
        let rules = snapshot.rules.iter();
        Self {
            time: gate.now(),
            decisions: OutcomeCounts { passed: allowed, failed: snapshot.decisions() - allowed },
            rules: rules
                .map(|(&rule, counts)| {
                    let telemetry::RuleCounts { passed, refused, would_refuse, .. } = *counts;
                    (rule, RuleCounts { passed, refused, would_refuse })
                })
                .collect(),
            latency: snapshot.latency,
            store_calls: OutcomeCounts { passed: store.answered, failed: store.failures },
        }
    }

    fn since(&self, previous: &Self) -> IntervalCounts {
        let rules = self.rules.iter().map(|(&rule, counts)| {
            let earlier = previous.rules.get(rule).copied().unwrap_or_default();
            (rule, counts.combine(earlier, u64::saturating_sub))
        });
        IntervalCounts {
            sampled_ms: self.time.since(previous.time),
            decisions: self.decisions.since(previous.decisions),
            rules: rules.filter(|(_, counts)| counts.total() > 0).collect(),
            latency: self.latency.since(&previous.latency),
            store_calls: self.store_calls.since(previous.store_calls),
            ..IntervalCounts::default()
        }
    }
}
