//! Authorizes each HTTP request and dispatches it to a feature.

use std::net::IpAddr;
use std::sync::Arc;

use axum::Router;
use axum::http::{Method, Request, StatusCode};
use axum::response::{IntoResponse, Response};
use axum::routing::post;
use hyper::body::Incoming;
use tower_service::Service;

use super::openapi;
use crate::admin;
use crate::api::auth::{self, AuthState};
use crate::api::{self, audit, check, holds};
use crate::envoy::{self, Envoy};
use crate::web::connection::RequestHandler;
use crate::web::{AdminToken, ApiError, Peer, ServerState};

/// The POST routes that bypass the router. It lists them only to answer other methods with 405.
const DECISION_PATHS: [&str; 6] =
    ["/check", "/check/batch", "/settle", "/renew", "/json", audit::CHECK_PATH];

/// Who may use a route.
enum Access {
    Public,
    /// An authorized client.
    Client,
    /// An authorized client, whose `Origin` and `Sec-Fetch-Site` are those of the request that it describes.
    Proxy,
    /// An authorized client or loopback. The dashboard has its own sign-in, and a browser cannot send a
    /// client token for a page.
    Browser,
    /// The admin, from an authorized client or loopback.
    Admin,
    /// The admin, or an authorized client that reads the rows of one key.
    AuditLog,
}

impl Access {
    fn from_path(path: &str) -> Self {
        match path {
            "/health" | "/healthcheck" | "/ready" => Self::Public,
            "/auth" | "/auth/nginx" => Self::Proxy,
            "/openapi.json" => Self::Browser,
            _ if path.starts_with("/dashboard") || path.starts_with("/swagger-ui") => Self::Browser,
            _ if path.starts_with("/admin") => Self::Admin,
            _ if audit::is_read_path(path) => Self::AuditLog,
            _ => Self::Client,
        }
    }
}

pub struct App {
    state: Arc<ServerState>,
    envoy: Arc<Envoy>,
    auth: AuthState,
    admin_token: AdminToken,
    router: Router,
}

impl App {
    pub fn new(
        state: Arc<ServerState>,
        envoy: Arc<Envoy>,
        admin_token: AdminToken,
        dashboard: Router,
    ) -> Self {
        let router = DECISION_PATHS
            .into_iter()
            .fold(Router::new(), |router, path| router.route(path, post(())))
            .merge(api::build_router(&state))
            .merge(envoy::build_router())
            .merge(admin::build_router(state.gate.clone()))
            .merge(openapi::build_router())
            .merge(dashboard)
            .method_not_allowed_fallback(async |method: Method| {
                let message = format!("this route does not support {method}");
                ApiError::new(StatusCode::METHOD_NOT_ALLOWED, message)
            })
            .fallback(async || {
                ApiError::new(StatusCode::NOT_FOUND, "no such route; see /swagger-ui/")
            });
        Self { auth: AuthState::new(&state), state, envoy, admin_token, router }
    }

    /// Returns the error response if the request may not reach its route.
    fn find_access_error(&self, peer: IpAddr, request: &Request<Incoming>) -> Option<Response> {
        let headers = request.headers();
        let clients = self.state.clients.load();
        let authorize_client = || clients.authorize(peer, headers);
        let authorize_origin = || clients.authorize_origin(request.method(), headers);
        let authorize_remote = || if peer.is_loopback() { Ok(()) } else { authorize_client() };
        let is_admin = || self.admin_token.is_bearer_in(headers);
        let (result, needs_admin) = match Access::from_path(request.uri().path()) {
            Access::Public => return None,
            Access::Client => (authorize_client().and_then(|()| authorize_origin()), false),
            Access::Proxy => (authorize_client(), false),
            Access::Browser => (authorize_remote(), false),
            Access::Admin => (authorize_remote(), true),
            Access::AuditLog if is_admin() => (authorize_remote(), false),
            Access::AuditLog => (
                authorize_client()
                    .and_then(|()| authorize_origin())
                    .and_then(|()| clients.authorize_audit_read(headers)),
                audit::lists_all_clients(request.uri()),
            ),
        };
        match result {
            Err(error) => Some(error.into_response()),
            Ok(()) => (needs_admin && !is_admin()).then(AdminToken::build_unauthorized_response),
        }
    }

    async fn call_router(&self, peer: IpAddr, mut request: Request<Incoming>) -> Response {
        request.extensions_mut().insert(Peer(peer));
        self.router.clone().call(request).await.into_response()
    }
}

impl RequestHandler for App {
    fn state(&self) -> &ServerState {
        &self.state
    }

    async fn handle_request(&self, peer: IpAddr, request: Request<Incoming>) -> Response {
        if let Some(response) = self.find_access_error(peer, &request) {
            return response;
        }
        let path = request.uri().path();
        // The router would box and clone several times for each decision. Boxing the other routes
        // keeps this future small.
        let gate = &self.state.gate;
        let result = match (request.method(), path) {
            (&Method::POST, "/check") => check::handle_check(gate, request.into_body()).await,
            (&Method::POST, "/check/batch") => {
                Box::pin(check::handle_batch(gate, request.into_body())).await
            }
            (&Method::POST, "/settle") => {
                Box::pin(holds::settle_hold(gate, request.into_body())).await
            }
            (&Method::POST, "/renew") => {
                Box::pin(holds::renew_hold(gate, request.into_body())).await
            }
            (&Method::POST, audit::CHECK_PATH) => {
                Box::pin(audit::check::check_client(gate, request.into_body())).await
            }
            (&Method::POST, "/json") => {
                Box::pin(envoy::json::handle_json(&self.envoy, request.into_body())).await
            }
            (_, "/auth") => {
                Ok(Box::pin(auth::handle_auth(&self.auth, peer, request.headers())).await)
            }
            (_, "/auth/nginx") => {
                Ok(Box::pin(auth::handle_nginx_auth(&self.auth, peer, request.headers())).await)
            }
            _ => return Box::pin(self.call_router(peer, request)).await,
        };
        result.unwrap_or_else(|error| {
            self.state.metrics.count_bad_request();
            error.into_response()
        })
    }
}

#[cfg(test)]
mod tests {
    use tidegate::Gate;
    use tokio::io::{AsyncReadExt, AsyncWriteExt};
    use tokio::time::Instant;

    use super::*;
    use crate::web::Clients;
    use crate::web::connection::{LINGER_TIMEOUT, serve_connection};

    fn create_app(clients: Clients) -> App {
        let state = ServerState::new(Gate::builder().build(), Arc::default(), clients);
        App::new(state.clone(), Envoy::new(state), AdminToken::for_test("admin"), Router::new())
    }

    /// Sends `request` from `peer`. Returns the response and the connection's lifetime in seconds.
    async fn send_request(clients: Clients, peer: &str, request: &str) -> (String, u64) {
        let app = create_app(clients);
        let (mut client, server) = tokio::io::duplex(1 << 20);
        let started = Instant::now();
        let serving = serve_connection(&app, server, peer.parse().unwrap(), std::future::pending());
        let sending = async { client.write_all(request.as_bytes()).await.unwrap() };
        tokio::join!(sending, serving);
        let mut response = String::new();
        client.read_to_string(&mut response).await.unwrap();
        (response, started.elapsed().as_secs())
    }

    #[tokio::test(start_paused = true)]
    async fn client_can_finish_sending_a_rejected_body() {
        let body = " ".repeat(8 << 20);
        let request = format!("POST /check HTTP/1.1\r\ncontent-length: {}\r\n\r\n{body}", 8 << 20);
        let (response, seconds) = send_request(Clients::default(), "127.0.0.1", &request).await;
        assert!(response.starts_with("HTTP/1.1 413"), "{response}");
        assert_eq!(seconds, 5);
    }

    #[tokio::test(start_paused = true)]
    async fn half_closed_connection_receives_every_response() {
        let app = create_app(Clients::default());
        let (mut client, server) = tokio::io::duplex(1 << 20);
        let request = "POST /check HTTP/1.1\r\ncontent-length: 2\r\n\r\n{}";
        client.write_all(request.repeat(3).as_bytes()).await.unwrap();
        client.shutdown().await.unwrap();
        serve_connection(&app, server, [127, 0, 0, 1].into(), std::future::pending()).await;
        let mut responses = String::new();
        client.read_to_string(&mut responses).await.unwrap();
        assert_eq!(responses.matches(r#"{"allowed":true}"#).count(), 3, "{responses}");
    }

    #[tokio::test(start_paused = true)]
    async fn slow_clients_are_disconnected() {
        let head = "POST /check HTTP/1.1\r\ncontent-length: 2\r\n";
        let send_local =
            async |request: &str| send_request(Clients::default(), "127.0.0.1", request).await;
        assert_eq!(send_local(head).await, (String::new(), 30));

        let (response, seconds) = send_local(&format!("{head}\r\n{{")).await;
        assert!(response.starts_with("HTTP/1.1 408"), "{response}");
        assert_eq!(seconds, 10 + LINGER_TIMEOUT.as_secs());

        let (response, seconds) = send_local(&format!("{head}\r\n{{}}")).await;
        assert!(response.ends_with(r#"{"allowed":true}"#), "{response}");
        assert_eq!(seconds, 60);
    }

    #[tokio::test(start_paused = true)]
    async fn unauthorized_peers_reach_only_health_routes() {
        for (peer, path, token, status) in [
            ("192.0.2.7", "/health", "", "200"),
            ("192.0.2.7", "/healthcheck", "", "200"),
            ("192.0.2.7", "/metrics", "", "403"),
            ("192.0.2.7", "/auth", "", "403"),
            ("192.0.2.7", "/auth/nginx", "", "403"),
            ("192.0.2.7", "/json", "", "403"),
            ("192.0.2.7", "/openapi.json", "", "403"),
            ("192.0.2.7", "/swagger-ui/", "", "403"),
            ("192.0.2.7", "/check", "", "403"),
            ("192.0.2.7", "/metrics", "x-tidegate-token: wrong\r\n", "403"),
            ("192.0.2.7", "/metrics", "x-forwarded-for: 127.0.0.1\r\n", "403"),
            ("192.0.2.7", "/metrics", "X-Tidegate-Token: right\r\n", "200"),
            ("198.51.100.9", "/metrics", "", "200"),
            ("::1", "/metrics", "X-Tidegate-Token: right\r\n", "200"),
            ("::1", "/metrics", "", "403"),
            ("127.0.0.6", "/metrics", "x-tidegate-token: wrong\r\n", "403"),
            ("127.0.0.6", "/auth", "", "403"),
            ("127.0.0.6", "/api/rate-limit/audit/alice", "", "403"),
            ("127.0.0.6", "/admin/rules", "", "401"),
            ("127.0.0.6", "/openapi.json", "", "200"),
            ("192.0.2.7", "/admin/rules", "authorization: Bearer admin\r\n", "403"),
            ("192.0.2.7", "/api/rate-limit/audit", "authorization: Bearer admin\r\n", "403"),
        ] {
            let clients = Clients {
                tokens: vec!["right".into()],
                networks: "198.51.100.0/24".parse().unwrap(),
            };
            let (response, _) =
                send_request(clients, peer, &format!("GET {path} HTTP/1.1\r\n{token}\r\n")).await;
            assert_eq!(&response[9..12], status, "{peer} {path} {token}");
            let has_hint = response.contains(&format!("{peer} is not a client"))
                && response.contains("--client-networks");
            assert_eq!(has_hint, status == "403", "{response}");
        }
    }
}
