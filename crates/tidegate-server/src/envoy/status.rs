//! Builds the status of each descriptor.

use std::time::Duration;

use tidegate::{Decision, LimitOutcome, Reason};
use tidegate_rls::{Code, DescriptorStatus};

use super::descriptor::ResolvedDescriptor;
use super::unit;

/// Returns the status of a descriptor that no limit counts.
pub fn build_uncounted_status(descriptor: &ResolvedDescriptor<'_>) -> DescriptorStatus {
    let limit_remaining = if descriptor.is_unlimited() { u32::MAX } else { 0 };
    DescriptorStatus { code: Code::Ok.into(), limit_remaining, ..Default::default() }
}

/// Describes the limit with the longest retry time, or else the least remaining quota. `limits` are
/// this descriptor's part of the `overall` decision.
pub fn build_limit_status(
    descriptor: &ResolvedDescriptor<'_>,
    limits: &[LimitOutcome],
    overall: &Decision,
) -> Option<DescriptorStatus> {
    // A limit with Envoy's `shadow_mode` is reported; Tidegate's shadow rules are not.
    let visible_limits = limits.iter().filter(|limit| !(limit.is_shadow && descriptor.is_check()));
    // Only the overall decision reports a ban, because the banning rule's limits may have capacity.
    let is_banned = |limit: &LimitOutcome| {
        overall.reason() == Some(Reason::Banned) && limit.decision.rule() == overall.rule()
    };
    let limit =
        visible_limits.max_by_key(|limit| (is_banned(limit), rank_severity(&limit.decision)))?;
    let decision = if is_banned(limit) { overall } else { &limit.decision };
    let is_allowed = decision.is_allowed() || limit.is_shadow || descriptor.is_refund;
    let (name, reset) = if descriptor.is_check() {
        (decision.rule().unwrap_or_default(), decision.retry_after().or(decision.reset_after()))
    } else {
        (descriptor.leaf.map_or("", |leaf| &leaf.name), time_until_window_end(limit))
    };
    Some(DescriptorStatus {
        code: if is_allowed { Code::Ok } else { Code::OverLimit }.into(),
        current_limit: Some(match descriptor.limit_override {
            Some(limit_override) => unit::describe_override(limit_override),
            None => unit::describe(&limit.quota, name),
        }),
        shadow_over_limit: limit.is_shadow && !decision.is_allowed() && !descriptor.is_refund,
        limit_remaining: decision.remaining().try_into().unwrap_or(u32::MAX),
        // Envoy reads only the seconds, so round up: a retry after that time must be allowed.
        duration_until_reset: reset.map(|reset| prost_types::Duration {
            seconds: (reset.as_millis() as u64).div_ceil(1_000) as i64,
            nanos: 0,
        }),
    })
}

fn rank_severity(decision: &Decision) -> (Option<Duration>, u64) {
    let wait = (!decision.is_allowed()).then(|| decision.retry_after().unwrap_or(Duration::MAX));
    (wait, u64::MAX - decision.remaining())
}

/// Returns the time until the window ends, which Envoy expects even for an unused counter.
fn time_until_window_end(LimitOutcome { quota, decision, .. }: &LimitOutcome) -> Option<Duration> {
    let now = decision.reset_at()?.0 - decision.reset_after()?.as_millis() as u64;
    Some(Duration::from_millis(quota.period_ms() - now % quota.period_ms()))
}
