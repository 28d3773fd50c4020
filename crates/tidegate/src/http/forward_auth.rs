//! The middleware for forward authentication, in which a proxy queries Tidegate before it forwards
//! a request.

use std::fmt;
use std::sync::Arc;

use http::{HeaderMap, HeaderName, HeaderValue};

use super::middleware::{Middleware, MiddlewareOptions, to_headers_or_rejection};
use super::{HttpRequest, RateLimited};
use crate::decision::Decision;
use crate::gate::Gate;

/// Decides on requests that a proxy describes. The request's peer is that proxy, and is trusted.
#[derive(Clone)]
pub struct ForwardAuth(Arc<Middleware>);

impl fmt::Debug for ForwardAuth {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("ForwardAuth").field(&self.0.gate).finish()
    }
}

impl ForwardAuth {
    /// Creates the middleware for `gate`.
    pub fn new(gate: Gate) -> Self {
        let options = MiddlewareOptions { is_for_proxy: true, ..MiddlewareOptions::default() };
        Self(Arc::new(Middleware { gate, shares_gate: false, options }))
    }

    /// Decides on `request`, waits for any delay, and returns the response headers.
    ///
    /// # Errors
    ///
    /// Returns the rejection if the request is not admitted.
    pub async fn admit(&self, request: &impl HttpRequest) -> Result<HeaderMap, RateLimited> {
        let context = self.0.admit(request).await?.wait_for_delay().await;
        let mut headers = HeaderMap::new();
        context.headers.borrow().write(|name, value| _ = headers.insert(name, value));
        Ok(headers)
    }

    /// Passes the response headers of `decision`, from `Gate::check_for_proxy`, to `write_header`.
    ///
    /// # Errors
    ///
    /// Returns the rejection if `decision` is a refusal.
    pub fn write_headers_or_reject(
        &self,
        decision: Decision,
        write_header: impl FnMut(HeaderName, HeaderValue),
    ) -> Result<(), RateLimited> {
        to_headers_or_rejection(&self.0.gate.load_policy().policy, None, decision)
            .map(|headers| headers.write(write_header))
    }
}
