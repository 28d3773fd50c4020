//! Holds that are opened or settled during an outage.

use std::time::Duration;

use tidegate::Settlement;
use tidegate::internal::{ProxyCheck, ProxyOptions};

use super::simulated_store::{Backend, LinkState, Node, run_background_tasks};
use crate::fixture::{check, retry_ms};

const RULES: &str = "rules: [{ name: api, by: user, limit: [1000/day, 4 concurrent] }]";

async fn open_hold(node: &Node, attributes: &str) -> String {
    let decision = node.gate.check(&check(attributes).hold_for(Duration::from_mins(1))).await;
    decision.unwrap().hold().expect("the check is allowed").to_owned()
}

async fn settle(node: &Node, id: &str, cost: u64) -> bool {
    node.gate.settle(id, &Settlement::new().cost(cost)).await.unwrap()
}

#[tokio::test(start_paused = true)]
async fn a_hold_from_an_outage_is_settled_once_by_any_node_at_any_time() {
    for (settling_index, recovers_first) in [(0, false), (0, true), (1, false), (1, true)] {
        for actual_cost in [30, 170] {
            let backend = Backend::new();
            let nodes = [(); 2].map(|()| backend.start_node(RULES, 2));
            let set_links = |state| nodes.iter().for_each(|node| node.set_link(state));
            assert!(nodes[0].decide("user=a|cost=0").await.is_allowed());
            set_links(LinkState::Down);
            let id = open_hold(&nodes[0], "user=a|cost=100").await;
            if recovers_first {
                set_links(LinkState::Up);
                run_background_tasks().await;
            }
            assert!(nodes[settling_index].gate.renew(&id, None).await.unwrap());
            assert!(settle(&nodes[settling_index], &id, actual_cost).await);
            assert!(!settle(&nodes[settling_index], &id, actual_cost).await);
            for node in &nodes {
                node.set_link(LinkState::Up);
                run_background_tasks().await;
            }
            assert!(!settle(&nodes[1 - settling_index], &id, 0).await);
            assert_eq!(
                nodes[1].get_remaining("user=a").await,
                [1_000 - actual_cost, 4],
                "node {settling_index}, recovers first: {recovers_first}"
            );
        }
    }
}

#[tokio::test(start_paused = true)]
async fn each_node_has_its_share_of_the_slots() {
    let node = Backend::new().start_node(RULES, 3);
    node.set_link(LinkState::Down);
    let ids = [open_hold(&node, "user=a").await, open_hold(&node, "user=a").await];
    assert!(!node.decide("user=a").await.is_allowed());
    assert!(settle(&node, &ids[0], 1).await);
    assert_eq!(node.count_admitted(2, "user=a").await, 1);
}

#[tokio::test(start_paused = true)]
async fn a_settlement_that_fails_is_applied_once_after_recovery() {
    use LinkState::*;
    for state in [Down, Overloaded, Stalled, LosingReplies, LosingRequests] {
        for actual_cost in [30, 170] {
            let backend = Backend::new();
            let node = backend.start_node(RULES, 1);
            let id = open_hold(&node, "user=a|cost=100").await;
            let (_, guard) = node.gate.hold(&check("user=b|cost=100")).await.unwrap();
            node.set_link(state);
            for _ in 0..3 {
                let settled = node.gate.settle(&id, &Settlement::new().cost(actual_cost)).await;
                assert!(settled.unwrap_err().is_transient());
            }
            guard.settle(Settlement::new().cost(actual_cost)).await.unwrap();
            // The hold expires before the store is back.
            backend.clock.advance(Duration::from_secs(if state == Down { 120 } else { 1 }));
            node.set_link(Up);
            run_background_tasks().await;
            let expected = [1_000 - actual_cost, 4];
            assert_eq!(node.get_remaining("user=a").await, expected, "{state:?}");
            // A guard's settlement has no marker, so it is not repeated if it may have run.
            let expected = if state == LosingRequests { [900, 4] } else { expected };
            assert_eq!(node.get_remaining("user=b").await, expected, "{state:?}");
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_budget_that_is_charged_afterwards_still_refuses() {
    let backend = Backend::new();
    let node = backend.start_node(RULES, 1);
    assert!(node.decide("user=a|cost=0").await.is_allowed());
    node.set_link(LinkState::Down);
    let mut admitted_count = 0;
    for _ in 0..10 {
        let (decision, hold) = node.gate.hold(&check("user=a|cost=0")).await.unwrap();
        admitted_count += u64::from(decision.is_allowed());
        hold.settle(Settlement::new().cost(600)).await.unwrap();
    }
    assert_eq!(admitted_count, 2);
    node.set_link(LinkState::Up);
    assert_eq!(node.get_remaining("user=a").await[0], 0);
}

#[tokio::test(start_paused = true)]
async fn a_proxy_s_late_charges_count_during_and_after_an_outage() {
    let node = Backend::new().start_node("rules: [{ name: api, by: user, limit: 1000/1h }]", 1);
    node.set_link(LinkState::Down);
    let dry_run = ProxyOptions::default().dry_run(true);
    let checks = ["user=a|cost=1", "user=a|cost=600"].map(check);
    let [probe, usage] = checks.each_ref().map(|check| [ProxyCheck::Check(check)]);
    let mut admitted_count = 0;
    for _ in 0..10 {
        if node.gate.check_for_proxy(&probe, dry_run).await.unwrap().is_allowed() {
            admitted_count += 1;
            node.gate.charge_for_proxy(&usage, None).await.unwrap();
        }
    }
    assert_eq!(admitted_count, 2);
    node.set_link(LinkState::Up);
    assert_eq!(retry_ms(&node.decide("user=a").await), Some(201 * 3_600));
}

#[tokio::test(start_paused = true)]
async fn successful_logins_during_an_outage_are_not_charged() {
    let rules = "rules: [{ name: login, by: user, limit: 5/3m, algorithm: sliding-window-log, charge_on: [401] }]";
    let backend = Backend::new();
    let node = backend.start_node(rules, 1);
    node.set_link(LinkState::Down);
    for status in [200, 401, 200, 200, 401, 200, 200, 200] {
        let id = open_hold(&node, "user=a").await;
        backend.clock.advance(Duration::from_secs(1));
        assert!(node.gate.settle(&id, &Settlement::new().status(status)).await.unwrap());
    }
    node.set_link(LinkState::Up);
    assert_eq!(node.get_remaining("user=a").await, [3]);
}
