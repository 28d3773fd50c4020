//! The cost of writing the audit log, and the latency of queries as it grows.

use std::time::Instant;

use anyhow::{Context, Result, ensure};
use serde_json::json;
use tidegate::database::AuditQuery;
use tidegate::{Check, Gate};
use tidegate_bench::{
    BenchmarkCase, HIGH_LIMIT, format_key, measure_medians, print_table_header, run_on_core,
};
use tidegate_testkit::{SqlKind, SqlServer};

use crate::databases::{build_latency_case, for_each_database};
use crate::load::{ALLOWED, Load, format_post, send_get};
use crate::servers::Server;

fn start_server(database: &str, limit: u32, audit: &str) -> Result<Server> {
    let rule = format!("{{ name: api, by: key, limit: {limit}/1h, audit: {audit} }}");
    Server::start_tidegate_with_rules(&format!("database: '{database}'\nrules: [{rule}]"))
}

/// Builds a case that measures decisions per second. The measurement ends when a query succeeds, so
/// that it includes draining the spool.
fn build_case<'a>(
    server: &Server,
    key_count: usize,
    expected_marker: &'static str,
) -> BenchmarkCase<'a> {
    let mut keys: Vec<_> = (0..key_count).map(format_key).collect();
    fastrand::Rng::with_seed(1).shuffle(&mut keys);
    let requests = keys.iter().map(|key| format_post("/check", &json!({ "key": key }))).collect();
    let load = Load::new(server.address, requests, expected_marker);
    Box::new(move || {
        run_on_core(1, || {
            let start = Instant::now();
            let rate = load.measure_rate()?;
            let load_duration = start.elapsed();
            let response = send_get(load.address, "/api/rate-limit/stats/unknown")?;
            ensure!(response.starts_with("HTTP/1.1 404"), "{response}");
            Ok(rate * load_duration.div_duration_f64(start.elapsed()))
        })
    })
}

/// Builds a case that measures pgbench's transactions per second. Each inserts one row into a table
/// whose columns and index resemble the audit log's.
fn build_pgbench_case(postgres: &SqlServer) -> BenchmarkCase<'_> {
    let url = postgres.new_database();
    postgres.run(
        &url,
        "CREATE TABLE audit (id BIGSERIAL PRIMARY KEY, client TEXT, rule TEXT, allowed BOOL, at TIMESTAMPTZ);
         CREATE INDEX ON audit (client, at)",
    );
    let script = "\\set key random(0, 9999)\nINSERT INTO audit (client, rule, allowed, at) \
                  VALUES ('user:' || :key, 'api', true, now());";
    Box::new(move || run_on_core(0, || Ok(crate::sql::run_pgbench(&url, script, 64, 3)?.0)))
}

/// The database and Tidegate's load generator share core 1. The database's client, which is
/// Tidegate or pgbench, has core 0.
pub fn measure_writes() -> Result<()> {
    let [postgres, mariadb] = [SqlKind::Postgres, SqlKind::Mysql]
        .map(|kind| run_on_core(1, || Ok(SqlServer::start(kind))));
    let (postgres, mariadb) = (postgres?, mariadb?);
    let servers = [
        start_server("", HIGH_LIMIT, "off")?,
        start_server("", HIGH_LIMIT, "all")?,
        start_server(&postgres.new_database(), HIGH_LIMIT, "all")?,
        start_server(&mariadb.new_database(), HIGH_LIMIT, "all")?,
    ];
    let mut cases: Vec<_> =
        servers.iter().map(|server| build_case(server, 10_000, ALLOWED)).collect();
    cases.push(build_pgbench_case(&postgres));
    let rates = measure_medians(3, cases)?;
    print_table_header(
        "audit: all, 64 connections, 10,000 keys",
        &["Log", "Decisions per second", "Relative to no log", "Relative to pgbench"],
    );
    for (name, rate) in ["None", "SQLite", "PostgreSQL", "MariaDB", "pgbench"].iter().zip(&rates) {
        println!("| {name} | {rate:.0} | {:.2}× | {:.2}× |", rate / rates[0], rate / rates[4]);
    }

    print_table_header(
        "Refusals per second, on SQLite",
        &["Keys", "audit: off", "audit: refusals", "Ratio"],
    );
    let servers = [start_server("", 0, "off")?, start_server("", 0, "refusals")?];
    for key_count in [1, 10_000, 300_000] {
        let cases =
            servers.iter().map(|server| build_case(server, key_count, r#""allowed":false"#));
        let rates = measure_medians(3, cases.collect())?;
        println!(
            "| {key_count} | {:.0} | {:.0} | {:.2}× |",
            rates[0],
            rates[1],
            rates[1] / rates[0]
        );
    }
    Ok(())
}

/// One client owns 90% of the rows, and 0.1% of the most recent 100,000 rows are its refusals.
pub fn measure_queries() -> Result<()> {
    let columns =
        ["Database", "Rows", "Stats", "First page", "Last page", "Refusals", "A small client"];
    print_table_header(
        "Milliseconds to query the log of a client that owns 90% of the rows",
        &columns,
    );
    for_each_database(|runtime, name, settings| {
        let rules =
            format!("rules: [{{ name: api, by: key, limit: {HIGH_LIMIT}/1s, audit: all }}]");
        let gate = runtime.block_on(Gate::from_yaml(&format!("{settings}\n{rules}")))?;
        let database = gate.database().context("the gate has no database")?;
        let mut row_count = 0;
        for target_row_count in [100_000, 10_000_000] {
            let mut last_batch_time = gate.now();
            while row_count < target_row_count {
                let check = |row: usize| match row % 1_000 {
                    0 if row < 100_000 => Check::new().with("key", "small"),
                    1 if target_row_count - row < 100_000 => {
                        Check::new().with("key", "big").cost(u64::MAX)
                    }
                    _ if row % 10 == 5 => Check::new().with("key", format_key(row / 10 % 10_000)),
                    _ => Check::new().with("key", "big"),
                };
                last_batch_time = gate.now();
                let decisions = runtime.block_on(
                    gate.check_each(&Vec::from_iter((row_count..row_count + 10_000).map(check))),
                )?;
                ensure!(decisions[0].is_allowed(), "{:?}", database.status());
                row_count += 10_000;
            }
            let mut last = AuditQuery::of("big");
            last.from = Some(last_batch_time);
            let mut refused = AuditQuery::of("big");
            refused.is_allowed = Some(false);
            let build_page_case = |query: AuditQuery, min_entry_count| {
                build_latency_case(runtime, async move || {
                    ensure!(
                        database.audit(&query).await?.entries.len() >= min_entry_count,
                        "expected at least {min_entry_count} entries for {query:?}"
                    );
                    Ok(())
                })
            };
            let stats = build_latency_case(runtime, async || {
                ensure!(
                    database
                        .stats("big")
                        .await?
                        .is_some_and(|stats| stats.requests > target_row_count as u64 * 89 / 100)
                );
                Ok(())
            });
            let pages = [
                (AuditQuery::of("big"), 1_000),
                (last, 1_000),
                (refused, 100),
                (AuditQuery::of("small"), 100),
            ];
            let times =
                measure_medians(
                    21,
                    [stats]
                        .into_iter()
                        .chain(pages.map(|(query, min_entry_count)| {
                            build_page_case(query, min_entry_count)
                        }))
                        .collect(),
                )?;
            println!(
                "| {name} | {target_row_count} | {} |",
                times.iter().map(|time| format!("{time:.2}")).collect::<Vec<_>>().join(" | ")
            );
        }
        runtime.block_on(gate.shutdown());
        Ok(())
    })
}
