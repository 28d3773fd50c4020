//! `/api/rate-limit`: checks by client and rule, and queries of the audit log.

pub mod check;
mod export;
mod filters;
pub mod read;

use axum::Router;
use axum::http::Uri;
use axum::routing::get;
use tidegate::Gate;

pub const CHECK_PATH: &str = "/api/rate-limit/check";
const LOG_PATH: &str = "/api/rate-limit/audit";

pub fn build_router(gate: Gate) -> Router {
    Router::new()
        .route(LOG_PATH, get(read::get_full_log))
        .route("/api/rate-limit/audit/{*client}", get(read::get_client_log))
        .route("/api/rate-limit/stats", get(read::get_stats_by_query))
        .route("/api/rate-limit/stats/{*client}", get(read::get_stats))
        .with_state(gate)
}

/// Returns true if the route at `path` exposes the audit log.
pub fn is_read_path(path: &str) -> bool {
    path.starts_with("/api/rate-limit/") && path != CHECK_PATH
}

/// Returns true if `uri` is a valid query for the rows of every client.
pub fn lists_all_clients(uri: &Uri) -> bool {
    uri.path() == LOG_PATH
        && filters::parse_filters(uri.query().unwrap_or_default())
            .is_ok_and(|(query, _)| query.client.is_none())
}
