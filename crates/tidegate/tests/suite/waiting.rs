//! Waiting for capacity, on Tokio's paused clock.

use std::time::Duration;

use futures_util::future::join_all;
use tidegate::config::Reader;
use tidegate::{Algorithm, Clock, Decision, Gate, Limit, Limiter, Millis, Reason};
use tokio::time::{Instant, sleep, timeout};

use crate::fixture::{EPOCH, check};

const MS: Duration = Duration::from_millis(1);

#[derive(Clone, Copy, Debug)]
struct PausedClock(Instant);

impl PausedClock {
    fn elapsed(self) -> u64 {
        self.0.elapsed().as_millis() as u64
    }
}

impl Clock for PausedClock {
    fn now(&self) -> Millis {
        Millis(EPOCH + self.elapsed())
    }
}

enum Pacer {
    Limiter(Limiter),
    Gate(Gate),
}

fn create_gate(clock: PausedClock, rule: &str) -> Gate {
    let config =
        Reader::default().yaml(&format!("rules: [{{ name: r, by: key, {rule} }}]")).unwrap();
    Gate::builder().policy(config.policy).clock(clock).build()
}

impl Pacer {
    /// Yields a gate and then a limiter, each with a clock that starts when it is yielded.
    fn create_both(limit: &str, algorithm: Algorithm) -> impl Iterator<Item = (Self, PausedClock)> {
        [true, false].into_iter().map(move |is_gate| {
            let clock = PausedClock(Instant::now());
            let pacer = if is_gate {
                Self::Gate(create_gate(
                    clock,
                    &format!(
                        "limit: {limit}, algorithm: {}, ban: {{ after: 1/1m, for: 1h }}",
                        algorithm.name()
                    ),
                ))
            } else {
                Self::Limiter(Limiter::with_clock(Limit::new(limit, algorithm).unwrap(), clock))
            };
            (pacer, clock)
        })
    }

    async fn wait(&self, cost: u64, within_ms: u32) -> Decision {
        match self {
            Self::Limiter(limiter) => limiter.wait_n("a", cost, MS * within_ms).await,
            Self::Gate(gate) => {
                gate.wait(&check("key=a").cost(cost), MS * within_ms).await.unwrap().0
            }
        }
    }
}

#[tokio::test(start_paused = true)]
async fn waiters_are_served_in_order_and_a_large_cost_is_not_starved() {
    for (pacer, clock) in Pacer::create_both("10/1s burst 5", Algorithm::TokenBucket) {
        let passes_at =
            async |cost| pacer.wait(cost, 9_000).await.is_allowed().then(|| clock.elapsed());
        assert_eq!(
            join_all([5, 5, 1, 6, 1].map(passes_at)).await,
            [Some(0), Some(500), Some(600), None, Some(700)]
        );
    }
}

#[tokio::test(start_paused = true)]
async fn an_unreachable_deadline_is_refused_immediately_and_charges_nothing() {
    for algorithm in [Algorithm::TokenBucket, Algorithm::LeakyBucket] {
        let limit = if algorithm == Algorithm::LeakyBucket { "1/1s burst 9" } else { "1/1s" };
        for (pacer, clock) in Pacer::create_both(limit, algorithm) {
            let outcome =
                async |timeout_ms| (pacer.wait(1, timeout_ms).await.reason(), clock.elapsed());
            let refused = Some(Reason::Limit);
            assert_eq!(
                join_all([0, 999, 1_000, 400, 2_000].map(outcome)).await,
                [(None, 0), (refused, 0), (None, 1_000), (refused, 400), (None, 2_000)]
            );
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_cancelled_wait_frees_its_position_for_the_next_waiter() {
    for (limit, algorithm) in
        [("1/1s", Algorithm::TokenBucket), ("1/1s burst 9", Algorithm::LeakyBucket)]
    {
        for (pacer, clock) in Pacer::create_both(limit, algorithm) {
            let passes_at = async |timeout_ms| {
                let decision = timeout(MS * timeout_ms, pacer.wait(1, 9_000)).await.ok()?;
                (decision.is_allowed() && decision.delay().is_zero()).then(|| clock.elapsed())
            };
            assert_eq!(
                join_all([9_000, 600, 300, 9_000].map(passes_at)).await,
                [Some(0), None, None, Some(1_000)],
                "{algorithm:?}"
            );
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_waiter_acquires_a_slot_soon_after_its_release() {
    let clock = PausedClock(Instant::now());
    let gate = create_gate(clock, "limit: 1 concurrent");
    let work = async |()| {
        let (decision, _hold) = gate.wait(&check("key=a"), MS * 2_500).await.unwrap();
        let started_at = decision.is_allowed().then(|| clock.elapsed() / 100);
        sleep(MS * 1_000).await;
        started_at
    };
    assert_eq!(join_all([(); 4].map(work)).await, [Some(0), Some(10), Some(20), None]);
}
