//! The HTTP API for clients: decisions, forward auth, the audit log and operational endpoints.

pub mod audit;
pub mod auth;
pub mod check;
mod health;
pub mod holds;
mod metrics;
mod ready;

use std::sync::Arc;

use axum::Router;
use axum::routing::get;
use utoipa::OpenApi;

use crate::web::ServerState;

#[derive(OpenApi)]
#[openapi(paths(
    check::handle_check,
    check::handle_batch,
    holds::settle_hold,
    holds::renew_hold,
    audit::check::check_client,
    audit::read::get_client_log,
    audit::read::get_full_log,
    audit::read::get_stats,
    auth::handle_auth,
    auth::handle_nginx_auth,
    health::get_health,
    ready::get_readiness,
    metrics::get_metrics,
))]
pub struct Document;

/// Builds the routes that make no decision. The application dispatches the others directly.
pub fn build_router(state: &Arc<ServerState>) -> Router {
    Router::new()
        .route("/health", get(health::get_health).with_state(state.clone()))
        .route("/ready", get(ready::get_readiness).with_state(state.gate.clone()))
        .route("/metrics", get(metrics::get_metrics).with_state(metrics::build_registry(state)))
        .merge(audit::build_router(state.gate.clone()))
}
