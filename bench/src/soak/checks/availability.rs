//! Checks that every request gets a timely response, which the store decides whenever it is
//! available.

use super::CheckResult;
use crate::history::{History, Outcome, Request};
use crate::rules::Kind;

/// The default `store.timeout`.
const STORE_TIMEOUT_MS: u64 = 500;
/// How long an audit row waits for the database before it is spooled.
const COMMIT_TIMEOUT_MS: u64 = 1_000;
/// The allowance for the network round trip and for scheduling delays.
const SLACK_MS: u64 = 250;
/// A node queries the Sentinels at least once per second.
pub const PRIMARY_DISCOVERY_MS: u64 = 1_000 + SLACK_MS;

/// A query that began during an outage of the database takes this long to time out.
const RECONNECT_MS: u64 = 5_000 + SLACK_MS;

fn describe_violation(history: &History, request: &Request, problem: &str) -> String {
    let Request { rule, instance, span, .. } = request;
    format!(
        "at {}, `{}` on node {}: {problem}",
        history.format_elapsed(span.start),
        rule.name,
        instance.node
    )
}

fn is_in_burst(history: &History, request: &Request) -> bool {
    history.bursts.iter().any(|burst| burst.span.overlaps(request.span))
}

pub fn check_responses(history: &History) -> CheckResult {
    let mut lost_count = 0;
    let mut violations = Vec::new();
    for request in &history.requests {
        let was_killed = || {
            let mut kills = history.kills.iter();
            kills.any(|kill| {
                kill.instance == request.instance && kill.span.start <= request.span.end
            })
        };
        let problem = match &request.outcome {
            Outcome::Missing if was_killed() => {
                lost_count += 1;
                continue;
            }
            Outcome::Missing => "no response",
            Outcome::Invalid(response) => response,
            // A degraded request exceeded its fallback allowance; `check_recovery` checks when it
            // did.
            Outcome::Unavailable if !request.is_degraded => "unavailable",
            _ => continue,
        };
        violations.push(describe_violation(history, request, problem));
    }
    let summary =
        format!("{lost_count} lost with a killed node; {} others failed", violations.len());
    CheckResult { name: "Responses".into(), summary, violations }
}

pub fn check_latency(history: &History) -> CheckResult {
    let mut summary = Vec::new();
    let mut violations = Vec::new();
    // A decision on an overloaded store may wait one timeout in the queue, and another for its call.
    for (label, is_audited, is_overloaded, max_latency_ms) in [
        ("Unaudited", false, false, STORE_TIMEOUT_MS + SLACK_MS),
        ("Audited", true, false, STORE_TIMEOUT_MS + COMMIT_TIMEOUT_MS + SLACK_MS),
        ("Unaudited in a burst", false, true, 2 * STORE_TIMEOUT_MS + SLACK_MS),
        ("Audited in a burst", true, true, 2 * STORE_TIMEOUT_MS + COMMIT_TIMEOUT_MS + SLACK_MS),
    ] {
        let requests = history.requests.iter().filter(|request| {
            (request.rule.kind == Kind::Audited) == is_audited
                && is_in_burst(history, request) == is_overloaded
        });
        let mut latencies: Vec<_> = requests.clone().map(|request| request.span.length()).collect();
        latencies.sort_unstable();
        let [median, p99, max] = [50, 99, 100].map(|percent| {
            *latencies.get(latencies.len().saturating_sub(1) * percent / 100).unwrap_or(&0)
        });
        summary.push(format!(
            "{label}: median {median} ms, p99 {p99}, maximum {max} of {max_latency_ms}"
        ));
        let late = requests.filter(|request| request.span.length() > max_latency_ms);
        violations.extend(late.map(|request| {
            describe_violation(history, request, &format!("{} ms", request.span.length()))
        }));
    }
    CheckResult { name: "Latency".into(), summary: summary.join(". "), violations }
}

/// Checks that decisions are degraded only during outages. A node that never reconnected to Redis
/// would stay within its fallback share, and pass the other checks.
pub fn check_recovery(history: &History) -> CheckResult {
    let degraded = history.requests.iter().filter(|request| request.is_degraded);
    let is_in_outage = |request: &Request| {
        let mut outages = history
            .failovers
            .iter()
            .map(|failover| failover.outage.extended_by(PRIMARY_DISCOVERY_MS));
        let mut database_outages =
            history.database_outages.iter().map(|outage| outage.extended_by(RECONNECT_MS));
        outages.any(|outage| outage.overlaps(request.span))
            || (request.rule.kind == Kind::Planned
                && database_outages.any(|outage| outage.overlaps(request.span)))
    };
    // Overload may shed a decision, but never decides it locally.
    let is_shed = |request: &Request| {
        request.outcome == Outcome::Unavailable && is_in_burst(history, request)
    };
    let outside_outage =
        degraded.clone().filter(|request| !is_in_outage(request) && !is_shed(request));
    let violations: Vec<_> =
        outside_outage.map(|request| describe_violation(history, request, "degraded")).collect();
    let summary = format!("{} degraded, {} outside an outage", degraded.count(), violations.len());
    CheckResult { name: "Recovery".into(), summary, violations }
}
