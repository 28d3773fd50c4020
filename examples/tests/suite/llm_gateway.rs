//! Tests of the LLM gateway with its mock model.

use std::net::SocketAddr;
use std::time::Duration;

use serde_json::{Value, json};
use tidegate::Gate;
use tidegate_examples::llm_gateway::{self, model};
use tidegate_testkit::find_free_port;

use crate::fixture::{
    bind_listener, build_client, build_gate, read_remaining, wait_until_remaining,
};

const RULES: &str = include_str!("../../llm-gateway.yaml");
/// A token interval at which the model sends only its first token during a test.
const STALLED: Duration = Duration::from_secs(3600);

async fn start_model_and_gateway(token_interval: Duration) -> (SocketAddr, Gate) {
    let (listener, model) = bind_listener().await;
    tokio::spawn(model::serve(listener, token_interval));
    start_gateway(model).await
}

async fn start_gateway(model: SocketAddr) -> (SocketAddr, Gate) {
    let (listener, address) = bind_listener().await;
    let (gate, _) = build_gate(RULES).await;
    tokio::spawn(llm_gateway::serve(listener, gate.clone(), model));
    (address, gate)
}

/// Requests a completion for a prompt of four tokens.
async fn complete(gateway: SocketAddr, api_key: &str, max_tokens: u32) -> reqwest::Response {
    let body = json!({ "prompt": "time and tide wait", "max_tokens": max_tokens });
    let request = build_client().post(format!("http://{gateway}/complete"));
    request.header("x-api-key", api_key).json(&body).send().await.unwrap()
}

async fn read_refusing_rule(response: reqwest::Response) -> Value {
    assert_eq!(response.status(), 429);
    response.json::<Value>().await.unwrap()["rule"].take()
}

/// Returns the remaining requests, tokens and streams.
async fn read_quotas(gate: &Gate) -> [u64; 3] {
    [
        read_remaining(gate, "requests").await,
        read_remaining(gate, "tokens").await,
        read_remaining(gate, "streams").await,
    ]
}

#[tokio::test]
async fn completed_response_is_charged_its_actual_tokens() {
    let (gateway, gate) = start_model_and_gateway(Duration::ZERO).await;
    assert_eq!(complete(gateway, "a", 500).await.text().await.unwrap(), "wait\ntide\nand\ntime\n");
    wait_until_remaining(&gate, "streams", 2).await;
    assert_eq!(read_quotas(&gate).await, [19, 1000 - 8, 2]);
}

#[tokio::test]
async fn disconnected_client_is_charged_for_streamed_tokens() {
    let (gateway, gate) = start_model_and_gateway(STALLED).await;
    let mut response = complete(gateway, "a", 500).await;
    assert_eq!(response.chunk().await.unwrap().unwrap(), "wait\n");
    assert_eq!(read_quotas(&gate).await, [19, 1000 - 504, 1]);

    drop(response);
    wait_until_remaining(&gate, "streams", 2).await;
    assert_eq!(read_quotas(&gate).await, [19, 1000 - 5, 2]);
}

#[tokio::test]
async fn refusal_by_one_limit_charges_no_other_limit() {
    let (gateway, gate) = start_model_and_gateway(STALLED).await;
    let _first = complete(gateway, "a", 596).await;
    let refusal = complete(gateway, "a", 596).await;
    assert_eq!(refusal.headers()["retry-after"], "12");
    assert_eq!(read_refusing_rule(refusal).await, "tokens");
    assert_eq!(read_quotas(&gate).await, [19, 400, 1]);

    let _second = complete(gateway, "a", 96).await;
    assert_eq!(read_refusing_rule(complete(gateway, "a", 96).await).await, "streams");
    assert_eq!(read_quotas(&gate).await, [18, 300, 0]);
    assert_eq!(complete(gateway, "b", 96).await.status(), 200);
}

#[tokio::test]
async fn small_requests_exhaust_request_limit_before_token_limit() {
    let (gateway, gate) = start_model_and_gateway(Duration::ZERO).await;
    for _ in 0..20 {
        assert_eq!(complete(gateway, "a", 1).await.text().await.unwrap(), "wait\n");
        wait_until_remaining(&gate, "streams", 2).await;
    }
    assert_eq!(read_refusing_rule(complete(gateway, "a", 1).await).await, "requests");
    assert_eq!(read_quotas(&gate).await, [0, 900, 2]);
}

#[tokio::test]
async fn request_to_unreachable_model_costs_no_tokens() {
    let (gateway, gate) = start_gateway(([127, 0, 0, 1], find_free_port()).into()).await;
    assert_eq!(complete(gateway, "", 500).await.status(), 400);
    assert_eq!(complete(gateway, "a", 500).await.status(), 502);
    wait_until_remaining(&gate, "streams", 2).await;
    assert_eq!(read_quotas(&gate).await, [19, 1000, 2]);
}
