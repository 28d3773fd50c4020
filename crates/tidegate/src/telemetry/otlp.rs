//! Exports over OTLP. The exporters run on their own threads behind a bounded queue, so neither a
//! decision nor the application's runtime waits for the collector.

use std::error::Error;
use std::sync::mpsc;
use std::time::Duration;

use opentelemetry::global::BoxedTracer;
use opentelemetry::metrics::MeterProvider;
use opentelemetry::trace::TracerProvider;
use opentelemetry::{Key, KeyValue};
use opentelemetry_otlp::tonic_types::transport::ClientTlsConfig;
use opentelemetry_otlp::{
    MetricExporter, OTEL_EXPORTER_OTLP_TIMEOUT, OTEL_EXPORTER_OTLP_TIMEOUT_DEFAULT, SpanExporter,
    WithExportConfig, WithHttpConfig, WithTonicConfig,
};
use opentelemetry_sdk::Resource;
use opentelemetry_sdk::metrics::{Instrument, SdkMeterProvider, Stream};
use opentelemetry_sdk::trace::SdkTracerProvider;
use reqwest::blocking::Client;
use tokio::runtime::{Builder, Runtime};
use tokio::sync::watch;
use tokio::task::spawn_blocking;

use super::outage::OutageLog;
use super::settings::{Destination, read_environment};
use super::{Meters, Protocol, Telemetry, TelemetrySettings, create_scope};
use crate::error::Invalid;

const FLUSH_TIMEOUT: Duration = Duration::from_secs(3);
/// The SDK's default merges the series beyond 2,000 into one, and each rule has two.
const MAX_RULE_SERIES: usize = 100_000;

type BoxError = Box<dyn Error + Send + Sync>;

/// A handle to the exporters' thread. Dropping it makes them flush and stop, without waiting.
pub struct Exporters(watch::Sender<()>);

#[derive(Clone)]
struct Providers {
    traces: Option<SdkTracerProvider>,
    metrics: Option<SdkMeterProvider>,
}

impl Telemetry {
    /// Exports to the collector that `settings` or the `OTEL_*` variables name, which need not be
    /// running yet. If they name none, nothing is exported.
    ///
    /// # Errors
    ///
    /// Fails if an `OTEL_*` variable is invalid, or if an exporter cannot be created.
    pub fn otlp(settings: &TelemetrySettings) -> Result<Self, Invalid> {
        let traces = settings.resolve_destination("traces", &read_environment)?;
        let metrics = settings.resolve_destination("metrics", &read_environment)?;
        if traces.is_none() && metrics.is_none() {
            return Ok(Self::default());
        }
        let (providers, exporters) = start_exporters(traces, metrics, build_resource(settings))
            .map_err(|cause| Invalid::new(format!("cannot set up OTLP: {cause}")))?;
        let tracer = providers.traces.map(|provider| provider.tracer_with_scope(create_scope()));
        Ok(Self {
            tracer: tracer.map(|tracer| BoxedTracer::new(Box::new(tracer))),
            meters: providers
                .metrics
                .map(|provider| Meters::new(provider.meter_with_scope(create_scope()))),
            exporters: Some(exporters),
        })
    }
}

impl Exporters {
    pub async fn shut_down(&self) {
        self.0.send_replace(());
        if tokio::time::timeout(FLUSH_TIMEOUT, self.0.closed()).await.is_err() {
            tracing::warn!("timed out flushing telemetry to the OTLP collector at shutdown");
        }
    }
}

fn start_exporters(
    traces: Option<Destination>,
    metrics: Option<Destination>,
    resource: Resource,
) -> Result<(Providers, Exporters), BoxError> {
    let (stop_sender, mut stop_receiver) = watch::channel(());
    let (result_sender, result_receiver) = mpsc::channel();
    let open = move || {
        let runtime = Builder::new_current_thread().enable_all().build()?;
        Ok::<_, BoxError>((Providers::open(&runtime, traces, metrics, resource)?, runtime))
    };
    std::thread::Builder::new().name("tidegate-otlp".to_owned()).spawn(move || match open() {
        Ok((providers, runtime)) => {
            let _ = result_sender.send(Ok(providers.clone()));
            // This drives the gRPC connections until shutdown.
            let _ = runtime.block_on(stop_receiver.changed());
            runtime.block_on(providers.close());
        }
        Err(error) => drop(result_sender.send(Err(error))),
    })?;
    Ok((result_receiver.recv()??, Exporters(stop_sender)))
}

/// The builders of the two exporters have no trait in common.
macro_rules! exporter {
    ($exporter:ty, $signal:literal, $destination:expr) => {{
        let destination: Destination = $destination;
        let builder = <$exporter>::builder();
        let outage = OutageLog::new(destination.redactor.clone());
        let exporter = match destination.protocol {
            Protocol::Grpc => {
                let mut builder = builder.with_tonic().with_endpoint(destination.url.as_str());
                if destination.url.scheme() == "https" {
                    builder = builder.with_tls_config(ClientTlsConfig::new().with_native_roots());
                }
                builder.build()?
            }
            Protocol::HttpProtobuf => (builder.with_http().with_endpoint(destination.url.as_str()))
                .with_protocol(opentelemetry_otlp::Protocol::HttpBinary)
                .with_http_client(outage.wrap(build_http_client(&destination)?))
                .build()?,
        };
        tracing::info!("sending {} to {destination}", $signal);
        outage.wrap(exporter)
    }};
}

impl Providers {
    fn open(
        runtime: &Runtime,
        traces: Option<Destination>,
        metrics: Option<Destination>,
        resource: Resource,
    ) -> Result<Self, BoxError> {
        let _entered = runtime.enter();
        let mut providers = Self { traces: None, metrics: None };
        if let Some(destination) = traces {
            let builder = SdkTracerProvider::builder().with_resource(resource.clone());
            let exporter = exporter!(SpanExporter, "traces", destination);
            providers.traces = Some(builder.with_batch_exporter(exporter).build());
        }
        if let Some(destination) = metrics {
            let raise_series_limit = |instrument: &Instrument| {
                let stream = Stream::builder().with_cardinality_limit(MAX_RULE_SERIES).build();
                stream.ok().filter(|_| instrument.name() == "tidegate.rule_checks")
            };
            let builder =
                SdkMeterProvider::builder().with_resource(resource).with_view(raise_series_limit);
            let exporter = exporter!(MetricExporter, "metrics", destination);
            providers.metrics = Some(builder.with_periodic_exporter(exporter).build());
        }
        Ok(providers)
    }

    /// Flushes and stops the providers. The exporters log their own failures.
    async fn close(self) {
        let traces = spawn_blocking(|| self.traces.map(|provider| provider.shutdown()));
        let metrics = spawn_blocking(|| self.metrics.map(|provider| provider.shutdown()));
        let _ = tokio::join!(traces, metrics);
    }
}

fn build_http_client(destination: &Destination) -> reqwest::Result<Client> {
    let timeout =
        read_environment(OTEL_EXPORTER_OTLP_TIMEOUT).and_then(|text| text.trim().parse().ok());
    let timeout = timeout.map_or(OTEL_EXPORTER_OTLP_TIMEOUT_DEFAULT, Duration::from_millis);
    // A redirect would forward the API key to another host.
    let client = Client::builder().timeout(timeout).redirect(reqwest::redirect::Policy::none());
    // Plain HTTP must work on a system that has no certificates.
    if destination.url.scheme() == "http" { client.tls_certs_only([]) } else { client }.build()
}

fn build_resource(settings: &TelemetrySettings) -> Resource {
    let detected = Resource::builder().build();
    let name = detected.get(&Key::new("service.name")).map(|name| name.to_string());
    let name = name.filter(|name| !name.starts_with("unknown_service"));
    let name =
        read_environment("OTEL_SERVICE_NAME").or(name).or_else(|| settings.service_name.clone());
    Resource::builder_empty()
        // Without an instance id, the totals of several nodes would form one series.
        .with_attribute(KeyValue::new(
            "service.instance.id",
            format!("{:032x}", crate::random_u128()),
        ))
        .with_attributes(
            detected.iter().map(|(key, value)| KeyValue::new(key.clone(), value.clone())),
        )
        .with_service_name(name.unwrap_or_else(|| "tidegate".to_owned()))
        .build()
}
