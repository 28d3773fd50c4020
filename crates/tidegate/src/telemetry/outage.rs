//! Logs each outage of the collector once, with its cause. The SDK would log each failed export,
//! which under load is hundreds per second.

use std::error::Error;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use arc_swap::ArcSwapOption;
use opentelemetry_http::{Bytes, HttpClient, HttpError, Request, Response};
use opentelemetry_sdk::Resource;
use opentelemetry_sdk::error::OTelSdkResult;
use opentelemetry_sdk::metrics::Temporality;
use opentelemetry_sdk::metrics::data::ResourceMetrics;
use opentelemetry_sdk::metrics::exporter::PushMetricExporter;
use opentelemetry_sdk::trace::{SpanData, SpanExporter};
use reqwest::blocking::Client;

use crate::redact::Redactor;

#[derive(Debug)]
pub struct OutageLog {
    is_failing: AtomicBool,
    /// The cause of the last failed HTTP request, which the exporter reports only as a network
    /// error.
    network_cause: ArcSwapOption<String>,
    redactor: Redactor,
}

/// An exporter, or its HTTP client, that reports the result of each call to an [`OutageLog`].
#[derive(Debug)]
pub struct Monitored<T>(T, Arc<OutageLog>);

impl OutageLog {
    pub fn new(redactor: Redactor) -> Arc<Self> {
        Arc::new(Self { is_failing: false.into(), network_cause: ArcSwapOption::empty(), redactor })
    }

    pub fn wrap<T>(self: &Arc<Self>, inner: T) -> Monitored<T> {
        Monitored(inner, self.clone())
    }

    fn record_result(&self, signal: &str, result: OTelSdkResult) -> OTelSdkResult {
        match (self.is_failing.swap(result.is_err(), Relaxed), result) {
            (false, Err(error)) => {
                let cause = self.network_cause.load_full().unwrap_or(error.to_string().into());
                let cause = self.redactor.redact(cause);
                tracing::error!("dropping {signal}, as they cannot be sent: {cause}");
            }
            (true, Ok(())) => tracing::info!("the collector accepts {signal} again"),
            _ => {}
        }
        Ok(())
    }
}

#[async_trait::async_trait]
impl HttpClient for Monitored<Client> {
    async fn send_bytes(&self, request: Request<Bytes>) -> Result<Response<Bytes>, HttpError> {
        let response = self.0.send_bytes(request).await;
        let cause = response.as_ref().err().and_then(|error| find_root_cause(&**error));
        self.1.network_cause.store(cause.map(Arc::new));
        response
    }
}

/// Returns the root cause, unless it is the client's own error, which quotes a URL that may hold a
/// secret.
fn find_root_cause(error: &(dyn Error + 'static)) -> Option<String> {
    let root = std::iter::successors(Some(error), |&error| error.source()).last();
    root.filter(|cause| !cause.is::<reqwest::Error>()).map(ToString::to_string)
}

impl<E: SpanExporter> SpanExporter for Monitored<E> {
    async fn export(&self, batch: Vec<SpanData>) -> OTelSdkResult {
        self.1.record_result("spans", self.0.export(batch).await)
    }

    fn set_resource(&mut self, resource: &Resource) {
        self.0.set_resource(resource);
    }
}

impl<E: PushMetricExporter> PushMetricExporter for Monitored<E> {
    async fn export(&self, metrics: &ResourceMetrics) -> OTelSdkResult {
        self.1.record_result("metrics", self.0.export(metrics).await)
    }

    fn force_flush(&self) -> OTelSdkResult {
        self.0.force_flush()
    }

    fn shutdown_with_timeout(&self, timeout: Duration) -> OTelSdkResult {
        self.0.shutdown_with_timeout(timeout)
    }

    fn temporality(&self) -> Temporality {
        self.0.temporality()
    }
}
