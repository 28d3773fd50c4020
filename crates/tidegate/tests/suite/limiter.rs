//! Tests of `Limiter`: its keys, its methods, and the system clock.

use std::net::{IpAddr, SocketAddr};
use std::time::{Duration, Instant, UNIX_EPOCH};

use tidegate::{Algorithm, Key, Limit, Limiter, ManualClock};

use crate::timelines::ALGORITHMS;

fn create_frozen_limiter(limit: &str) -> Limiter {
    Limiter::with_clock(limit.parse().unwrap(), ManualClock::default())
}

fn share_counter(first: impl Key, second: impl Key) -> bool {
    let limiter = create_frozen_limiter("1/1h");
    assert!(limiter.check(first).is_allowed());
    !limiter.check(second).is_allowed()
}

#[test]
fn equivalent_keys_share_a_counter() {
    let ip = |text: &str| text.parse::<IpAddr>().unwrap();
    assert!(share_counter("alice", String::from("alice")));
    assert!(share_counter(b"alice", "alice"));
    assert!(share_counter(7u8, 7i64));
    assert!(share_counter(("acme", 7u32), (String::from("acme"), 7u64)));
    assert!(share_counter(ip("::ffff:192.0.2.1"), ip("192.0.2.1")));
    assert!(share_counter("192.0.2.1:80".parse::<SocketAddr>().unwrap(), ip("192.0.2.1")));
    assert!(share_counter(ip("2001:db8:1:2::1"), ip("2001:db8:1:3::9")));

    assert!(!share_counter("aB3", "Ab3"));
    assert!(!share_counter("", "\0"));
    assert!(!share_counter(-1i64, u64::MAX));
    assert!(!share_counter(("ab", "c"), ("a", "bc")));
    assert!(!share_counter(ip("::ffff:192.0.2.1"), ip("::ffff:192.0.2.2")));
    assert!(!share_counter(ip("2001:db8:1:100::1"), ip("2001:db8:1:200::1")));
}

#[test]
fn peek_charges_nothing_and_reset_clears_usage() {
    let limiter = create_frozen_limiter("2/1h");
    assert_eq!(limiter.peek("a").remaining(), 2);
    assert_eq!(limiter.clone().check_n("a", 2).remaining(), 0);
    assert_eq!(limiter.peek("a").retry_after(), Some(Duration::from_secs(1_800)));
    limiter.reset("a");
    assert_eq!(limiter.check("a").remaining(), 1);
}

#[test]
fn an_unlimited_decision_reports_no_limit() {
    let decision = create_frozen_limiter("unlimited").check_n("a", u64::MAX);
    assert_eq!(
        (decision.is_allowed(), decision.limit(), decision.remaining()),
        (true, None, u64::MAX)
    );
}

#[test]
fn the_first_charge_on_the_system_clock_costs_one_unit() {
    for algorithm in ALGORITHMS {
        for count in [1, 2, 1_000] {
            let limiter = Limiter::new(Limit::new(&format!("{count}/1s"), algorithm).unwrap());
            assert_eq!(limiter.check("a").remaining(), count - 1, "{algorithm:?}");
        }
    }
}

#[test]
fn windows_on_the_system_clock_end_on_wall_clock_boundaries() {
    let limiter = Limiter::new(Limit::new("50/1h", Algorithm::FixedWindow).unwrap());
    let reset_at = limiter.check("a").reset_at().unwrap().0;
    assert_eq!(reset_at % 3_600_000, 0);
    assert!(reset_at.abs_diff(UNIX_EPOCH.elapsed().unwrap().as_millis() as u64) <= 3_601_000);
}

/// This tests the system's coarse clock, so it cannot use a manual one.
#[test]
fn a_retry_at_the_advertised_time_passes_on_the_system_clock() {
    let limiter = Limiter::new("100/5s".parse().unwrap());
    for _ in 0..6 {
        let wait = std::iter::repeat_with(|| limiter.check("a"))
            .find_map(|decision| decision.retry_after())
            .unwrap();
        let refused_at = Instant::now();
        while refused_at.elapsed() < wait {
            std::hint::spin_loop();
        }
        assert!(limiter.check("a").is_allowed(), "refused after {wait:?}");
    }
}
