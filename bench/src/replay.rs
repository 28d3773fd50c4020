//! `tidegate replay`, compared with awk counting the addresses in the same log.

use std::fs::File;
use std::io::{BufWriter, Write};
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use serde_json::Value;
use tidegate_bench::{measure_medians, print_table_header, read_memory_bytes};

use crate::servers::locate_tidegate_binary;

const RULES: &str = "exempt: [{ path: /**/*.css }]
rules:
  - { name: address, by: ip, limit: 20/10s }
  - { name: login, by: ip, match: { path: /login }, limit: 5/3m, algorithm: sliding-window-log }";

/// Writes an access log in the combined format: 200 requests per second from a skewed distribution
/// of 100,000 addresses, with lines up to 30 seconds out of order.
fn write_log(path: &Path, line_count: i64) -> Result<()> {
    let mut log = BufWriter::new(File::create(path)?);
    let mut random = fastrand::Rng::with_seed(1);
    let agent = "Mozilla/5.0 (X11; Linux x86_64) AppleWebKit/537.36 (KHTML, like Gecko) Chrome/140.0 Safari/537.36";
    for line_index in 0..line_count {
        let [_, a, b, c] = ((random.f64().powi(4) * 100_000.0) as u32).to_be_bytes();
        let time =
            jiff::Timestamp::from_second(1_800_000_000 + line_index / 200 - random.i64(0..30))?;
        let path = match random.u32(..100_000) {
            page @ ..5_000 => format!("/login?next={page}"),
            page @ ..20_000 => format!("/static/theme/{page}.css"),
            page => format!("/articles/2027/{page}/comments"),
        };
        let time = time.strftime("%d/%b/%Y:%H:%M:%S %z");
        writeln!(
            log,
            r#"10.{a}.{b}.{c} - - [{time}] "GET {path} HTTP/1.1" 200 5120 "https://example.org/" "{agent}""#
        )?;
    }
    Ok(log.into_inner()?.sync_all()?)
}

/// Runs `command`, and returns its duration in seconds, its peak resident bytes and its output.
fn measure_command(command: &mut Command) -> Result<(f64, f64, Vec<u8>)> {
    let mut peak_bytes = 0.0;
    let start = Instant::now();
    let mut child = command.stdout(Stdio::piped()).spawn()?;
    while child.try_wait()?.is_none() {
        peak_bytes = read_memory_bytes(&child.id().to_string(), "VmHWM").unwrap_or(peak_bytes);
        std::thread::sleep(Duration::from_millis(5));
    }
    let seconds = start.elapsed().as_secs_f64();
    let output = child.wait_with_output()?;
    ensure!(output.status.success(), "{command:?} failed");
    Ok((seconds, peak_bytes, output.stdout))
}

pub fn run() -> Result<()> {
    print_table_header(
        "Replay of an access log",
        &["Lines", "Tidegate, s", "awk, s", "Ratio", "Tidegate's peak, MB"],
    );
    let directory = tempfile::tempdir()?;
    let (rules, log) = (directory.path().join("rules.yaml"), directory.path().join("access.log"));
    std::fs::write(&rules, RULES)?;
    for line_count in [1_000_000, 10_000_000] {
        write_log(&log, line_count)?;
        let mut peak_bytes = 0.0;
        let tidegate = || {
            let mut command = Command::new(locate_tidegate_binary()?);
            let (seconds, bytes, output) = measure_command(
                command.args(["replay", "--json", "--config"]).args([&rules, &log]),
            )?;
            let report: Value = serde_json::from_slice(&output)?;
            ensure!(report["requests"] == line_count && report["refused"] != 0, "{report}");
            peak_bytes = bytes;
            Ok(seconds)
        };
        let awk = || Ok(measure_command(Command::new("awk").arg("{n[$1]++}").arg(&log))?.0);
        let times = measure_medians(3, vec![Box::new(tidegate), Box::new(awk)])?;
        println!(
            "| {line_count} | {:.2} | {:.2} | {:.2}× | {:.0} |",
            times[0],
            times[1],
            times[0] / times[1],
            peak_bytes / 1e6
        );
    }
    Ok(())
}
