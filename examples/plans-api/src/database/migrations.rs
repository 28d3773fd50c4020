//! Schema migrations. To change the schema, add a file to each directory of `migrations` and an
//! entry to `migrator!`: sqlx rejects a file that was edited after it ran.

use anyhow::ensure;
use sqlx::migrate::{Migration, MigrationType, Migrator};
use sqlx::{Connection, MySqlConnection, SqlSafeStr, SqliteConnection};

/// `sqlx::migrate!` does the same, but compiles sqlx and SQLite a second time to do it.
macro_rules! migrator {
    ($dialect:literal) => {
        migrator!($dialect: 1 "plans", 2 "accounts", 3 "signing_key")
    };
    ($dialect:literal: $($version:literal $name:literal),+) => {
        Migrator::with_migrations(vec![$(build_migration(
            $version,
            $name,
            include_str!(concat!("../../migrations/", $dialect, "/", $version, "_", $name, ".sql")),
        )),+])
    };
}

fn build_migration(version: i64, name: &'static str, sql: &'static str) -> Migration {
    Migration::new(version, name.into(), MigrationType::Simple, sql.into_sql_str(), false)
}

pub async fn run_on_sqlite(url: &str) -> anyhow::Result<()> {
    let mut connection = SqliteConnection::connect(url).await?;
    migrator!("sqlite").run(&mut connection).await?;
    Ok(connection.close().await?)
}

/// A lock serializes the migrations of instances that start concurrently.
pub async fn run_on_mysql(url: &str) -> anyhow::Result<()> {
    let mut connection = MySqlConnection::connect(url).await?;
    // sqlx requests its lock with a timeout of -1, for which MariaDB returns NULL without locking.
    // This lock is released when the connection closes, even after a crash.
    let locked: Option<i64> = sqlx::query_scalar("SELECT GET_LOCK('plans-api migrations', 60)")
        .fetch_one(&mut connection)
        .await?;
    ensure!(
        locked == Some(1),
        "timed out after 60 s waiting for another instance's migration lock"
    );
    migrator!("mysql").set_locking(false).run(&mut connection).await?;
    Ok(connection.close().await?)
}
