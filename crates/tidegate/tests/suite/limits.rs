//! The syntax of limits.

use tidegate::Algorithm::{self, *};
use tidegate::Limit;

#[test]
fn limits_parse_to_a_count_period_and_capacity() {
    for (text, algorithm, expected) in [
        ("100/1m", TokenBucket, (100, 60_000, 100)),
        ("5/s", TokenBucket, (5, 1_000, 5)),
        ("90/500ms", TokenBucket, (90, 500, 90)),
        ("5/60s burst 10", TokenBucket, (5, 60_000, 10)),
        (" 1_000 / 2 Hours  BURST 7 ", TokenBucket, (1_000, 7_200_000, 7)),
        ("4000/1S", TokenBucket, (4_000, 1_000, 4_000)),
        ("3/minute", FixedWindow, (3, 60_000, 3)),
        ("3/30d", FixedWindow, (3, 2_592_000_000, 3)),
        ("3/1 day", TokenBucket, (3, 86_400_000, 3)),
        ("3 / Day", LeakyBucket, (3, 86_400_000, 3)),
        ("8 Concurrent", SlidingWindowLog, (8, 0, 8)),
        ("150/1m", LeakyBucket, (150, 60_000, 2)),
        ("1/1h", LeakyBucket, (1, 3_600_000, 1)),
        ("9007199254740992/1ms", TokenBucket, (1 << 53, 1, 1 << 53)),
    ] {
        let limit = Limit::new(text, algorithm).unwrap();
        let quota = limit.quotas()[0];
        assert_eq!(
            (quota.count(), quota.period().as_millis(), quota.capacity()),
            expected,
            "{text}"
        );
        assert_eq!(Limit::new(&limit.to_string(), algorithm).unwrap(), limit);
    }
    assert_eq!("Unlimited".parse(), Ok(Limit::UNLIMITED));
}

/// Equal limits have equal meters, so respelling a limit keeps its counters.
#[test]
fn unambiguous_spellings_equal_the_canonical_limit() {
    for (text, canonical) in [
        ("100 per minute", "100/1m"),
        ("100 Requests Per Minute", "100/1m"),
        ("100\u{a0}per\u{a0}minute", "100/1m"),
        ("100 req/min", "100/1m"),
        ("5 every 10 seconds", "5/10s"),
        ("3 in 10m", "3/10m"),
        ("20 an hour", "20/1h"),
        ("10r/s", "10/1s"),
        ("30r/m", "30/1m"),
        ("10r/s burst=20", "10/1s burst 20"),
        ("10 per second, burst: 1k", "10/1s burst 1000"),
        ("10rps", "10/1s"),
        ("600 RPM", "600/1m"),
        ("1,000/h", "1000/1h"),
        ("1 000 000/h", "1000000/1h"),
        ("1'000/h", "1000/1h"),
        ("1k/m", "1000/1m"),
        ("1.5K/m", "1500/1m"),
        ("2M/month", "2000000/month"),
        ("1 million requests a month", "1000000/month"),
        ("0.5/s", "1/2s"),
        (".125/s", "1/8s"),
        ("2.0/s", "2/1s"),
        ("0.3/s", "3/10s burst 1"),
        ("2.5/s", "5/2s burst 3"),
        ("2.5/s burst 10", "5/2s burst 10"),
        ("10/1h30m", "10/90m"),
        ("10/1 hour 30 minutes", "10/90m"),
        ("10/1.5s", "10/1500ms"),
        ("10/24hrs", "10/1d"),
        ("100/hourly", "100/1h"),
        ("100/daily", "100/day"),
        ("100 per day", "100/day"),
        ("100 weekly", "100/week"),
        ("100/mo", "100/month"),
        ("8 concurrent requests", "8 concurrent"),
    ] {
        let limit: Limit = text.parse().unwrap();
        assert_eq!(limit.to_string(), canonical, "{text}");
        assert_eq!(Ok(limit), canonical.parse(), "{text}");
    }
    assert_eq!(Limit::new("0.5/s", FixedWindow), Limit::new("1/2s", FixedWindow));
}

#[test]
fn each_parse_error_has_a_hint() {
    let cases: &[(&str, Algorithm, &str)] = &[
        ("100", TokenBucket, "such as `100/1m`"),
        ("", TokenBucket, "such as `100/1m`"),
        ("100/60", TokenBucket, "needs a unit"),
        ("100/1M", TokenBucket, "write `m` for minutes"),
        ("100/1horu", TokenBucket, "did you mean `hour`?"),
        ("100/1mo", TokenBucket, "`30d`"),
        ("100/2 months", TokenBucket, "`/month`"),
        ("100/month burst 5", TokenBucket, "a calendar quota has no burst"),
        ("100001 concurrent", TokenBucket, "at most 100000 slots"),
        ("many concurrent", TokenBucket, "non-negative integer"),
        ("8 concurent", TokenBucket, "`8 concurrent`"),
        ("100/days", TokenBucket, "`/day`"),
        ("100/0s", TokenBucket, "at least 1ms"),
        ("100/1.5ms", TokenBucket, "a multiple of 1ms"),
        ("100/30m1h", TokenBucket, "the longest unit first"),
        ("100/1h30", TokenBucket, "needs a unit"),
        ("100/h m", TokenBucket, "a number before each unit"),
        ("1.000/h", TokenBucket, "write `1000`, or `1.0000`"),
        ("100/1.500s", TokenBucket, "a decimal point or a thousands separator"),
        ("1,5/s", TokenBucket, "separates only thousands"),
        ("0,500/s", TokenBucket, "separates only thousands"),
        ("10 0/s", TokenBucket, "non-negative integer"),
        ("1.5/s", FixedWindow, "`3/2s` has the same rate"),
        ("0.5/day", TokenBucket, "non-negative integer"),
        ("1.5 concurrent", TokenBucket, "non-negative integer"),
        ("100/mnth", TokenBucket, "did you mean `month`?"),
        ("100 per 2 months", TokenBucket, "`/month`"),
        ("100 per minute; 1000 per hour", TokenBucket, "as a list"),
        ("10r/s burst=20 nodelay", TokenBucket, "remove `nodelay`"),
        ("1e3/s", TokenBucket, "non-negative integer"),
        ("18446744073709551615k/s", TokenBucket, "must be smaller"),
        ("1/99999999999999999w", FixedWindow, "too long"),
        ("-1/1s", TokenBucket, "non-negative integer"),
        ("99999999999999999999/1s", TokenBucket, "must be smaller"),
        ("1/3s, 10/1m", TokenBucket, "as a list"),
        ("1/1s burst", TokenBucket, "the burst must be a non-negative integer"),
        ("1/1s burst 0", TokenBucket, "raise it to 1 or more"),
        ("0/1s burst 5", TokenBucket, "remove the burst"),
        ("5000/1s burst 4", TokenBucket, "raise it to 5 or more"),
        ("5/1s burst 9", FixedWindow, "has no burst"),
        ("9007199254740993/1ms", TokenBucket, "use a fixed-window"),
        ("9007199254740993/1ms", FixedWindow, "at most 10^15"),
        ("1000000000/30d", SlidingWindowCounter, "use a fixed-window"),
        ("100001/1m", SlidingWindowLog, "use a sliding-window-counter"),
        ("5/é", TokenBucket, "unknown unit"),
    ];
    for &(text, algorithm, hint) in cases {
        let error = Limit::new(text, algorithm).unwrap_err().to_string();
        assert!(error.contains(hint) && error.contains(&format!("`{text}`")), "{error}");
    }
}

#[test]
#[should_panic = "Gate::hold"]
fn a_limiter_rejects_a_concurrent_limit() {
    tidegate::Limiter::new("8 concurrent".parse().unwrap());
}

#[test]
fn a_stack_rejects_a_duplicate_period() {
    let error = "5/1m".parse::<Limit>().unwrap().and("9/60s".parse().unwrap()).unwrap_err();
    assert_eq!(error.to_string(), "`5/1m` and `9/1m` have the same period; keep the stricter one");
}

#[test]
fn a_stack_has_at_most_64_limits() {
    let limits = Vec::from_iter((1..=65).map(|seconds| format!("1/{seconds}s")));
    assert_eq!(Limit::stack(&limits[..64], TokenBucket).unwrap().quotas().len(), 64);
    let error = Limit::stack(&limits, TokenBucket).unwrap_err();
    assert_eq!(error.to_string(), "at most 64 limits can be stacked");
}
