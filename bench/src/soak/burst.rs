//! Overloads one node with concurrent batches.

use anyhow::{Context, Result};
use reqwest::Method;
use serde_json::{Value, json};

use crate::history::{Burst, Outcome, Span, read_unix_ms};
use crate::load::read_decision;
use crate::nodes::Nodes;
use crate::rules::BURST;

const BATCH_COUNT: usize = 100;
const BATCH_SIZE: usize = 1_000;
/// Each key is checked 200 times, which is more than its limit.
const KEY_COUNT: usize = 500;

/// Sends every batch to `node` concurrently, with keys that only this `round` uses.
pub fn send_burst(nodes: &Nodes, node: usize, round: usize) -> Result<Burst> {
    let target =
        nodes.balancer.list_targets().into_iter().find(|target| target.instance.node == node);
    let instance = target.context("the target node of the burst is not running")?.instance;
    let build_check = |index| BURST.build_check((round * KEY_COUNT + index % KEY_COUNT) as u64);
    let body = json!({ "checks": Vec::from_iter((0..BATCH_SIZE).map(build_check)) }).to_string();
    let start = read_unix_ms();
    let responses: Vec<reqwest::Result<String>> = std::thread::scope(|scope| {
        let send = |_| {
            let request = nodes.request(node, Method::POST, "/check/batch").body(body.clone());
            scope.spawn(|| request.send()?.error_for_status()?.text())
        };
        let threads: Vec<_> = (0..BATCH_COUNT).map(send).collect();
        threads.into_iter().map(|thread| thread.join().expect("a sender thread panicked")).collect()
    });
    let mut burst = Burst {
        instance,
        span: Span::since(start),
        key_count: KEY_COUNT,
        admitted_count: 0,
        unavailable_count: 0,
        invalid_count: 0,
    };
    for response in responses {
        let response: Value = serde_json::from_str(&response?)?;
        for result in response["results"].as_array().context("the reply has no `results`")? {
            match (read_decision(result), result["degraded"] == true) {
                (Outcome::Allowed, false) => burst.admitted_count += 1,
                (Outcome::Refused, false) => {}
                (Outcome::Unavailable, _) => burst.unavailable_count += 1,
                _ => burst.invalid_count += 1,
            }
        }
    }
    Ok(burst)
}
