//! The gRPC port: the rate-limit service, health and reflection.
//!
//! hyper calls tonic's services directly, because tonic's router and layers would cost as much as
//! the decision.

use std::convert::Infallible;
use std::net::IpAddr;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use anyhow::Result;
use axum::Router;
use axum::body::Bytes;
use axum::http;
use hyper::body::Incoming;
use hyper::server::conn::http2;
use hyper::service::service_fn;
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use tidegate_rls::server::{RateLimitService, RateLimitServiceServer, SERVICE_NAME};
use tidegate_rls::{Code, DescriptorStatus, Entry, RateLimitRequest, RateLimitResponse};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpListener;
use tokio::time::sleep;
use tonic::body::Body;
use tonic::metadata::MetadataMap;
use tonic::{Request, Response, Status};
use tonic_health::ServingStatus;
use tonic_health::server::HealthReporter;
use tower_service::Service;

use super::Envoy;
use super::bounded_body::BoundedBody;
use super::descriptor::RequestError;
use crate::web::connection::accept_connections;
use crate::web::request::MAX_BODY_BYTES;

const SHOULD_RATE_LIMIT: &str = "/envoy.service.ratelimit.v3.RateLimitService/ShouldRateLimit";
const HEALTH_PREFIX: &str = "/grpc.health.v1.Health/";
/// The server, the service, and the name under which envoyproxy/ratelimit reports.
const HEALTH_NAMES: [&str; 3] = ["", SERVICE_NAME, "ratelimit"];

/// The timeout for a connection's first authorized call, and the interval between keep-alive pings.
const IDLE_TIMEOUT: Duration = Duration::from_secs(30);
/// Each Envoy worker multiplexes all of its calls on one connection.
const MAX_CONCURRENT_STREAMS: u32 = 4_096;
/// Health messages, which need no authorization, and reflection messages contain only a name.
const MAX_NAME_BYTES: usize = 1 << 10;

pub struct Grpc {
    envoy: Arc<Envoy>,
    rate_limit: RateLimitServiceServer<RateLimitHandler>,
    router: Router,
    reporter: HealthReporter,
}

impl Grpc {
    pub async fn new(envoy: Arc<Envoy>) -> Result<Arc<Self>> {
        let (reporter, health) = tonic_health::server::health_reporter();
        for name in HEALTH_NAMES {
            reporter.set_service_status(name, ServingStatus::Serving).await;
        }
        let reflection = || {
            tonic_reflection::server::Builder::configure()
                .register_encoded_file_descriptor_set(tidegate_rls::FILE_DESCRIPTORS)
                .register_encoded_file_descriptor_set(tonic_health::pb::FILE_DESCRIPTOR_SET)
        };
        let router = Router::new()
            .route_service(
                &format!("{HEALTH_PREFIX}{{method}}"),
                health.max_decoding_message_size(MAX_NAME_BYTES),
            )
            .route_service(
                "/grpc.reflection.v1.ServerReflection/{method}",
                reflection().build_v1()?.max_decoding_message_size(MAX_NAME_BYTES),
            )
            .route_service(
                "/grpc.reflection.v1alpha.ServerReflection/{method}",
                reflection().build_v1alpha()?.max_decoding_message_size(MAX_NAME_BYTES),
            )
            .fallback(async || Status::unimplemented("no such method").into_http::<Body>());
        let rate_limit = RateLimitServiceServer::new(RateLimitHandler(envoy.clone()))
            .max_decoding_message_size(MAX_BODY_BYTES);
        Ok(Arc::new(Self { envoy, rate_limit, router, reporter }))
    }

    /// Serves until `stop` resolves, and then waits for calls in flight.
    pub async fn serve(self: Arc<Self>, listener: TcpListener, stop: impl Future<Output = ()>) {
        let stop = async {
            stop.await;
            // Notify health watchers, and end their streams.
            for name in HEALTH_NAMES {
                self.reporter.set_service_status(name, ServingStatus::NotServing).await;
                self.reporter.clone().clear_service_status(name).await;
            }
        };
        accept_connections(listener, stop, |stream, peer, mut shutdown| {
            let grpc = self.clone();
            async move {
                grpc.serve_connection(stream, peer, async { drop(shutdown.changed().await) }).await
            }
        })
        .await;
    }

    async fn serve_connection(
        &self,
        stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
        peer: IpAddr,
        shutdown: impl Future<Output = ()>,
    ) {
        let is_used = AtomicBool::new(false);
        let service = service_fn(|request: http::Request<Incoming>| {
            let authorization = self.envoy.state.authorize_client(peer, request.headers());
            is_used.fetch_or(authorization.is_ok(), Relaxed);
            match authorization {
                Err(error) if !request.uri().path().starts_with(HEALTH_PREFIX) => {
                    let response = Status::permission_denied(error.to_string()).into_http();
                    Box::pin(std::future::ready(Ok(response)))
                }
                _ => self.dispatch(request),
            }
        });
        let mut builder = http2::Builder::new(TokioExecutor::new());
        builder.timer(TokioTimer::new()).keep_alive_interval(IDLE_TIMEOUT);
        builder.max_concurrent_streams(MAX_CONCURRENT_STREAMS).auto_date_header(false);
        let mut connection = pin!(builder.serve_connection(TokioIo::new(stream), service));
        // A connection that has been used stays open when idle, because reconnecting would consume
        // Envoy's deadline.
        let unused = async {
            sleep(IDLE_TIMEOUT).await;
            if is_used.load(Relaxed) {
                std::future::pending().await
            }
        };
        tokio::select! {
            biased;
            _ = connection.as_mut() => {}
            () = unused => {}
            () = shutdown => {
                // Graceful shutdown would never complete for a connection that has not finished its
                // handshake.
                if is_used.load(Relaxed) {
                    connection.as_mut().graceful_shutdown();
                    let _ = connection.await;
                }
            }
        }
    }

    fn dispatch(
        &self,
        request: http::Request<Incoming>,
    ) -> tonic::codegen::BoxFuture<http::Response<Body>, Infallible> {
        if request.uri().path() == SHOULD_RATE_LIMIT {
            return self.rate_limit.clone().call(request.map(BoundedBody::new));
        }
        let responding = self.router.clone().call(request);
        Box::pin(async { Ok(responding.await?.map(Body::new)) })
    }
}

struct RateLimitHandler(Arc<Envoy>);

#[tonic::async_trait]
impl RateLimitService for RateLimitHandler {
    async fn should_rate_limit(
        &self,
        request: Request<RateLimitRequest>,
    ) -> Result<Response<RateLimitResponse>, Status> {
        let Self(envoy) = self;
        let deadline = compute_store_deadline(request.metadata());
        let result = match envoy.state.extract_trace(request.metadata().as_ref()) {
            None => envoy.decide(request.get_ref(), deadline).await,
            Some(trace) => trace.over(envoy.decide(request.get_ref(), deadline)).await,
        };
        if let Err(RequestError::Malformed(cause) | RequestError::Rejected(cause)) = &result {
            envoy.state.metrics.count_bad_request();
            tracing::debug!("cannot decide for Envoy: {}", cause.escape_debug());
        }
        match result {
            Ok(mut outcome) => {
                let mut headers = Vec::new();
                let raw_body = envoy.write_response_headers(&mut outcome, |name, value| {
                    headers.push(build_header(name.as_str(), value.as_bytes()));
                });
                let response = outcome.response;
                Ok(Response::new(RateLimitResponse {
                    response_headers_to_add: headers,
                    raw_body,
                    ..response
                }))
            }
            Err(RequestError::Rejected(cause)) => {
                Ok(Response::new(build_rejection(request.get_ref(), &cause)))
            }
            Err(RequestError::Malformed(cause)) => Err(Status::invalid_argument(cause)),
        }
    }
}

fn build_header(name: &str, value: &[u8]) -> Entry {
    Entry { key: Bytes::copy_from_slice(name.as_bytes()), value: Bytes::copy_from_slice(value) }
}

/// Builds an OVER_LIMIT response, the only one that stops a request under every Envoy
/// configuration.
fn build_rejection(request: &RateLimitRequest, cause: &str) -> RateLimitResponse {
    let over_limit = DescriptorStatus { code: Code::OverLimit.into(), ..Default::default() };
    RateLimitResponse {
        overall_code: over_limit.code,
        statuses: vec![over_limit; request.descriptors.len()],
        response_headers_to_add: vec![build_header("content-type", b"application/json")],
        raw_body: serde_json::json!({ "error": cause }).to_string().into(),
        dynamic_metadata: None,
        quota_mode: request.quota_mode,
    }
}

/// Gives the store half of the caller's timeout. The rest covers the network, so that `on_failure`
/// decides before Envoy times out.
fn compute_store_deadline(metadata: &MetadataMap) -> Option<Instant> {
    let timeout = metadata.as_ref().get("grpc-timeout")?.to_str().ok()?;
    let (count, unit) = timeout.split_at_checked(timeout.len().checked_sub(1)?)?;
    let unit = match unit {
        "H" => Duration::from_secs(3_600),
        "M" => Duration::from_secs(60),
        "S" => Duration::from_secs(1),
        "m" => Duration::from_millis(1),
        "u" => Duration::from_micros(1),
        "n" => Duration::from_nanos(1),
        _ => return None,
    };
    Instant::now().checked_add(unit.checked_mul(count.parse().ok()?)? / 2)
}

#[cfg(test)]
mod tests {
    use futures_util::{StreamExt, stream};
    use tidegate::Gate;
    use tokio::task::JoinHandle;

    use super::*;
    use crate::web::{Clients, ServerState, TOKEN_HEADER};

    /// Makes one call from `peer`. Returns its status, and whether the connection is open an hour
    /// later.
    async fn call_and_idle(peer: &str, path: &str, token: &str) -> (String, bool) {
        let (status, serving) = send_call(peer, path, token, axum::body::Body::empty()).await;
        sleep(Duration::from_secs(3_600)).await;
        (status.to_string(), !serving.is_finished())
    }

    async fn send_call(
        peer: &str,
        path: &str,
        token: &str,
        body: axum::body::Body,
    ) -> (Status, JoinHandle<()>) {
        let clients =
            Clients { tokens: vec!["right".into()], networks: "198.51.100.0/24".parse().unwrap() };
        let state = ServerState::new(Gate::builder().build(), Arc::default(), clients);
        let grpc = Grpc::new(Envoy::new(state)).await.unwrap();
        let peer = peer.parse().unwrap();
        let (client, server) = tokio::io::duplex(1 << 20);
        let serving = tokio::spawn(async move {
            grpc.serve_connection(server, peer, std::future::pending()).await
        });

        let handshake =
            hyper::client::conn::http2::handshake(TokioExecutor::new(), TokioIo::new(client));
        let (mut sender, connection) = handshake.await.unwrap();
        tokio::spawn(connection);
        let request =
            http::Request::post(format!("http://tidegate{path}")).header(TOKEN_HEADER, token);
        let response = sender.send_request(request.body(body).unwrap()).await;
        // The client disconnects when its sender is dropped.
        std::mem::forget(sender);
        (Status::from_header_map(response.unwrap().headers()).unwrap(), serving)
    }

    #[tokio::test(start_paused = true)]
    async fn oversized_or_incomplete_message_is_rejected() {
        for (path, length, code, seconds) in [
            (SHOULD_RATE_LIMIT, 1_u32 << 20, tonic::Code::DeadlineExceeded, 10),
            (SHOULD_RATE_LIMIT, (1 << 20) + 1, tonic::Code::OutOfRange, 0),
            ("/grpc.health.v1.Health/Check", 1_025, tonic::Code::OutOfRange, 0),
        ] {
            let start = Bytes::from([&[0][..], &length.to_be_bytes()].concat());
            let frames = stream::iter([Ok::<_, Infallible>(start)]).chain(stream::pending());
            let body = axum::body::Body::from_stream(frames);
            let started = tokio::time::Instant::now();
            let (status, _) = send_call("::1", path, "right", body).await;
            assert_eq!((status.code(), started.elapsed().as_secs()), (code, seconds), "{status}");
        }
    }

    #[tokio::test(start_paused = true)]
    async fn incomplete_messages_count_against_the_budget_for_bodies() {
        let header = [&[0][..], &(1_u32 << 20).to_be_bytes()].concat();
        let incomplete = Bytes::from([header, vec![0; 1_000_000]].concat());
        let mut calls = tokio::task::JoinSet::new();
        for _ in 0..120 {
            let frames = stream::iter([Ok::<_, Infallible>(incomplete.clone())]);
            let body = axum::body::Body::from_stream(frames.chain(stream::pending()));
            calls
                .spawn(async { send_call("::1", SHOULD_RATE_LIMIT, "right", body).await.0.code() });
        }
        let codes = calls.join_all().await;
        let buffered_count = codes.iter().filter(|&&code| code != tonic::Code::Unavailable).count();
        assert!((1..=100).contains(&buffered_count), "{codes:?}");
    }

    #[tokio::test(start_paused = true)]
    async fn unauthorized_peers_reach_only_health_and_are_disconnected() {
        let reflection = "/grpc.reflection.v1.ServerReflection/ServerReflectionInfo";
        for (peer, path, token, is_authorized, expected_open) in [
            ("192.0.2.7", "/grpc.health.v1.Health/Check", "", true, false),
            ("192.0.2.7", SHOULD_RATE_LIMIT, "", false, false),
            ("192.0.2.7", SHOULD_RATE_LIMIT, "wrong", false, false),
            ("192.0.2.7", reflection, "", false, false),
            ("192.0.2.7", SHOULD_RATE_LIMIT, "right", true, true),
            ("198.51.100.9", SHOULD_RATE_LIMIT, "", true, true),
            ("::1", "/no.such/Method", "right", true, true),
            ("::1", SHOULD_RATE_LIMIT, "", false, false),
        ] {
            let (message, is_open) = call_and_idle(peer, path, token).await;
            assert_eq!(
                !message.contains(&format!("{peer} is not a client")),
                is_authorized,
                "{message}"
            );
            assert_eq!(is_open, expected_open, "{peer} {path} {token}");
        }
    }
}
