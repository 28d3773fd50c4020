//! The axum extractors and response conversion.

use axum::body::Body;
use axum::response::{IntoResponse, Response};

use super::RateLimited;
use super::request_info::Caller;

impl IntoResponse for RateLimited {
    fn into_response(self) -> Response {
        self.to_response().map(Body::from)
    }
}

impl<S: Sync> axum::extract::FromRequestParts<S> for crate::gate::Hold {
    type Rejection = RateLimited;

    async fn from_request_parts(_: &mut http::request::Parts, _: &S) -> Result<Self, RateLimited> {
        super::middleware::take_hold()
    }
}

impl<S: Sync> axum::extract::FromRequestParts<S> for Caller {
    type Rejection = std::convert::Infallible;

    async fn from_request_parts(
        parts: &mut http::request::Parts,
        _: &S,
    ) -> Result<Self, Self::Rejection> {
        let http::request::Parts { method, uri, headers, extensions, .. } = &*parts;
        Ok(Self::new(
            &super::tower::RequestView { method, uri, headers, extensions },
            headers.clone(),
        ))
    }
}
