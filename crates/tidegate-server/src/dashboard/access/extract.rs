//! The extractors that authenticate a request and reject forged forms.

use std::net::IpAddr;
use std::sync::Arc;

use axum::extract::{FromRequest, Request};
use axum::http::request::Parts;
use axum::http::{HeaderMap, Method, StatusCode};
use axum::response::{IntoResponse, Response};

use super::SignIn;
use crate::dashboard::request_context::{CSRF_FIELD, MAX_FIELD_COUNT};
use crate::dashboard::view::render_rejection;
use crate::dashboard::{Dashboard, Fields, RequestContext};
use crate::web::{Peer, read_body};

/// A request with its form parsed. It is not authenticated.
pub struct FormRequest {
    pub head: Parts,
    pub client: IpAddr,
    pub fields: Fields,
}

impl FromRequest<Arc<Dashboard>> for FormRequest {
    type Rejection = Response;

    async fn from_request(request: Request, dashboard: &Arc<Dashboard>) -> Result<Self, Response> {
        let (head, body) = request.into_parts();
        let body = read_body(body).await.map_err(IntoResponse::into_response)?;
        let Some(fields) = Fields::parse(&head, &body) else {
            let message = format!("A form may have at most {MAX_FIELD_COUNT} fields.");
            return Err(render_rejection(StatusCode::PAYLOAD_TOO_LARGE, &message));
        };
        if !matches!(head.method, Method::GET | Method::HEAD | Method::POST) {
            let message = "Pages accept only GET and POST.";
            return Err(render_rejection(StatusCode::METHOD_NOT_ALLOWED, message));
        }
        if head.method == Method::POST && is_cross_site(&head.headers) {
            return Err(render_csrf_rejection());
        }
        let &Peer(peer) = head.extensions.get().expect("the application adds the peer's address");
        let client = dashboard.gate.policy().client_address(peer, &head.headers);
        Ok(Self { head, client, fields })
    }
}

/// This is the only constructor of a `RequestContext`, which every page and action requires.
impl FromRequest<Arc<Dashboard>> for RequestContext {
    type Rejection = Response;

    async fn from_request(request: Request, dashboard: &Arc<Dashboard>) -> Result<Self, Response> {
        let FormRequest { head, client, fields } =
            FormRequest::from_request(request, dashboard).await?;
        let Some(session) = dashboard.sessions.authenticate(&head.headers).await else {
            return Err(SignIn::render_form(&head.uri.to_string(), None));
        };
        if head.method == Method::POST && !session.matches_csrf_token(fields.get(CSRF_FIELD)) {
            return Err(render_csrf_rejection());
        }
        let dashboard = dashboard.clone();
        Ok(Self { dashboard, headers: head.headers, client, session, fields, error: None })
    }
}

/// Browsers send `Sec-Fetch-Site` only over HTTPS and to loopback, so forms also have a CSRF token.
fn is_cross_site(headers: &HeaderMap) -> bool {
    headers.get("sec-fetch-site").is_some_and(|site| site != "same-origin" && site != "none")
}

fn render_csrf_rejection() -> Response {
    let message = "This form is from another site or an earlier session, so nothing was changed.";
    render_rejection(StatusCode::FORBIDDEN, message)
}
