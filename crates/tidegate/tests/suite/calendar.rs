//! Calendar quotas, on every store.

use tidegate::store::RedisStore;
use tidegate::{Gate, Limiter, ManualClock, Millis};
use tidegate_testkit::Redis;

use crate::fixture::{Fixture, StoreKind, create_isolated_options, on_every_store, retry_ms};

on_every_store!(
    windows_end_at_calendar_boundaries,
    a_mid_period_upgrade_preserves_usage_and_the_boundary
);

fn parse_time(text: &str) -> Millis {
    text.parse().unwrap()
}

async fn windows_end_at_calendar_boundaries(kind: StoreKind) {
    let fixture = Fixture::new(kind, "").await;
    // (period, time zone, `renews`, start time, the following period boundaries)
    for (key, (period, zone, renews, start, boundaries)) in (0..).zip([
        (
            "month",
            "UTC",
            "",
            "2025-01-01T00:00Z",
            &["2025-02-01T00:00Z", "2025-03-01T00:00Z", "2025-04-01T00:00Z"][..],
        ),
        ("month", "UTC", "", "2028-01-31T23:59Z", &["2028-02-01T00:00Z", "2028-03-01T00:00Z"]),
        (
            "Year",
            "Asia/Tokyo",
            "",
            "2027-12-31T14:00Z",
            &["2027-12-31T15:00Z", "2028-12-31T15:00Z", "2029-12-31T15:00Z"],
        ),
        ("week", "UTC", "", "2027-01-03T12:00Z", &["2027-01-04T00:00Z", "2027-01-11T00:00Z"]),
        // Days of 25 and of 23 hours, a day with no midnight, and a skipped day.
        (
            "day",
            "Europe/Berlin",
            "",
            "2025-10-25T22:30Z",
            &["2025-10-26T23:00Z", "2025-10-27T23:00Z"],
        ),
        (
            "day",
            "europe/berlin",
            "",
            "2026-03-28T12:00Z",
            &["2026-03-28T23:00Z", "2026-03-29T22:00Z", "2026-03-30T22:00Z"],
        ),
        (
            "day",
            "America/Santiago",
            "",
            "2025-09-06T12:00Z",
            &["2025-09-07T04:00Z", "2025-09-08T03:00Z"],
        ),
        (
            "day",
            "Pacific/Apia",
            "",
            "2011-12-29T12:00Z",
            &["2011-12-30T10:00Z", "2011-12-31T10:00Z"],
        ),
        (
            "month",
            "UTC",
            "2026-08-31T09:30Z",
            "2027-01-05T00:00Z",
            &["2027-01-31T09:30Z", "2027-02-28T09:30Z", "2027-03-31T09:30Z", "2027-04-30T09:30Z"],
        ),
        (
            "month",
            "UTC",
            "2031-01-31T00:00Z",
            "2028-02-01T00:00Z",
            &["2028-02-29T00:00Z", "2028-03-31T00:00Z"],
        ),
        (
            "year",
            "UTC",
            "2024-02-29T00:00Z",
            "2026-06-01T00:00Z",
            &["2027-02-28T00:00Z", "2028-02-29T00:00Z"],
        ),
        (
            "month",
            "America/New_York",
            "2027-01-15T00:00-05:00",
            "2027-02-20T00:00Z",
            &["2027-03-15T04:00Z"],
        ),
        (
            "week",
            "UTC",
            "2027-01-07T06:00Z",
            "2027-01-04T00:00Z",
            &["2027-01-07T06:00Z", "2027-01-14T06:00Z"],
        ),
        ("year", "UTC", "1970-01-01T00:00Z", "2526-06-01T00:00Z", &["2527-01-01T00:00Z"]),
    ]) {
        fixture.load(&format!("rules: [{{ name: r, by: key, limit: 1/{period}, timezone: {zone}, algorithm: leaky-bucket }}]"));
        let (attributes, mut now) = (&*format!("key={key}|renews={renews}"), parse_time(start));
        for boundary in boundaries.iter().copied().map(parse_time) {
            fixture.clock.set(now);
            assert_eq!(
                fixture.decide(attributes).await.reset_at(),
                Some(boundary),
                "{start} in {zone}"
            );
            assert_eq!(
                retry_ms(&fixture.decide(attributes).await),
                Some(boundary.since(now)),
                "{start} in {zone}"
            );
            fixture.clock.set(Millis(boundary.0 - 1));
            assert_eq!(retry_ms(&fixture.decide(attributes).await), Some(1), "{start} in {zone}");
            now = boundary;
        }
    }
    for invalid in ["key=a|renews=the 31st", "key=a|renews=1969-12-31T23:59:59Z"] {
        assert!(
            fixture.get_error(invalid).await.contains("`renews`: expected an RFC 3339 timestamp")
        );
    }
}

async fn a_mid_period_upgrade_preserves_usage_and_the_boundary(kind: StoreKind) {
    let fixture = Fixture::new(
        kind,
        "rules: [{ name: r, by: key, limit: 10/month, plans: { pro: 50/month } }]",
    )
    .await;
    for (time, attributes, remaining, boundary) in [
        ("2027-01-10T00:00Z", "key=a|cost=10", 0, "2027-02-01T00:00Z"),
        ("2027-01-20T00:00Z", "key=a|plan=pro", 39, "2027-02-01T00:00Z"),
        ("2027-01-21T00:00Z", "key=a|plan=pro|renews=2027-01-21T00:00Z", 38, "2027-02-01T00:00Z"),
        ("2027-02-01T00:00Z", "key=a|plan=pro|renews=2027-01-21T00:00Z", 49, "2027-02-21T00:00Z"),
    ] {
        fixture.clock.set(parse_time(time));
        let decision = fixture.decide(attributes).await;
        assert_eq!(
            (decision.remaining(), decision.reset_at()),
            (remaining, Some(parse_time(boundary))),
            "{time}"
        );
    }
}

#[tokio::test]
async fn the_stores_clock_determines_the_month() {
    let redis = Redis::start();
    for (node, store, boundary) in [
        ("2027-01-31T23:50Z", "2027-02-01T00:05Z", "2027-03-01T00:00Z"),
        ("2027-02-01T00:05Z", "2027-01-31T23:50Z", "2027-02-01T00:00Z"),
    ] {
        let [clock, store_clock] =
            [node, store].map(|time| ManualClock::starting_at(parse_time(time)));
        let store = RedisStore::connect_with_clock(
            redis.url().parse().unwrap(),
            create_isolated_options(),
            store_clock,
        )
        .await;
        let fixture =
            Fixture { gate: Gate::builder().clock(clock.clone()).store(store).build(), clock };
        fixture.load("rules: [{ name: r, by: global, limit: 5/month }]");
        assert_eq!(fixture.decide("").await.reset_at(), Some(parse_time(boundary)));
    }
}

#[test]
fn a_limiter_uses_utc() {
    let clock = ManualClock::starting_at(parse_time("2025-01-01T00:00Z"));
    let limiter = Limiter::with_clock("100/month".parse().unwrap(), clock.clone());
    assert!(limiter.check_n("a", 100).is_allowed());
    clock.set(parse_time("2025-01-31T00:00Z"));
    assert_eq!(retry_ms(&limiter.check("a")), Some(86_400_000));
    clock.set(parse_time("2025-02-01T00:00Z"));
    assert_eq!(limiter.check("a").remaining(), 99);
}
