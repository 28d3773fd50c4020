//! Tests that use several nodes.

use tokio::task::JoinSet;

use super::{Harness, NODE_COUNT, RATE_ALGORITHMS, TestResult, expect_eq, send};
use crate::clock::Millis;
use crate::store::{Action, Fit, Meter, Phase, Verdicts, all_fit};

/// Sends each transaction from its own task, through the nodes in rotation. Returns the verdicts of
/// those that were admitted.
async fn race_transactions(
    harness: &Harness,
    transactions: impl Iterator<Item = [(Meter, Action); 2]>,
) -> TestResult<Vec<Verdicts>> {
    let (mut tasks, mut admitted) = (JoinSet::new(), Vec::new());
    for (actions, node) in transactions.zip(harness.nodes.iter().cloned().cycle()) {
        tasks.spawn(async move { send(&*node, b"key", &actions).await });
    }
    while let Some(finished) = tasks.join_next().await {
        admitted.extend(
            Some(finished.map_err(|panic| panic.to_string())??)
                .filter(|verdicts| all_fit(verdicts)),
        );
    }
    Ok(admitted)
}

/// Adjacent nodes list the two limits in opposite orders, which deadlocks a store that does not
/// order its locks.
pub async fn test_concurrent_charges(harness: &Harness) -> TestResult {
    for algorithm in RATE_ALGORITHMS {
        let (narrow, wide) = (
            harness.create_rate_meter(40, "1h", algorithm),
            harness.create_rate_meter(100, "2h", algorithm),
        );
        let orders = [[narrow, wide], [wide, narrow]]
            .map(|meters| meters.map(|meter| (meter, Action::Charge(1))));
        let admitted = race_transactions(harness, orders.into_iter().cycle().take(120)).await?;
        let name = algorithm.name();
        expect_eq(
            format!("the number of requests that a {name} of 40 admitted"),
            admitted.len(),
            40,
        )?;
        let mut remaining: Vec<_> = admitted
            .iter()
            .map(|verdicts| verdicts[0].remaining.min(verdicts[1].remaining))
            .collect();
        remaining.sort_unstable();
        expect_eq(
            format!("the remaining quota after each admission by a {name}"),
            remaining,
            (0..40).collect(),
        )?;
        let actual = harness.send(0, b"key", &[(wide, Action::Look(0))]).await?[0].remaining;
        expect_eq(format!("the remaining quota of a second {name} of 100"), actual, 60)?;
    }
    Ok(())
}

pub async fn test_shared_slots(harness: &Harness) -> TestResult {
    let slots = harness.create_concurrency_meter(2);
    let acquire = |ticket| Action::Hold { cost: 1, ticket, for_ms: 1_000 };
    let release = |ticket| Action::Adjust { charged: 1, owed: 1, charged_at: Millis(0), ticket };
    let timeline = [
        (0, acquire(1), Fit::Now, 1),
        (0, acquire(2), Fit::Now, 0),
        (0, acquire(3), Fit::Later, 0),
        (0, release(1), Fit::Now, 1),
        (0, release(1), Fit::Now, 1),
        (0, acquire(4), Fit::Now, 0),
        (500, Action::Renew { ticket: 2, for_ms: 1_000 }, Fit::Now, 0),
        (1_000, Action::Look(0), Fit::Now, 1),
        (1_499, Action::Look(0), Fit::Now, 1),
        (1_500, Action::Look(0), Fit::Now, 2),
    ];
    for (node, (time, action, fit, remaining)) in timeline.into_iter().enumerate() {
        let actual = harness.set_time(time).send(node, b"key", &[(slots, action)]).await?[0];
        expect_eq(
            format!("the result of {action:?} at {time} ms"),
            (actual.fit, actual.remaining),
            (fit, remaining),
        )?;
    }
    Ok(())
}

/// A gate relies on this to settle a hold only once.
pub async fn test_concurrent_timer_reset(harness: &Harness) -> TestResult {
    let timer = harness.create_timer(60_000);
    let stop = [(timer, Action::Expect(Phase::Running)), (timer, Action::Reset)];
    for round in 0..5 {
        harness.send(round, b"key", &[(timer, Action::Start(1_000))]).await?;
        let admitted =
            race_transactions(harness, std::iter::repeat_n(stop, 2 * NODE_COUNT)).await?;
        expect_eq("the number of transactions that found the timer running", admitted.len(), 1)?;
    }
    Ok(())
}

pub async fn test_shared_secret(harness: &Harness) -> TestResult {
    let mut tasks = JoinSet::new();
    for node in harness.nodes.iter().cloned().cycle().take(2 * NODE_COUNT) {
        tasks.spawn(async move { node.secret().await.map_err(|error| error.to_string()) });
    }
    let mut secrets = tasks.join_all().await.into_iter().collect::<TestResult<Vec<_>>>()?;
    secrets.dedup();
    expect_eq("the number of secrets", secrets.len(), 1)?;
    // Random bytes fail this check with a probability below 2^-64.
    let distinct = std::collections::BTreeSet::from(secrets[0]).len();
    (distinct > 8).ok_or_else(|| "the secret is not random".to_owned())
}
