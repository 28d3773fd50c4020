//! The cost of holds, calendar quotas and bans, relative to a plain check.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use tidegate::{Check, Gate, Settlement};
use tidegate_bench::{measure_medians, print_table_header};
use tokio::runtime::{Builder, Runtime};

use crate::redis::build_concurrent_case;
use crate::servers::start_redis_on_core;

/// A limit that is never reached and refills slowly, so that every hold has a reservation and a
/// refund.
const BUCKET: &str = "limit: 10/1s burst 1000000000";
const WINDOW: &str = "limit: 1000000000/1h, algorithm: fixed-window";
const CONCURRENT: &str = "limit: 1000 concurrent";

#[derive(Clone, Copy)]
enum Operation {
    Check,
    HoldByGuard,
    HoldById,
}

const CASES: [(&str, &str, Operation); 9] = [
    ("A plain check", BUCKET, Operation::Check),
    ("Hold and settle: a guard, on a bucket", BUCKET, Operation::HoldByGuard),
    ("A guard, on a fixed window", WINDOW, Operation::HoldByGuard),
    ("A guard, on a `concurrent` limit", CONCURRENT, Operation::HoldByGuard),
    ("An id, on a bucket", BUCKET, Operation::HoldById),
    ("An id, on a fixed window", WINDOW, Operation::HoldById),
    ("An id, on a `concurrent` limit", CONCURRENT, Operation::HoldById),
    (
        "A check under a calendar quota",
        "limit: 1000000000/month, timezone: Europe/Berlin",
        Operation::Check,
    ),
    (
        "A check under a rule that can ban",
        "limit: 10/1s burst 1000000000, ban: { after: 3/1m, for: 1h }",
        Operation::Check,
    ),
];

async fn run_operation(gate: &Gate, operation: Operation, key: &str) -> Result<()> {
    let check = Check::new().with("key", key).cost(4);
    let settlement = Settlement::new().cost(1);
    let decision = match operation {
        Operation::Check => gate.check(&check.cost(1)).await?,
        Operation::HoldByGuard => {
            let (decision, hold) = gate.hold(&check).await?;
            hold.settle(settlement).await?;
            decision
        }
        Operation::HoldById => {
            let decision = gate.check(&check.hold_for(Duration::from_secs(30))).await?;
            ensure!(
                gate.settle(decision.hold().context("the decision has no hold id")?, &settlement)
                    .await?,
                "the hold was not settled"
            );
            decision
        }
    };
    ensure!(decision.is_allowed() && !decision.is_degraded(), "{decision:?}");
    // A check in memory never yields, so the gate's background tasks would otherwise not run.
    tokio::task::coop::consume_budget().await;
    Ok(())
}

/// Returns the rate of each of [`CASES`] on `store`, with 10,000 keys.
fn measure_rates(runtime: &Runtime, store: &str, task_count: u64) -> Result<Vec<f64>> {
    let mut cases = Vec::new();
    for (index, (_, rule, operation)) in CASES.into_iter().enumerate() {
        let yaml =
            format!("store: {{ url: '{store}' }}\nrules: [{{ name: r{index}, by: key, {rule} }}]");
        let gate = runtime.block_on(Gate::from_yaml(&yaml))?;
        cases.push(build_concurrent_case(runtime, task_count, 10_000, async move |key: &str| {
            run_operation(&gate, operation, key).await
        }));
    }
    measure_medians(3, cases)
}

pub fn run() -> Result<()> {
    let redis = start_redis_on_core(0)?;
    let runtime = Builder::new_current_thread().enable_all().build()?;
    let columns = [
        measure_rates(&runtime, &redis.url(), 256)?,
        measure_rates(&runtime, &redis.url(), 1)?,
        measure_rates(&runtime, "memory", 1)?,
    ];
    print_table_header(
        "Microseconds per operation, and time relative to a plain check",
        &["Operation", "Redis, 256 tasks", "Redis, one task", "Memory"],
    );
    for (row, (name, ..)) in CASES.iter().enumerate() {
        let cells = columns
            .each_ref()
            .map(|rates| format!("{:.2}, {:.2}×", 1e6 / rates[row], rates[0] / rates[row]));
        println!("| {name} | {} |", cells.join(" | "));
    }
    crate::http::measure_holds(&start_redis_on_core(1)?.url())
}
