//! Bans, on every store.

use tidegate::Reason::{Banned, Limit, Never};

use crate::fixture::{Fixture, StoreKind, check, on_every_store, retry_ms};

on_every_store!(
    ban_durations_escalate_and_reset,
    only_a_rules_own_refusals_are_violations,
    a_reset_lifts_a_ban_and_a_rule_change_does_not
);

const RULES: &str = "rules:
  - { name: login, by: ip, limit: 1/10s, algorithm: sliding-window-log, ban: { after: 3/1m, for: [2s, 1m, 1h], forget: 2h } }";

async fn ban_durations_escalate_and_reset(kind: StoreKind) {
    let fixture = Fixture::new(kind, RULES).await;
    // From each start: one request is allowed, a burst is one violation, and the third violation
    // starts a ban.
    for (start, retry) in [
        (0, 8_000),
        (20_000, 60_000),
        (100_000, 3_600_000),
        (4_000_000, 3_600_000),
        (14_801_999 - 2_000, 3_600_000),
        (25_601_999, 8_000),
    ] {
        assert_eq!(
            fixture.at(start).outcomes(&["ip=192.0.2.1"; 30]).await,
            format!("+{}", "-".repeat(29))
        );
        for (time, reason) in [(999, Limit), (1_000, Limit), (1_999, Limit), (2_000, Banned)] {
            assert_eq!(
                fixture.at(start + time).decide("ip=192.0.2.1").await.reason(),
                Some(reason),
                "{start} + {time}"
            );
        }
        let refusal = fixture.decide("ip=192.0.2.1").await;
        assert_eq!(
            (refusal.reason(), retry_ms(&refusal)),
            (Some(Banned), Some(retry)),
            "from {start}"
        );
        assert_eq!(
            (refusal.rule(), refusal.limit(), refusal.remaining()),
            (Some("login"), Some(1), 0)
        );
        assert_eq!(fixture.outcomes(&["ip=192.0.2.2|cost=0", "ip=192.0.2.1|cost=0"]).await, "+-");
        // Requests during a ban neither extend it nor count towards the next one.
        for remaining_ms in [3_500, 2_000, 1].into_iter().filter(|_| retry > 8_000) {
            assert_eq!(
                retry_ms(
                    &fixture.at(start + 2_000 + retry - remaining_ms).decide("ip=192.0.2.1").await
                ),
                Some(remaining_ms)
            );
        }
    }
}

async fn only_a_rules_own_refusals_are_violations(kind: StoreKind) {
    let rules =
        "defaults: { ban: { after: 2/10s, for: 1h }, algorithm: fixed-window, missing: skip }
rules:
  - { name: loose, by: user, limit: 5/1d }
  - { name: tight, by: key, limit: 1/1d, ban: null }
  - { name: shadow, by: user, limit: 0/1d, shadow: true }
  - { name: slow, by: device, limit: 0/1d }";
    let fixture = Fixture::new(kind, rules).await;
    for second in 0..5 {
        let _ = fixture.at(second * 1_000).decide("user=a|key=k").await;
    }
    assert_eq!(fixture.decide("user=a").await.remaining(), 3);
    for second in [10, 20, 30] {
        assert_eq!(fixture.at(second * 1_000).decide("device=d").await.reason(), Some(Never));
        assert_eq!(fixture.outcomes(&["device=d|cost=0"]).await, "+");
    }
    assert_eq!(fixture.at(39_999).outcomes(&["device=d", "device=d|cost=0"]).await, "--");
    // A ban refuses the decision, so no other rule is charged.
    assert_eq!(fixture.outcomes(&["user=a|device=d"]).await, "-");
    assert_eq!(fixture.get_remaining("user=a").await[0], 3);
}

async fn a_reset_lifts_a_ban_and_a_rule_change_does_not(kind: StoreKind) {
    let fixture = Fixture::new(kind, RULES).await;
    for second in 0..3 {
        let _ = fixture.at(second * 1_000).outcomes(&["ip=192.0.2.1"; 2]).await;
    }
    fixture.load("rules: [{ name: login, by: ip, limit: 9/1h, ban: { after: 5/1h, for: 1d } }]");
    assert_eq!(retry_ms(&fixture.decide("ip=192.0.2.1").await), Some(2_000));
    fixture.gate.reset(&check("ip=192.0.2.1")).await.unwrap();
    assert_eq!(fixture.decide("ip=192.0.2.1").await.remaining(), 8);
}

#[tokio::test]
async fn a_proxy_starts_no_ban_under_charge_on() {
    use tidegate::internal::{ProxyCheck, ProxyOptions};

    for (charge_on, is_allowed_later) in [("charge_on: [401]", true), ("", false)] {
        let rules = format!(
            "rules: [{{ name: login, by: user, limit: 1/1m, ban: {{ after: 1/1m, for: 1h }}, {charge_on} }}]"
        );
        let node = Fixture::new(StoreKind::Memory, &rules).await;
        let check = crate::fixture::check("user=alice");
        for (time, expected) in [(0, true), (1_000, false), (120_000, is_allowed_later)] {
            let checks = [ProxyCheck::Check(&check)];
            let decision =
                node.at(time).gate.check_for_proxy(&checks, ProxyOptions::default()).await;
            assert_eq!(decision.unwrap().is_allowed(), expected, "{charge_on} at {time}");
        }
    }
}
