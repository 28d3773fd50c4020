//! `POST /json` and `GET /healthcheck`, compatible with envoyproxy/ratelimit.

use std::sync::LazyLock;

use axum::Json;
use axum::http::header::CONTENT_TYPE;
use axum::http::{HeaderMap, StatusCode};
use axum::response::{IntoResponse, Response};
use hyper::body::Incoming;
use prost::Message;
use prost_reflect::{DescriptorPool, DynamicMessage, MessageDescriptor};
use tidegate_rls::{Code, RateLimitRequest};

use super::Envoy;
use super::descriptor::RequestError;
use crate::web::{ApiError, read_body};

static MESSAGES: LazyLock<[MessageDescriptor; 2]> = LazyLock::new(|| {
    let pool =
        DescriptorPool::decode(tidegate_rls::FILE_DESCRIPTORS).expect("the descriptors are valid");
    ["RateLimitRequest", "RateLimitResponse"].map(|name| {
        let name = format!("envoy.service.ratelimit.v3.{name}");
        pool.get_message_by_name(&name).expect("the service defines the message")
    })
});

/// Call Envoy's rate-limit service with JSON
///
/// The messages are Envoy's RateLimitRequest and RateLimitResponse, in their proto3 JSON form.
/// `quotaMode` is `CHECK_AND_CONSUME`, `CHECK` (charges nothing) or `CONSUME` (charges even above the
/// limit), and is echoed in the response. Without it, a descriptor's own `hitsAddend` above 1 is charged
/// even if the request is refused, unless `server.envoy.refused_costs` is `drop`.
#[utoipa::path(post, path = "/json", tag = "Gateways", operation_id = "json",
    request_body(content = Object, example = json!({
        "domain": "shop", "descriptors": [{ "entries": [{ "key": "key", "value": "alice" }] }]
    })),
    responses(
        (status = 200, description = "OK", body = Object),
        (status = 429, description = "OVER_LIMIT", body = Object),
        (status = "4XX", description = "400 bad input, 403 not a client, 408 too slow, 413 too large", body = ApiError),
    ),
)]
pub async fn handle_json(envoy: &Envoy, body: Incoming) -> Result<Response, ApiError> {
    let request = read_request(&read_body(body).await?).map_err(|cause| {
        ApiError::bad_request(format_args!("expected a RateLimitRequest in JSON: {cause}"))
    })?;
    let mut outcome = (envoy.decide(&request, None).await).map_err(
        |(RequestError::Malformed(cause) | RequestError::Rejected(cause))| {
            ApiError::bad_request(cause)
        },
    )?;

    let mut headers = HeaderMap::new();
    envoy.write_response_headers(&mut outcome, |name, value| _ = headers.insert(name, value));
    headers.remove(CONTENT_TYPE);
    let is_over = outcome.response.overall_code() == Code::OverLimit;
    let status = if is_over { StatusCode::TOO_MANY_REQUESTS } else { StatusCode::OK };
    let message = DynamicMessage::decode(MESSAGES[1].clone(), &*outcome.response.encode_to_vec())
        .map_err(|error| ApiError::new(StatusCode::INTERNAL_SERVER_ERROR, error))?;
    Ok((status, headers, Json(message)).into_response())
}

fn read_request(body: &[u8]) -> anyhow::Result<RateLimitRequest> {
    let text = str::from_utf8(body)?.trim_start_matches('\u{feff}');
    let mut json = serde_json::Deserializer::from_str(text);
    let message = DynamicMessage::deserialize(MESSAGES[0].clone(), &mut json)?;
    json.end()?;
    Ok(message.transcode_to()?)
}

/// Check that the server is running
///
/// Requires no authentication. `/health` has the details.
#[utoipa::path(get, path = "/healthcheck", tag = "Gateways", operation_id = "healthcheck", security(()), responses(
    (status = 200, description = "`OK`", body = String),
))]
pub async fn get_healthcheck() -> &'static str {
    "OK"
}
