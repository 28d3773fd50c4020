//! Tests of the GraphQL API.

use std::net::SocketAddr;
use std::time::Duration;

use serde_json::{Value, json};
use tidegate::ManualClock;
use tidegate_examples::graphql;

use crate::fixture::{bind_listener, build_client, build_gate};

async fn start_server() -> (SocketAddr, ManualClock) {
    let (listener, address) = bind_listener().await;
    let (gate, clock) = build_gate(include_str!("../../graphql.yaml")).await;
    tokio::spawn(graphql::serve(listener, gate));
    (address, clock)
}

async fn send_query(api: SocketAddr, query: &str) -> Value {
    let request =
        build_client().post(format!("http://{api}/graphql")).json(&json!({ "query": query }));
    request.send().await.unwrap().json().await.unwrap()
}

#[tokio::test]
async fn query_is_charged_by_its_complexity() {
    let (api, clock) = start_server().await;
    let exhausted = json!({ "rule": "query-cost", "reason": "limit", "retryAfterMs": 13_200 });
    let too_large = json!({ "rule": "query-cost", "reason": "never" });
    // (elapsed milliseconds, port count, expected refusal); the cost is 1, plus 2 per port
    let steps = [
        (0, 50, too_large),
        (0, 30, Value::Null),
        (0, 30, exhausted),
        (0, 19, Value::Null),
        (36_600, 30, Value::Null),
    ];
    for (elapsed_ms, port_count, refusal) in steps {
        clock.advance(Duration::from_millis(elapsed_ms));
        let response =
            send_query(api, &format!("{{ ports(first: {port_count}) {{ name country }} }}")).await;
        assert_eq!(response["errors"][0]["extensions"], refusal);
        assert_eq!(
            response["data"]["ports"][0]["name"] == "Brest",
            refusal.is_null(),
            "{response}"
        );
    }
}

#[tokio::test]
async fn field_limit_charges_each_alias() {
    let (api, _) = start_server().await;
    let search = r#"search(prefix: "Bri") { name }"#;
    let expected_port = json!({ "name": "Bristol" });
    let response = send_query(api, &format!("{{ a: {search} b: {search} }}")).await;
    assert_eq!(response, json!({ "data": { "a": expected_port, "b": expected_port } }));

    let response = send_query(api, &format!("{{ {search} }}")).await;
    let refusal = json!({ "rule": "search", "reason": "limit", "retryAfterMs": 30_000 });
    assert_eq!(response["errors"][0]["extensions"], refusal);
    assert_eq!(response.get("data"), Some(&Value::Null));

    let response = send_query(api, "{ ports(first: 1) { name } }").await;
    assert_eq!(response, json!({ "data": { "ports": [{ "name": "Brest" }] } }));
}
