//! The attribute, each middleware and `/check` decide alike, and share their counters.

use std::net::SocketAddr;

use serde_json::json;
use tidegate::{Gate, RateLimited, rate_limit};
use tidegate_examples::{actix_app, axum_app, tonic_app};
use tidegate_testkit::Redis;
use tokio::net::TcpListener;
use tokio::runtime::Runtime;

use crate::harness::TestDirectory;

const ENTRY_POINTS: [&str; 5] = ["attribute", "axum", "actix", "tonic", "/check"];
const TRACE: &str = "aabaaabcbbbacccab";

#[rate_limit(rule = "api", key = api_key, gate = gate)]
async fn call_with_attribute(gate: &Gate, api_key: &str) -> Result<(), RateLimited> {
    Ok(())
}

/// Sends each letter of the trace as an API key, through the entry point that `choose` returns.
fn run_trace(store: &str, choose: impl Fn(usize) -> &'static str) -> String {
    let rules = format!(
        "store: {{ url: '{store}', timeout: 20s }}\nrules: [{{ name: api, by: header.x-api-key, limit: [4/52w, 9/51w] }}]"
    );
    let directory = TestDirectory::with_rules(&rules);
    let runtime = Runtime::new().unwrap();
    let server = directory.serve();
    let gate = || runtime.block_on(Gate::from_yaml(&rules)).unwrap();
    let listeners = [(); 3].map(|()| runtime.block_on(TcpListener::bind("127.0.0.1:0")).unwrap());
    let [axum, actix, tonic] = listeners.each_ref().map(|listener| listener.local_addr().unwrap());
    let [for_axum, for_actix, for_tonic] = listeners;
    runtime.spawn(axum_app::serve(for_axum, Some(gate())));
    runtime.spawn(actix_app::serve(for_actix, Some(gate())));
    runtime.spawn(tonic_app::serve(for_tonic, Some(gate())));

    let attribute_gate = gate();
    let client = reqwest::blocking::Client::builder().no_proxy().build().unwrap();
    let get = |address: SocketAddr, key| {
        client.get(format!("http://{address}/")).header("x-api-key", key).send().unwrap().status()
            == 200
    };
    let is_allowed = |(step, key): (usize, &'static str)| match choose(step) {
        "attribute" => runtime.block_on(call_with_attribute(&attribute_gate, key)).is_ok(),
        "axum" => get(axum, key),
        "actix" => get(actix, key),
        "tonic" => runtime.block_on(tonic_app::check(tonic, key)).unwrap().is_ok(),
        _ => server.check(json!({ "attributes": { "header.x-api-key": key } }))["allowed"] == true,
    };
    TRACE
        .split_inclusive(|_| true)
        .enumerate()
        .map(is_allowed)
        .map(|allowed| if allowed { '+' } else { '-' })
        .collect()
}

#[test]
fn trace_has_the_same_outcomes_through_each_entry_point_and_through_all_alternately() {
    let expected = "+++++-++++--+++--";
    for entry_point in ENTRY_POINTS {
        assert_eq!(run_trace("memory", |_| entry_point), expected, "{entry_point}");
    }
    let redis = Redis::start();
    assert_eq!(run_trace(&redis.url(), |step| ENTRY_POINTS[step % ENTRY_POINTS.len()]), expected);
}
