//! Tests that are specific to the SQL stores, on the databases' own clocks.

mod failure;
mod multi_node;
mod rows;

use sqlx::{AssertSqlSafe, Connection, Row};
use tempfile::TempDir;
use tidegate_testkit::{SqlKind, SqlServer};

use crate::holds::faults::holds_and_bans_are_shared_between_nodes;
use crate::node::{concurrent_decisions_are_batched, racing_nodes_admit_exactly_the_limit};

/// A directory or a server in which tests create empty databases.
enum DatabaseHost {
    Directory(TempDir),
    Server(SqlServer),
}

impl DatabaseHost {
    fn new_database(&self) -> String {
        match self {
            Self::Directory(directory) => {
                let directory = tempfile::tempdir_in(directory).unwrap().keep();
                format!("sqlite://{}/new/counters.db", directory.display())
            }
            Self::Server(server) => server.new_database(),
        }
    }

    /// Runs `sql`, and returns the number that it selects, if any.
    async fn run(&self, url: &str, sql: &str) -> Option<i64> {
        match self {
            Self::Directory(_) => {
                let mut connection = sqlx::SqliteConnection::connect(url).await.unwrap();
                let rows = sqlx::raw_sql(AssertSqlSafe(sql)).fetch_all(&mut connection).await;
                rows.unwrap().first().map(|row| row.get(0))
            }
            Self::Server(server) => server.run(url, sql).parse().ok(),
        }
    }

    /// Counts the counter rows, excluding the node count and the canary.
    async fn count_counters(&self, url: &str) -> i64 {
        self.run(url, "SELECT COUNT(*) FROM tidegate_counters").await.unwrap() - 2
    }
}

/// A server takes a second or two to start, so the scenarios share one.
async fn run_scenarios(host: DatabaseHost) {
    racing_nodes_admit_exactly_the_limit(&host.new_database()).await;
    concurrent_decisions_are_batched(&host.new_database()).await;
    holds_and_bans_are_shared_between_nodes(&host.new_database()).await;
    multi_node::time_comes_from_the_database(&host.new_database()).await;
    multi_node::prefixes_share_nothing(&host.new_database()).await;
    multi_node::one_database_serves_as_store_and_audit_log(&host.new_database()).await;
    multi_node::an_exhausted_log_is_refused_exactly_from_the_cache(&host.new_database()).await;
    multi_node::overlapping_calls_on_new_rows_never_deadlock(&host.new_database()).await;
    rows::refusals_and_peeks_write_nothing(&host).await;
    rows::format_1_is_read_and_a_newer_row_fails_only_its_own_key(&host).await;

    // These scenarios mostly wait, so they run concurrently.
    let url = host.new_database();
    tokio::join!(
        rows::only_expired_rows_are_deleted(&host),
        multi_node::nodes_are_counted_until_they_leave(&url)
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn all_on_sqlite() {
    run_scenarios(DatabaseHost::Directory(tempfile::tempdir().unwrap())).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn all_on_postgres() {
    run_scenarios(DatabaseHost::Server(SqlServer::start(SqlKind::Postgres))).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn all_on_mariadb() {
    run_scenarios(DatabaseHost::Server(SqlServer::start(SqlKind::Mysql))).await;
}

#[test]
fn an_unknown_url_option_is_rejected_without_echoing_its_value() {
    let parse = |url: &str| url.parse::<tidegate::database::DatabaseUrl>();
    for url in [
        "mysql://db.example/limits?ssl_mode=verify_identity",
        "postgres://db.example/limits?sslmode=require&ssl=true",
        "postgres://db.example/limits?pasword=hunter2",
        "postgres://ann:5432?hunter2@db.example/limits",
    ] {
        let error = parse(url).unwrap_err().to_string();
        assert!(error.contains("unknown option") && !error.contains("hunter2"), "{error}");
    }
    let error = parse("postgres://db.example/limits?sslmod=require").unwrap_err().to_string();
    assert!(error.contains("`sslmod`"), "{error}");
    parse("mysql://db.example/limits?ssl-mode=verify_identity&socket=/run/mysql").unwrap();
    parse("postgres://db.example/limits?sslmode=verify-full&application_name=gate").unwrap();
}
