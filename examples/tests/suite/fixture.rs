//! Shared test fixtures.

use std::net::SocketAddr;

use tidegate::config::Reader;
use tidegate::{Check, Gate, ManualClock};
use tidegate_testkit::wait_until_async;
use tokio::net::TcpListener;

/// Builds a gate on a manual clock.
pub async fn build_gate(rules: &str) -> (Gate, ManualClock) {
    let clock = ManualClock::default();
    let builder = Reader::default().yaml(rules).unwrap().builder().await.unwrap();
    (builder.clock(clock.clone()).build(), clock)
}

pub async fn bind_listener() -> (TcpListener, SocketAddr) {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = listener.local_addr().unwrap();
    (listener, address)
}

pub fn build_client() -> reqwest::Client {
    reqwest::Client::builder().no_proxy().build().unwrap()
}

/// Returns the remaining quota under `rule` of the loopback client with the API key `a`.
pub async fn read_remaining(gate: &Gate, rule: &str) -> u64 {
    let check = Check::new().with("ip", "127.0.0.1").with("header.x-api-key", "a");
    gate.check(&check.rule(rule).cost(0)).await.unwrap().remaining()
}

/// Polls the remaining quota, because a dropped hold is settled in the background, possibly after
/// the client has received the end of the response.
pub async fn wait_until_remaining(gate: &Gate, rule: &str, expected: u64) {
    wait_until_async(async || read_remaining(gate, rule).await == expected).await;
}
