//! An open-loop load generator: it sends each rule's requests at a constant rate, and records them.

use std::time::Duration;

use serde_json::{Value, json};
use tokio::task::JoinSet;
use tokio::time::{interval, sleep};

use crate::history::{Outcome, Request, Span, read_unix_ms};
use crate::nodes::{Balancer, Target};
use crate::rules::{self, HOLD_MS, Rule, WORK_MS};

pub async fn run(balancer: Balancer, span: Span) -> Vec<Request> {
    let streams: JoinSet<_> = rules::list_loaded_rules()
        .map(|rule| generate_rule_load(rule, balancer.clone(), span))
        .collect();
    streams.join_all().await.concat()
}

async fn generate_rule_load(rule: &'static Rule, balancer: Balancer, span: Span) -> Vec<Request> {
    let mut ticks = interval(Duration::from_micros(1_000_000 / rule.requests_per_second));
    let mut in_flight = JoinSet::new();
    let mut requests = Vec::new();
    let mut indexes = 0..;
    while read_unix_ms() < span.end {
        let indexes = indexes.by_ref().take(rule.checks_per_request as usize);
        let keys = indexes.map(|index| rule.select_key(index, read_unix_ms())).collect();
        in_flight.spawn(send_checks(rule, keys, balancer.clone()));
        while let Some(result) = in_flight.try_join_next() {
            requests.extend(result.expect("a request task panicked"));
        }
        ticks.tick().await;
    }
    requests.extend(in_flight.join_all().await.concat());
    requests
}

async fn send_checks(rule: &'static Rule, keys: Vec<u64>, balancer: Balancer) -> Vec<Request> {
    let target = balancer.choose_target();
    let checks = Vec::from_iter(keys.iter().map(|&key| rule.build_check(key)));
    let (span, response) = match &checks[..] {
        [check] => post_json(&target, "/check", check).await,
        _ => post_json(&target, "/check/batch", &json!({ "checks": checks })).await,
    };
    let record = |(index, key): (usize, u64)| {
        let response = response
            .as_ref()
            .map(|body| body.get("results").map_or(body, |results| &results[index]));
        Request {
            rule,
            key,
            instance: target.instance,
            span,
            outcome: response.map_or_else(Outcome::clone, read_decision),
            is_degraded: response.is_ok_and(|response| response["degraded"] == true),
            held_until: 0,
        }
    };
    let mut requests: Vec<_> = keys.into_iter().enumerate().map(record).collect();
    if let Some(hold) = response.as_ref().ok().and_then(|response| response.get("hold")) {
        sleep(Duration::from_millis(WORK_MS)).await;
        // The slot of a hold that was opened without the store is freed only by its own node.
        let target = if requests[0].is_degraded { target } else { balancer.choose_target() };
        let settlement = settle(&target, hold, &requests[0]).await;
        requests[0].held_until = settlement.span.start.min(span.start + HOLD_MS);
        requests.push(settlement);
    }
    requests
}

pub fn read_decision(response: &Value) -> Outcome {
    match (response["allowed"].as_bool(), response["reason"].as_str()) {
        (Some(true), None) => Outcome::Allowed,
        (Some(false), Some("limit")) => Outcome::Refused,
        (Some(false), Some("unavailable")) => Outcome::Unavailable,
        _ => Outcome::Invalid(response.to_string().into()),
    }
}

async fn settle(target: &Target, hold: &Value, check: &Request) -> Request {
    let (span, response) = post_json(target, "/settle", &json!({ "hold": hold })).await;
    let outcome = match response {
        Ok(response) if response["settled"].is_boolean() => Outcome::Settled,
        Ok(response) => Outcome::Invalid(response.to_string().into()),
        Err(Outcome::Invalid(response)) if response.starts_with("503") => Outcome::Unavailable,
        Err(outcome) => outcome,
    };
    let is_degraded = outcome == Outcome::Unavailable;
    Request { instance: target.instance, span, outcome, is_degraded, held_until: 0, ..*check }
}

async fn post_json(target: &Target, path: &str, body: &Value) -> (Span, Result<Value, Outcome>) {
    let request = target.client.post(format!("{}{path}", target.url)).body(body.to_string());
    let start = read_unix_ms();
    let exchange = async {
        let response = request.send().await?;
        reqwest::Result::Ok((response.status(), response.text().await?))
    };
    let response = exchange.await;
    let span = Span::since(start);
    let parse_response = |(status, text): (reqwest::StatusCode, String)| {
        let response = serde_json::from_str(&text).ok().filter(|_| status == 200);
        response.ok_or_else(|| Outcome::Invalid(format!("{status} {text}").into()))
    };
    (span, response.map_err(|_| Outcome::Missing).and_then(parse_response))
}
