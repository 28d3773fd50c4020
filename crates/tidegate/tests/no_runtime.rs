//! A gate works without an async runtime. The test script also runs this without any feature.

use std::pin::pin;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use tidegate::policy::{By, Engine, Policy, Rule};
use tidegate::store::MemoryStore;
use tidegate::{Check, Gate, GateBuilder, ManualClock, Settlement};

/// Returns the output of `future`, which must not wait.
fn poll_ready<F: Future>(future: F) -> F::Output {
    match pin!(future).poll(&mut Context::from_waker(Waker::noop())) {
        Poll::Ready(output) => output,
        Poll::Pending => panic!("the future waited"),
    }
}

fn create_builder(limit: &str, engine: Engine) -> GateBuilder {
    let rule = Rule::new("api", By::new(["user"]).unwrap(), limit.parse().unwrap()).unwrap();
    let policy = Policy::builder().rule(rule.engine(engine)).unwrap().build();
    Gate::builder().policy(policy).clock(ManualClock::default())
}

fn create_check() -> Check<'static> {
    Check::new().with("user", "alice")
}

#[test]
fn checks_batches_and_resets_work() {
    let gate = create_builder("3/1m", Engine::Shared).build();
    assert_eq!(poll_ready(gate.check(&create_check())).unwrap().remaining(), 2);
    let decisions = poll_ready(gate.check_each(&[create_check().cost(2), create_check()])).unwrap();
    assert_eq!([decisions[0].is_allowed(), decisions[1].is_allowed()], [true, false]);
    poll_ready(gate.reset(&create_check())).unwrap();
    assert_eq!(poll_ready(gate.check(&create_check())).unwrap().remaining(), 2);
    poll_ready(gate.shutdown());
}

#[test]
fn holds_are_settled_by_guard_and_by_id() {
    let gate = create_builder("100/1m", Engine::Shared).build();
    let (_, hold) = poll_ready(gate.hold(&create_check().cost(40))).unwrap();
    poll_ready(hold.settle(Settlement::new().cost(10))).unwrap();

    let check = create_check().cost(40).hold_for(Duration::from_secs(5));
    let decision = poll_ready(gate.check(&check)).unwrap();
    assert_eq!(decision.remaining(), 50);
    let settle = || poll_ready(gate.settle(decision.hold().unwrap(), &Settlement::new().cost(5)));
    assert_eq!([settle(), settle()], [Ok(true), Ok(false)]);
    assert_eq!(poll_ready(gate.check(&create_check().cost(0))).unwrap().remaining(), 85);
}

#[test]
fn leased_rule_is_charged_in_the_store() {
    let store = MemoryStore::new().with_clock(ManualClock::default());
    let gates =
        [(); 2].map(|()| create_builder("1000/1m", Engine::Leased).store(store.clone()).build());
    let is_allowed = |gate: &&Gate| poll_ready(gate.check(&create_check())).unwrap().is_allowed();
    assert_eq!(gates.iter().cycle().take(1_500).filter(is_allowed).count(), 1_000);
}
