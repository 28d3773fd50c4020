//! Checks that faults reset no quota, lose no charge and refuse no request that a plan allows.

use std::collections::BTreeMap;

use super::{CheckResult, bounds};
use crate::history::{History, Outcome, Request, Span};
use crate::rules::{BURST, LEDGER, MONTHLY, PLANNED};

/// Under two seconds of the `monthly` rule's load. One node may reach a new primary 1.25 s before
/// another, which decides from its allowance meanwhile.
const QUOTA_TOLERANCE: u64 = MONTHLY.limit / 10;
/// How old a node's saved outage state can be when the node is killed.
const UNSAVED_MS: u64 = 1_000;

pub fn check_monthly_quota(history: &History) -> CheckResult {
    // For each key, its admissions and whether it was refused.
    let mut keys = BTreeMap::<u64, (u64, bool)>::new();
    for request in history.requests_of(&MONTHLY) {
        let (admitted_count, is_exhausted) = keys.entry(request.key).or_default();
        *admitted_count += u64::from(request.outcome == Outcome::Allowed);
        *is_exhausted |= request.outcome == Outcome::Refused;
    }
    let mut violations = Vec::new();
    for (key, &(admitted_count, is_exhausted)) in &keys {
        let minimum = if is_exhausted { MONTHLY.limit - QUOTA_TOLERANCE } else { 0 };
        if !(minimum..=MONTHLY.limit + QUOTA_TOLERANCE).contains(&admitted_count) {
            violations.push(format!("key {key}: {admitted_count} of {}", MONTHLY.limit));
        }
    }
    let counts = keys.values().filter(|(_, is_exhausted)| *is_exhausted).map(|(count, _)| count);
    let summary = match counts.clone().min().zip(counts.clone().max()) {
        Some((min, max)) => {
            format!(
                "{} exhausted keys were admitted {min} to {max} of {}",
                counts.count(),
                MONTHLY.limit
            )
        }
        None => {
            violations.push("no key was exhausted".into());
            String::new()
        }
    };
    CheckResult { name: "Monthly quota".into(), summary, violations }
}

/// Whether the store's charge for `request` may be missing, or present without an admission.
fn is_charge_uncertain(history: &History, request: &Request) -> bool {
    let is_unsaved = history.kills.iter().any(|kill| {
        let unsaved =
            Span { start: kill.span.start.saturating_sub(UNSAVED_MS), end: kill.span.start };
        kill.instance == request.instance && request.is_degraded && unsaved.overlaps(request.span)
    });
    // A call that got no response from a hung primary ran until its timeout.
    let has_timed_out = request.is_degraded && request.span.length() >= 100;
    request.outcome == Outcome::Missing
        || is_unsaved
        || has_timed_out
        || bounds::may_be_unreplicated(history, request)
}

pub fn check_ledger(history: &History) -> CheckResult {
    let (uncertain, certain): (Vec<_>, Vec<_>) =
        history.requests_of(&LEDGER).partition(|request| is_charge_uncertain(history, request));
    let admitted: Vec<_> =
        certain.iter().filter(|request| request.outcome == Outcome::Allowed).collect();
    let expected = admitted.len() as u64..=(admitted.len() + uncertain.len()) as u64;
    let summary = format!(
        "The stored usage is {}, for {} certain and {} uncertain admissions; {} of the certain ones were degraded",
        history.ledger_usage,
        admitted.len(),
        uncertain.len(),
        admitted.iter().filter(|request| request.is_degraded).count(),
    );
    let violations =
        Vec::from_iter((!expected.contains(&history.ledger_usage)).then(|| summary.clone()));
    CheckResult { name: "Charges".into(), summary, violations }
}

pub fn check_bursts(history: &History) -> CheckResult {
    let mut violations = Vec::new();
    for burst in &history.bursts {
        let limit = burst.key_count * BURST.limit as usize;
        let expected = limit.saturating_sub(burst.unavailable_count)..=limit;
        if burst.invalid_count > 0 || !expected.contains(&burst.admitted_count) {
            violations.push(format!(
                "at {}: {} of {limit} admitted, and {} decided without the store",
                history.format_elapsed(burst.span.start),
                burst.admitted_count,
                burst.invalid_count
            ));
        }
    }
    let summary = format!(
        "{} bursts, of up to {} ms; {} checks unavailable",
        history.bursts.len(),
        history.bursts.iter().map(|burst| burst.span.length()).max().unwrap_or(0),
        history.bursts.iter().map(|burst| burst.unavailable_count).sum::<usize>(),
    );
    CheckResult { name: "Overload".into(), summary, violations }
}

pub fn check_plans(history: &History) -> CheckResult {
    let requests: Vec<_> = history.requests_of(&PLANNED).collect();
    let refused = requests
        .iter()
        .filter(|request| !matches!(request.outcome, Outcome::Allowed | Outcome::Missing));
    let describe = |request: &&Request| {
        format!(
            "at {}, user {} on node {}",
            history.format_elapsed(request.span.start),
            request.key,
            request.instance.node
        )
    };
    let violations: Vec<_> = refused.map(describe).collect();
    let degraded_count = requests.iter().filter(|request| request.is_degraded).count();
    let summary = format!(
        "{} checks, {degraded_count} degraded, {} refused",
        requests.len(),
        violations.len()
    );
    CheckResult { name: "Plans".into(), summary, violations }
}
