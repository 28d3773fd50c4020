//! The upper bounds that docs/outages.md and docs/leases.md give for the injected faults.

use crate::history::{History, Instance, Request, Span};
use crate::nodes::NODE_COUNT;
use crate::rules::{Kind, Rule};

const LEASE_MS: u64 = 1_000;
const UNLEASED_RESERVE: u64 = 128;
/// How long a killed node is certain to stay in the node count. A heartbeat counts for five integer
/// seconds of Redis's clock, so for at least four, and the last one is up to one second old.
const MIN_MEMBERSHIP_MS: u64 = 3_000;

/// Returns the highest limit that any node may have applied during `span`.
pub fn compute_max_limit(history: &History, rule: &Rule, span: Span) -> u64 {
    let is_lowered = history
        .limit_reductions
        .iter()
        .any(|reduction| reduction.rule.name == rule.name && reduction.span.contains(span));
    if is_lowered { rule.reduced_limit() } else { rule.limit }
}

/// Returns how much a leased bucket may admit beyond its burst.
pub fn compute_lease_allowance(rule: &Rule) -> u64 {
    if rule.is_leased && rule.kind == Kind::Bucket {
        (rule.limit - UNLEASED_RESERVE) / 4
    } else {
        0
    }
}

/// Returns whether the charge of `request` may have been lost in a failover.
pub fn may_be_unreplicated(history: &History, request: &Request) -> bool {
    let lease_ms = if request.rule.is_leased { LEASE_MS } else { 0 };
    history
        .failovers
        .iter()
        .any(|failover| failover.unreplicated.extended_by(lease_ms).overlaps(request.span))
}

/// Returns how much the process `instance` may admit without the store during `span`.
pub fn compute_fallback_share(
    history: &History,
    rule: &Rule,
    instance: Instance,
    span: Span,
) -> u64 {
    if rule.fails_closed {
        return 0;
    }
    compute_max_limit(history, rule, span).div_ceil(compute_min_node_count(history, instance, span))
}

fn compute_min_node_count(history: &History, instance: Instance, span: Span) -> u64 {
    let may_have_expired = |node| {
        history.kills.iter().any(|kill| {
            kill.instance.node == node
                && kill.span.length() > MIN_MEMBERSHIP_MS
                && kill.span.extended_by(MIN_MEMBERSHIP_MS).overlaps(span)
        })
    };
    (0..NODE_COUNT).filter(|&node| node == instance.node || !may_have_expired(node)).count() as u64
}
