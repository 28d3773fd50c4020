//! Migrates the tables, one node at a time.
//!
//! sqlx's migrator takes no lock on SQLite, requests one in a way that MariaDB ignores, and on
//! MySQL needs manual repair after a crash.

use super::connection::{Connection, Dialect};
use super::{DatabaseError, Result};

/// A set of tables. Each has its own version, so that a database holds only those that are used.
#[derive(Clone, Copy)]
pub struct Schema {
    /// The table that lists the migrations which have run.
    pub versions: &'static str,
    /// For each version, the scripts for SQLite, PostgreSQL and MySQL. MySQL commits after each DDL
    /// statement, so its scripts must be idempotent.
    pub migrations: &'static [[&'static str; 3]],
}

pub async fn migrate(mut connection: Connection, schema: Schema) -> Result<()> {
    let Schema { versions, migrations } = schema;
    let dialect = connection.dialect();
    // This is tested first, so that an account without DDL privileges can use migrated tables.
    if read_version(&mut connection, versions)
        .await
        .is_ok_and(|current_version| current_version == migrations.len())
    {
        return Ok(());
    }
    if dialect == Dialect::Sqlite {
        connection.run_script("PRAGMA journal_mode = WAL").await?;
    }
    connection.begin(true).await?;
    match dialect {
        Dialect::Sqlite => {}
        // The number is "tidegate" in ASCII.
        Dialect::Postgres => {
            connection.run_script("SELECT pg_advisory_xact_lock(8388346167727318117)").await?;
        }
        Dialect::Mysql => {
            connection.run_script("SELECT GET_LOCK('tidegate_versions', 86400)").await?
        }
    }
    let create = format!("CREATE TABLE IF NOT EXISTS {versions} (version BIGINT PRIMARY KEY)");
    connection.run(&create, &[]).await?;
    let current_version = read_version(&mut connection, versions).await?;
    let Some(pending) = migrations.get(current_version..) else {
        return Err(DatabaseError::permanent(format_args!(
            "a newer Tidegate has migrated the tables to version {current_version}; upgrade this node"
        )));
    };
    for (scripts, version) in pending.iter().zip(current_version as i64 + 1..) {
        connection.run_script(scripts[dialect as usize]).await?;
        connection.run(&format!("INSERT INTO {versions} VALUES (?)"), &[version.into()]).await?;
    }
    if dialect == Dialect::Mysql {
        connection.run_script("COMMIT; SELECT RELEASE_LOCK('tidegate_versions')").await?;
    }
    connection.commit().await
}

async fn read_version(connection: &mut Connection, versions: &str) -> Result<usize> {
    Ok(connection.run(&format!("SELECT version FROM {versions}"), &[]).await?.len())
}
