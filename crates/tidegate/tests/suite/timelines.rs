//! The algorithms, as timelines that every store must follow.

use tidegate::store::{Action, Fit, Meter, Operation, Verdict};
use tidegate::{Algorithm, Check, Limit, Millis, Reason};

use crate::fixture::{EPOCH, Fixture, StoreKind, on_every_store, retry_ms};

on_every_store!(
    decisions_match_the_timelines,
    a_refund_reduces_only_the_usage_of_its_charge,
    charges_to_one_counter_are_evaluated_by_their_sum,
    a_reset_restores_the_initial_state,
);

pub const ALGORITHMS: [Algorithm; 6] = [
    Algorithm::TokenBucket,
    Algorithm::IntervalBucket,
    Algorithm::LeakyBucket,
    Algorithm::FixedWindow,
    Algorithm::SlidingWindowLog,
    Algorithm::SlidingWindowCounter,
];

async fn decisions_match_the_timelines(kind: StoreKind) {
    let (fixture, mut key) = (Fixture::new(kind, "").await, 0);
    for (index, row) in include_str!("timelines.txt").lines().enumerate() {
        match row.split_once(' ') {
            None => key += 1,
            Some(("#", _)) => {}
            Some(("limit", rule)) => {
                let (algorithm, limit) = rule.split_once(' ').unwrap();
                let key = if algorithm == "interval" { "refill" } else { "algorithm" };
                fixture.load(&format!(
                    "rules: [{{ name: r, by: key, limit: {limit}, {key}: {algorithm} }}]"
                ));
            }
            Some((time, rest)) => {
                assert_row(fixture.at(time.parse().unwrap()), key, rest, index + 1).await
            }
        }
    }
}

async fn assert_row(fixture: &Fixture, key: u32, row: &str, line: usize) {
    let get_number =
        |name| row.split(' ').find_map(|word| word.strip_prefix(name)?.parse::<u64>().ok());
    let reason = match () {
        () if row.contains("allow") => None,
        () if row.contains("never") => Some(Reason::Never),
        () => Some(Reason::Limit),
    };
    let check = Check::new().with("key", key.to_string()).cost(get_number("cost=").unwrap_or(1));
    for _ in 1..get_number("x").unwrap_or(1) {
        assert_eq!(fixture.gate.check(&check).await.unwrap().reason(), reason, "line {line}");
    }
    let decision = fixture.gate.check(&check).await.unwrap();
    assert_eq!(decision.reason(), reason, "line {line}");
    assert_eq!(decision.retry_after().is_some(), reason == Some(Reason::Limit), "line {line}");
    assert!(!decision.is_degraded(), "line {line}");
    for (name, actual) in [
        ("remaining=", Some(decision.remaining())),
        ("retry=", retry_ms(&decision)),
        ("delay=", Some(decision.delay().as_millis() as u64)),
        ("reset=", decision.reset_after().map(|time| time.as_millis() as u64)),
    ] {
        assert!(
            get_number(name).is_none_or(|expected| Some(expected) == actual),
            "line {line}: {name}{actual:?}"
        );
    }
}

pub fn create_meter(limit: &str, algorithm: Algorithm) -> Meter {
    Meter::new("rule", Limit::new(limit, algorithm).unwrap().quotas()[0])
}

async fn apply_action(fixture: &Fixture, meter: &Meter, key: &str, action: Action) -> Verdict {
    fixture.store().apply(&[Operation { meter, key: key.as_bytes(), action }]).await.unwrap()[0]
}

async fn a_refund_reduces_only_the_usage_of_its_charge(kind: StoreKind) {
    let fixture = Fixture::new(kind, "").await;
    // 4 of 10 units are charged at 900 ms and 3 later. After the 4 are refunded, the usage must be
    // 3.
    for algorithm in ALGORITHMS {
        for later in [900, 950, 1_100, 1_900, 5_000] {
            let (meter, key) = (&create_meter("10/1s", algorithm), &later.to_string());
            let charged_at = apply_action(fixture.at(900), meter, key, Action::Charge(4)).await.at;
            assert_eq!(charged_at, Millis(EPOCH + 900));
            apply_action(fixture.at(later), meter, key, Action::Charge(3)).await;
            let refunded = apply_action(&fixture, meter, key, Action::refund(4, charged_at)).await;
            assert_eq!(refunded.remaining, 7, "{algorithm:?} at {later}");
            assert_eq!(apply_action(&fixture, meter, key, Action::Look(0)).await.remaining, 7);
        }
    }
}

async fn charges_to_one_counter_are_evaluated_by_their_sum(kind: StoreKind) {
    let fixture = Fixture::new(kind, "").await;
    for algorithm in ALGORITHMS {
        let meter = &create_meter("5/1s", algorithm);
        let twice = [Operation { meter, key: b"key", action: Action::Charge(2) }; 2];
        for (fit, remaining) in [(Fit::Now, 1), (Fit::Later, 1)] {
            let verdicts = fixture.store().apply(&twice).await.unwrap();
            let actual: Vec<_> =
                verdicts.iter().map(|verdict| (verdict.fit, verdict.remaining)).collect();
            assert_eq!(actual, [(fit, remaining); 2], "{algorithm:?}");
        }
    }
}

async fn a_reset_restores_the_initial_state(kind: StoreKind) {
    let fixture = Fixture::new(kind, "").await;
    for algorithm in ALGORITHMS {
        let meter = &create_meter("5/1s", algorithm);
        for key in ["reset", "other"] {
            apply_action(&fixture, meter, key, Action::Charge(5)).await;
        }
        apply_action(&fixture, meter, "reset", Action::Reset).await;
        assert_eq!(
            apply_action(&fixture, meter, "reset", Action::Charge(2)).await.remaining,
            3,
            "{algorithm:?}"
        );
        assert_eq!(apply_action(&fixture, meter, "other", Action::Charge(2)).await.fit, Fit::Later);
    }
}
