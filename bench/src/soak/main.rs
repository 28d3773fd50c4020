//! A soak test of three servers on Redis Sentinel and PostgreSQL, with constant load and injected
//! faults.

mod burst;
mod checks;
mod faults;
mod history;
mod load;
mod negative_controls;
mod nodes;
mod report;
mod rules;

use std::path::PathBuf;
use std::process::ExitCode;
use std::thread::sleep;
use std::time::Duration;

use anyhow::Result;
use clap::Parser;
use tidegate_testkit::{Proxy, Sentinels, SqlKind, SqlServer};

use crate::faults::Faults;
use crate::history::{History, Span, read_unix_ms};
use crate::nodes::Nodes;
use crate::rules::PERIOD_MS;

/// Loads three servers while nodes, Redis and PostgreSQL fail and the rules change.
/// Exits 1 if a documented guarantee is violated.
#[derive(Parser)]
#[command(bin_name = "bench/run soak")]
struct Args {
    /// The duration of the load
    #[arg(long, default_value_t = 600, value_parser = clap::value_parser!(u64).range(90..=3_600))]
    seconds: u64,
    /// The server to run [default: `tidegate` in this program's directory]
    #[arg(long, value_name = "FILE")]
    server: Option<PathBuf>,
    /// Also injects faults that no guarantee tolerates, to show that the checks detect them
    #[arg(long)]
    negative_controls: bool,
}

fn main() -> Result<ExitCode> {
    let args = Args::parse();
    let server = args.server.unwrap_or(std::env::current_exe()?.with_file_name("tidegate"));
    let redis = Sentinels::start();
    let postgres = SqlServer::start(SqlKind::Postgres);
    let proxy = Proxy::to(postgres.port);
    let ports = [postgres.port, proxy.port()].map(|port| format!(":{port}/"));
    let database = postgres.new_database().replace(&ports[0], &ports[1]);
    let mut nodes = Nodes::start(&server, &redis.url(), &database)?;
    nodes.assign_plans()?;

    let start = (read_unix_ms() / PERIOD_MS + 1) * PERIOD_MS;
    let span = Span { start, end: start + args.seconds * 1_000 };
    sleep(Duration::from_millis(start.saturating_sub(read_unix_ms())));
    let mut history = History { span, ..History::default() };
    let runtime =
        tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build()?;
    let load = runtime.spawn(load::run(nodes.balancer.clone(), span));
    let memory = runtime.spawn(checks::memory::collect_samples(nodes.balancer.clone(), span));

    let mut faults =
        Faults::new(&mut nodes, redis, (postgres, proxy), &mut history, args.negative_controls);
    faults.run()?;
    faults.history.requests = runtime.block_on(load)?;
    faults.history.memory = runtime.block_on(memory)?;
    faults.history.audit_log = checks::audit::export_audit_log(faults.nodes)?;

    faults.history.ledger_usage = faults.nodes.read_ledger_usage()?;
    let results = checks::run_all(faults.history);
    report::print(faults.history, &results);
    if results.iter().all(|result| result.violations.is_empty()) {
        return Ok(ExitCode::SUCCESS);
    }
    println!("\nThe nodes' logs and data are in {}", nodes.persist_directory().display());
    Ok(ExitCode::FAILURE)
}
