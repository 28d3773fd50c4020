//! The latency of `/check` on 64 connections during the server's background work. All of the
//! server's threads share one core.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use serde_json::json;
use tidegate_bench::{format_key, print_table_header, run_on_core};

use crate::load::{ALLOWED, Load, charge_keys, format_post, send_get};
use crate::matrix::{LIMIT, format_many_rules};
use crate::servers::Server;

const SAMPLE_DURATION: Duration = Duration::from_millis(200);
/// More requests than one sample can send.
const MAX_REQUEST_COUNT: usize = 60_000;

/// Generates load on the keys of `indexes` for [`SAMPLE_DURATION`], and returns the latencies.
fn sample_latencies(
    server: &Server,
    indexes: impl Iterator<Item = usize>,
) -> Result<Vec<Duration>> {
    let format_check =
        |index| json!({ "attributes": { "user": format_key(index), "path": "/api/v1/orders/7" } });
    let requests = indexes
        .take(MAX_REQUEST_COUNT)
        .map(|index| format_post("/check", &format_check(index)))
        .collect();
    let load = Load { duration: SAMPLE_DURATION, ..Load::new(server.address, requests, ALLOWED) };
    run_on_core(1, || load.measure_latencies())
}

/// Prints the percentiles of each row. The first row is the baseline of the ratios.
fn print_percentiles<const N: usize>(rows: [(&str, Vec<Duration>); N]) -> Result<()> {
    let mut steady = None;
    for (name, mut latencies) in rows {
        ensure!(latencies.len() >= 5_000, "only {} responses for `{name}`", latencies.len());
        latencies.sort_unstable();
        let [median, p999, max] = [500, 999, 1_000]
            .map(|rank| latencies[(latencies.len() - 1) * rank / 1_000].as_secs_f64() * 1e3);
        let ratio = p999 / *steady.get_or_insert(p999);
        println!("| {name} | {median:.2} | {p999:.2} | {ratio:.2}× | {max:.1} |");
    }
    Ok(())
}

pub fn run() -> Result<()> {
    print_table_header(
        "/check, ms",
        &["Phase", "Median", "p99.9", "Relative to steady state", "Maximum"],
    );
    measure_large_table()?;
    measure_reloads()
}

fn measure_large_table() -> Result<()> {
    const INITIAL_KEY_COUNT: usize = 8_000_000;
    let server = Server::start_tidegate_with_rules(&format!(
        "rules: [{{ name: api, by: user, limit: {LIMIT} }}]"
    ))?;
    charge_keys(server.address, 0..INITIAL_KEY_COUNT)?;
    let data_directory = server.directory.path().join("tidegate-data");
    let is_saving = || data_directory.join("counters.partial").exists();
    let mut random = fastrand::Rng::with_seed(1);
    let mut key_count = INITIAL_KEY_COUNT;
    let (mut steady, mut growing, mut saving) = (Vec::new(), Vec::new(), Vec::new());
    let start = Instant::now();
    // A shard grows when its key count has risen by one seventh.
    while key_count < INITIAL_KEY_COUNT * 7 / 6
        || (saving.is_empty() && start.elapsed().as_secs() < 120)
    {
        let should_grow = key_count < INITIAL_KEY_COUNT * 7 / 6
            && growing.len() < 2 * steady.len()
            && !is_saving();
        let was_saving = is_saving();
        let latencies = if should_grow {
            sample_latencies(&server, key_count..)?
        } else {
            sample_latencies(&server, std::iter::repeat_with(|| random.usize(..INITIAL_KEY_COUNT)))?
        };
        key_count += if should_grow { latencies.len() } else { 0 };
        match (was_saving || is_saving(), should_grow) {
            (true, _) => &mut saving,
            (false, true) => &mut growing,
            (false, false) => &mut steady,
        }
        .extend(latencies);
    }
    print_percentiles([
        ("Steady, 8 million keys", steady),
        ("Every key is new", growing),
        ("Saving the counters", saving),
    ])
}

fn measure_reloads() -> Result<()> {
    let format_rules_file = |rule_count| {
        format!("defaults: {{ limit: {LIMIT} }}\nrules: {}", format_many_rules(rule_count))
    };
    let server = Server::start_tidegate_with_rules(&format_rules_file(10_000))?;
    let (mut steady, mut reloading) = (Vec::new(), Vec::new());
    for rule_count in 10_001..10_006 {
        for _ in 0..3 {
            steady.extend(sample_latencies(&server, 0..10_000)?);
        }
        std::fs::write(server.directory.path().join("config"), format_rules_file(rule_count))?;
        let start = Instant::now();
        let expected_text = format!("\"rules\":{rule_count}");
        while !send_get(server.address, "/health")?.contains(&expected_text) {
            ensure!(start.elapsed().as_secs() < 30, "the rules were not reloaded within 30 s");
            reloading.extend(sample_latencies(&server, 0..10_000)?);
        }
    }
    print_percentiles([("Steady, 10,000 rules", steady), ("Reloading them", reloading)])
}
