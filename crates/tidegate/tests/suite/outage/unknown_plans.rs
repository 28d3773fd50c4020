//! Decisions for a subject whose plan cannot be looked up.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Duration;

use tidegate::config::Reader;
use tidegate::{Gate, ManualClock, PlanSource, Reason, SourceError, Subject};

use super::simulated_store::START;
use crate::fixture::{StoreKind, check, create_isolated_options, on_every_store, retry_ms};

on_every_store!(
    a_short_period_takes_the_largest_plan_and_never_bans,
    a_long_period_gets_six_hours_beyond_the_base_limit_in_each_outage,
    on_failure_refuse_stops_at_the_base_limit,
);

/// A plan source that reports no plan for any subject while it is up.
#[derive(Clone, Default)]
struct Accounts {
    is_up: Arc<AtomicBool>,
}

impl PlanSource for Accounts {
    const ATTRIBUTES: &[&str] = &["user"];

    async fn subject(&self, _: &str, _: &str) -> Result<Option<Subject>, SourceError> {
        if self.is_up.load(SeqCst) { Ok(None) } else { Err("the database is down".into()) }
    }
}

async fn build_gate(kind: StoreKind, keys: &str) -> (Gate, ManualClock, Accounts) {
    let clock = ManualClock::starting_at(START);
    let accounts = Accounts::default();
    let rules = format!("rules: [{{ name: api, by: user, {keys} }}]");
    let builder = kind.node(create_isolated_options(), &clock).await;
    let policy = Reader::default().yaml(&rules).unwrap().policy;
    (builder.policy(policy).plan_source(accounts.clone()).build(), clock, accounts)
}

async fn count_admitted(gate: &Gate, check_count: u64, attributes: &str) -> u64 {
    let mut admitted_count = 0;
    for _ in 0..check_count {
        let decision = gate.check(&check(attributes)).await.unwrap();
        assert!(decision.is_degraded());
        admitted_count += u64::from(decision.is_allowed());
    }
    admitted_count
}

async fn a_short_period_takes_the_largest_plan_and_never_bans(kind: StoreKind) {
    let keys = "limit: 20/1h, algorithm: fixed-window, ban: { after: 2/10m, for: 1h },
        plans: { pro: [1/1s, 50/1h], team: 30/1h, internal: unlimited }";
    let (gate, clock, _) = build_gate(kind, keys).await;
    assert_eq!(count_admitted(&gate, 6, "user=a|cost=10").await, 5);
    for _ in 0..5 {
        clock.advance(Duration::from_secs(1));
        let refusal = gate.check(&check("user=a")).await.unwrap();
        assert_eq!((refusal.reason(), retry_ms(&refusal)), (Some(Reason::Limit), Some(2_000)));
    }
}

async fn a_long_period_gets_six_hours_beyond_the_base_limit_in_each_outage(kind: StoreKind) {
    // Six hours of 124,000 in 31 days are 1,000.
    let (gate, _, accounts) =
        build_gate(kind, "limit: 500/month, plans: { pro: 124000/month }").await;
    assert_eq!(count_admitted(&gate, 20, "user=a|cost=100").await, 15);
    let refusal = gate.check(&check("user=a")).await.unwrap();
    assert_eq!((refusal.reason(), retry_ms(&refusal)), (Some(Reason::Unavailable), Some(2_000)));
    let usage = gate.check(&check("user=a|cost=0")).await.unwrap();
    assert_eq!(usage.remaining(), 124_000 - 1_500);
    // Lets the last lookup of `a` fail before the source is back.
    tokio::task::yield_now().await;

    for is_up in [true, false] {
        accounts.is_up.store(is_up, SeqCst);
        let probe = format!("user=probe-{is_up}|cost=0");
        tidegate_testkit::wait_until_async(async || {
            gate.check(&check(&probe)).await.unwrap().is_degraded() != is_up
        })
        .await;
    }
    assert_eq!(count_admitted(&gate, 20, "user=a|cost=100").await, 10);
}

async fn on_failure_refuse_stops_at_the_base_limit(kind: StoreKind) {
    let (gate, ..) =
        build_gate(kind, "limit: 3/1h, plans: { pro: 50/1h }, on_failure: refuse").await;
    assert_eq!(count_admitted(&gate, 3, "user=a").await, 3);
    assert_eq!(gate.check(&check("user=a")).await.unwrap().reason(), Some(Reason::Unavailable));
    assert_eq!(gate.check(&check("user=a|cost=0")).await.unwrap().remaining(), 47);
}
