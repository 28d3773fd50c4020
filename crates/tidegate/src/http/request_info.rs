//! The extractor that `#[rate_limit(by = …)]` adds to a handler.

use std::net::IpAddr;

use super::{HttpRequest, Identity};

/// The parts of a request that a handler's rate limit reads. It is an owned copy, so that one type
/// serves axum and actix-web, and the handler's future stays `Send`.
pub struct Caller {
    method: String,
    target: String,
    authority: Option<String>,
    route: Option<String>,
    headers: http::HeaderMap,
    peer: Option<IpAddr>,
    identity: Option<Identity>,
}

/// Omits the query, the headers and the identity, which may contain secrets.
impl std::fmt::Debug for Caller {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Caller")
            .field("method", &self.method)
            .field("route", &self.route)
            .finish_non_exhaustive()
    }
}

impl Caller {
    pub(super) fn new(request: &impl HttpRequest, headers: http::HeaderMap) -> Self {
        Self {
            method: request.method().to_owned(),
            target: request.target().to_owned(),
            authority: request.authority().map(String::from),
            route: request.route().map(String::from),
            headers,
            peer: request.peer(),
            identity: request.identity().cloned(),
        }
    }
}

impl HttpRequest for Caller {
    fn method(&self) -> &str {
        &self.method
    }

    fn target(&self) -> &str {
        &self.target
    }

    fn authority(&self) -> Option<&str> {
        self.authority.as_deref()
    }

    fn route(&self) -> Option<&str> {
        self.route.as_deref()
    }

    fn header_line(&self, name: &str, index: usize) -> Option<&[u8]> {
        self.headers.get_all(name).iter().nth(index).map(|value| value.as_bytes())
    }

    fn peer(&self) -> Option<IpAddr> {
        self.peer
    }

    fn identity(&self) -> Option<&Identity> {
        self.identity.as_ref()
    }
}
