//! An OTLP receiver, for gRPC and HTTP on one port.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard};

use axum::body::Bytes;
use axum::http::HeaderMap;
use axum::routing::post;
use opentelemetry_proto::tonic::collector::metrics::v1::metrics_service_server::{
    MetricsService, MetricsServiceServer,
};
use opentelemetry_proto::tonic::collector::metrics::v1::{
    ExportMetricsServiceRequest as Metrics, ExportMetricsServiceResponse as MetricsResponse,
};
use opentelemetry_proto::tonic::collector::trace::v1::trace_service_server::{
    TraceService, TraceServiceServer,
};
use opentelemetry_proto::tonic::collector::trace::v1::{
    ExportTraceServiceRequest as Traces, ExportTraceServiceResponse as TracesResponse,
};
use opentelemetry_proto::tonic::common::v1::{AnyValue, KeyValue, any_value};
use opentelemetry_proto::tonic::metrics::v1::{metric::Data, number_data_point};
use opentelemetry_proto::tonic::trace::v1::Span;
use prost::Message;
use serde_json::Value;
use tokio::runtime::{Builder, Runtime};
use tonic::service::Routes;
use tonic::transport::server::TcpIncoming;
use tonic::transport::{Identity, Server, ServerTlsConfig};
use tonic::{Request, Response, Status};

#[derive(Debug, Default)]
pub struct Received {
    pub spans: Vec<Span>,
    /// The latest value of each series, keyed by `name{label=value,…}`. A histogram's value is its
    /// count.
    pub metrics: BTreeMap<String, i64>,
    pub resources: Vec<Value>,
    pub headers: Vec<HeaderMap>,
}

#[derive(Clone, Default)]
struct Recorder(Arc<Mutex<Received>>);

/// Serves until dropped.
pub struct Collector {
    pub url: String,
    recorder: Recorder,
    _runtime: Runtime,
}

pub fn to_json(attributes: &[KeyValue]) -> Value {
    fn convert(value: &AnyValue) -> Value {
        match value.value.as_ref().unwrap() {
            any_value::Value::StringValue(text) => text.as_str().into(),
            any_value::Value::BoolValue(flag) => (*flag).into(),
            any_value::Value::IntValue(number) => (*number).into(),
            any_value::Value::ArrayValue(list) => list.values.iter().map(convert).collect(),
            other => panic!("{other:?}"),
        }
    }
    attributes
        .iter()
        .map(|attribute| (attribute.key.clone(), convert(attribute.value.as_ref().unwrap())))
        .collect()
}

impl Recorder {
    fn record_traces(&self, headers: HeaderMap, traces: Traces) {
        let mut received = self.0.lock().unwrap();
        received.headers.push(headers);
        for it in traces.resource_spans {
            received.resources.push(to_json(&it.resource.unwrap().attributes));
            received.spans.extend(it.scope_spans.into_iter().flat_map(|scope| scope.spans));
        }
    }

    fn record_metrics(&self, headers: HeaderMap, metrics: Metrics) {
        let mut received = self.0.lock().unwrap();
        received.headers.push(headers);
        for it in metrics.resource_metrics {
            received.resources.push(to_json(&it.resource.unwrap().attributes));
            for metric in it.scope_metrics.into_iter().flat_map(|scope| scope.metrics) {
                let points = match metric.data.unwrap() {
                    Data::Sum(sum) => sum.data_points,
                    Data::Gauge(gauge) => gauge.data_points,
                    Data::Histogram(it) => {
                        received.metrics.insert(metric.name, it.data_points[0].count as i64);
                        continue;
                    }
                    other => panic!("{other:?}"),
                };
                for point in points {
                    let Some(number_data_point::Value::AsInt(value)) = point.value else {
                        panic!()
                    };
                    let mut labels = to_json(&point.attributes);
                    labels.sort_all_objects();
                    let labels = labels.to_string().replace('"', "").replace(':', "=");
                    received.metrics.insert(metric.name.clone() + &labels.replace("{}", ""), value);
                }
            }
        }
    }
}

#[tonic::async_trait]
impl TraceService for Recorder {
    async fn export(&self, request: Request<Traces>) -> Result<Response<TracesResponse>, Status> {
        self.record_traces(request.metadata().clone().into_headers(), request.into_inner());
        Ok(Response::new(TracesResponse::default()))
    }
}

#[tonic::async_trait]
impl MetricsService for Recorder {
    async fn export(&self, request: Request<Metrics>) -> Result<Response<MetricsResponse>, Status> {
        self.record_metrics(request.metadata().clone().into_headers(), request.into_inner());
        Ok(Response::new(MetricsResponse::default()))
    }
}

impl Collector {
    pub fn start() -> Self {
        Self::on_port(0)
    }

    pub fn on_port(port: u16) -> Self {
        Self::serve("http", port, Server::builder())
    }

    pub fn with_tls(identity: Identity) -> Self {
        let tls = ServerTlsConfig::new().identity(identity);
        Self::serve("https", 0, Server::builder().tls_config(tls).unwrap())
    }

    fn serve(scheme: &str, port: u16, server: Server) -> Self {
        let runtime = Builder::new_multi_thread().worker_threads(1).enable_all().build().unwrap();
        let recorder = Recorder::default();
        let [traces, metrics] = [recorder.clone(), recorder.clone()];
        let traces = async move |headers, body: Bytes| {
            traces.record_traces(headers, Traces::decode(body).unwrap())
        };
        let metrics = async move |headers, body: Bytes| {
            metrics.record_metrics(headers, Metrics::decode(body).unwrap());
        };
        let routes = Routes::new(TraceServiceServer::new(recorder.clone()))
            .add_service(MetricsServiceServer::new(recorder.clone()))
            .into_axum_router()
            .route("/v1/traces", post(traces))
            .route("/v1/metrics", post(metrics));
        let incoming =
            runtime.block_on(async { TcpIncoming::bind(([127, 0, 0, 1], port).into()).unwrap() });
        let url = format!("{scheme}://{}", incoming.local_addr().unwrap());
        runtime.spawn(
            server.accept_http1(true).add_routes(routes.into()).serve_with_incoming(incoming),
        );
        Self { url, recorder, _runtime: runtime }
    }

    pub fn received(&self) -> MutexGuard<'_, Received> {
        self.recorder.0.lock().unwrap()
    }
}

impl Received {
    /// Returns the attributes of each span whose parent is
    /// [`traceparent`](super::traceparent)`(id)`.
    pub fn find_spans(&self, id: u8) -> Vec<Value> {
        let spans = self.spans.iter().filter(|span| span.trace_id == [id; 16]);
        let spans = spans.inspect(|span| assert_eq!(span.parent_span_id, [id; 8]));
        spans.map(|span| to_json(&span.attributes)).collect()
    }
}
