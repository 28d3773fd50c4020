//! Single decisions while Redis fails.

use futures_util::FutureExt;
use tidegate::store::{Action, BreakerState, Operation};
use tidegate::{Algorithm, Reason};
use tidegate_testkit::{Proxy, Redis, Sentinels};

use super::{FIVE_PER_YEAR, LONG_TIMEOUT, Node, SHORT_TIMEOUT};
use crate::fixture::{assert_within, check};
use crate::timelines::create_meter;

#[tokio::test]
async fn each_rule_applies_its_own_on_failure() {
    let mut redis = Redis::start();
    let rules = "{ name: open, by: user, match: by-name, limit: 1/1h },
        { name: shut, by: user, match: by-name, limit: 9/1h, on_failure: refuse },
        { name: share, by: user, match: by-name, limit: 2/1h, on_failure: local },
        { name: own, by: user, match: by-name, limit: 3/1h, engine: local },
        { name: trial, by: user, match: by-name, limit: 0/1h, shadow: true, on_failure: refuse }";
    let node = Node::new(&redis.url(), "on_failure: allow", rules).await;
    redis.kill();
    for (attributes, reason) in [
        ("rule=open", None),
        ("rule=open|rule=trial", None),
        ("rule=open|rule=own|rule=share|rule=shut", Some(Reason::Unavailable)),
        ("rule=share|rule=open|cost=2", None),
        ("rule=share|rule=own", Some(Reason::Limit)),
        ("rule=share|cost=3", Some(Reason::Never)),
    ] {
        let decision = node.decide(&format!("user=a|{attributes}")).await;
        assert_eq!((decision.reason(), decision.is_degraded()), (reason, true), "{attributes}");
    }
    assert_eq!(node.charge("user=a|rule=own|rule=trial").await, 2);
    assert!(node.0.reset(&check("user=a|rule=open")).await.unwrap_err().is_transient());
}

#[tokio::test]
async fn each_node_allows_its_share_and_exhausted_keys_stay_refused() {
    let mut redis = Redis::start();
    let nodes =
        Node::start_many(3, &redis.url(), SHORT_TIMEOUT, "{ name: api, by: user, limit: 10/6h }")
            .await;
    nodes[0].charge("user=exhausted|cost=10").await;
    redis.kill();
    let exhausted = nodes[0].decide("user=exhausted").await;
    assert_eq!((exhausted.reason(), exhausted.is_degraded()), (Some(Reason::Limit), true));
    for node in &nodes {
        assert!(node.decide("user=a|cost=3").await.is_allowed());
        assert_eq!(node.decide("user=a|cost=2").await.reason(), Some(Reason::Unavailable));
        assert!(node.decide("user=a").await.is_allowed());
        assert_eq!(node.decide("user=a").await.reason(), Some(Reason::Unavailable));
    }
}

#[tokio::test]
async fn calls_to_a_hung_server_time_out_until_the_breaker_opens() {
    let redis = Redis::start();
    let node = Node::new(
        &redis.url(),
        "timeout: 50ms, breaker: { failures: 2, recovery: 1h }",
        FIVE_PER_YEAR,
    )
    .await;
    node.charge("user=a|cost=0").await;
    redis.hang();
    for remaining in [4, 3] {
        let decision = node.decide("user=a").await;
        assert_eq!((decision.remaining(), decision.is_degraded()), (remaining, true));
    }
    let status = node.status();
    assert_eq!(status.breaker, BreakerState::Open);
    assert_eq!(node.decide("user=a").await.remaining(), 2);
    assert_eq!(node.status().failures, status.failures, "a call was made");
}

#[tokio::test]
async fn the_queue_for_a_hung_server_is_bounded() {
    let redis = Redis::start();
    let (node, meter) = (
        Node::new(&redis.url(), LONG_TIMEOUT, FIVE_PER_YEAR).await,
        &create_meter("5/1s", Algorithm::TokenBucket),
    );
    redis.hang();
    let apply = || {
        node.0.store().unwrap().apply(&[Operation { meter, key: b"", action: Action::Charge(1) }])
    };
    let _waiting: Vec<_> = (0..65_536).map(|_| apply()).collect();
    assert!(!apply().now_or_never().unwrap().unwrap_err().may_have_run());
}

#[tokio::test]
async fn a_gate_starts_without_redis_and_charges_its_admissions_when_it_appears() {
    let mut redis = Redis::start();
    redis.kill();
    let node = Node::new(&redis.url(), SHORT_TIMEOUT, FIVE_PER_YEAR).await;
    assert!(node.decide("user=a|cost=3").await.is_degraded());
    assert!(node.status().error.unwrap().contains(&redis.port.to_string()));
    redis.restart();
    // The heartbeat detects the recovery without any traffic.
    assert_within(1, async || node.status().error.is_none()).await;
    assert_eq!((node.charge("user=a").await, node.status().breaker), (1, BreakerState::Closed));
}

#[tokio::test]
async fn a_call_whose_reply_is_lost_is_charged_once() {
    let redis = Redis::start();
    let proxy = Proxy::to(redis.port);
    let node = Node::new(&proxy.url(), LONG_TIMEOUT, FIVE_PER_YEAR).await;
    proxy.drop_replies(true);
    assert!(node.decide("user=a").await.is_degraded());
    proxy.drop_replies(false);
    assert_eq!(node.charge("user=a").await, 3);
}

#[tokio::test]
async fn out_of_memory_causes_no_partial_charge() {
    let redis = Redis::start();
    let rules = format!(
        "{{ name: log, by: user, limit: 5/52w, algorithm: sliding-window-log }}, {FIVE_PER_YEAR}"
    );
    let node = Node::new(&redis.url(), LONG_TIMEOUT, &rules).await;
    node.charge("user=a").await;
    redis.run::<()>("CONFIG SET maxmemory 1");
    assert!(node.decide("user=a").await.is_degraded());
    assert!(node.status().error.unwrap().contains("OOM"));
    redis.run::<()>("CONFIG SET maxmemory 0");
    assert_eq!(node.charge("user=a").await, 2);
}

#[tokio::test]
async fn a_call_to_a_demoted_primary_is_retried_on_the_new_one() {
    let (old, new) = (Redis::start(), Redis::start());
    new.follow(&old);
    let proxy = Proxy::to(old.port);
    let node = Node::new(&proxy.url(), LONG_TIMEOUT, FIVE_PER_YEAR).await;
    node.charge("user=a|cost=2").await;
    new.catch_up_with(&old);
    new.run::<()>("REPLICAOF NO ONE");
    proxy.set_target(new.port);
    old.follow(&new);
    assert_eq!(node.charge("user=a").await, 2);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_sentinel_failover_is_detected_after_the_loss_of_one_sentinel() {
    let mut sentinels = Sentinels::start();
    assert!(
        Node::new(&sentinels.url().replace("main", "other"), SHORT_TIMEOUT, FIVE_PER_YEAR)
            .await
            .status()
            .error
            .unwrap()
            .contains("does not monitor the primary")
    );
    assert!(
        Node::new(&sentinels.watchers[0].url(), SHORT_TIMEOUT, FIVE_PER_YEAR)
            .await
            .status()
            .error
            .unwrap()
            .contains("redis+sentinel://")
    );
    let node = Node::new(&sentinels.url(), SHORT_TIMEOUT, FIVE_PER_YEAR).await;
    node.charge("user=a|cost=2").await;
    sentinels.replica.catch_up_with(&sentinels.primary);
    sentinels.watchers[0].kill();
    sentinels.primary.kill();
    assert!(node.decide("user=b").await.is_degraded());
    node.wait_for_recovery().await;
    assert_eq!(node.charge("user=a").await, 2);
}

#[tokio::test(flavor = "multi_thread")]
async fn late_reply_of_a_replaced_primary_causes_no_refund() {
    let sentinels = Sentinels::start();
    let rule = "{ name: api, by: user, limit: 5/52w, on_failure: refuse }";
    let node = Node::new(&sentinels.url(), SHORT_TIMEOUT, rule).await;
    assert_eq!(node.charge("user=a|cost=3").await, 2);
    sentinels.replica.catch_up_with(&sentinels.primary);
    sentinels.primary.hang();
    assert!(!node.decide("user=a|cost=2").await.is_allowed());
    node.wait_for_recovery().await;

    // The former primary now applies the charge, and replies.
    sentinels.primary.resume();
    for _ in 0..20 {
        sentinels.primary.run::<String>("PING");
        assert_eq!(node.charge("user=a|cost=0").await, 2);
    }
}
