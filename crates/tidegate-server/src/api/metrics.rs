//! `GET /metrics`: the gate's metrics and the server's, in the OpenMetrics format.

use std::fmt;
use std::sync::Arc;

use axum::extract::State;
use axum::http::StatusCode;
use axum::http::header::CONTENT_TYPE;
use axum::response::IntoResponse;
use prometheus_client::collector::Collector;
use prometheus_client::encoding::{DescriptorEncoder, MetricEncoder, NoLabelSet};
use prometheus_client::metrics::MetricType;
use prometheus_client::registry::{Registry, Unit};
use tidegate::Gate;
use tidegate::telemetry::{Latency, MetricFamily, MetricKind};

use crate::web::{ApiError, Health, Metrics, ServerState};

fn collect_server_metrics(metrics: &Metrics, gate: &Gate, health: &Health) -> Vec<MetricFamily> {
    let health = health.build_report(gate);
    vec![
        MetricFamily::counter(
            "bad_requests",
            "Checks rejected as invalid",
            metrics.bad_request_count(),
        ),
        MetricFamily::gauge(
            "decisions_per_second",
            "Decisions per second over the last ten seconds",
            metrics.decisions_per_second(),
        ),
        MetricFamily::gauge(
            "rules_error",
            "1 while the latest rules or Envoy configuration files cannot be read or are invalid",
            health.rules_error.or(health.envoy_error).is_some(),
        ),
        MetricFamily::gauge(
            "counters_error",
            "1 while saving the counters fails",
            health.counters_error.is_some(),
        ),
    ]
}

struct Exporter(Arc<ServerState>);

impl fmt::Debug for Exporter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Exporter")
    }
}

/// Builds the Prometheus registry, and registers the server's metrics for OTLP export.
pub fn build_registry(state: &Arc<ServerState>) -> Arc<Registry> {
    // The gate owns this closure, so capturing `state` would create a reference cycle.
    let metrics = state.metrics.clone();
    let health = state.health.clone();
    state.gate.register_metrics(move |gate| collect_server_metrics(&metrics, gate, &health));
    let mut registry = Registry::with_prefix("tidegate");
    registry.register_collector(Box::new(Exporter(state.clone())));
    Arc::new(registry)
}

impl Collector for Exporter {
    fn encode(&self, mut encoder: DescriptorEncoder<'_>) -> fmt::Result {
        let ServerState { gate, metrics, health, .. } = &*self.0;
        let snapshot = metrics.snapshot();
        let mut families = snapshot.list_metric_families(gate);
        families.extend(collect_server_metrics(metrics, gate, health));
        families.iter().try_for_each(|family| encode_family(&mut encoder, family))?;
        encode_latency(&mut encoder, &snapshot.latency)
    }
}

fn encode_family(encoder: &mut DescriptorEncoder<'_>, family: &MetricFamily) -> fmt::Result {
    let is_counter = family.kind == MetricKind::Counter;
    let write = |series: &mut MetricEncoder<'_>, value: &u64| match is_counter {
        true => series.encode_counter::<NoLabelSet, _, u64>(value, None),
        false => series.encode_gauge(value),
    };
    let kind = if is_counter { MetricType::Counter } else { MetricType::Gauge };
    let mut metric = encoder.encode_descriptor(family.name, family.help, None, kind)?;
    family.series.iter().try_for_each(|(labels, value)| match labels.is_empty() {
        true => write(&mut metric, value),
        false => write(&mut metric.encode_family(labels)?, value),
    })
}

fn encode_latency(encoder: &mut DescriptorEncoder<'_>, latency: &Latency) -> fmt::Result {
    let buckets = Vec::from_iter(latency.buckets());
    let help = "Sampled decision latency";
    encoder
        .encode_descriptor("decision_duration", help, Some(&Unit::Seconds), MetricType::Histogram)?
        .encode_histogram::<NoLabelSet>(
            latency.total().as_secs_f64(),
            latency.count(),
            &buckets,
            None,
        )
}

/// Read the metrics
///
/// In the OpenMetrics text format, for Prometheus.
#[utoipa::path(get, path = "/metrics", tag = "Operations", operation_id = "metrics", responses(
    (status = 200, description = "The metrics", body = String, content_type = "application/openmetrics-text"),
    (status = 403, description = "Not a client", body = ApiError),
))]
pub async fn get_metrics(
    State(registry): State<Arc<Registry>>,
) -> Result<impl IntoResponse, StatusCode> {
    let mut text = String::new();
    prometheus_client::encoding::text::encode(&mut text, &registry)
        .map_err(|_| StatusCode::INTERNAL_SERVER_ERROR)?;
    Ok(([(CONTENT_TYPE, "application/openmetrics-text; version=1.0.0; charset=utf-8")], text))
}
