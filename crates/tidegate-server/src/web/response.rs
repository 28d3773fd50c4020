//! A decision as JSON.

use std::time::Duration;

use serde::Serialize;
use tidegate::{Decision, LimitOutcome, Reason};
use utoipa::ToSchema;

/// A decision. If no limit applies, it is only `{"allowed": true}`.
#[derive(Serialize, ToSchema)]
#[serde(rename_all = "camelCase")]
#[schema(as = Decision)]
pub struct DecisionResponse {
    /// Whether the request is allowed.
    allowed: bool,
    /// The remaining quota of the most restrictive limit.
    #[serde(skip_serializing_if = "Option::is_none")]
    remaining: Option<u64>,
    /// The capacity of the limit with the longest retry time, or else of the most restrictive one.
    #[serde(skip_serializing_if = "Option::is_none")]
    limit: Option<u64>,
    /// That limit's rule.
    #[serde(skip_serializing_if = "Option::is_none")]
    rule: Option<&'static str>,
    /// The time until that limit is fully replenished.
    #[serde(skip_serializing_if = "Option::is_none")]
    reset_ms: Option<u64>,
    /// Why it was refused: `limit`, `never` (the cost is above the capacity), `banned`, `denied` or
    /// `unavailable` (the store is unavailable, or it could not be logged).
    #[serde(skip_serializing_if = "Option::is_none")]
    reason: Option<&'static str>,
    /// The minimum wait after which the same request is allowed.
    #[serde(skip_serializing_if = "Option::is_none")]
    retry_after_ms: Option<u64>,
    /// How long to wait before proceeding, for a leaky bucket's even spacing.
    #[serde(skip_serializing_if = "Option::is_none")]
    delay_ms: Option<u64>,
    /// The id of the hold that it opened, for `/settle` and `/renew`.
    #[serde(skip_serializing_if = "Option::is_none")]
    hold: Option<String>,
    /// The shadow rules that would have refused.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    shadow: Vec<&'static str>,
    /// Whether the decision was made without the key's own counter in the store.
    #[serde(skip_serializing_if = "Option::is_none")]
    degraded: Option<bool>,
    /// With `detail`, one for each limit.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    limits: Vec<LimitResponse>,
}

/// The outcome of one limit.
#[derive(Serialize, ToSchema)]
#[serde(rename_all = "camelCase")]
#[schema(as = LimitOutcome)]
pub struct LimitResponse {
    /// The limit, in the syntax of the rules file.
    quota: String,
    #[serde(flatten)]
    #[schema(no_recursion)]
    decision: DecisionResponse,
}

/// Decisions, in the order of the checks.
#[derive(Serialize, ToSchema)]
#[schema(as = Decisions)]
pub struct BatchResponse {
    pub results: Vec<DecisionResponse>,
}

impl From<&Decision> for DecisionResponse {
    fn from(decision: &Decision) -> Self {
        let milliseconds = |duration: Duration| duration.as_millis() as u64;
        Self {
            allowed: decision.is_allowed(),
            remaining: decision.limit().map(|_| decision.remaining()),
            limit: decision.limit(),
            rule: decision.rule(),
            reset_ms: decision.reset_after().map(milliseconds),
            reason: decision.reason().map(Reason::as_str),
            retry_after_ms: decision.retry_after().map(milliseconds),
            delay_ms: Some(milliseconds(decision.delay())).filter(|&delay| delay > 0),
            hold: decision.hold().map(String::from),
            shadow: decision.shadow().collect(),
            degraded: decision.is_degraded().then_some(true),
            limits: decision.limits().iter().map(LimitResponse::from).collect(),
        }
    }
}

impl From<&LimitOutcome> for LimitResponse {
    fn from(outcome: &LimitOutcome) -> Self {
        Self {
            quota: outcome.quota.to_string(),
            decision: DecisionResponse::from(&outcome.decision),
        }
    }
}
