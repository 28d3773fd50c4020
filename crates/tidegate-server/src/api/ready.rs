//! `GET /ready`.

use axum::Json;
use axum::extract::State;
use axum::http::StatusCode;
use serde::Serialize;
use tidegate::Gate;
use utoipa::ToSchema;

/// Whether the node should be sent traffic.
#[derive(Serialize, ToSchema)]
pub struct Readiness {
    /// False until the node has reached its store and database once, or loaded its saved state of them.
    ready: bool,
}

/// Get the node's readiness
///
/// For readiness probes; requires no authentication. Once the status is 200 it stays 200, even
/// during an outage.
#[utoipa::path(get, path = "/ready", tag = "Operations", security(()), responses(
    (status = 200, description = "The node is ready", body = Readiness),
    (status = 503, description = "The node has not yet reached its store or its database", body = Readiness),
))]
pub async fn get_readiness(State(gate): State<Gate>) -> (StatusCode, Json<Readiness>) {
    let ready = gate.is_ready();
    let status = if ready { StatusCode::OK } else { StatusCode::SERVICE_UNAVAILABLE };
    (status, Json(Readiness { ready }))
}
