//! A gate's metrics, in one form for both Prometheus and OpenTelemetry.

use std::collections::BTreeMap;

use super::Snapshot;
use super::metrics::{OUTCOMES, outcome_name};
use crate::gate::Gate;
use crate::policy::Rule;
use crate::store::{BreakerState, Store};
use crate::usage_loss::UsageLossKind;

type Labels = Vec<(&'static str, &'static str)>;

/// The type of a metric.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum MetricKind {
    /// A total since the start.
    Counter,
    /// A current value.
    Gauge,
}

/// A metric with the current value of each series.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct MetricFamily {
    /// The metric's type.
    pub kind: MetricKind,
    /// The metric's name, without a prefix.
    pub name: &'static str,
    /// The metric's description.
    pub help: &'static str,
    /// Each series' labels and value.
    pub series: Vec<(Labels, u64)>,
}

impl MetricFamily {
    /// Creates a counter without labels.
    pub fn counter(name: &'static str, help: &'static str, total: u64) -> Self {
        Self::new(MetricKind::Counter, name, help, [([], total)])
    }

    /// Creates a gauge without labels.
    pub fn gauge(name: &'static str, help: &'static str, value: impl Into<u64>) -> Self {
        Self::new(MetricKind::Gauge, name, help, [([], value.into())])
    }

    fn new<const LABELS: usize>(
        kind: MetricKind,
        name: &'static str,
        help: &'static str,
        series: impl IntoIterator<Item = ([(&'static str, &'static str); LABELS], u64)>,
    ) -> Self {
        let series = series.into_iter().map(|(labels, value)| (labels.into(), value)).collect();
        Self { kind, name, help, series }
    }
}

impl Snapshot {
    /// Returns these totals, except the latency, and the state of their `gate`. Each active rule
    /// has its series before it is first evaluated.
    #[doc(hidden)]
    pub fn list_metric_families(&self, gate: &Gate) -> Vec<MetricFamily> {
        let policy = gate.policy();
        let memory = gate.memory().stats();
        let outcomes =
            OUTCOMES.map(|reason| ([("outcome", outcome_name(reason))], self.outcome(reason)));
        let help = "Decisions, allowed or by reason of refusal";
        let mut families = vec![
            MetricFamily::new(MetricKind::Counter, "decisions", help, outcomes),
            self.build_rule_checks(policy.iter_rules().chain(self.external_rules.values())),
            MetricFamily::counter("degraded_decisions", "Decisions marked degraded", self.degraded),
            MetricFamily::counter(
                "memory_overflows",
                "Charges to an overflow counter because the table was full",
                memory.overflowed,
            ),
            MetricFamily::gauge(
                "memory_keys",
                "Counters in memory, idle ones included",
                memory.keys,
            ),
            MetricFamily::gauge(
                "memory_max_keys",
                "The maximum number of counters in memory",
                memory.max_keys,
            ),
            MetricFamily::gauge(
                "open_leases",
                "Leases with unused quota",
                gate.count_open_leases(),
            ),
            MetricFamily::gauge("rules", "Active rules", policy.rule_count() as u64),
            MetricFamily::gauge(
                "usage_lost",
                "Kinds of unintended usage loss detected in the last hour",
                gate.usage_losses()
                    .iter()
                    .filter(|loss| loss.kind != UsageLossKind::RuleChanged)
                    .count() as u64,
            ),
        ];
        families.extend(
            gate.extensions()
                .audit_sink
                .iter()
                .flat_map(|sink| list_database_metrics(sink.status())),
        );
        let fallbacks = policy.identification().fallback_log().list_totals();
        families.push(MetricFamily::new(
            MetricKind::Counter,
            "identity_fallbacks",
            "Tokens, signing keys, forwarding headers and attributes that were not used, by cause",
            fallbacks.map(|(cause, total)| ([("cause", cause)], total)),
        ));
        families.extend(gate.store().into_iter().flat_map(list_store_metrics));
        families
    }

    fn build_rule_checks<'a>(&self, active_rules: impl Iterator<Item = &'a Rule>) -> MetricFamily {
        let mut series = BTreeMap::new();
        for rule in active_rules {
            let refusal = if rule.is_shadow() { "would_refuse" } else { "refused" };
            series.extend(["passed", refusal].map(|outcome| ((rule.name(), outcome), 0)));
        }
        for (&name, counts) in &self.rules {
            let outcomes = [
                ("passed", counts.passed),
                ("refused", counts.refused),
                ("would_refuse", counts.would_refuse),
            ];
            let nonzero = outcomes.into_iter().filter(|&(_, count)| count > 0);
            series.extend(nonzero.map(|(outcome, count)| ((name, outcome), count)));
        }
        let series = (series.into_iter())
            .map(|((rule, outcome), count)| ([("rule", rule), ("outcome", outcome)], count));
        let help = "Checks by rule and outcome";
        MetricFamily::new(MetricKind::Counter, "rule_checks", help, series)
    }
}

fn list_database_metrics(status: crate::gate::DatabaseStatus) -> [MetricFamily; 3] {
    [
        MetricFamily::counter(
            "audit_unlogged",
            "Decisions that could not be logged",
            status.unlogged,
        ),
        MetricFamily::gauge(
            "audit_spooled_bytes",
            "Bytes in the audit spool",
            status.spooled_bytes,
        ),
        MetricFamily::gauge(
            "database_error",
            "1 while the database or the spool fails",
            status.error.is_some(),
        ),
    ]
}

fn list_store_metrics(store: &dyn Store) -> [MetricFamily; 3] {
    let status = store.status();
    let calls = [("answered", status.answered), ("failed", status.failures)];
    let states = [BreakerState::Closed, BreakerState::HalfOpen, BreakerState::Open];
    [
        MetricFamily::new(
            MetricKind::Counter,
            "store_calls",
            "Calls to the store, each for one or more decisions",
            calls.map(|(outcome, count)| ([("outcome", outcome)], count)),
        ),
        MetricFamily::gauge("store_nodes", "Nodes last seen using the store", store.nodes()),
        MetricFamily::new(
            MetricKind::Gauge,
            "store_breaker",
            "1 for the breaker's state",
            states.map(|state| ([("state", state.as_str())], (state == status.breaker).into())),
        ),
    ]
}
