//! A tonic server. It implements gRPC's own health service, so it needs no `.proto` file.

use std::net::SocketAddr;

use tidegate::{Gate, rate_limit};
use tokio::net::TcpListener;
use tonic::codegen::tokio_stream::{Once, once};
use tonic::transport::server::TcpIncoming;
use tonic::transport::{Endpoint, Server};
use tonic::{Request, Response, Status};
use tonic_health::pb::health_client::HealthClient;
use tonic_health::pb::health_server::{Health, HealthServer};
use tonic_health::pb::{HealthCheckRequest, HealthCheckResponse};

const SERVING: HealthCheckResponse = HealthCheckResponse { status: 1 };

struct Service;

#[tonic::async_trait]
impl Health for Service {
    type WatchStream = Once<Result<HealthCheckResponse, Status>>;

    async fn check(
        &self,
        _: Request<HealthCheckRequest>,
    ) -> Result<Response<HealthCheckResponse>, Status> {
        Ok(Response::new(SERVING))
    }

    #[rate_limit("1/1h", key = request.get_ref().service)]
    async fn watch(
        &self,
        request: Request<HealthCheckRequest>,
    ) -> Result<Response<Self::WatchStream>, Status> {
        Ok(Response::new(once(Ok(SERVING))))
    }
}

/// Serves the health service. If `gate` is given, its rules apply as middleware: a call's `path` is
/// `/package.Service/Method`, and its metadata are its headers.
pub async fn serve(listener: TcpListener, gate: Option<Gate>) -> Result<(), crate::Error> {
    let limit = gate.unwrap_or_else(|| Gate::builder().build()).layer();
    let server = Server::builder().layer(limit).add_service(HealthServer::new(Service));
    Ok(server.serve_with_incoming(TcpIncoming::from(listener)).await?)
}

/// Calls `Check` with an API key.
pub async fn check(
    server: SocketAddr,
    api_key: &str,
) -> Result<Result<Response<HealthCheckResponse>, Status>, crate::Error> {
    let mut client =
        HealthClient::new(Endpoint::try_from(format!("http://{server}"))?.connect().await?);
    let mut request = Request::new(HealthCheckRequest::default());
    request.metadata_mut().insert("x-api-key", api_key.parse()?);
    Ok(client.check(request).await)
}
