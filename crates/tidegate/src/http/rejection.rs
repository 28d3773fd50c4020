//! The error for a rejected request or call, and its HTTP response.

use std::borrow::Cow;
use std::fmt;
use std::time::Duration;

use bytes::Bytes;
use http::header::{CONTENT_TYPE, WWW_AUTHENTICATE};
use http::{HeaderMap, HeaderValue, Response, StatusCode};

use super::headers::Headers;
use super::middleware::{BuildRefusal, MiddlewareOptions};
use crate::decision::{Decision, Reason};
use crate::error::CheckError;
use crate::policy::{Policy, ResponseText};

/// The category of a [`RateLimited`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum RejectionKind {
    /// A limit is exhausted, the cost exceeds its capacity, or the key is banned (429).
    LimitExceeded,
    /// The request matches a `deny` entry (403).
    Denied,
    /// The decision is [`Reason::Unavailable`], such as during a store outage (503).
    Unavailable,
    /// The request is invalid, such as when it lacks an attribute that a rule needs (400).
    InvalidRequest,
    /// A valid bearer token is required (401).
    Unauthenticated,
    /// The rate limit is misconfigured, and the message has a hint (500).
    Misconfigured,
}

/// The error for a request or call that was rejected. It converts into an axum or actix-web
/// response, and into a tonic status. [`RejectionKind`] lists the causes and their HTTP statuses.
#[derive(Clone)]
pub struct RateLimited(Box<Details>);

#[derive(Clone)]
struct Details {
    kind: RejectionKind,
    message: Cow<'static, str>,
    body: Option<std::sync::Arc<str>>,
    headers: HeaderMap,
    decision: Option<Decision>,
    source: Option<CheckError>,
    build: Option<BuildRefusal>,
}

impl RateLimited {
    #[cold]
    pub(crate) fn new(kind: RejectionKind, message: impl Into<Cow<'static, str>>) -> Self {
        Self(Box::new(Details {
            kind,
            message: message.into(),
            body: None,
            headers: HeaderMap::new(),
            source: None,
            decision: None,
            build: None,
        }))
    }

    pub(crate) fn from_refusal(policy: &Policy, decision: Decision) -> Self {
        let mut rejection = match decision.reason() {
            Some(Reason::Denied) => Self::new(RejectionKind::Denied, "Forbidden"),
            Some(Reason::Unavailable) => {
                Self::new(RejectionKind::Unavailable, "The rate limiter is temporarily unavailable")
            }
            _ => Self::new(RejectionKind::LimitExceeded, "Too many requests"),
        };
        match policy.get_refusal_text(decision.rule()).filter(|_| decision.limit().is_some()) {
            Some(ResponseText::Message(message)) => {
                rejection.0.message = message.to_string().into()
            }
            Some(ResponseText::Body(body)) => rejection.0.body = Some(body.clone()),
            None => {}
        }
        let headers = Headers::new(policy, decision);
        headers.write(|name, value| _ = rejection.0.headers.insert(name, value));
        rejection.0.decision = Some(headers.decision);
        rejection
    }

    pub(crate) fn unauthorized() -> Self {
        let mut rejection =
            Self::new(RejectionKind::Unauthenticated, "A valid bearer token is required");
        rejection.0.headers.insert(WWW_AUTHENTICATE, HeaderValue::from_static("Bearer"));
        rejection
    }

    pub(crate) fn misconfigured(hint: impl Into<Cow<'static, str>>) -> Self {
        let rejection = Self::new(RejectionKind::Misconfigured, hint);
        tracing::error!("{rejection}");
        rejection
    }

    pub(crate) fn with_builder_of(mut self, options: Option<&MiddlewareOptions>) -> Self {
        self.0.build = options.and_then(|options| options.build_refusal.clone());
        self
    }

    /// Returns the category of the rejection.
    pub fn kind(&self) -> RejectionKind {
        self.0.kind
    }

    /// Returns the HTTP status of the rejection.
    pub fn status(&self) -> StatusCode {
        match self.0.kind {
            RejectionKind::LimitExceeded => StatusCode::TOO_MANY_REQUESTS,
            RejectionKind::Denied => StatusCode::FORBIDDEN,
            RejectionKind::Unavailable => StatusCode::SERVICE_UNAVAILABLE,
            RejectionKind::InvalidRequest => StatusCode::BAD_REQUEST,
            RejectionKind::Unauthenticated => StatusCode::UNAUTHORIZED,
            RejectionKind::Misconfigured => StatusCode::INTERNAL_SERVER_ERROR,
        }
    }

    /// Returns the decision, or `None` if the request was rejected before one was made.
    pub fn decision(&self) -> Option<&Decision> {
        self.0.decision.as_ref()
    }

    /// Returns the minimum wait until the same request is allowed, or `None` if waiting does not
    /// help.
    pub fn retry_after(&self) -> Option<Duration> {
        self.decision()?.retry_after()
    }

    /// Returns the response headers: `Retry-After`, and the rate-limit headers that the rules
    /// enable.
    pub fn headers(&self) -> &HeaderMap {
        &self.0.headers
    }

    /// Builds the response, with the middleware's [`refusal`](super::RateLimit::refusal) hook if it
    /// has one. Inside that hook, it returns the default response.
    pub fn to_response(&self) -> Response<Bytes> {
        if let Some(build) = &self.0.build {
            return build(&self.clone().with_builder_of(None));
        }
        let body = self.0.body.as_deref().map_or_else(
            || serde_json::json!({ "error": self.0.message }).to_string(),
            String::from,
        );
        let content_type = match body.trim_start().as_bytes() {
            [b'{' | b'[', ..] => "application/json",
            [b'<', ..] => "text/html; charset=utf-8",
            _ => "text/plain; charset=utf-8",
        };
        let mut response = Response::new(body.into());
        *response.status_mut() = self.status();
        *response.headers_mut() = self.0.headers.clone();
        response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static(content_type));
        response
    }
}

impl From<CheckError> for RateLimited {
    fn from(error: CheckError) -> Self {
        let mut rejection = Self::new(RejectionKind::InvalidRequest, error.to_string());
        rejection.0.source = Some(error);
        rejection
    }
}

impl fmt::Display for RateLimited {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.message)
    }
}

impl fmt::Debug for RateLimited {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Details { message, decision, .. } = &*self.0;
        f.debug_struct("RateLimited")
            .field("status", &self.status())
            .field("message", message)
            .field("decision", decision)
            .finish()
    }
}

impl std::error::Error for RateLimited {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        Some(self.0.source.as_ref()?)
    }
}
