//! Tests that each check passes a history at its bound, and fails a history just beyond it.

use super::{CheckResult, admissions, audit, availability, memory, quotas};
use crate::history::{
    Burst, Failover, History, Instance, Kill, LimitReduction, Outcome, Request, Sample, Span,
};
use crate::rules::{
    AUDITED, BUCKET, CONCURRENT, LEASED_BUCKET, LEASED_WINDOW, LEDGER, MONTHLY, PLANNED, Rule,
    STRICT, WINDOW,
};

const FIRST_INSTANCE: Instance = Instance { node: 0, start_ms: 0 };

fn build_span(start: u64, end: u64) -> Span {
    Span { start, end }
}

fn build_admission(rule: &'static Rule, time_ms: u64) -> Request {
    let span = build_span(time_ms, time_ms);
    Request {
        rule,
        key: 0,
        instance: FIRST_INSTANCE,
        span,
        outcome: Outcome::Allowed,
        is_degraded: false,
        held_until: time_ms + 400,
    }
}

fn build_degraded_admission(rule: &'static Rule, time_ms: u64) -> Request {
    Request { is_degraded: true, ..build_admission(rule, time_ms) }
}

/// Builds a history of one period, in which Redis is unavailable from 7 s to 8 s.
fn build_history(requests: impl IntoIterator<Item = Request>) -> History {
    History {
        span: build_span(0, 10_000),
        requests: requests.into_iter().collect(),
        failovers: vec![Failover {
            unreplicated: build_span(7_000, 7_010),
            outage: build_span(7_000, 8_000),
        }],
        ..History::default()
    }
}

fn has_passed(result: CheckResult) -> bool {
    result.violations.is_empty()
}

/// Asserts that exactly `max_count` copies of `request` can be added to `history` within the bound.
#[track_caller]
fn assert_bound(mut history: History, request: &Request, max_count: usize) {
    let is_within = |history: &History| {
        let violations = admissions::check_admissions(history, request.rule).violations;
        !violations.iter().any(|violation| violation.starts_with("from"))
    };
    history.requests.extend(vec![request.clone(); max_count]);
    assert!(is_within(&history));
    history.requests.push(request.clone());
    assert!(!is_within(&history));
}

#[test]
fn detects_one_excess_admission() {
    for (rule, by_store, by_node) in [
        (&WINDOW, 200, 67),
        (&STRICT, 100, 0),
        (&BUCKET, 100, 34),
        (&LEASED_WINDOW, 2_000, 667),
        (&LEASED_BUCKET, 1_218, 334),
        (&CONCURRENT, 12, 4),
    ] {
        assert_bound(build_history([]), &build_admission(rule, 100), by_store);
        assert_bound(build_history([]), &build_degraded_admission(rule, 7_500), by_node);
    }
}

#[test]
fn bounds_allow_for_refill_and_released_slots() {
    assert_bound(
        build_history(vec![build_admission(&BUCKET, 100); 100]),
        &build_admission(&BUCKET, 2_100),
        20,
    );
    assert_bound(
        build_history(vec![build_admission(&CONCURRENT, 100); 12]),
        &build_admission(&CONCURRENT, 499),
        0,
    );
    assert_bound(
        build_history(vec![build_admission(&CONCURRENT, 100); 12]),
        &build_admission(&CONCURRENT, 500),
        12,
    );
}

#[test]
fn failover_exempts_only_unreplicated_admissions() {
    assert_bound(
        build_history(vec![build_admission(&WINDOW, 6_999); 5]),
        &build_admission(&WINDOW, 9_000),
        195,
    );
    assert_bound(
        build_history(vec![build_admission(&WINDOW, 7_005); 5]),
        &build_admission(&WINDOW, 9_000),
        200,
    );
}

#[test]
fn bounds_depend_on_limit_changes_and_node_count() {
    let limit_reductions = vec![LimitReduction { rule: &WINDOW, span: build_span(0, u64::MAX) }];
    assert_bound(
        History { limit_reductions, ..build_history([]) },
        &build_admission(&WINDOW, 100),
        100,
    );
    let kills =
        vec![Kill { instance: Instance { node: 1, start_ms: 0 }, span: build_span(1_000, 9_000) }];
    assert_bound(
        History { kills, ..build_history([]) },
        &build_degraded_admission(&WINDOW, 7_500),
        100,
    );
}

#[test]
fn detects_excess_refusals() {
    let with_admissions = |count| build_history(vec![build_admission(&WINDOW, 100); count]);
    assert_eq!(
        [180, 179].map(|count| has_passed(admissions::check_admissions(
            &with_admissions(count),
            &WINDOW
        ))),
        [true, false]
    );
}

#[test]
fn only_killed_node_may_omit_response() {
    for (outcome, killed_at, should_pass) in [
        (Outcome::Missing, 100, true),
        (Outcome::Missing, 101, false),
        (Outcome::Invalid("500".into()), 100, false),
        (Outcome::Unavailable, 100, false),
    ] {
        let kills = vec![Kill { instance: FIRST_INSTANCE, span: build_span(killed_at, 2_000) }];
        let history = History {
            kills,
            ..build_history([Request { outcome, ..build_admission(&WINDOW, 100) }])
        };
        assert_eq!(has_passed(availability::check_responses(&history)), should_pass);
    }
}

#[test]
fn detects_late_responses_and_degradation_outside_outages() {
    for (rule, max_count) in [(&WINDOW, 750), (&AUDITED, 1_750)] {
        let with_latency =
            |ms| build_history([Request { span: build_span(0, ms), ..build_admission(rule, 0) }]);
        assert_eq!(
            [max_count, max_count + 1]
                .map(|ms| has_passed(availability::check_latency(&with_latency(ms)))),
            [true, false]
        );
    }
    let recovers = |time_ms| {
        has_passed(availability::check_recovery(&build_history([build_degraded_admission(
            &WINDOW, time_ms,
        )])))
    };
    assert_eq!([6_999, 7_000, 9_250, 9_251].map(recovers), [false, true, true, false]);
}

#[test]
fn detects_missing_duplicate_wrong_and_unexpected_audit_rows() {
    let without_response =
        Request { key: 1, outcome: Outcome::Missing, ..build_admission(&AUDITED, 0) };
    for (audit_log, should_pass) in [
        (vec![(0, true)], true),
        (vec![(0, true), (1, false)], true),
        (vec![], false),
        (vec![(0, false)], false),
        (vec![(0, true), (0, true)], false),
        (vec![(0, true), (1, true), (1, true)], false),
        (vec![(0, true), (2, true)], false),
    ] {
        let history = History {
            audit_log,
            ..build_history([build_admission(&AUDITED, 0), without_response.clone()])
        };
        assert_eq!(has_passed(audit::check_audit_log(&history)), should_pass);
    }
}

#[test]
fn detects_monthly_quota_outside_tolerance() {
    for (admitted_count, should_pass) in [(809, false), (810, true), (990, true), (991, false)] {
        let refused = Request { outcome: Outcome::Refused, ..build_admission(&MONTHLY, 200) };
        let requests =
            vec![build_admission(&MONTHLY, 100); admitted_count].into_iter().chain([refused]);
        assert_eq!(has_passed(quotas::check_monthly_quota(&build_history(requests))), should_pass);
    }
}

#[test]
fn detects_lost_and_duplicate_charges() {
    let requests = [
        build_admission(&LEDGER, 100),
        build_admission(&LEDGER, 7_005),
        build_degraded_admission(&LEDGER, 7_900),
    ];
    for (ledger_usage, should_pass) in [(1, false), (2, true), (3, true), (4, false)] {
        let history = History { ledger_usage, ..build_history(requests.clone()) };
        assert_eq!(has_passed(quotas::check_ledger(&history)), should_pass);
    }
}

#[test]
fn detects_wrong_burst_counts_and_refused_plans() {
    for (admitted_count, unavailable_count, invalid_count, should_pass) in [
        (150, 0, 0, true),
        (151, 0, 0, false),
        (149, 0, 0, false),
        (149, 1, 0, true),
        (150, 0, 1, false),
    ] {
        let span = build_span(0, 1);
        let burst = Burst {
            instance: FIRST_INSTANCE,
            span,
            key_count: 1,
            admitted_count,
            unavailable_count,
            invalid_count,
        };
        let history = History { bursts: vec![burst], ..build_history([]) };
        assert_eq!(has_passed(quotas::check_bursts(&history)), should_pass);
    }
    for (outcome, should_pass) in [(Outcome::Allowed, true), (Outcome::Refused, false)] {
        let history =
            build_history([Request { outcome, ..build_degraded_admission(&PLANNED, 100) }]);
        assert_eq!(has_passed(quotas::check_plans(&history)), should_pass);
    }
}

#[test]
fn detects_sustained_and_transient_memory_growth() {
    let is_flat = |mib: [u32; 5]| {
        let sample = |(mib, time_ms): (u32, u64)| Sample {
            instance: FIRST_INSTANCE,
            time_ms,
            bytes: (mib << 20).into(),
        };
        let memory = mib.into_iter().zip((0..).step_by(2_000)).map(sample).collect();
        has_passed(memory::check_memory(&History { memory, ..build_history([]) }))
    };
    assert!(is_flat([5, 20, 60, 22, 24]));
    assert!(!is_flat([5, 20, 22, 24, 25]) && !is_flat([5, 20, 69, 20, 20]));
}
