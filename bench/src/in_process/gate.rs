//! Builds the gates under test, and times checks on a sequence of requests.

use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::Result;
use tidegate::Gate;
use tidegate::config::Reader;
use tidegate_bench::{BenchmarkCase, run_on_core};
use tokio::runtime::{Builder, Runtime};

const ROUND_DURATION: Duration = Duration::from_millis(250);
/// The number of requests between two reads of the clock.
const CHUNK_SIZE: usize = 1_000;

/// Builds a runtime whose worker thread runs a gate's background tasks while checks are timed.
pub fn build_runtime() -> Result<Runtime> {
    Ok(Builder::new_multi_thread().worker_threads(1).enable_all().build()?)
}

/// Builds a gate from the rules file `yaml`, with default settings and metrics enabled.
pub async fn build_gate(yaml: &str) -> Result<Gate> {
    let mut builder = Reader::default().yaml(yaml)?.builder().await?;
    builder.metrics();
    Ok(builder.build())
}

/// Formats the keys of a rules file that put an SQLite database and its spool in `directory`.
pub fn format_sqlite_settings(directory: &Path) -> String {
    let directory = directory.display();
    format!("database: 'sqlite://{directory}/tidegate.db'\naudit: {{ spool: '{directory}' }}")
}

/// Builds a case that cycles through `requests` on core 0, and measures nanoseconds per request.
/// Each round resumes where the previous round stopped.
pub fn build_timed_case<'a, R: Sync>(
    runtime: &'a Runtime,
    requests: &'a [R],
    check: impl AsyncFn(&R) -> Result<()> + Sync + 'a,
) -> BenchmarkCase<'a> {
    let mut chunks = requests.chunks(CHUNK_SIZE).cycle();
    Box::new(move || {
        run_on_core(0, || {
            runtime.block_on(async {
                let mut request_count = 0;
                let start = Instant::now();
                for chunk in chunks.by_ref() {
                    for request in chunk {
                        check(request).await?;
                    }
                    request_count += chunk.len();
                    if start.elapsed() >= ROUND_DURATION {
                        break;
                    }
                }
                Ok(start.elapsed().as_nanos() as f64 / request_count as f64)
            })
        })
    })
}
