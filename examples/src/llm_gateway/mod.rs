//! A gateway to a language model, configured by `llm-gateway.yaml`. It reserves a request's maximum
//! token count, streams the response, and settles the actual count.

pub mod model;

use std::net::SocketAddr;

use axum::body::Body;
use axum::extract::State;
use axum::http::header::RETRY_AFTER;
use axum::http::{HeaderMap, StatusCode};
use axum::response::{IntoResponse, Response};
use axum::routing::post;
use axum::{Json, Router};
use futures_util::stream;
use serde_json::json;
use tidegate::{Check, Decision, Gate, Hold, RateLimited, Settlement};
use tokio::net::TcpListener;

use crate::Error;
use model::Completion;

#[derive(Clone)]
struct Gateway {
    gate: Gate,
    client: reqwest::Client,
    model: SocketAddr,
}

/// Serves `POST /complete` as a proxy for the mock [`model`] server at the address `model`.
pub async fn serve(listener: TcpListener, gate: Gate, model: SocketAddr) -> Result<(), Error> {
    let gateway = Gateway { gate, client: reqwest::Client::builder().no_proxy().build()?, model };
    let app = Router::new().route("/complete", post(complete)).with_state(gateway);
    Ok(axum::serve(listener, app).await?)
}

/// The cost is in the body, which middleware does not read, so the handler calls the gate.
async fn complete(
    State(gateway): State<Gateway>,
    headers: HeaderMap,
    Json(completion): Json<Completion>,
) -> Result<Response, RateLimited> {
    let api_key = headers.get("x-api-key").and_then(|key| key.to_str().ok()).unwrap_or_default();
    let prompt_tokens = completion.prompt_tokens();
    let max_total_tokens = prompt_tokens + u64::from(completion.max_tokens.get());
    let check = Check::new().with("header.x-api-key", api_key).cost(max_total_tokens);
    let (decision, mut hold) = gateway.gate.hold(&check).await?;
    if !decision.is_allowed() {
        return Ok(build_rejection(&decision));
    }

    // If the client disconnects, dropping the hold settles the last recorded cost.
    hold.record(Settlement::new().cost(prompt_tokens));
    let request = gateway.client.post(format!("http://{}/complete", gateway.model));
    match request.json(&completion).send().await.and_then(reqwest::Response::error_for_status) {
        Ok(response) => Ok(build_metered_body(response, hold, prompt_tokens).into_response()),
        Err(_) => {
            hold.record(Settlement::new().cost(0));
            Ok((StatusCode::BAD_GATEWAY, Json(json!({ "error": "The model is unavailable" })))
                .into_response())
        }
    }
}

/// Streams `response` to the client and counts its tokens. The body owns `hold`, so the concurrency
/// slot is held until the stream ends, the model fails or the client disconnects.
fn build_metered_body(response: reqwest::Response, hold: Hold, prompt_tokens: u64) -> Body {
    let initial_state = (response, hold, prompt_tokens);
    Body::from_stream(stream::try_unfold(
        initial_state,
        async |(mut response, mut hold, mut tokens)| {
            let Some(chunk) = response.chunk().await? else { return reqwest::Result::Ok(None) };
            tokens += chunk.iter().filter(|&&byte| byte == b'\n').count() as u64;
            hold.record(Settlement::new().cost(tokens));
            Ok(Some((chunk, (response, hold, tokens))))
        },
    ))
}

fn build_rejection(decision: &Decision) -> Response {
    let status = match decision.reason() {
        Some(tidegate::Reason::Unavailable) => StatusCode::SERVICE_UNAVAILABLE,
        Some(tidegate::Reason::Denied) => StatusCode::FORBIDDEN,
        _ => StatusCode::TOO_MANY_REQUESTS,
    };
    let wait = decision.retry_after().map(|wait| wait.as_millis().div_ceil(1000).to_string());
    let body = json!({ "error": status.canonical_reason(), "rule": decision.rule() });
    (status, wait.map(|seconds| [(RETRY_AFTER, seconds)]), Json(body)).into_response()
}
