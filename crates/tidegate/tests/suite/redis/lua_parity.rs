//! A differential test: the Lua script and the Rust algorithms give the same verdicts on random
//! timelines.

use proptest::prelude::*;
use proptest::test_runner::TestRunner;
use tidegate::store::{Action, Meter, Operation};
use tidegate::{Algorithm, Limit, Millis};
use tidegate_testkit::Redis;

use crate::fixture::{EPOCH, Fixture, StoreKind};
use crate::model::create_seeded_config;
use crate::timelines::ALGORITHMS;

/// Generates one rule on two plans, which share its counters.
fn generate_plans() -> impl Strategy<Value = [Meter; 2]> {
    let scale = prop_oneof![4 => Just(1), 1 => Just(1u64 << 36)];
    (
        prop::sample::select(&ALGORITHMS[..]),
        12..3_000u64,
        scale,
        [(1..12u64, 1..12u64), (1..12, 1..12)],
    )
        .prop_map(|(algorithm, period, scale, plans)| {
            let scale = if algorithm == Algorithm::SlidingWindowLog { 1 } else { scale };
            plans.map(|(count, burst)| {
                let limit = |burst: &str| {
                    Limit::new(&format!("{}/{period}ms {burst}", count * scale), algorithm)
                };
                let limit = limit(&format!("burst {}", burst * scale)).or(limit("")).unwrap();
                Meter::new("rule", limit.quotas()[0])
            })
        })
}

/// A rule, a plan, a key, a kind of action, and a cost in twelfths of the capacity.
type OperationSpec = (usize, usize, u8, u8, u64);

fn generate_transactions() -> impl Strategy<Value = Vec<OperationSpec>> {
    let plan = prop_oneof![5 => Just(0), 1 => Just(1)];
    let spec = (0..2usize, plan, 0..2u8, 0..12u8, prop_oneof![3 => Just(1), 2 => 0..14u64]);
    prop_oneof![2 => prop::collection::vec(spec.clone(), 1), 1 => prop::collection::vec(spec, 2..5)]
}

#[test]
fn random_timelines_give_the_same_verdicts() {
    let redis = Redis::start();
    let (url, runtime) = (
        &*redis.url().leak(),
        tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap(),
    );
    let pause = prop_oneof![3 => Just(0), 4 => 0..200u64, 1 => 0..4_000u64];
    // Each round's transactions are sent concurrently, some several times, so that they are
    // batched.
    let rounds = prop::collection::vec(
        (pause, prop::collection::vec((generate_transactions(), 1..4usize), 1..5)),
        1..30,
    );
    let outcome = TestRunner::new(create_seeded_config(300)).run(
        &([generate_plans(), generate_plans()], rounds),
        |(rules, rounds)| {
            runtime.block_on(async {
                let fixtures = [
                    Fixture::new(StoreKind::Memory, "").await,
                    Fixture::new(StoreKind::Redis(url), "").await,
                ];
                let mut times = vec![0];
                for (pause, transactions) in rounds {
                    let (now, mut replies) = (times[times.len() - 1] + pause, Vec::new());
                    times.push(now);
                    for (specs, repeats) in transactions {
                        let operation = |&(rule, plan, key, kind, twelfths): &OperationSpec| {
                            let meter = &rules[rule][plan];
                            let cost = (meter.quota().capacity() * twelfths).div_ceil(12);
                            let charged_at = Millis(
                                EPOCH
                                    + times[times.len().saturating_sub(1 + twelfths as usize % 4)],
                            );
                            let action = match (kind, specs.len()) {
                                (0, 1) => Action::Reset,
                                (1 | 2, 1) => Action::refund(cost, charged_at),
                                (3, 1) => Action::Look(cost),
                                (4, 1) => Action::refund(cost, Millis::LATEST),
                                (5, 1) => Action::Adjust {
                                    charged: cost / 2,
                                    owed: cost << (twelfths * 2),
                                    charged_at,
                                    ticket: 0,
                                },
                                (6, 1) => Action::Overdraw(cost),
                                _ => Action::Charge(cost),
                            };
                            Operation { meter, key: [b"a", b"b"][usize::from(key)], action }
                        };
                        // As in a gate, where a subject has one plan at a time.
                        let one_plan = |spec: &OperationSpec| {
                            operation(&(spec.0, specs[0].1, spec.2, spec.3, spec.4))
                        };
                        let operations: Vec<_> = specs.iter().map(one_plan).collect();
                        for _ in 0..repeats {
                            replies.push(
                                fixtures
                                    .each_ref()
                                    .map(|fixture| fixture.at(now).store().apply(&operations)),
                            );
                        }
                    }
                    for [in_memory, in_redis] in replies {
                        prop_assert_eq!(
                            in_memory.await.unwrap(),
                            in_redis.await.unwrap(),
                            "at {}",
                            now
                        );
                    }
                }
                Ok(())
            })
        },
    );
    outcome.unwrap();
}
