//! The response headers and body for the proxy's client.

use axum::body::Bytes;
use axum::http::header::{CONTENT_TYPE, RETRY_AFTER};
use axum::http::{HeaderName, HeaderValue};

use super::Envoy;
use super::decide::EnvoyDecision;

impl Envoy {
    /// Passes each header to `write_header`, and returns the body, which is empty unless the
    /// request is refused.
    pub(super) fn write_response_headers(
        &self,
        outcome: &mut EnvoyDecision,
        mut write_header: impl FnMut(HeaderName, HeaderValue),
    ) -> Bytes {
        let Some(decision) = outcome.decision.take() else { return Bytes::new() };
        // With Envoy's files, Envoy itself may write the rate-limit headers, which would then be
        // duplicated.
        let sends_header_sets =
            !outcome.has_file || self.state.gate.policy().has_explicit_header_sets();
        if decision.is_allowed() && !sends_header_sets {
            return Bytes::new();
        }
        let Err(refusal) = self.forward_auth.write_headers_or_reject(decision, &mut write_header)
        else {
            return Bytes::new();
        };
        let (head, body) = refusal.to_response().into_parts();
        for (name, value) in &head.headers {
            if sends_header_sets || name == RETRY_AFTER || name == CONTENT_TYPE {
                write_header(name.clone(), value.clone());
            }
        }
        body
    }
}
