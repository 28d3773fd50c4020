//! Runs measurements on each kind of SQL database.

use std::time::Instant;

use anyhow::Result;
use tidegate_bench::BenchmarkCase;
use tidegate_testkit::{SqlKind, SqlServer};
use tokio::runtime::Runtime;

/// Runs `measure` on an empty database of each kind, passing a runtime, the database's name and its
/// settings for a rules file.
pub fn for_each_database(
    mut measure: impl FnMut(&Runtime, &str, &str) -> Result<()>,
) -> Result<()> {
    let runtime = Runtime::new()?;
    let directory = tempfile::tempdir()?;
    let spool = format!("audit: {{ spool: '{}' }}", directory.path().display());
    measure(
        &runtime,
        "SQLite",
        &format!("{spool}\ndatabase: sqlite://{}/db", directory.path().display()),
    )?;
    for (name, kind) in [("PostgreSQL", SqlKind::Postgres), ("MariaDB", SqlKind::Mysql)] {
        let server = SqlServer::start(kind);
        measure(&runtime, name, &format!("{spool}\ndatabase: {}", server.new_database()))?;
    }
    Ok(())
}

/// Builds a case that measures the milliseconds of one call of `work`.
pub fn build_latency_case<'a>(
    runtime: &'a Runtime,
    work: impl AsyncFn() -> Result<()> + 'a,
) -> BenchmarkCase<'a> {
    Box::new(move || {
        let start = Instant::now();
        runtime.block_on(work()).map(|()| start.elapsed().as_secs_f64() * 1e3)
    })
}
