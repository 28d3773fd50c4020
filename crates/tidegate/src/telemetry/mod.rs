//! Counts and times decisions, and exports them to OpenTelemetry as metrics and spans.
//!
//! [`Gate::from_file`](crate::Gate) configures this from the `telemetry` key and the `OTEL_*`
//! variables. In code:
//!
//! ```no_run
//! use tidegate::Gate;
//! use tidegate::telemetry::{Telemetry, TelemetrySettings};
//!
//! # #[tokio::main] async fn main() -> Result<(), tidegate::Invalid> {
//! let settings = TelemetrySettings::default().otlp_endpoint("http://localhost:4317")?;
//! // Or `Telemetry::global()`, if the application has set OpenTelemetry up itself.
//! let gate = Gate::builder().telemetry(Telemetry::otlp(&settings)?).build();
//! gate.shutdown().await; // Flushes the exporters.
//! # Ok(()) }
//! ```
//!
//! No exported data contains a key, or the value of an attribute.

mod instruments;
mod latency;
mod metric_families;
mod metrics;
mod otlp;
mod outage;
mod settings;
mod span;

use std::fmt;

pub use latency::Latency;
#[doc(hidden)]
pub use metric_families::{MetricFamily, MetricKind};
pub use metrics::{Metrics, RuleCounts, Snapshot};
use opentelemetry::InstrumentationScope;
use opentelemetry::global::{self, BoxedTracer};
use opentelemetry::metrics::{Histogram, Meter};
pub use settings::{Protocol, TelemetrySettings};
pub use span::Trace;

/// The destination of a gate's spans and metrics. The default exports nothing.
#[derive(Default)]
#[must_use]
pub struct Telemetry {
    tracer: Option<BoxedTracer>,
    meters: Option<Meters>,
    exporters: Option<otlp::Exporters>,
}

struct Meters {
    meter: Meter,
    durations: Histogram<f64>,
}

fn create_scope() -> InstrumentationScope {
    InstrumentationScope::builder("tidegate").with_version(env!("CARGO_PKG_VERSION")).build()
}

impl Meters {
    fn new(meter: Meter) -> Self {
        let durations = meter.f64_histogram("tidegate.decision_duration").with_unit("s");
        let durations = durations.with_description("Decision latency");
        Self { durations: durations.with_boundaries(Latency::bounds().collect()).build(), meter }
    }
}

impl Telemetry {
    /// Uses the providers that the application has set in `opentelemetry::global`. The application
    /// must flush them.
    pub fn global() -> Self {
        Self {
            tracer: Some(global::tracer_with_scope(create_scope())),
            meters: Some(Meters::new(global::meter_with_scope(create_scope()))),
            exporters: None,
        }
    }

    fn is_enabled(&self) -> bool {
        self.tracer.is_some() || self.meters.is_some()
    }
}

impl fmt::Debug for Telemetry {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Telemetry").field("is_enabled", &self.is_enabled()).finish_non_exhaustive()
    }
}
