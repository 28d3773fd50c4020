//! `POST /check` and `POST /check/batch`.

use axum::response::Response;
use hyper::body::Incoming;
use tidegate::Gate;

use crate::web::response::{BatchResponse, DecisionResponse};
use crate::web::schema::{BatchRequest, CheckRequest};
use crate::web::{ApiError, build_json_response, read_body, request};

/// The capacity for a typical response, so that serializing it allocates once.
const RESPONSE_BYTES: usize = 128;

/// Decide on one request
///
/// Charges all applicable limits or none. A refusal also has the status 200.
#[utoipa::path(post, path = "/check", tag = "Decisions", operation_id = "check", request_body = CheckRequest, responses(
    (status = 200, description = "The decision", body = DecisionResponse),
    (status = "4XX", description = "400 bad input, 403 not a client, 408 too slow, 413 too large", body = ApiError),
    (status = 503, description = "The memory for request bodies is in use", body = ApiError),
))]
pub async fn handle_check(gate: &Gate, body: Incoming) -> Result<Response, ApiError> {
    let body = read_body(body).await?;
    let check = request::read_check(&body).map_err(ApiError::bad_request)?;
    let decision = gate.check(&check).await.map_err(ApiError::bad_request)?;
    Ok(build_json_response(&DecisionResponse::from(&decision), RESPONSE_BYTES))
}

/// Decide on up to 1,000 requests
///
/// Each check is a separate decision, made in order. If any check is invalid, none is charged.
#[utoipa::path(post, path = "/check/batch", tag = "Decisions", operation_id = "batch", request_body = BatchRequest, responses(
    (status = 200, description = "The decisions, in order", body = BatchResponse),
    (status = "4XX", description = "400 bad input, 403 not a client, 408 too slow, 413 too large", body = ApiError),
    (status = 503, description = "The memory for request bodies is in use", body = ApiError),
))]
pub async fn handle_batch(gate: &Gate, body: Incoming) -> Result<Response, ApiError> {
    let body = read_body(body).await?;
    let checks = request::read_batch(&body).map_err(ApiError::bad_request)?;
    let decisions = (gate.check_each(&checks).await).map_err(|error| {
        ApiError::bad_request(format_args!("checks[{}]: {error}", error.index()))
    })?;
    let results = decisions.iter().map(DecisionResponse::from).collect();
    Ok(build_json_response(&BatchResponse { results }, RESPONSE_BYTES * decisions.len()))
}
