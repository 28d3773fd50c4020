//! Tests of holds in the tonic middleware.

use std::sync::Arc;

use futures_util::StreamExt;
use futures_util::stream::{self, BoxStream};
use tidegate::Gate;
use tokio::sync::Notify;
use tonic::transport::server::TcpIncoming;
use tonic::transport::{Channel, Endpoint, Server};
use tonic::{Code, Request, Response, Status};
use tonic_health::pb::health_client::HealthClient;
use tonic_health::pb::health_server::{Health, HealthServer};
use tonic_health::pb::{HealthCheckRequest, HealthCheckResponse};

use crate::fixture::{bind_listener, build_gate, read_remaining, wait_until_remaining};

const RULES: &str = "rules:
  - { name: slots, by: ip, limit: 1 concurrent }
  - { name: failures, by: ip, limit: 5/1h, charge_on: 401 }";

/// A service that ends each call with the requested code. A stream first waits for `end_signal`.
struct Service {
    end_signal: Arc<Notify>,
}

fn build_request(code: Code) -> HealthCheckRequest {
    HealthCheckRequest { service: i32::from(code).to_string() }
}

fn build_response(request: &Request<HealthCheckRequest>) -> Result<HealthCheckResponse, Status> {
    match Code::from_bytes(request.get_ref().service.as_bytes()) {
        Code::Ok => Ok(HealthCheckResponse::default()),
        code => Err(Status::new(code, "the requested status")),
    }
}

#[tonic::async_trait]
impl Health for Service {
    type WatchStream = BoxStream<'static, Result<HealthCheckResponse, Status>>;

    async fn check(
        &self,
        request: Request<HealthCheckRequest>,
    ) -> Result<Response<HealthCheckResponse>, Status> {
        build_response(&request).map(Response::new)
    }

    async fn watch(
        &self,
        request: Request<HealthCheckRequest>,
    ) -> Result<Response<Self::WatchStream>, Status> {
        let end_signal = self.end_signal.clone();
        let last = async move {
            end_signal.notified().await;
            build_response(&request)
        };
        Ok(Response::new(stream::once(last).boxed()))
    }
}

async fn start_server() -> (HealthClient<Channel>, Gate, Arc<Notify>) {
    let (listener, address) = bind_listener().await;
    let (gate, _) = build_gate(RULES).await;
    let end_signal = Arc::new(Notify::new());
    let service = HealthServer::new(Service { end_signal: end_signal.clone() });
    let server = Server::builder().layer(gate.layer()).add_service(service);
    tokio::spawn(server.serve_with_incoming(TcpIncoming::from(listener)));
    let endpoint = Endpoint::try_from(format!("http://{address}")).unwrap();
    (HealthClient::new(endpoint.connect().await.unwrap()), gate, end_signal)
}

#[tokio::test]
async fn concurrency_slot_is_held_until_stream_ends_or_is_cancelled() {
    let (mut client, gate, end_signal) = start_server().await;
    let mut watch = async || client.watch(build_request(Code::Ok)).await.map(Response::into_inner);
    let mut ending = watch().await.unwrap();
    assert_eq!(watch().await.unwrap_err().code(), Code::ResourceExhausted);
    end_signal.notify_one();
    while ending.message().await.unwrap().is_some() {}
    wait_until_remaining(&gate, "slots", 1).await;

    let cancelled = watch().await.unwrap();
    assert_eq!(read_remaining(&gate, "slots").await, 0);
    drop(cancelled);
    wait_until_remaining(&gate, "slots", 1).await;
}

#[tokio::test]
async fn charge_on_uses_code_in_headers_or_trailers() {
    let (mut client, gate, end_signal) = start_server().await;
    // (code, remaining failures after a unary call, remaining failures after a stream)
    let steps = [(Code::Ok, 5, 5), (Code::Unauthenticated, 4, 3), (Code::NotFound, 3, 3)];
    for (code, after_call, after_stream) in steps {
        let result = client.check(build_request(code)).await;
        assert_eq!(result.err().map_or(Code::Ok, |status| status.code()), code);
        wait_until_remaining(&gate, "slots", 1).await;
        assert_eq!(read_remaining(&gate, "failures").await, after_call, "{code:?}");

        let stream = client.watch(build_request(code)).await.unwrap().into_inner();
        end_signal.notify_one();
        assert_eq!(stream.count().await, 1);
        wait_until_remaining(&gate, "slots", 1).await;
        assert_eq!(read_remaining(&gate, "failures").await, after_stream, "{code:?}");
    }
}
