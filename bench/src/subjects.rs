//! Start-up time, lookup rate and memory with a million stored subjects.

use std::time::Instant;

use anyhow::{Result, ensure};
use tidegate::{Check, Gate, Subject};
use tidegate_bench::{format_key, measure_medians, print_table_header, read_memory_bytes};

use crate::databases::{build_latency_case, for_each_database};

pub fn run() -> Result<()> {
    const SUBJECT_COUNT: usize = 1_000_000;
    let columns = [
        "Database",
        "Start-up with no subjects, ms",
        "With a million, ms",
        "Uncached checks per second",
        "Cached check, ns",
        "Added memory, MB",
    ];
    print_table_header("A million subjects, each used once in batches of 1,000", &columns);
    for_each_database(|runtime, name, settings| {
        let yaml = format!(
            "{settings}\nrules: [{{ name: api, by: key, limit: 1/1h, plans: {{ paid: 7/1h }} }}]"
        );
        let measure_startup = || {
            let open = async || Ok(Gate::from_yaml(&yaml).await.map(drop)?);
            anyhow::Ok(measure_medians(5, vec![build_latency_case(runtime, open)])?[0])
        };
        let empty_startup_ms = measure_startup()?;
        let writer = runtime.block_on(Gate::from_yaml(&yaml))?;
        for first_index in (0..SUBJECT_COUNT).step_by(10_000) {
            let subjects = (first_index..first_index + 10_000)
                .map(|index| (format_key(index), Subject::on_plan("paid")));
            runtime.block_on(writer.set_subjects("key", subjects))?;
        }
        let full_startup_ms = measure_startup()?;
        let gate = runtime.block_on(Gate::from_yaml(&yaml))?;
        let bytes_before = read_memory_bytes("self", "VmRSS")?;
        let start = Instant::now();
        let build_peek = |index| Check::new().with("key", format_key(index)).cost(0);
        for first_index in (0..SUBJECT_COUNT).step_by(1_000) {
            let decisions =
                runtime.block_on(gate.check_each(&Vec::from_iter(
                    (first_index..first_index + 1_000).map(build_peek),
                )))?;
            ensure!(decisions.iter().all(|decision| decision.limit() == Some(7)));
        }
        let rate = SUBJECT_COUNT as f64 / start.elapsed().as_secs_f64();
        let added_bytes = read_memory_bytes("self", "VmRSS")? - bytes_before;
        let checks: Vec<_> = (0..10_000).map(build_peek).collect();
        let check_cached_subjects = async || {
            for check in &checks {
                ensure!(gate.check(check).await?.limit() == Some(7));
            }
            Ok(())
        };
        let cached_ns =
            measure_medians(5, vec![build_latency_case(runtime, check_cached_subjects)])?[0]
                * 100.0;
        println!(
            "| {name} | {empty_startup_ms:.0} | {full_startup_ms:.0} | {rate:.0} | {cached_ns:.0} | {:.0} |",
            added_bytes / 1e6
        );
        Ok(())
    })
}
