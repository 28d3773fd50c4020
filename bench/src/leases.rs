//! The throughput of `engine: leased`, and how much of a limit it admits across nodes.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use anyhow::{Result, ensure};
use tidegate::{Check, Gate};
use tidegate_bench::{measure_medians, print_table_header};
use tokio::runtime::{Builder, Runtime};
use tokio::time::{Instant, interval_at};

use crate::redis::{LIMIT, build_baseline, build_concurrent_case, build_gate, check_key};
use crate::servers::start_redis_on_core;

pub fn measure_throughput() -> Result<()> {
    let redis = start_redis_on_core(0)?;
    let runtime = Builder::new_current_thread().enable_all().build()?;
    let baseline = build_baseline(&runtime, &redis)?;
    print_table_header(
        "engine: leased on Redis, 256 tasks, decisions per second",
        &["Limit, keys", "Leased", "One script call each", "Ratio"],
    );
    let window = "1000000000/1h, algorithm: fixed-window";
    for (name, limit, key_count) in [
        ("A bucket", LIMIT, 100),
        ("A window", window, 100),
        ("A bucket", LIMIT, 10_000),
        ("A bucket", LIMIT, 1_000_000),
        ("Two windows", "[1000000000/1h, 1000000000/1m], algorithm: fixed-window", 100),
    ] {
        let gate = build_gate(&runtime, &redis, &format!("engine: leased, limit: {limit}"))?;
        let leased = build_concurrent_case(&runtime, 256, key_count, async move |key: &str| {
            check_key(&gate, key).await
        });
        let rates = measure_medians(
            3,
            vec![leased, build_concurrent_case(&runtime, 256, key_count, baseline.clone())],
        )?;
        let ratio = rates[0] / rates[1];
        println!("| {name}, {key_count} | {:.0} | {:.0} | {ratio:.1}× |", rates[0], rates[1]);
        redis.run::<()>("FLUSHALL");
    }
    Ok(())
}

/// The limit per second of both the window and the bucket.
const LIMIT_PER_SECOND: u64 = 10_000;
const REQUESTS_PER_SECOND: f64 = 15_000.0;
const DURATION_SECONDS: usize = 5;
const TICK_INTERVAL: Duration = Duration::from_millis(2);
const RULES: [&str; 2] = ["window", "bucket"];

#[derive(Clone, Copy, Debug, PartialEq)]
enum Scenario {
    Even,
    /// One node receives 90% of the requests.
    Skewed,
    NodeKilled,
    RedisStopped,
}

/// The number of admissions per rule and second.
type AdmissionCounts = [[AtomicU64; DURATION_SECONDS + 1]; 2];

pub fn measure_accuracy() -> Result<()> {
    print_table_header(
        "Admissions as a percentage of the limit",
        &["Nodes, scenario", "Window", "Maximum per window", "Bucket", "Redis calls per second"],
    );
    for node_count in [2, 8] {
        for scenario in
            [Scenario::Even, Scenario::Skewed, Scenario::NodeKilled, Scenario::RedisStopped]
        {
            let (admitted, call_count) = run_scenario(node_count, scenario)?;
            let [window, bucket] = admitted
                .each_ref()
                .map(|counts| counts.each_ref().map(|counter| counter.load(Relaxed)));
            let max_per_window = window.into_iter().max().unwrap_or(0);
            ensure!(
                max_per_window <= LIMIT_PER_SECOND || scenario == Scenario::RedisStopped,
                "a window admitted {max_per_window} requests, above its limit of {LIMIT_PER_SECOND}"
            );
            let to_percentage = |admitted: &[u64], seconds: usize| {
                admitted.iter().sum::<u64>() as f64 * 100.0
                    / (LIMIT_PER_SECOND * seconds as u64) as f64
            };
            // A bucket starts full, which adds one second of quota.
            let bucket = to_percentage(&bucket, DURATION_SECONDS + 1);
            let window = to_percentage(&window[..DURATION_SECONDS], DURATION_SECONDS);
            let call_count = call_count / DURATION_SECONDS as u64;
            println!(
                "| {node_count}, {scenario:?} | {window:.2}% | {max_per_window} | {bucket:.2}% | {call_count} |"
            );
        }
    }
    Ok(())
}

fn read_unix_time() -> Duration {
    SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default()
}

/// Offers more load than the limit to `node_count` nodes, each with its own runtime and connection,
/// and injects the scenario's fault halfway. Returns the admissions and the number of Redis calls.
fn run_scenario(node_count: usize, scenario: Scenario) -> Result<(Arc<AdmissionCounts>, u64)> {
    let mut redis = start_redis_on_core(0)?;
    let yaml = format!(
        "store: {{ url: '{}' }}
defaults: {{ match: by-name, by: global, engine: leased, limit: {LIMIT_PER_SECOND}/1s }}
rules: [{{ name: window, algorithm: fixed-window }}, {{ name: bucket }}]",
        redis.url()
    );
    let start_node = |_| {
        let runtime = Builder::new_multi_thread().worker_threads(1).enable_all().build()?;
        anyhow::Ok((runtime.block_on(Gate::from_yaml(&yaml))?, runtime))
    };
    let mut nodes: Vec<(Gate, Runtime)> = (0..node_count).map(start_node).collect::<Result<_>>()?;
    let has_discovered_all_nodes =
        |gate: &Gate| gate.store().is_some_and(|store| store.nodes() == node_count as u64);
    tidegate_testkit::wait_until(|| nodes.iter().all(|(gate, _)| has_discovered_all_nodes(gate)));

    let admitted = Arc::<AdmissionCounts>::default();
    let first_second = read_unix_time().as_secs() + 1;
    let start = Instant::now() + Duration::from_secs(first_second).saturating_sub(read_unix_time());
    let end = DURATION_SECONDS as f64;
    let halfway = end / 2.0;
    for (index, (gate, runtime)) in nodes.iter().enumerate() {
        let share = move |seconds: f64| match scenario {
            Scenario::Skewed if index == 0 => 0.9,
            Scenario::Skewed => 0.1 / (node_count - 1) as f64,
            Scenario::NodeKilled if seconds > halfway => 1.0 / (node_count - 1) as f64,
            _ => 1.0 / node_count as f64,
        };
        let (gate, admitted) = (gate.clone(), admitted.clone());
        runtime.spawn(async move {
            let mut ticks = interval_at(start, TICK_INTERVAL);
            let mut due_count = 0.0;
            while let seconds = (ticks.tick().await - start).as_secs_f64()
                && seconds < end
            {
                due_count += REQUESTS_PER_SECOND * share(seconds) * TICK_INTERVAL.as_secs_f64();
                while due_count >= 1.0 {
                    due_count -= 1.0;
                    for rule_index in 0..RULES.len() {
                        tokio::spawn(check_and_count(
                            gate.clone(),
                            rule_index,
                            first_second,
                            admitted.clone(),
                        ));
                    }
                }
            }
        });
    }
    let sleep_until = |seconds| {
        std::thread::sleep(
            (start + Duration::from_secs_f64(seconds)).duration_since(Instant::now()),
        )
    };
    let gates: Vec<_> = nodes.iter().map(|(gate, _)| gate.clone()).collect();
    sleep_until(halfway);
    match scenario {
        // Dropping the runtime cancels the node's tasks, so its leases are never returned.
        Scenario::NodeKilled => drop(nodes.pop()),
        Scenario::RedisStopped => redis.kill(),
        Scenario::Even | Scenario::Skewed => {}
    }
    sleep_until(end + 0.1);
    Ok((admitted, gates.iter().filter_map(Gate::store).map(|store| store.status().answered).sum()))
}

/// Makes one check, and counts an admission in the current second of the wall clock, which Redis
/// shares. If the check spans two seconds, the decision's reset time selects one.
async fn check_and_count(
    gate: Gate,
    rule_index: usize,
    first_second: u64,
    admitted: Arc<AdmissionCounts>,
) {
    let start_second = read_unix_time().as_secs();
    let decision =
        gate.check(&Check::new().rule(RULES[rule_index])).await.expect("the rule exists");
    let reported_second =
        decision.reset_at().map_or(start_second, |reset| (reset.0 / 1_000).saturating_sub(1));
    let second = reported_second
        .clamp(start_second, read_unix_time().as_secs())
        .saturating_sub(first_second);
    admitted[rule_index][DURATION_SECONDS.min(second as usize)]
        .fetch_add(decision.is_allowed().into(), Relaxed);
}
