//! The tower layer and the attribute. The examples test each framework over real sockets.

mod attribute;
mod holds;
mod identity;
mod responses;
mod tokens;

use std::net::SocketAddr;

use axum::Router;
use axum::body::{Body, to_bytes};
use axum::extract::ConnectInfo;
use axum::http::{Request, Response};
use axum::routing::any;
use tidegate::Gate;
use tidegate::http::RateLimit;
use tower_service::Service;

use crate::fixture::{Fixture, StoreKind};

struct App(Router);

impl App {
    fn with_layer(limit: RateLimit) -> Self {
        Self(Router::new().fallback(any("Hello")).layer(limit))
    }

    async fn with_rules(yaml: &str) -> (Fixture, Self) {
        let fixture = Fixture::new(StoreKind::Memory, yaml).await;
        let app = Self::with_layer(fixture.gate.layer());
        (fixture, app)
    }

    async fn send(&self, request: Request<Body>) -> Response<String> {
        let (head, body) = self.0.clone().call(request).await.unwrap().into_parts();
        Response::from_parts(
            head,
            String::from_utf8(to_bytes(body, usize::MAX).await.unwrap().into()).unwrap(),
        )
    }

    async fn fetch(&self, lines: &str) -> Response<String> {
        self.send(request(lines)).await
    }

    async fn fetch_statuses(&self, requests: &[&str]) -> Vec<u16> {
        let mut statuses = Vec::new();
        for lines in requests {
            statuses.push(self.fetch(lines).await.status().as_u16());
        }
        statuses
    }
}

/// Parses a request such as `peer: 10.0.0.2|method: POST|target: /a|any-header: value`. Each part
/// is optional.
fn request(lines: &str) -> Request<Body> {
    let peer = |address: &str| ConnectInfo(SocketAddr::new(address.parse().unwrap(), 50_000));
    let lines = lines.split_terminator('|').map(|line| line.split_once(": ").unwrap());
    let request =
        lines.fold(Request::builder().extension(peer("203.0.113.9")), |request, line| match line {
            ("peer", address) => request.extension(peer(address)),
            ("method", method) => request.method(method),
            ("target", target) => request.uri(target),
            (name, value) => request.header(name, value),
        });
    request.body(Body::empty()).unwrap()
}

fn header<'a>(response: &'a Response<String>, name: &str) -> &'a str {
    response.headers().get(name).map_or("", |value| value.to_str().unwrap())
}

/// Returns the causes of identity fallbacks that have occurred, such as `token-expired=2`.
fn list_fallbacks(gate: &Gate) -> String {
    let policy = gate.policy();
    let totals =
        policy.identification().fallback_log().list_totals().filter(|&(_, total)| total > 0);
    Vec::from_iter(totals.map(|(cause, total)| format!("{cause}={total}"))).join(" ")
}
