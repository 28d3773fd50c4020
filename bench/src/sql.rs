//! `Gate::check` on the SQL stores, compared with pgbench running one upsert per transaction on the
//! same server. Every commit is flushed. The servers and pgbench may use both cores, and the client
//! tasks use one.

use std::io::Write;
use std::process::Command;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use anyhow::{Context, Result, ensure};
use tidegate::{Check, Gate};
use tidegate_bench::{BenchmarkCase, format_key, measure_medians, print_table_header};
use tidegate_testkit::{SqlKind, SqlServer, postgres_program};
use tokio::runtime::{Builder, Runtime};

use crate::redis::build_concurrent_case;

const KEY_COUNT: usize = 10_000;
const HIGH_LIMIT: u64 = 1_000_000_000;
const LOW_LIMIT: u64 = 5_000;
const UPSERT: &str = "INSERT INTO counters VALUES ('user:' || :key, 1) ON CONFLICT (key) \
                      DO UPDATE SET used = counters.used + 1 RETURNING used;";

/// Runs `script` in pgbench, and returns the transactions per second and their total.
pub fn run_pgbench(
    url: &str,
    script: &str,
    connection_count: u64,
    seconds: u64,
) -> Result<(f64, u64)> {
    let mut file = tempfile::NamedTempFile::new()?;
    file.write_all(script.as_bytes())?;
    let options = format!("-n -M prepared -c {connection_count} -T {seconds} -f");
    let mut command = Command::new(postgres_program("pgbench"));
    let report = command.args(options.split(' ')).arg(file.path()).arg(url).output()?.stdout;
    let report = String::from_utf8(report)?;
    let find_value = |label| {
        let word = report.split_once(label).and_then(|(_, rest)| rest.split_whitespace().next());
        word.with_context(|| format!("pgbench's report has no `{label}`"))
    };
    Ok((find_value("tps = ")?.parse()?, find_value("actually processed: ")?.parse()?))
}

/// One rule on one database, and the number of checks that it has admitted.
struct Fixture {
    yaml: String,
    admitted_count: Arc<AtomicU64>,
}

impl Fixture {
    fn new(url: &str, rule: &str) -> Self {
        let store = format!("store: {{ url: '{url}', timeout: 10s }}");
        Self {
            yaml: format!("{store}\nrules: [{{ name: api, by: key, {rule} }}]"),
            admitted_count: Arc::default(),
        }
    }

    /// Runs `work` on a new gate, and shuts the gate down so that it does not affect other cases.
    fn with_gate<T>(&self, work: impl FnOnce(&Runtime, Gate) -> Result<T>) -> Result<T> {
        let runtime = Builder::new_current_thread().enable_all().build()?;
        let gate = runtime.block_on(Gate::from_yaml(&self.yaml))?;
        let result = work(&runtime, gate.clone());
        runtime.block_on(gate.shutdown());
        result
    }

    fn measure_rate(&self, task_count: u64, key_count: usize) -> Result<f64> {
        let admitted_count = self.admitted_count.clone();
        self.with_gate(|runtime, gate| {
            build_concurrent_case(runtime, task_count, key_count, async move |key: &str| {
                let decision = gate.check(&Check::new().with("key", key)).await?;
                ensure!(!decision.is_degraded(), "{:?}", gate.store().map(|store| store.status()));
                admitted_count.fetch_add(decision.is_allowed().into(), Relaxed);
                Ok(())
            })()
        })
    }

    /// Returns the sum of the counters, and fails unless it equals the number of admissions.
    fn verify_counters(&self, limit: u64) -> Result<u64> {
        let peeks = Vec::from_iter(
            (0..KEY_COUNT).map(|index| Check::new().with("key", format_key(index)).cost(0)),
        );
        let decisions =
            self.with_gate(|runtime, gate| Ok(runtime.block_on(gate.check_each(&peeks))?))?;
        let counter_sum: u64 = decisions.iter().map(|decision| limit - decision.remaining()).sum();
        let admitted_count = self.admitted_count.load(Relaxed);
        ensure!(
            counter_sum == admitted_count,
            "{admitted_count} checks were admitted, but the counters sum to {counter_sum}"
        );
        Ok(counter_sum)
    }
}

pub fn run() -> Result<()> {
    let [postgres, mariadb] = [SqlKind::Postgres, SqlKind::Mysql].map(SqlServer::start);
    let directory = tempfile::tempdir()?;
    let pgbench_url = postgres.new_database();
    postgres.run(
        &pgbench_url,
        "CREATE TABLE counters (key TEXT PRIMARY KEY, used BIGINT) WITH (fillfactor = 70)",
    );
    let sqlite = format!("sqlite://{}/counters.db", directory.path().display());
    let urls = [postgres.new_database(), mariadb.new_database(), sqlite];
    let build_fixtures = |rule: &str| urls.each_ref().map(|url| Fixture::new(url, rule));
    let windows = build_fixtures(&format!("algorithm: fixed-window, limit: {HIGH_LIMIT}/52w"));
    let buckets = build_fixtures(&format!("limit: 10/1s burst {HIGH_LIMIT}"));

    let columns =
        ["Algorithm", "Tasks, keys", "PostgreSQL", "pgbench", "Ratio", "MariaDB", "SQLite"];
    print_table_header("Gate::check on SQL, decisions per second", &columns);
    let upsert_count = AtomicU64::new(0);
    for (name, fixtures, task_count, key_count) in [
        ("Fixed window", &windows, 256, KEY_COUNT),
        ("Token bucket", &buckets, 256, KEY_COUNT),
        ("Fixed window", &windows, 256, 1),
        ("Fixed window", &windows, 1, KEY_COUNT),
    ] {
        let tidegate_cases = fixtures.iter().map(|fixture| {
            Box::new(move || fixture.measure_rate(task_count, key_count)) as BenchmarkCase<'_>
        });
        let pgbench_case = Box::new(|| {
            let script = format!("\\set key random(1, {key_count})\n{UPSERT}");
            let (rate, transaction_count) =
                run_pgbench(&pgbench_url, &script, task_count.min(64), 1)?;
            upsert_count.fetch_add(transaction_count, Relaxed);
            Ok(rate)
        });
        let rates = measure_medians(
            3,
            tidegate_cases.chain([pgbench_case as BenchmarkCase<'_>]).collect(),
        )?;
        let [postgres_rate, mariadb, sqlite, pgbench_rate] = [0, 1, 2, 3].map(|index| rates[index]);
        println!(
            "| {name} | {task_count}, {key_count} | {postgres_rate:.0} | {pgbench_rate:.0} | {:.2}× | {mariadb:.0} | {sqlite:.0} |",
            postgres_rate / pgbench_rate
        );
    }
    let counter_sum: u64 = postgres.run(&pgbench_url, "SELECT sum(used) FROM counters").parse()?;
    ensure!(counter_sum == upsert_count.load(Relaxed), "pgbench's counters sum to {counter_sum}");
    windows.iter().try_for_each(|fixture| fixture.verify_counters(HIGH_LIMIT).map(drop))?;

    for fixture in build_fixtures(&format!("algorithm: fixed-window, limit: {LOW_LIMIT}/51w")) {
        fixture.measure_rate(256, 1)?;
        ensure!(
            fixture.verify_counters(LOW_LIMIT)? == LOW_LIMIT,
            "a limit of {LOW_LIMIT} was not reached"
        );
    }
    println!(
        "\nThe counters equal the admissions, and a limit of {LOW_LIMIT} admitted exactly {LOW_LIMIT} checks."
    );
    Ok(())
}
