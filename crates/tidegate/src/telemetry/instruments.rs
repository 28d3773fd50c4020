//! Attaches metrics and telemetry to a gate.

use std::sync::Arc;

use opentelemetry::KeyValue;
use opentelemetry::metrics::AsyncInstrument;

use super::{MetricFamily, MetricKind, Metrics, Telemetry, span};
use crate::gate::{BackgroundTask, Gate, GateBuilder, Observation, Observer, Timing};
use crate::runtime::BoxFuture;

/// Connects a gate's [`Metrics`] to its policy and its telemetry.
struct MetricsTask(Arc<Metrics>);

impl BackgroundTask for MetricsTask {
    fn start(&self, gate: &Gate) {
        let metrics = self.0.clone();
        metrics.attach_gate(gate);
        gate.register_metrics(move |gate| metrics.snapshot().list_metric_families(gate));
    }
}

impl Observer for Telemetry {
    fn observe(&self, observation: &Observation<'_>) {
        let Some((latency, _)) = observation.measure_latency() else { return };
        if let Some(meters) = &self.meters {
            meters.durations.record(latency.as_secs_f64(), &[]);
        }
        if let Some(tracer) = &self.tracer {
            span::record_span(tracer, latency, observation);
        }
    }
}

impl BackgroundTask for Telemetry {
    fn close(&self) -> BoxFuture<'_, ()> {
        Box::pin(async {
            if let Some(exporters) = &self.exporters {
                exporters.shut_down().await;
            }
        })
    }
}

impl GateBuilder {
    /// Makes the gate count its decisions and time a sample of them, and returns the totals.
    pub fn metrics(&mut self) -> Arc<Metrics> {
        if let Some(MetricsTask(metrics)) = self.extensions.get_task() {
            return metrics.clone();
        }
        let metrics = Arc::<Metrics>::default();
        self.extensions.timing = self.extensions.timing.max(Timing::Sampled);
        self.extensions.observers.push(metrics.clone());
        self.extensions.set_task(Arc::new(MetricsTask(metrics.clone())));
        metrics
    }

    /// Exports metrics, and a span for each decision, to `telemetry`. It replaces any earlier one.
    pub fn telemetry(mut self, telemetry: Telemetry) -> Self {
        if let Some(previous) = self.extensions.get_task::<Telemetry>().map(std::ptr::from_ref) {
            self.extensions.observers.retain(|other| !std::ptr::addr_eq(&**other, previous));
        }
        let telemetry = Arc::new(telemetry);
        self.extensions.tracer = telemetry.tracer.is_some().then(|| telemetry.clone() as _);
        if telemetry.is_enabled() {
            self.metrics();
            self.extensions.timing = Timing::Always;
            self.extensions.observers.push(telemetry.clone());
        }
        self.extensions.set_task(telemetry);
        self
    }
}

impl Gate {
    /// Adds to the metrics that the telemetry exports, if it exports any. `read` is called at each export,
    /// and must always return the same names.
    #[doc(hidden)]
    pub fn register_metrics(
        &self,
        read: impl Fn(&Self) -> Vec<MetricFamily> + Send + Sync + 'static,
    ) {
        let telemetry = self.extensions().get_task::<Telemetry>();
        let Some(meters) = telemetry.and_then(|telemetry| telemetry.meters.as_ref()) else {
            return;
        };
        let read = Arc::new(read);
        for MetricFamily { kind, name, help, .. } in read(self) {
            let read = read.clone();
            let gate = self.downgrade();
            let report = move |instrument: &dyn AsyncInstrument<u64>| {
                let families = gate.upgrade().map_or_default(|gate| read(&gate));
                let family = families.into_iter().find(|family| family.name == name);
                for (labels, value) in family.into_iter().flat_map(|family| family.series) {
                    let labels = labels.into_iter().map(|(key, value)| KeyValue::new(key, value));
                    instrument.observe(value, &labels.collect::<Vec<_>>());
                }
            };
            let name = format!("tidegate.{name}");
            match kind {
                MetricKind::Counter => {
                    let counter = meters.meter.u64_observable_counter(name);
                    counter.with_description(help).with_callback(report).build();
                }
                MetricKind::Gauge => {
                    let gauge = meters.meter.u64_observable_gauge(name);
                    gauge.with_description(help).with_callback(report).build();
                }
            }
        }
    }
}
