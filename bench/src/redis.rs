//! `Gate::check` on Redis, compared with one minimal script call per decision, pipelined on one
//! connection. Redis and the client tasks each have one core.

use std::rc::Rc;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use redis::io::tcp::TcpSettings;
use redis::{Client, InfoDict, IntoConnectionInfo};
use tidegate::{Check, Gate};
use tidegate_bench::{BenchmarkCase, format_key, measure_medians, print_table_header, run_on_core};
use tidegate_testkit::Redis;
use tokio::runtime::{Builder, Runtime};
use tokio::task::{LocalSet, spawn_local};

use crate::servers::start_redis_on_core;

const ROUND_DURATION: Duration = Duration::from_secs(1);
/// A limit that is never reached. It refills one unit per 100 ms, so a key does not expire between
/// two checks.
pub const LIMIT: &str = "10/1s burst 1000000000";
const UNIT_MICROSECONDS: u64 = 100_000;

/// Builds a case that measures the decisions per second of `task_count` tasks, each of which calls
/// `decide` sequentially on random keys.
pub fn build_concurrent_case<'a, F: AsyncFn(&str) -> Result<()> + Clone + Sync + 'static>(
    runtime: &'a Runtime,
    task_count: u64,
    key_count: usize,
    decide: F,
) -> BenchmarkCase<'a> {
    let run = move |decide: &F| {
        let keys: Rc<[String]> = (0..key_count).map(format_key).collect();
        let start = Instant::now();
        let run_task = async |seed, keys: Rc<[String]>, decide: F, start: Instant| {
            let mut random = fastrand::Rng::with_seed(seed);
            let mut decision_count = 0u32;
            while !decision_count.is_multiple_of(16) || start.elapsed() < ROUND_DURATION {
                decide(&keys[random.usize(..keys.len())]).await?;
                decision_count += 1;
            }
            anyhow::Ok(decision_count)
        };
        LocalSet::new().block_on(runtime, async {
            let handles: Vec<_> = (0..task_count)
                .map(|seed| spawn_local(run_task(seed, keys.clone(), decide.clone(), start)))
                .collect();
            let mut decision_count = 0;
            for task in handles {
                decision_count += task.await??;
            }
            Ok(f64::from(decision_count) / start.elapsed().as_secs_f64())
        })
    };
    Box::new(move || run_on_core(1, || run(&decide)))
}

pub fn build_gate(runtime: &Runtime, redis: &Redis, rule: &str) -> Result<Gate> {
    let yaml =
        format!("store: {{ url: '{}' }}\nrules: [{{ name: api, by: key, {rule} }}]", redis.url());
    Ok(runtime.block_on(Gate::from_yaml(&yaml))?)
}

pub async fn check_key(gate: &Gate, key: &str) -> Result<()> {
    let decision = gate.check(&Check::new().with("key", key)).await?;
    ensure!(decision.is_allowed() && !decision.is_degraded(), "{decision:?}");
    Ok(())
}

/// Returns the baseline, which makes one minimal script call per decision.
pub fn build_baseline(
    runtime: &Runtime,
    redis: &Redis,
) -> Result<impl AsyncFn(&str) -> Result<()> + Clone + Sync + use<>> {
    let connection_info = redis
        .url()
        .into_connection_info()?
        .set_tcp_settings(TcpSettings::default().set_nodelay(true));
    let connection =
        runtime.block_on(Client::open(connection_info)?.get_multiplexed_async_connection())?;
    let hash: String = runtime.block_on(
        redis::cmd("SCRIPT")
            .arg("LOAD")
            .arg(include_str!("gcra.lua"))
            .query_async(&mut connection.clone()),
    )?;
    Ok(async move |key: &str| {
        let mut call = redis::cmd("EVALSHA");
        call.arg(&hash)
            .arg(1)
            .arg(key)
            .arg(UNIT_MICROSECONDS)
            .arg(UNIT_MICROSECONDS * 1_000_000_000);
        ensure!(
            call.query_async::<i64>(&mut connection.clone()).await? >= 0,
            "the script refused a check"
        );
        Ok(())
    })
}

pub fn run() -> Result<()> {
    let redis = start_redis_on_core(0)?;
    let runtime = Builder::new_current_thread().enable_all().build()?;
    let baseline = build_baseline(&runtime, &redis)?;
    let build_decider = |rule: &str| {
        let gate = build_gate(&runtime, &redis, rule)?;
        anyhow::Ok(async move |key: &str| check_key(&gate, key).await)
    };

    print_table_header(
        "Gate::check on Redis, decisions per second",
        &["Tasks, keys", "Tidegate", "One script call each", "Ratio"],
    );
    let tidegate = build_decider(&format!("limit: {LIMIT}"))?;
    for (task_count, key_count) in [(256, 10_000), (256, 1), (1, 10_000)] {
        let rates = measure_medians(
            7,
            vec![
                build_concurrent_case(&runtime, task_count, key_count, tidegate.clone()),
                build_concurrent_case(&runtime, task_count, key_count, baseline.clone()),
            ],
        )?;
        println!(
            "| {task_count}, {key_count} | {:.0} | {:.0} | {:.2}× |",
            rates[0],
            rates[1],
            rates[0] / rates[1]
        );
    }

    print_table_header(
        "Each algorithm on Redis",
        &["Algorithm", "Decisions per second: 256 tasks, 10,000 keys", "Bytes per key in Redis"],
    );
    for algorithm in
        ["token-bucket", "fixed-window", "sliding-window-counter", "sliding-window-log"]
    {
        let decide = build_decider(&format!("algorithm: {algorithm}, limit: 10000/52w"))?;
        let read_used_memory =
            || redis.run::<InfoDict>("INFO memory").get::<f64>("used_memory").unwrap_or(f64::NAN);
        redis.run::<()>("FLUSHALL");
        let bytes_before = read_used_memory();
        runtime.block_on(async {
            for index in 0..50_000 {
                decide(&format_key(index)).await?;
            }
            anyhow::Ok(())
        })?;
        let bytes = (read_used_memory() - bytes_before) / 50_000.0;
        println!(
            "| {algorithm} | {:.0} | {bytes:.0} |",
            measure_medians(3, vec![build_concurrent_case(&runtime, 256, 10_000, decide)])?[0]
        );
    }
    Ok(())
}
