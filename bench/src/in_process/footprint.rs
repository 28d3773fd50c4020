//! Resident memory per key. Each measurement runs in its own process.

use std::process::Command;

use anyhow::{Result, ensure};
use governor::RateLimiter;
use tidegate::Limiter;
use tidegate_bench::{format_key, print_table_header, read_memory_bytes};

use crate::limiter::build_hourly_limits;

pub fn run() -> Result<()> {
    print_table_header("Resident bytes per key", &["Keys", "Tidegate", "governor", "Ratio"]);
    for key_count in [1_000_000, 3_000_000, 10_000_000] {
        let measure_library = |library| {
            let output = Command::new(std::env::current_exe()?)
                .args(["--fill", library, &key_count.to_string()])
                .output()?;
            ensure!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
            Ok(str::from_utf8(&output.stdout)?.trim().parse::<f64>()?)
        };
        let tidegate = measure_library("tidegate")?;
        let governor = measure_library("governor")?;
        println!("| {key_count} | {tidegate:.1} | {governor:.1} | {:.2}× |", tidegate / governor);
    }
    Ok(())
}

/// Inserts `key_count` keys into a limiter of `library`, and prints the resident bytes per key.
pub fn fill_limiter(library: &str, key_count: usize) -> Result<()> {
    let (limit, quota) = build_hourly_limits(1);
    let tidegate = Limiter::new(limit);
    let governor = RateLimiter::dashmap(quota);
    let is_allowed = |index| match library {
        "tidegate" => tidegate.check(format_key(index)).is_allowed(),
        _ => governor.check_key(&format_key(index)).is_ok(),
    };
    let bytes_before = read_memory_bytes("self", "VmRSS")?;
    ensure!((0..key_count).all(is_allowed), "{library} refused a new key");
    let bytes_after = read_memory_bytes("self", "VmRSS")?;
    ensure!(!(0..key_count).any(is_allowed), "{library} evicted an active key");
    println!("{}", (bytes_after - bytes_before) / key_count as f64);
    Ok(())
}
