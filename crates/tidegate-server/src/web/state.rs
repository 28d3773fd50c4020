//! The state that every listener and feature shares.

use std::net::IpAddr;
use std::sync::Arc;

use arc_swap::ArcSwap;
use axum::http::HeaderMap;
use tidegate::Gate;
use tidegate::telemetry::Trace;

use super::{ApiError, Clients, Health, Metrics};

pub struct ServerState {
    pub gate: Gate,
    pub clients: ArcSwap<Clients>,
    pub health: Arc<Health>,
    pub metrics: Arc<Metrics>,
}

impl ServerState {
    pub fn new(gate: Gate, metrics: Arc<Metrics>, clients: Clients) -> Arc<Self> {
        Arc::new(Self {
            gate,
            clients: ArcSwap::from_pointee(clients),
            health: Arc::default(),
            metrics,
        })
    }

    /// Returns a 403 error unless `peer` is an authorized client.
    pub fn authorize_client(&self, peer: IpAddr, headers: &HeaderMap) -> Result<(), ApiError> {
        self.clients.load().authorize(peer, headers)
    }

    #[inline]
    pub fn extract_trace(&self, headers: &HeaderMap) -> Option<Trace> {
        self.gate.incoming_trace(|name| Some(headers.get(name)?.as_bytes()))
    }
}
