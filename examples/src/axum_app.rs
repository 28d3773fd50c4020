//! An axum application.

use std::net::SocketAddr;

use axum::Router;
use axum::extract::Path;
use axum::routing::{get, post};
use tidegate::{Gate, rate_limit};
use tokio::net::TcpListener;

#[rate_limit("2/1h", by = ip, algorithm = sliding_window_log)]
async fn log_in(form: String) -> String {
    format!("Welcome, {form}")
}

async fn get_order(Path(id): Path<u64>) -> String {
    format!("Order {id}")
}

/// Serves the application. If `gate` is given, its rules apply as middleware.
pub async fn serve(listener: TcpListener, gate: Option<Gate>) -> Result<(), crate::Error> {
    let api = Router::new()
        .route("/orders/{id}", get(get_order))
        .route("/export", get("All orders"))
        .route("/plan", get("Free").put("Changed"))
        .route("/style.css", get("body {}"));
    let mut app =
        Router::new().route("/", get("Home")).route("/login", post(log_in)).nest("/api", api);
    if let Some(gate) = gate {
        app = app.layer(gate.layer());
    }
    Ok(axum::serve(listener, app.into_make_service_with_connect_info::<SocketAddr>()).await?)
}
