//! `POST /api/rate-limit/check`.

use std::borrow::Cow;

use axum::http::StatusCode;
use axum::http::header::RETRY_AFTER;
use axum::response::Response;
use hyper::body::Incoming;
use serde::{Deserialize, Serialize};
use tidegate::policy::{Policy, Rule};
use tidegate::{Check, Gate, Reason};
use utoipa::ToSchema;

use crate::base::format::format_timestamp;
use crate::web::ApiError;
use crate::web::request::{MAX_VALUE_BYTES, read_fields};
use crate::web::{build_json_response, read_body};

/// A client and the rule to check it against.
#[derive(Deserialize, ToSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
#[schema(examples(json!({"clientId": "alice", "algorithm": "token-bucket"})))]
struct ClientCheck<'a> {
    /// The attribute `key`.
    #[serde(borrow)]
    client_id: Cow<'a, str>,
    /// A rule with `match: by-name`.
    #[serde(borrow)]
    algorithm: Cow<'a, str>,
}

/// The decision for a client.
#[derive(Serialize, ToSchema)]
#[serde(rename_all = "camelCase")]
struct ClientDecision<'a> {
    client_id: &'a str,
    allowed: bool,
    /// The rule.
    algorithm: &'a str,
    #[schema(format = DateTime)]
    timestamp: String,
    /// The id of a hold, if the rule opened one.
    #[serde(skip_serializing_if = "Option::is_none")]
    hold: Option<&'a str>,
}

/// Check one client against a named rule
#[utoipa::path(post, path = "/api/rate-limit/check", tag = "Audit", operation_id = "check_client", request_body = ClientCheck, responses(
    (status = 200, description = "Allowed", body = ClientDecision),
    (status = 429, description = "Refused", body = ClientDecision),
    (status = 503, description = "The decision could not be made or logged", body = ClientDecision),
    (status = "4XX", description = "400 bad input or no such rule, 403 not a client, 408 too slow, 413 too large", body = ApiError),
))]
pub async fn check_client(gate: &Gate, body: Incoming) -> Result<Response, ApiError> {
    let body = read_body(body).await?;
    let ClientCheck { client_id, algorithm } = read_fields(&body).map_err(ApiError::bad_request)?;
    if client_id.trim().is_empty() || client_id.len() > MAX_VALUE_BYTES {
        return Err(ApiError::bad_request(
            "`clientId` must not be blank, and may be at most 8 KiB",
        ));
    }
    let algorithm = find_named_rule(&gate.policy(), &algorithm)?;
    let timestamp = format_timestamp(gate.now());
    let check = Check::new().with("key", &*client_id).rule(algorithm);
    let decision = gate.check(&check).await.map_err(ApiError::bad_request)?;

    let result = ClientDecision {
        client_id: &client_id,
        allowed: decision.is_allowed(),
        algorithm,
        timestamp,
        hold: decision.hold(),
    };
    let mut response = build_json_response(&result, 128);
    *response.status_mut() = match decision.reason() {
        None => StatusCode::OK,
        Some(Reason::Unavailable) => StatusCode::SERVICE_UNAVAILABLE,
        Some(_) => StatusCode::TOO_MANY_REQUESTS,
    };
    let seconds = decision.retry_after().map(|wait| (wait.as_millis() as u64).div_ceil(1_000));
    let seconds = seconds.or((decision.reason() == Some(Reason::Unavailable)).then_some(1));
    response.headers_mut().extend(seconds.map(|seconds| (RETRY_AFTER, seconds.into())));
    Ok(response)
}

/// Finds the by-name rule `name`, ignoring letter case and treating `_` as `-`.
fn find_named_rule(policy: &Policy, name: &str) -> Result<&'static str, ApiError> {
    let list_names = || policy.rules().iter().filter(|rule| rule.is_by_name()).map(Rule::name);
    let normalize = |name: &str| name.trim().to_lowercase().replace('_', "-");
    let exact = policy.rule(name).filter(|rule| rule.is_by_name()).map(Rule::name);
    let find_normalized = || {
        let name = normalize(name);
        list_names().find(|rule| normalize(rule) == name)
    };
    exact.or_else(find_normalized).ok_or_else(|| {
        let known = list_names().collect::<Vec<_>>().join(", ");
        let known = if known.is_empty() { "there are none" } else { &known };
        ApiError::bad_request(format!(
            "`algorithm` must name a rule with `match: by-name`: {known}"
        ))
    })
}
