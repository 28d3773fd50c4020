//! `/auth` and `/auth/nginx`: forward authentication for reverse proxies.

use std::borrow::Cow;
use std::net::IpAddr;
use std::sync::Arc;

use axum::body::Body;
use axum::http::header::CONTENT_TYPE;
use axum::http::{HeaderMap, HeaderName, StatusCode};
use axum::response::{IntoResponse, Response};
use tidegate::Identity;
use tidegate::http::{ForwardAuth, HttpRequest};
use utoipa::IntoParams;

use crate::web::{ApiError, Metrics, ServerState};

const ORIGINAL_STATUS: HeaderName = HeaderName::from_static("x-tidegate-status");

pub struct AuthState {
    forward_auth: ForwardAuth,
    metrics: Arc<Metrics>,
}

impl AuthState {
    pub fn new(state: &ServerState) -> Self {
        Self { forward_auth: ForwardAuth::new(state.gate.clone()), metrics: state.metrics.clone() }
    }
}

#[derive(IntoParams)]
#[into_params(parameter_in = Header)]
#[expect(dead_code, reason = "describes what `Forwarded` reads")]
struct ForwardedHeaders {
    #[param(rename = "X-Forwarded-Method", example = "GET")]
    method: String,
    #[param(rename = "X-Forwarded-Uri", example = "/search?q=tide")]
    uri: String,
    #[param(rename = "X-Forwarded-Host", nullable = false)]
    host: Option<String>,
    #[param(rename = "X-Forwarded-For", nullable = false)]
    forwarded_for: Option<String>,
}

/// Decide on a request that a proxy describes
///
/// For Traefik, Caddy and similar proxies. All other headers are treated as those of the original
/// request. The method and the query of this request are ignored.
#[utoipa::path(get, path = "/auth", tag = "Gateways", operation_id = "auth",
    params(ForwardedHeaders),
    responses(
        (status = 200, description = "The request is allowed. The body is empty"),
        (status = 429, description = "A limit is exhausted"),
        (status = "4XX", description = "400 a header or attribute is missing, 401 a token is required, 403 denied or not a client"),
        (status = 503, description = "The store is unavailable, and a rule's `on_failure` is `refuse`"),
    ),
)]
pub async fn handle_auth(state: &AuthState, peer: IpAddr, headers: &HeaderMap) -> Response {
    let response = match ForwardedRequest::new(peer, headers) {
        Ok(request) => match state.forward_auth.admit(&request).await {
            // With a body, nginx and Caddy would open a new connection for each request.
            Ok(headers) => (headers, Body::empty()).into_response(),
            Err(refusal) => refusal.to_response().map(Body::from),
        },
        Err(error) => error.into_response(),
    };
    if response.status() == StatusCode::BAD_REQUEST {
        state.metrics.count_bad_request();
    }
    response
}

/// Decide on a request that nginx describes
///
/// Like `/auth`, but every refusal is 403, because nginx treats a status other than 401 and 403 as
/// a failure.
#[utoipa::path(get, path = "/auth/nginx", tag = "Gateways", operation_id = "nginx",
    params(ForwardedHeaders),
    responses(
        (status = 200, description = "The request is allowed. The body is empty"),
        (status = 403, description = "The request is refused", headers(
            ("X-Tidegate-Status" = u16, description = "The status that `/auth` would return"),
        )),
    ),
)]
pub async fn handle_nginx_auth(state: &AuthState, peer: IpAddr, headers: &HeaderMap) -> Response {
    // nginx does not read the body, and would close a connection that has an unread one.
    let (mut head, _) = handle_auth(state, peer, headers).await.into_parts();
    if head.status != StatusCode::OK {
        head.headers.remove(CONTENT_TYPE);
        head.headers.insert(ORIGINAL_STATUS, head.status.as_u16().into());
        head.status = StatusCode::FORBIDDEN;
    }
    Response::from_parts(head, Body::empty())
}

/// The request that the proxy received. It is described only by headers that every proxy
/// overwrites; proxies forward a client's `X-Original-URI` and `X-Real-IP` unchanged.
struct ForwardedRequest<'a> {
    method: Cow<'a, str>,
    target: Cow<'a, str>,
    host: Option<Cow<'a, str>>,
    proxy: IpAddr,
    headers: &'a HeaderMap,
}

impl<'a> ForwardedRequest<'a> {
    fn new(proxy: IpAddr, headers: &'a HeaderMap) -> Result<Self, ApiError> {
        // If a proxy appends its header to a client's, the proxy's value is the last.
        let get_last = |name: &str| {
            let value = headers.get_all(name).iter().next_back().filter(|value| !value.is_empty());
            value.map(|value| String::from_utf8_lossy(value.as_bytes()))
        };
        // Without these headers no rule for a path or method would match, and every request would
        // be allowed.
        let get_required = |name| {
            get_last(name)
                .ok_or_else(|| ApiError::bad_request(format_args!("the proxy must send {name}")))
        };
        let method = get_required("X-Forwarded-Method")?;
        let target = get_required("X-Forwarded-Uri")?;
        Ok(Self { method, target, host: get_last("X-Forwarded-Host"), proxy, headers })
    }
}

impl HttpRequest for ForwardedRequest<'_> {
    fn method(&self) -> &str {
        &self.method
    }

    fn target(&self) -> &str {
        &self.target
    }

    fn authority(&self) -> Option<&str> {
        self.host.as_deref()
    }

    fn route(&self) -> Option<&str> {
        None
    }

    fn header_line(&self, name: &str, index: usize) -> Option<&[u8]> {
        // nginx and Traefik put Tidegate's own name in `Host`.
        match &self.host {
            Some(host) if name == "host" => (index == 0).then_some(host.as_bytes()),
            _ => self.headers.get_all(name).iter().nth(index).map(|value| value.as_bytes()),
        }
    }

    fn peer(&self) -> Option<IpAddr> {
        Some(self.proxy)
    }

    fn identity(&self) -> Option<&Identity> {
        None
    }
}
