//! Tests of the login form.

use std::net::SocketAddr;
use std::time::Duration;

use futures_util::future::join_all;
use tidegate::{Gate, ManualClock};
use tidegate_examples::login_form::{self, PASSWORD, USER};

use crate::fixture::{
    bind_listener, build_client, build_gate, read_remaining, wait_until_remaining,
};

#[derive(Debug, PartialEq)]
enum Outcome {
    Accepted,
    Rejected,
    RetryAfter(u64),
}
use Outcome::{Accepted, Rejected, RetryAfter};

async fn start_server() -> (SocketAddr, Gate, ManualClock) {
    let (listener, address) = bind_listener().await;
    let (gate, clock) = build_gate(include_str!("../../login.yaml")).await;
    tokio::spawn(login_form::serve(listener, gate.clone()));
    (address, gate, clock)
}

async fn log_in(address: SocketAddr, password: &str) -> Outcome {
    let request = build_client().post(format!("http://{address}/login"));
    let request = request.header("content-type", "application/x-www-form-urlencoded");
    let response = request.body(format!("user={USER}&password={password}")).send().await.unwrap();
    if response.status() == 429 {
        return RetryAfter(response.headers()["retry-after"].to_str().unwrap().parse().unwrap());
    }
    assert_eq!(response.status(), 200);
    if response.text().await.unwrap().contains("Welcome") { Accepted } else { Rejected }
}

#[tokio::test]
async fn only_failed_logins_are_charged_despite_status_200() {
    let (address, gate, _) = start_server().await;
    // (password, outcome, remaining failures)
    let steps =
        [(PASSWORD, Accepted, 5), ("a", Rejected, 4), (PASSWORD, Accepted, 4), ("b", Rejected, 3)];
    for (password, outcome, failures) in steps {
        assert_eq!(log_in(address, password).await, outcome);
        wait_until_remaining(&gate, "hashing", 16).await;
        assert_eq!(read_remaining(&gate, "failures").await, failures);
    }
}

#[tokio::test]
async fn concurrent_attempts_cannot_exceed_limit() {
    let (address, ..) = start_server().await;
    let outcomes = join_all((0..20).map(|_| log_in(address, "guess"))).await;
    assert_eq!(outcomes.iter().filter(|&outcome| *outcome == Rejected).count(), 5);
    assert_eq!(log_in(address, PASSWORD).await, RetryAfter(180));
    assert_eq!(
        build_client().get(format!("http://{address}/login")).send().await.unwrap().status(),
        200
    );
}

#[tokio::test]
async fn repeated_violations_escalate_ban_duration() {
    let (address, _, clock) = start_server().await;
    for ban_seconds in [600, 3600] {
        for _ in 0..5 {
            assert_eq!(log_in(address, "guess").await, Rejected);
        }
        // (elapsed seconds, password, outcome)
        let steps = [
            (1, "guess", RetryAfter(179)),
            (1, "guess", RetryAfter(178)),
            (1, "guess", RetryAfter(ban_seconds)),
            (ban_seconds - 1, PASSWORD, RetryAfter(1)),
        ];
        for (seconds, password, outcome) in steps {
            clock.advance(Duration::from_secs(seconds));
            assert_eq!(log_in(address, password).await, outcome);
        }
        clock.advance(Duration::from_secs(1));
    }
    assert_eq!(log_in(address, PASSWORD).await, Accepted);
}
