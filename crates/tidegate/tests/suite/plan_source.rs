//! Plans from an application's own database.

use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::sync::{Arc, Mutex};

use futures_util::future::join_all;
use tidegate::{Gate, ManualClock, Millis, PlanSource, SourceError, Subject};

use crate::fixture::{EPOCH, Fixture, check};
use crate::time_limit::{PROPAGATION_TIME, wait_within};

#[derive(Clone, Default)]
struct Accounts {
    /// Alice's plan, or `None` while the database is unavailable.
    plan: Arc<Mutex<Option<&'static str>>>,
    query_count: Arc<AtomicU64>,
}

impl PlanSource for Accounts {
    const ATTRIBUTES: &[&str] = &["user"];

    async fn subject(&self, _: &str, user: &str) -> Result<Option<Subject>, SourceError> {
        self.query_count.fetch_add(1, SeqCst);
        let plan = self.plan.lock().unwrap().ok_or("the database is unavailable")?;
        Ok((user == "alice").then(|| Subject::on_plan(plan)))
    }
}

#[tokio::test]
async fn subjects_are_cached_for_a_second_and_survive_a_failure() {
    let accounts = Accounts::default();
    let clock = ManualClock::starting_at(Millis(EPOCH));
    let fixture = Fixture {
        gate: Gate::builder().plan_source(accounts.clone()).clock(clock.clone()).build(),
        clock,
    };
    fixture.load("rules: [{ name: api, by: user, limit: 2/1h, plans: { a: 3/1h, b: 4/1h } }]");
    let set_plan = |plan| *accounts.plan.lock().unwrap() = plan;
    let get_limit =
        async |user| fixture.decide(&format!("user={user}|cost=0")).await.limit().unwrap();

    set_plan(Some("a"));
    assert_eq!(join_all(["alice", "bob", "alice", "bob"].map(get_limit)).await, [3, 2, 3, 2]);
    set_plan(Some("b"));
    fixture.at(999);
    assert_eq!(
        (get_limit("alice").await, get_limit("bob").await, accounts.query_count.load(SeqCst)),
        (3, 2, 2)
    );
    fixture.at(1_000);
    assert_eq!(get_limit("alice").await, 4);
    set_plan(Some("a"));
    fixture.gate.refresh_plans();
    assert_eq!(get_limit("alice").await, 3);

    set_plan(None);
    fixture.at(60_000);
    assert_eq!([get_limit("alice").await, get_limit("alice").await], [3, 3]);
    let unknown_subject = fixture.gate.check(&check("user=carol")).await.unwrap();
    assert_eq!((unknown_subject.limit(), unknown_subject.is_degraded()), (Some(4), true));
    set_plan(Some("b"));
    wait_within(PROPAGATION_TIME, async || get_limit("alice").await == 4).await;
}

struct Stalled;

impl PlanSource for Stalled {
    const ATTRIBUTES: &[&str] = &["user"];

    async fn subject(&self, _: &str, _: &str) -> Result<Option<Subject>, SourceError> {
        std::future::pending().await
    }
}

#[tokio::test(start_paused = true)]
async fn a_lookup_ends_at_the_proxy_deadline() {
    let fixture =
        Fixture { gate: Gate::builder().plan_source(Stalled).build(), clock: Default::default() };
    fixture.load("rules: [{ name: api, by: user, limit: 0/1h }]");
    let started_at = tokio::time::Instant::now();
    let timeout = std::time::Duration::from_millis(10);
    let decision = fixture
        .gate
        .check_for_proxy(
            &[tidegate::internal::ProxyCheck::Check(&check("user=a"))],
            tidegate::internal::ProxyOptions::default().timeout(Some(timeout)),
        )
        .await;
    // Without the deadline it would wait 500 ms.
    assert!(!decision.unwrap().is_allowed() && started_at.elapsed() < 45 * timeout);
}
