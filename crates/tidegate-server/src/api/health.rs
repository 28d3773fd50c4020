//! `GET /health`.

use std::sync::Arc;

use axum::Json;
use axum::extract::State;

use crate::web::{HealthReport, ServerState};

/// Get the server's health
///
/// Requires no authentication. The status is 200 as long as checks are answered.
#[utoipa::path(get, path = "/health", tag = "Operations", operation_id = "health", security(()), responses(
    (status = 200, description = "The server's state", body = HealthReport),
))]
pub async fn get_health(State(state): State<Arc<ServerState>>) -> Json<HealthReport> {
    Json(state.health.build_report(&state.gate))
}
