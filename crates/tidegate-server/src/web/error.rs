//! The JSON error response of the HTTP API.

use std::fmt;

use axum::Json;
use axum::extract::rejection::PathRejection;
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use serde::Serialize;
use tidegate::CheckError;
use tidegate::database::DatabaseError;
use utoipa::ToSchema;

/// An error in handling a request. Nothing was charged.
#[derive(Debug, Serialize, ToSchema)]
#[schema(as = Error)]
pub struct ApiError {
    #[serde(skip)]
    status: StatusCode,
    /// The cause, naming the field.
    error: String,
}

impl ApiError {
    pub fn new(status: StatusCode, error: impl ToString) -> Self {
        Self { status, error: error.to_string() }
    }

    fn from_cause(is_transient: bool, error: impl ToString) -> Self {
        Self::new(
            if is_transient { StatusCode::SERVICE_UNAVAILABLE } else { StatusCode::BAD_REQUEST },
            error,
        )
    }

    pub fn bad_request(error: impl ToString) -> Self {
        Self::new(StatusCode::BAD_REQUEST, error)
    }
}

impl From<DatabaseError> for ApiError {
    fn from(error: DatabaseError) -> Self {
        Self::from_cause(error.is_transient(), error)
    }
}

impl From<CheckError> for ApiError {
    fn from(error: CheckError) -> Self {
        Self::from_cause(error.is_transient(), error)
    }
}

impl From<PathRejection> for ApiError {
    fn from(rejection: PathRejection) -> Self {
        Self::bad_request(rejection.body_text())
    }
}

impl fmt::Display for ApiError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.error)
    }
}

impl IntoResponse for ApiError {
    fn into_response(self) -> Response {
        (self.status, Json(self)).into_response()
    }
}
