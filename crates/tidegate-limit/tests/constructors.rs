//! Tests that each typed constructor agrees with the string form.

use std::panic::catch_unwind;
use std::time::Duration;

use tidegate_limit::{Algorithm, Calendar, Invalid, Limit, MAX_EXACT};

const RATE_ALGORITHMS: [Algorithm; 6] = [
    Algorithm::TokenBucket,
    Algorithm::IntervalBucket,
    Algorithm::LeakyBucket,
    Algorithm::FixedWindow,
    Algorithm::SlidingWindowCounter,
    Algorithm::SlidingWindowLog,
];
const COUNTS: [u64; 8] =
    [0, 1, 60, 100_000, 100_001, 1_000_000_000_000_000, 1_000_000_000_000_001, u64::MAX];

/// Asserts that `actual` is the limit that `text` parses to, or that both fail for the same reason.
#[track_caller]
fn assert_matches_text(actual: Result<Limit, Invalid>, text: &str, algorithm: Algorithm) {
    assert_eq!(
        actual.map_err(|error| format!("`{text}`: {error}")),
        Limit::new(text, algorithm).map_err(|error| error.to_string()),
        "{text} as {algorithm:?}"
    );
}

#[test]
fn unit_constructors_match_string_form_up_to_documented_maximum() {
    for (constructor, period, max_count) in [
        (Limit::per_second as fn(u64) -> Limit, "1s", 9_007_199_254_740),
        (Limit::per_minute, "1m", 150_119_987_579),
        (Limit::per_hour, "1h", 2_501_999_792),
        (Limit::per_day, "1d", 104_249_991),
    ] {
        for count in [0, 1, 100, max_count] {
            assert_eq!(Ok(constructor(count)), format!("{count}/{period}").parse());
        }
        assert!(catch_unwind(|| constructor(max_count + 1)).is_err(), "{period}");
    }
}

#[test]
fn per_period_matches_string_form_for_each_algorithm() {
    for count in COUNTS {
        for period_ms in [0, 1, 1_500, 86_400_000, MAX_EXACT, MAX_EXACT + 1] {
            let period = Duration::from_millis(period_ms);
            let text = format!("{count}/{period_ms}ms");
            assert_matches_text(Limit::per_period(count, period), &text, Algorithm::TokenBucket);
            for algorithm in RATE_ALGORITHMS {
                let limit = Limit::per_period_with_algorithm(count, period, algorithm);
                assert_matches_text(limit, &text, algorithm);
            }
        }
    }
}

#[test]
fn per_period_rejects_periods_that_have_no_string_form() {
    for (period, expected) in [
        (Duration::from_micros(1_500), "the period must be a multiple of 1ms, not 1.5ms"),
        (Duration::from_nanos(1), "the period must be a multiple of 1ms, not 1ns"),
        (Duration::from_secs(u64::MAX), "the period is too long; the maximum is 2^53 ms"),
    ] {
        assert_eq!(Limit::per_period(1, period).unwrap_err().to_string(), expected);
    }
}

#[test]
fn per_period_rejects_concurrent_algorithm() {
    let limit = Limit::per_period_with_algorithm(1, Duration::from_secs(1), Algorithm::Concurrent);
    assert!(limit.unwrap_err().to_string().contains("Limit::concurrent"));
}

#[test]
fn per_calendar_matches_string_form() {
    for calendar in [Calendar::Day, Calendar::Week, Calendar::Month, Calendar::Year] {
        for count in COUNTS {
            let text = format!("{count}/{}", calendar.name());
            assert_matches_text(Limit::per_calendar(count, calendar), &text, Algorithm::default());
        }
    }
}

#[test]
fn concurrent_matches_string_form() {
    for count in COUNTS {
        let text = format!("{count} concurrent");
        assert_matches_text(Limit::concurrent(count), &text, Algorithm::default());
    }
}

#[test]
fn with_burst_matches_string_form_for_each_algorithm() {
    for algorithm in RATE_ALGORITHMS {
        for count in [0, 5, 100_000] {
            for burst in COUNTS {
                let limit = Limit::new(&format!("{count}/1m"), algorithm).unwrap();
                let text = format!("{count}/1m burst {burst}");
                assert_matches_text(limit.with_burst(burst), &text, algorithm);
            }
        }
    }
}

#[test]
fn with_burst_rejects_limits_that_are_not_one_bucket() {
    for (limit, expected) in [
        (Limit::per_calendar(5, Calendar::Day).unwrap(), "a calendar quota has no burst"),
        (Limit::concurrent(5).unwrap(), "has no burst"),
        (Limit::UNLIMITED, "expected exactly one quota"),
        (Limit::per_second(1).and(Limit::per_hour(9)).unwrap(), "expected exactly one quota"),
    ] {
        let message = limit.with_burst(10).unwrap_err().to_string();
        assert!(message.contains(expected), "{message}");
    }
}
