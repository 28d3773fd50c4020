//! Checks that the admissions of the store and of each node's fallback are within bounds in every
//! period.
//!
//! A decision's time is known only to lie between its request and its response, so it is counted
//! only in intervals that contain both.

use std::collections::BTreeMap;

use super::{CheckResult, bounds, compute_median};
use crate::history::{History, Outcome, Request, Span};
use crate::rules::{Kind, PERIOD_MS, Rule, WORK_MS};

/// The tolerance for the nodes and Redis rounding their clocks differently.
const CLOCK_TOLERANCE_MS: u64 = 2;

pub fn check_admissions(history: &History, rule: &Rule) -> CheckResult {
    // Admissions by period, and by the process that made the decision if the store did not.
    let mut counters = BTreeMap::<_, Vec<&Request>>::new();
    let mut unreplicated_count = 0;
    for request in history.requests_of(rule).filter(|request| request.outcome == Outcome::Allowed) {
        if !request.is_degraded && bounds::may_be_unreplicated(history, request) {
            unreplicated_count += 1;
            continue;
        }
        let period =
            if rule.kind == Kind::Bucket { request.key } else { request.span.start / PERIOD_MS };
        let decider = request.is_degraded.then_some(request.instance);
        counters.entry((period, decider)).or_default().push(request);
    }

    let mut violations = Vec::new();
    let mut peak_usage = [None; 2];
    for (&(period, decider), admitted) in &counters {
        let span = to_period_span(period);
        let (limit, leases) = match decider {
            Some(instance) => (bounds::compute_fallback_share(history, rule, instance, span), 0),
            None => (
                bounds::compute_max_limit(history, rule, span),
                bounds::compute_lease_allowance(rule),
            ),
        };
        let used = compute_peak_usage(rule, limit, span, admitted);
        let bound = limit + leases;
        if used > bound {
            let source =
                decider.map_or("the store".into(), |instance| format!("node {}", instance.node));
            violations.push(format!(
                "from {}, {source}: {used} of {bound}",
                history.format_elapsed(span.start)
            ));
        }
        let peak_usage = &mut peak_usage[usize::from(decider.is_some())];
        *peak_usage = (*peak_usage).max(Some((used * 1_000 / bound.max(1), used, bound)));
    }

    // Refusing every request would satisfy every bound, so check the utilization too.
    let compute_utilization = |period| {
        let admitted = counters.get(&(period, None)).map_or(0, Vec::len);
        admitted as f64
            / compute_period_capacity(
                rule,
                bounds::compute_max_limit(history, rule, to_period_span(period)),
            ) as f64
    };
    let periods = history.span.start / PERIOD_MS..history.span.end / PERIOD_MS;
    let median_utilization = compute_median(periods.map(compute_utilization)).unwrap_or(0.0);
    if median_utilization < if rule.kind == Kind::Concurrent { 0.5 } else { 0.9 } {
        violations.push("requests were refused while quota remained".into());
    }
    let [store, node] = peak_usage
        .map(|usage| usage.map_or("none".into(), |(_, used, bound)| format!("{used} of {bound}")));
    let summary = format!(
        "At most {store} by the store, and {node} by one node's fallback; {unreplicated_count} possibly unreplicated; \
         median utilization {:.0}%",
        median_utilization * 100.0
    );
    CheckResult { name: format!("`{}`", rule.name), summary, violations }
}

fn to_period_span(period: u64) -> Span {
    Span { start: period * PERIOD_MS, end: (period + 1) * PERIOD_MS - 1 }
}

/// Returns the number of requests that one period can admit.
fn compute_period_capacity(rule: &Rule, limit: u64) -> u64 {
    match rule.kind {
        Kind::Bucket => 2 * limit,
        Kind::Concurrent => limit * PERIOD_MS / WORK_MS,
        _ => limit,
    }
}

/// Returns a lower bound on the peak usage of a counter that admitted all of `admitted`.
fn compute_peak_usage(rule: &Rule, limit: u64, period: Span, admitted: &[&Request]) -> u64 {
    match rule.kind {
        Kind::Bucket => compute_peak_bucket_usage(limit, admitted),
        Kind::Concurrent => compute_peak_concurrency(admitted),
        _ => {
            let (start, end) = (period.start + CLOCK_TOLERANCE_MS, period.end - CLOCK_TOLERANCE_MS);
            admitted.iter().filter(|request| Span { start, end }.contains(request.span)).count()
                as u64
        }
    }
}

/// Returns the maximum, over all intervals, of the admissions minus the bucket's refill.
fn compute_peak_bucket_usage(refill_per_period: u64, admitted: &[&Request]) -> u64 {
    let mut spans: Vec<_> = admitted.iter().map(|request| request.span).collect();
    spans.sort_by_key(|span| span.end);
    let compute_peak_from = |start: u64| {
        let later = spans.iter().filter(|span| span.start >= start).zip(1..);
        let compute_usage = |(span, count): (&Span, u64)| {
            let refilled = (span.end - start + CLOCK_TOLERANCE_MS) * refill_per_period / PERIOD_MS;
            count.saturating_sub(refilled)
        };
        later.map(compute_usage).max()
    };
    let mut starts: Vec<_> = spans.iter().map(|span| span.start).collect();
    starts.dedup();
    starts.into_iter().filter_map(compute_peak_from).max().unwrap_or(0)
}

fn compute_peak_concurrency(admitted: &[&Request]) -> u64 {
    let count_held_at = |time_ms| {
        admitted
            .iter()
            .filter(|request| request.span.end <= time_ms && time_ms < request.held_until)
            .count()
    };
    admitted.iter().map(|request| count_held_at(request.span.end)).max().unwrap_or(0) as u64
}
