//! Counters after their store's clock has stepped, on every store.

use std::time::Duration;

use tidegate::{Limiter, ManualClock, Millis, Reason, Settlement};

use crate::fixture::{EPOCH, Fixture, StoreKind, check, on_every_store, retry_ms};
use crate::node::TEN_PER_YEAR_BY_ALGORITHM;

on_every_store!(
    active_keys_keep_their_rate_after_a_step_back,
    a_step_back_grants_nothing,
    a_step_back_across_a_boundary_does_not_start_a_window_twice,
    a_calendar_quota_follows_a_corrected_clock,
    a_sliding_log_keeps_the_spacing_of_its_charges,
    a_ban_is_not_extended_by_a_step_back,
    slots_expire_and_holds_settle_after_a_step_back,
);

const HOUR_MS: u64 = 3_600_000;
const DAY_MS: u64 = 24 * HOUR_MS;

async fn create_fixture(kind: StoreKind, rule_keys: &str) -> Fixture {
    Fixture::new(kind, &format!("rules: [{{ name: api, by: user, {rule_keys} }}]")).await
}

fn set_time(fixture: &Fixture, rfc_3339: &str) {
    fixture.clock.set(rfc_3339.parse().unwrap());
}

async fn count_admissions(fixture: &Fixture, attempt_count: usize) -> usize {
    fixture.outcomes(&vec!["user=ann"; attempt_count]).await.matches('+').count()
}

async fn active_keys_keep_their_rate_after_a_step_back(kind: StoreKind) {
    for rule_keys in TEN_PER_YEAR_BY_ALGORITHM {
        let fixture = create_fixture(kind, &rule_keys.replace("52w", "1s")).await;
        assert_eq!(count_admissions(fixture.at(HOUR_MS), 11).await, 10, "{rule_keys}");

        let refusal = fixture.at(0).decide("user=ann").await;
        let wait_ms = retry_ms(&refusal).unwrap();
        assert!(wait_ms <= 1_100, "{rule_keys}: {wait_ms}");
        assert_eq!(count_admissions(fixture.at(wait_ms - 1), 1).await, 0, "{rule_keys}");
        assert_eq!(count_admissions(fixture.at(wait_ms), 1).await, 1, "{rule_keys}");
        assert_eq!(count_admissions(fixture.at(5_000), 11).await, 10, "{rule_keys}");
    }
}

async fn a_step_back_grants_nothing(kind: StoreKind) {
    for rule_keys in TEN_PER_YEAR_BY_ALGORITHM {
        let fixture = create_fixture(kind, &rule_keys.replace("52w", "30d")).await;
        let start_ms = 100 * DAY_MS;
        assert_eq!(count_admissions(fixture.at(start_ms), 6).await, 6, "{rule_keys}");
        // Skew, a step, its correction, and a step longer than the period.
        for time_ms in [start_ms - 4_000, start_ms - HOUR_MS, start_ms, start_ms - 45 * DAY_MS] {
            let decision = fixture.at(time_ms).decide("user=ann|cost=0").await;
            assert_eq!(decision.remaining(), 4, "{rule_keys} at {time_ms}");
        }
        assert_eq!(count_admissions(&fixture, 10).await, 4, "{rule_keys}");
    }
}

async fn a_step_back_across_a_boundary_does_not_start_a_window_twice(kind: StoreKind) {
    let fixture = create_fixture(kind, "limit: 10/month").await;
    for (time, expected) in [
        ("2030-02-01T00:30Z", 10),
        ("2030-01-31T23:30Z", 0),
        ("2030-02-01T00:00Z", 0),
        ("2030-03-01T00:00Z", 10),
    ] {
        set_time(&fixture, time);
        assert_eq!(count_admissions(&fixture, 11).await, expected, "{time}");
    }

    let fixture = create_fixture(kind, "limit: 10/1d, algorithm: sliding-window-counter").await;
    for (time_ms, expected) in [(DAY_MS - 1, 9), (DAY_MS + HOUR_MS, 1), (DAY_MS - HOUR_MS, 0)] {
        assert_eq!(count_admissions(fixture.at(time_ms), 9).await, expected, "at {time_ms}");
    }
}

async fn a_calendar_quota_follows_a_corrected_clock(kind: StoreKind) {
    let fixture = create_fixture(kind, "limit: 10/month").await;
    set_time(&fixture, "2030-02-19T00:00Z");
    assert_eq!(count_admissions(&fixture, 7).await, 7);

    set_time(&fixture, "2030-01-10T00:00Z");
    assert_eq!(count_admissions(&fixture, 10).await, 3);
    let reset_at = fixture.decide("user=ann").await.reset_at();
    assert_eq!(reset_at, Some("2030-02-01T00:00Z".parse().unwrap()));
    set_time(&fixture, "2030-02-01T00:00Z");
    assert_eq!(count_admissions(&fixture, 11).await, 10);
}

async fn a_sliding_log_keeps_the_spacing_of_its_charges(kind: StoreKind) {
    let fixture = create_fixture(kind, "limit: 3/1m, algorithm: sliding-window-log").await;
    for offset_ms in [0, 20_000, 40_000] {
        assert_eq!(count_admissions(fixture.at(HOUR_MS + offset_ms), 1).await, 1);
    }
    fixture.at(0);
    for (cost, expected_ms) in [(1, 20_000), (2, 40_000), (3, 60_000)] {
        assert_eq!(
            retry_ms(&fixture.decide(&format!("user=ann|cost={cost}")).await),
            Some(expected_ms)
        );
    }
}

async fn a_ban_is_not_extended_by_a_step_back(kind: StoreKind) {
    let fixture = create_fixture(kind, "limit: 1/1s, ban: { after: 1/1m, for: 10m }").await;
    assert_eq!(fixture.at(40 * DAY_MS).outcomes(&["user=ann"; 2]).await, "+-");
    for (time_ms, expected_ms) in [(0, 600_000), (599_999, 1)] {
        let refusal = fixture.at(time_ms).decide("user=ann").await;
        assert_eq!(refusal.reason(), Some(Reason::Banned));
        assert_eq!(retry_ms(&refusal), Some(expected_ms));
    }
    assert!(fixture.at(600_000).decide("user=ann").await.is_allowed());
}

async fn slots_expire_and_holds_settle_after_a_step_back(kind: StoreKind) {
    let fixture = create_fixture(kind, "limit: 2 concurrent").await;
    let hold = check("user=ann").hold_for(Duration::from_secs(30));
    let settled = fixture.at(HOUR_MS).gate.check(&hold).await.unwrap();
    assert!(fixture.gate.check(&hold).await.unwrap().is_allowed());

    assert_eq!(retry_ms(&fixture.at(0).gate.check(&hold).await.unwrap()), Some(30_000));
    assert!(fixture.gate.settle(settled.hold().unwrap(), &Settlement::new()).await.unwrap());
    assert_eq!(fixture.at(29_999).decide("user=ann|cost=0").await.remaining(), 1);
    assert_eq!(fixture.at(30_000).decide("user=ann|cost=0").await.remaining(), 2);
}

#[test]
fn a_limiter_keeps_its_rate_after_a_step_back() {
    let clock = ManualClock::starting_at(Millis(EPOCH + HOUR_MS));
    let limiter = Limiter::with_clock("10/1s".parse::<tidegate::Limit>().unwrap(), clock.clone());
    assert!(limiter.check_n("ann", 10).is_allowed());
    clock.set(Millis(EPOCH));
    assert_eq!(retry_ms(&limiter.check("ann")), Some(100));
    clock.advance(Duration::from_secs(1));
    assert!(limiter.check_n("ann", 10).is_allowed());
}
