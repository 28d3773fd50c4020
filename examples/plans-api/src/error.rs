//! The JSON body of every error response.

use axum::body::{Body, Bytes};
use axum::http::header::{CONTENT_LENGTH, CONTENT_TYPE, WWW_AUTHENTICATE};
use axum::http::{HeaderValue, StatusCode};
use axum::response::{IntoResponse, Response};
use serde::{Serialize, Serializer};
use utoipa::ToSchema;

const JSON: HeaderValue = HeaderValue::from_static("application/json");

/// Why a request failed.
#[derive(Serialize, ToSchema)]
#[serde(rename_all = "PascalCase")]
pub struct ApiError {
    #[serde(serialize_with = "serialize_status")]
    #[schema(value_type = String, example = "429 TOO_MANY_REQUESTS")]
    status: StatusCode,
    description: String,
}

fn serialize_status<S: Serializer>(status: &StatusCode, serializer: S) -> Result<S::Ok, S::Error> {
    let name = status.canonical_reason().unwrap_or_default().to_uppercase().replace(' ', "_");
    serializer.collect_str(&format_args!("{} {name}", status.as_u16()))
}

impl ApiError {
    pub fn new(status: StatusCode, description: impl Into<String>) -> Self {
        Self { status, description: description.into() }
    }

    /// Builds a response with a `Bytes` body, which Tidegate's refusal callback requires.
    pub fn to_response(&self) -> Response<Bytes> {
        let body = serde_json::to_vec(self).expect("two strings are valid JSON");
        let mut response = Response::new(Bytes::from(body));
        *response.status_mut() = self.status;
        response.headers_mut().insert(CONTENT_TYPE, JSON);
        if self.status == StatusCode::UNAUTHORIZED {
            response.headers_mut().insert(WWW_AUTHENTICATE, HeaderValue::from_static("Bearer"));
        }
        response
    }
}

impl IntoResponse for ApiError {
    fn into_response(self) -> Response {
        self.to_response().map(Body::from)
    }
}

impl From<anyhow::Error> for ApiError {
    fn from(error: anyhow::Error) -> Self {
        tracing::error!("a request failed: {error:#}");
        Self::new(StatusCode::INTERNAL_SERVER_ERROR, "An internal error occurred.")
    }
}

impl From<sqlx::Error> for ApiError {
    fn from(error: sqlx::Error) -> Self {
        if !matches!(error, sqlx::Error::Io(_) | sqlx::Error::PoolTimedOut) {
            return anyhow::Error::new(error).into();
        }
        tracing::error!("the database is unavailable: {error}");
        Self::new(StatusCode::SERVICE_UNAVAILABLE, "The service is unavailable. Try again later.")
    }
}

/// Converts the error responses of axum and Swagger UI to [`ApiError`], preserving their headers.
pub async fn normalize_error_response(response: Response) -> Response {
    let status = response.status();
    if status.as_u16() < 400 || response.headers().get(CONTENT_TYPE) == Some(&JSON) {
        return response;
    }
    let description = match status {
        StatusCode::NOT_FOUND => "There is no such route. See /swagger-ui/.",
        StatusCode::METHOD_NOT_ALLOWED => "This route does not support that method.",
        _ => "The request could not be served.",
    };
    let (mut head, _) = response.into_parts();
    head.headers.remove(CONTENT_LENGTH);
    head.headers.remove(CONTENT_TYPE);
    (head, ApiError::new(status, description)).into_response()
}
