//! The stored keys: their names, expiries and format.

use tidegate_testkit::Redis;

use super::{FIVE_PER_YEAR, LONG_TIMEOUT, Node, TEN_PER_YEAR_BY_ALGORITHM};
use crate::fixture::assert_within;

#[tokio::test]
async fn every_key_expires_soon_after_its_state_and_contains_no_secret() {
    for keys in TEN_PER_YEAR_BY_ALGORITHM.map(|keys| keys.replace("52w", "100000000ms")) {
        let redis = Redis::start();
        let node =
            Node::new(&redis.url(), LONG_TIMEOUT, &format!("{{ name: api, by: key, {keys} }}"))
                .await;
        for _ in 0..3 {
            let decision = node.decide("key=test-secret-123|cost=3").await;
            let (reset_at, lifetime) = (
                decision.reset_at().unwrap().0,
                decision.reset_after().unwrap().as_millis() as u64,
            );
            let drains = !keys.contains("window") && !keys.contains("interval");
            let margin = 1_500 + if drains { lifetime / 4 } else { 0 };
            let [name] = &redis.counters()[..] else { panic!("one key is expected") };
            assert!(
                name.starts_with("tidegate:1:{") && name.len() == 38 && !name.contains("secret"),
                "{name}"
            );
            // Redis computes the expiry from its own clock reading, which differs slightly from the
            // script's.
            let expires: u64 = redis.run(&format!("PEXPIRETIME {name}"));
            assert!(
                (reset_at..reset_at + margin).contains(&expires),
                "{keys}: {reset_at} {expires}"
            );
        }
        assert!((1..=5).contains(&redis.run::<i64>("TTL tidegate:1:nodes")));
    }
}

#[tokio::test]
async fn a_key_without_an_expiry_still_resets_and_gets_a_new_expiry() {
    let redis = Redis::start();
    let node = Node::new(
        &redis.url(),
        LONG_TIMEOUT,
        "{ name: api, by: global, limit: 5/1s, algorithm: fixed-window }",
    )
    .await;
    node.charge("cost=3").await;
    let name = redis.counters().remove(0);
    redis.run::<()>(&format!("PERSIST {name}"));
    assert_within(1, async || node.decide("cost=0").await.remaining() == 5).await;
    assert_eq!(node.charge("").await, 4);
    assert!(redis.run::<i64>(&format!("PTTL {name}")) > 0);
}

#[tokio::test]
async fn an_evicted_key_has_no_usage_and_an_eviction_policy_is_a_warning() {
    let redis = Redis::with("maxmemory-policy volatile-lru");
    let node = Node::new(&redis.url(), LONG_TIMEOUT, FIVE_PER_YEAR).await;
    assert!(node.status().warning.unwrap().contains("volatile-lru"));
    node.charge("user=a|cost=5").await;
    redis.run::<()>(&format!("DEL {}", redis.counters()[0]));
    assert_eq!(node.charge("user=a").await, 4);
    assert_eq!(
        Node::new(&Redis::start().url(), LONG_TIMEOUT, FIVE_PER_YEAR).await.status().warning,
        None
    );
}

/// The names and values are literals, so that any change of format fails this test.
#[tokio::test]
async fn keys_of_format_1_are_read() {
    let (redis, far_future) = (Redis::start(), 4e12);
    let doubles = |numbers: &[f64]| {
        numbers.iter().flat_map(|number| number.to_le_bytes()).collect::<Vec<_>>()
    };
    let stored = [
        (
            "token-bucket",
            "tidegate:1:{K9g}XH_6lPutoLAbNjFrLXU-Sg",
            doubles(&[far_future, 2.0 * 60_000.0, 5.0, 5e12]),
        ),
        (
            "interval-bucket",
            "tidegate:1:{K9g}GtWMHipeLmhi__CCfwRW6g",
            doubles(&[far_future, 2.0, 5.0, 5e12]),
        ),
        (
            "leaky-bucket",
            "tidegate:1:{K9g}P3CG7yFbovRm8BiXO3JPJg",
            doubles(&[far_future, 2.0 * 60_000.0, 5.0, 5e12]),
        ),
        (
            "fixed-window",
            "tidegate:1:{K9g}1IRg0LPPZcKGOLANuULjZg",
            doubles(&[far_future, 2.0, far_future + 20_000.0, 5e12]),
        ),
        (
            "sliding-window-counter",
            "tidegate:1:{K9g}XtY9MiY7z6brtBGnCCxf4g",
            doubles(&[far_future, 1.0, 3.0, 5e12]),
        ),
        (
            "sliding-window-log",
            "tidegate:1:{K9g}A9_d3wifI_l79Pei7C7FfQ",
            doubles(&[far_future, 7.0, 9.0]),
        ),
    ];
    for (algorithm, name, value) in stored {
        let keys = match algorithm {
            "interval-bucket" => "refill: interval".to_owned(),
            _ => format!("algorithm: {algorithm}"),
        };
        let burst = if algorithm == "leaky-bucket" { " burst 5" } else { "" };
        match algorithm {
            "sliding-window-log" => redis.write("RPUSH", name, &value),
            _ => redis.write("SET", name, &value),
        }
        let node = Node::new(
            &redis.url(),
            LONG_TIMEOUT,
            &format!("{{ name: api, by: user, limit: 5/1m{burst}, {keys} }}"),
        )
        .await;
        assert_eq!(node.charge("user=alice").await, 2, "{algorithm}");
    }
}
