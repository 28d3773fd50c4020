//! No order of holds, settlements, repeats and expiries creates quota or leaks a slot.

use std::time::Duration;

use proptest::prelude::*;
use proptest::test_runner::{TestCaseError, TestRunner};
use tidegate::{Algorithm, Limit};
use tidegate_testkit::Redis;

use super::{EACH_ALGORITHM, cost};
use crate::fixture::{EPOCH, Fixture, StoreKind, check};
use crate::model::{Model, create_seeded_config};
use crate::timelines::ALGORITHMS;

const SLOTS: usize = 6;

#[derive(Clone, Debug)]
enum Step {
    Charge(u64),
    Open {
        cost: u64,
        for_ms: u64,
    },
    /// `index` selects one of the earlier holds, which may already be settled.
    Settle {
        index: usize,
        cost: u64,
    },
    Renew {
        index: usize,
        for_ms: u64,
    },
}

struct OpenHold {
    id: String,
    /// The hold's index in the model's charges.
    charge: usize,
    expires: u64,
    is_settled: bool,
}

fn generate_steps() -> impl Strategy<Value = Vec<(u64, Step)>> {
    let (index, length) = (|| 0..100usize, || 1..1_500u64);
    let step = prop_oneof![
        1 => (1..6u64).prop_map(Step::Charge),
        4 => (0..9u64, length()).prop_map(|(cost, for_ms)| Step::Open { cost, for_ms }),
        4 => (index(), prop_oneof![0..3u64, 0..12u64]).prop_map(|(index, cost)| Step::Settle { index, cost }),
        1 => (index(), length()).prop_map(|(index, for_ms)| Step::Renew { index, for_ms }),
    ];
    prop::collection::vec((prop_oneof![3 => Just(0), 3 => 0..120u64, 1 => 0..900u64], step), 1..60)
}

/// Runs `steps` on a store and on the model, which records each actual cost at the time of its
/// charge.
async fn run_steps(
    kind: StoreKind,
    algorithm_index: usize,
    steps: &[(u64, Step)],
) -> Result<Vec<Vec<u64>>, TestCaseError> {
    let (algorithm, algorithm_yaml) =
        (ALGORITHMS[algorithm_index], EACH_ALGORITHM[algorithm_index]);
    let limit = if algorithm.is_bucket() { "10/500ms burst 30" } else { "30/500ms" };
    let rules = format!(
        "rules:
  - {{ name: budget, by: key, limit: {limit}, {algorithm_yaml} }}
  - {{ name: slots, by: user, limit: {SLOTS} concurrent, missing: skip }}"
    );
    let (fixture, quota) =
        (Fixture::new(kind, &rules).await, Limit::new(limit, algorithm).unwrap().quotas()[0]);
    let (mut model, mut holds, mut time, mut history) =
        (Model { quota, charges: Vec::new() }, Vec::<OpenHold>::new(), 0, Vec::new());
    for (pause, step) in steps {
        time += pause;
        let (gate, now, count) = (&fixture.at(time).gate, EPOCH + time, holds.len());
        match *step {
            Step::Charge(amount) => {
                let is_allowed = gate.check(&check("key=a").cost(amount)).await?.is_allowed();
                model.charges.extend(is_allowed.then_some((now, amount)));
            }
            Step::Open { cost, for_ms } => {
                let request =
                    check("key=a|user=a").cost(cost).hold_for(Duration::from_millis(for_ms));
                if let Some(id) = gate.check(&request).await?.hold() {
                    holds.push(OpenHold {
                        id: id.to_owned(),
                        charge: model.charges.len(),
                        expires: now + for_ms,
                        is_settled: false,
                    });
                    model.charges.push((now, cost));
                }
            }
            Step::Settle { index, cost: amount } if count > 0 => {
                let hold = &mut holds[count - 1 - index % count.min(8)];
                prop_assert_eq!(gate.settle(&hold.id, &cost(amount)).await?, !hold.is_settled);
                let charged = &mut model.charges[hold.charge].1;
                match amount.checked_sub(*charged) {
                    _ if std::mem::replace(&mut hold.is_settled, true) => {}
                    Some(overrun) => model.charges.push((now, overrun)),
                    None if now < hold.expires => *charged = amount,
                    None => {}
                }
            }
            Step::Renew { index, for_ms } if count > 0 => {
                let hold = &mut holds[count - 1 - index % count.min(8)];
                let is_open = !hold.is_settled && now < hold.expires;
                prop_assert_eq!(
                    gate.renew(&hold.id, Some(Duration::from_millis(for_ms))).await?,
                    is_open
                );
                hold.expires = if is_open { now + for_ms } else { hold.expires };
            }
            _ => {}
        }
        let is_slot = |hold: &&OpenHold| !hold.is_settled && now < hold.expires;
        let remaining = fixture.get_remaining("key=a|user=a").await;
        prop_assert_eq!(remaining[1] as usize, SLOTS - holds.iter().filter(is_slot).count());
        // A bucket refunds only what has not drained. An interval bucket also starts its intervals
        // at a charge that may have been refunded since, so the model gives only an upper bound.
        let model_remaining =
            quota.capacity().saturating_sub(model.usage(now).div_ceil(quota.period_ms()));
        match algorithm {
            Algorithm::IntervalBucket => {
                let refilled_since = |start: u64| (now - start).div_ceil(500) * 10;
                let owed = |&(start, _): &(u64, u64)| {
                    model.sum_where(|at| at >= start).saturating_sub(refilled_since(start))
                };
                prop_assert!(
                    remaining[0]
                        <= 30u64.saturating_sub(model.charges.iter().map(owed).max().unwrap_or(0))
                );
            }
            _ if algorithm.is_bucket() => prop_assert!(remaining[0] <= model_remaining),
            _ => prop_assert_eq!(remaining[0], model_remaining),
        }
        history.push(remaining);
    }
    Ok(history)
}

#[test]
fn memory_and_redis_match_the_model() {
    let (redis, runtime) = (
        Redis::start(),
        tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap(),
    );
    let kinds = [StoreKind::Memory, StoreKind::Redis(redis.url().leak())];
    let outcome = TestRunner::new(create_seeded_config(400)).run(
        &(0..ALGORITHMS.len(), generate_steps()),
        |(algorithm_index, steps)| {
            let [in_memory, in_redis] =
                kinds.map(|kind| runtime.block_on(run_steps(kind, algorithm_index, &steps)));
            prop_assert_eq!(in_memory?, in_redis?);
            Ok(())
        },
    );
    outcome.unwrap();
}
