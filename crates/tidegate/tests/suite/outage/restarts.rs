//! The state that a node preserves across a restart.

use std::time::Duration;

use tidegate::Reason;
use tidegate::store::{OutageState, RestoreError};

use super::simulated_store::{Backend, LinkState, run_background_tasks};

const RULES: &str = "rules:
  - { name: api, by: user, limit: 1000/month }
  - { name: login, by: user, match: by-name, limit: 1/1h, ban: { after: 1/1m, for: 1d } }";

#[tokio::test(start_paused = true)]
async fn bans_and_the_node_count_survive() {
    let backend = Backend::new();
    let mut node = backend.start_node(RULES, 3);
    assert_eq!(node.count_admitted(2, "user=a|rule=login").await, 1);
    let saved = node.save_state();
    node.set_link(LinkState::Down);
    node.link.node_count = 1;

    node.crash_and_restore(None);
    run_background_tasks().await;
    assert!(!node.gate.is_ready());

    node.crash_and_restore(Some(&saved));
    backend.clock.advance(Duration::from_hours(23));
    assert!(node.gate.is_ready());
    assert_eq!(node.decide("user=a|rule=login").await.reason(), Some(Reason::Banned));
    assert_eq!(node.count_admitted(20, "user=b").await, 3);
    backend.clock.advance(Duration::from_hours(1));
    assert!(node.decide("user=a|rule=login").await.is_allowed());
}

#[tokio::test(start_paused = true)]
async fn a_graceful_restart_keeps_allowances_and_pending_charges_but_no_key() {
    let backend = Backend::new();
    let mut node = backend.start_node(RULES, 1);
    node.set_link(LinkState::Down);
    assert_eq!(node.count_admitted(6, "user=sk-secret-key").await, 6);
    assert!(!node.save_state().windows(6).any(|window| window == b"secret"));
    for _ in 0..2 {
        node.restart_gracefully().await;
        backend.clock.advance(Duration::from_hours(2));
    }
    assert_eq!(node.count_admitted(6, "user=sk-secret-key").await, 3);
    node.set_link(LinkState::Up);
    assert_eq!(node.get_remaining("user=sk-secret-key").await, [991]);
}

#[tokio::test(start_paused = true)]
async fn a_graceful_restart_keeps_the_known_usage() {
    let mut node = Backend::new().start_node(RULES, 1);
    assert!(node.decide("user=a|cost=980").await.is_allowed());
    node.set_link(LinkState::Down);
    node.restart_gracefully().await;
    assert_eq!(node.decide("user=a|cost=21").await.reason(), Some(Reason::Limit));
    assert_eq!(node.count_admitted(30, "user=a").await, 20);
}

#[tokio::test(start_paused = true)]
async fn an_exhausted_quota_stays_exhausted_after_a_crash() {
    let mut node = Backend::new().start_node(RULES, 1);
    assert!(node.decide("user=a|cost=999").await.is_allowed());
    let revision = node.gate.outage_state_revision();
    assert!(node.decide("user=a").await.is_allowed());
    assert_ne!(node.gate.outage_state_revision(), revision);
    node.set_link(LinkState::Down);
    for _ in 0..2 {
        node.crash_and_restore(Some(&node.save_state()));
        assert_eq!(node.decide("user=a|cost=1000").await.reason(), Some(Reason::Limit));
    }
}

#[tokio::test(start_paused = true)]
async fn charges_saved_before_a_crash_are_applied_exactly_once() {
    for is_delivered_before_crash in [false, true] {
        let mut node = Backend::new().start_node(RULES, 1);
        node.set_link(LinkState::Down);
        assert_eq!(node.count_admitted(6, "user=a").await, 6);
        let saved = node.save_state();
        node.set_link(LinkState::Up);
        if is_delivered_before_crash {
            run_background_tasks().await;
        }
        node.crash_and_restore(Some(&saved));
        assert_eq!(node.get_remaining("user=a").await, [994]);
    }
}

/// The sample has three nodes, a ban of user `a`, and two undelivered admissions of user `b`.
#[tokio::test(start_paused = true)]
async fn outage_state_of_format_1_is_read() {
    let mut node = Backend::new().start_node(RULES, 1);
    node.set_link(LinkState::Down);
    node.crash_and_restore(Some(include_bytes!("../../fixtures/outage-state-1")));
    assert_eq!(node.decide("user=a|rule=login").await.reason(), Some(Reason::Banned));
    assert_eq!(node.count_admitted(5, "user=b").await, 1);
    node.set_link(LinkState::Up);
    assert_eq!(node.get_remaining("user=b").await, [997]);
}

#[tokio::test(start_paused = true)]
async fn damaged_state_is_rejected() {
    let saved = Backend::new().start_node(RULES, 1).save_state();
    for index in 0..saved.len() {
        let mut altered = saved.clone();
        altered[index] ^= 1;
        for damaged in [&altered, &saved[..index]] {
            assert!(matches!(OutageState::read(damaged), Err(RestoreError::Damaged(_))));
        }
    }
}
