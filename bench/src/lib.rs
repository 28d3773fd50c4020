//! Measurement utilities that the benchmarks and the soak test share.

use anyhow::{Context, Result};
use rustix::thread::{CpuSet, sched_setaffinity};

/// An hourly limit that no benchmark reaches.
pub const HIGH_LIMIT: u32 = 1_000_000_000;

/// A closure that takes one measurement each time it is called.
pub type BenchmarkCase<'a> = Box<dyn FnMut() -> Result<f64> + 'a>;

/// Measures every case once in each of `round_count` rounds, and returns the median of each case.
/// Interleaving the cases exposes them to the same changes in the host's load.
pub fn measure_medians(round_count: usize, mut cases: Vec<BenchmarkCase<'_>>) -> Result<Vec<f64>> {
    let mut samples = vec![Vec::new(); cases.len()];
    for _ in 0..round_count {
        for (case, samples) in cases.iter_mut().zip(&mut samples) {
            samples.push(case()?);
        }
    }
    samples.iter_mut().for_each(|samples| samples.sort_by(f64::total_cmp));
    Ok(samples.iter().map(|samples| samples[round_count / 2]).collect())
}

/// Runs `work` on a new thread that is pinned to `core`. Its child processes inherit the affinity.
pub fn run_on_core<T: Send>(core: usize, work: impl FnOnce() -> Result<T> + Send) -> Result<T> {
    let run_pinned = || {
        let mut cores = CpuSet::new();
        cores.set(core);
        sched_setaffinity(None, &cores).with_context(|| {
            format!("cannot pin a thread to core {core}; two cores are required")
        })?;
        work()
    };
    std::thread::scope(|scope| scope.spawn(run_pinned).join())
        .unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}

/// Prints `title` and the header of a Markdown table.
pub fn print_table_header(title: &str, columns: &[&str]) {
    println!("\n{title}\n\n| {} |\n|{}", columns.join(" | "), "---|".repeat(columns.len()));
}

/// Reads `field`, such as `VmRSS`, from `/proc/{process}/status`.
pub fn read_memory_bytes(process: &str, field: &str) -> Result<f64> {
    let path = format!("/proc/{process}/status");
    let status = std::fs::read_to_string(&path)?;
    let value = status
        .lines()
        .find_map(|line| line.strip_prefix(field))
        .with_context(|| format!("{path} has no field `{field}`"))?;
    Ok(value.trim_matches(|c: char| !c.is_ascii_digit()).parse::<f64>()? * 1_024.0)
}

/// Formats `index` as a key of 17 bytes.
pub fn format_key(index: usize) -> String {
    format!("user:{index:012}")
}
