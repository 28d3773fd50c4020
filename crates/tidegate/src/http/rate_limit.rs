//! The middleware's public type and its options.

use std::sync::Arc;

use bytes::Bytes;

use super::middleware::{Middleware, MiddlewareOptions};
use super::{HttpRequest, RateLimited};
use crate::error::Invalid;
use crate::gate::Gate;
use crate::policy::{By, Networks, Policy, Rule};

/// Middleware that applies a gate's rules to every request: a tower layer with the `tower` feature,
/// and actix-web middleware with `actix`. Clones share their counters, so with actix-web create it
/// outside the closure that builds the app.
#[derive(Clone)]
#[must_use]
pub struct RateLimit(pub(super) Arc<Middleware>);

impl Gate {
    /// Returns middleware that uses this gate, for `Router::layer`, `Server::layer` or `App::wrap`.
    pub fn layer(&self) -> RateLimit {
        RateLimit(Arc::new(Middleware {
            gate: self.clone(),
            shares_gate: true,
            options: MiddlewareOptions::default(),
        }))
    }
}

impl RateLimit {
    /// Creates middleware with an in-memory token bucket for each value of `attribute`, such as
    /// `ip` or `header.x-api-key`.
    ///
    /// # Errors
    ///
    /// Fails if `attribute` or `limit` is invalid.
    pub fn by(attribute: &str, limit: &str) -> Result<Self, Invalid> {
        let rule = Rule::new("default", By::new([attribute])?, limit.parse()?)?;
        let gate = Gate::builder().policy(Policy::builder().rule(rule)?.build()).build();
        Ok(Self(Arc::new(Middleware {
            gate,
            shares_gate: false,
            options: MiddlewareOptions::default(),
        })))
    }

    fn options_mut(&mut self) -> &mut MiddlewareOptions {
        &mut Arc::make_mut(&mut self.0).options
    }

    /// Sets the addresses and CIDR ranges of the trusted proxies, overriding
    /// `identity.trusted_proxies`.
    ///
    /// # Errors
    ///
    /// Fails if an item of `proxies` is not an address or a range.
    pub fn trusted_proxies<'a>(
        mut self,
        proxies: impl IntoIterator<Item = &'a str>,
    ) -> Result<Self, Invalid> {
        self.options_mut().trusted_proxies =
            Some(proxies.into_iter().map(str::parse::<Networks>).collect::<Result<_, _>>()?);
        Ok(self)
    }

    /// Opens a hold for every request, so that a handler which extracts the
    /// [`Hold`](crate::gate::Hold) can correct its cost. `concurrent` limits and `charge_on` open
    /// holds without this option.
    pub fn holding(mut self) -> Self {
        self.options_mut().always_holds = true;
        self
    }

    /// Defines the attribute `name`. `compute` is called for a request when a rule reads the
    /// attribute.
    pub fn attribute(
        mut self,
        name: &str,
        compute: impl Fn(&dyn HttpRequest) -> Option<String> + Send + Sync + 'static,
    ) -> Self {
        self.options_mut().attributes.push((name.to_owned(), Arc::new(compute)));
        self
    }

    /// Sets the function that builds the HTTP response to a refusal, by this middleware or by
    /// `#[rate_limit]` on a handler.
    pub fn refusal(
        mut self,
        build: impl Fn(&RateLimited) -> http::Response<Bytes> + Send + Sync + 'static,
    ) -> Self {
        self.options_mut().build_refusal = Some(Arc::new(build));
        self
    }
}

impl std::fmt::Debug for RateLimit {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("RateLimit").field(&self.0.gate).finish()
    }
}
