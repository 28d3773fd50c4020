//! Envoy's Rate Limit Service v3, over gRPC and as JSON.
//!
//! A domain that has an envoyproxy/ratelimit configuration file is limited by that file. The
//! descriptors of any other domain are checked against Tidegate's native rules.

mod bounded_body;
mod config;
mod decide;
mod descriptor;
mod grpc;
mod headers;
pub mod json;
mod metadata;
mod quota_group;
mod setup;
mod status;
mod unit;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use arc_swap::ArcSwap;
use axum::Router;
use axum::routing::get;
use config::Domains;
pub use config::is_envoy_config;
pub use setup::{Args, FileArgs};
use tidegate::config::{Config, RefusedCosts};
use tidegate::http::ForwardAuth;
use utoipa::OpenApi;

use crate::web::ServerState;

#[derive(OpenApi)]
#[openapi(paths(json::handle_json, json::get_healthcheck))]
pub struct Document;

/// Builds the routes that make no decision. The application dispatches `/json` directly.
pub fn build_router() -> Router {
    Router::new().route("/healthcheck", get(json::get_healthcheck))
}

pub struct Envoy {
    state: Arc<ServerState>,
    forward_auth: ForwardAuth,
    domains: ArcSwap<Domains>,
    has_own_rules: AtomicBool,
    charges_refused_costs: AtomicBool,
}

impl Envoy {
    pub fn new(state: Arc<ServerState>) -> Arc<Self> {
        Arc::new(Self {
            forward_auth: ForwardAuth::new(state.gate.clone()),
            state,
            domains: ArcSwap::default(),
            has_own_rules: false.into(),
            charges_refused_costs: true.into(),
        })
    }

    /// Applies the settings of the rules file, at start-up and after each reload.
    pub fn apply_config(&self, config: &Config) {
        self.has_own_rules.store(config.has_own_rules, Relaxed);
        let charges_refused_costs = config.server.envoy_refused_costs == RefusedCosts::Charge;
        self.charges_refused_costs.store(charges_refused_costs, Relaxed);
    }
}
