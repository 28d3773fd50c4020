//! A connection pool for any of the three databases.

use std::io::ErrorKind;
use std::path::Path;
use std::time::Duration;

use sqlx::pool::PoolOptions;
use sqlx::{ConnectOptions, Connection as _};
use tokio::sync::OnceCell;

use super::connection::{Connection, Driver};
use super::url::{DatabaseUrl, Target};
use super::{DatabaseError, Result, is_disk_full, permissions, schema};

/// One connection for each background task, and [`CALLER_CONNECTIONS`].
const MAX_CONNECTIONS: u32 = 5 + CALLER_CONNECTIONS as u32;
pub const CALLER_CONNECTIONS: usize = 4;
const CONNECT_TIMEOUT: Duration = Duration::from_secs(3);
/// A connection that was idle this long is tested before use, as the server may have restarted.
const PING_AFTER_IDLE: Duration = Duration::from_millis(100);

pub struct Pool {
    pub url: DatabaseUrl,
    pools: Pools,
    schemas: &'static [schema::Schema],
    migrated: OnceCell<()>,
}

enum Pools {
    #[cfg(feature = "sqlite")]
    Sqlite(sqlx::SqlitePool),
    #[cfg(feature = "postgres")]
    Postgres(sqlx::PgPool),
    #[cfg(feature = "mysql")]
    Mysql(sqlx::MySqlPool),
}

fn create_pool_options<D: sqlx::Database>() -> PoolOptions<D> {
    PoolOptions::<D>::new()
        .max_connections(MAX_CONNECTIONS)
        .acquire_timeout(CONNECT_TIMEOUT)
        .acquire_slow_threshold(2 * CONNECT_TIMEOUT)
        .idle_timeout(Duration::from_secs(20))
        .test_before_acquire(false)
        .before_acquire(|connection, metadata| {
            Box::pin(async move {
                Ok(metadata.idle_for < PING_AFTER_IDLE || connection.ping().await.is_ok())
            })
        })
}

/// Creates `file` with an owner-only mode, unless it exists.
fn create_database_file(file: &Path) -> Result<()> {
    let created = file.parent().map_or(Ok(()), permissions::create_directory);
    match created.and_then(|()| permissions::create_file(file)) {
        Err(error) if is_disk_full(&error) => {
            Err(DatabaseError::transient(&error).with_source(error))
        }
        Err(error) if error.kind() != ErrorKind::AlreadyExists => {
            Err(DatabaseError::permanent(&error).with_source(error))
        }
        _ => Ok(()),
    }
}

impl Pool {
    /// Creates a pool without connecting.
    pub fn new(url: DatabaseUrl, schemas: &'static [schema::Schema]) -> Self {
        let pools = match url.target.clone() {
            #[cfg(feature = "sqlite")]
            Target::Sqlite(file) => Pools::Sqlite(
                create_pool_options().connect_lazy_with(
                    sqlx::sqlite::SqliteConnectOptions::new()
                        .filename(file)
                        .synchronous(sqlx::sqlite::SqliteSynchronous::Full)
                        .busy_timeout(Duration::from_secs(10))
                        .pragma("cache_size", "-16000")
                        .pragma("journal_size_limit", "67108864")
                        .disable_statement_logging(),
                ),
            ),
            #[cfg(feature = "postgres")]
            Target::Postgres(options) => Pools::Postgres(
                create_pool_options().connect_lazy_with(options.disable_statement_logging()),
            ),
            #[cfg(feature = "mysql")]
            Target::Mysql(options) => {
                // READ COMMITTED takes no gap locks, and the timeout releases the locks of a
                // partitioned node.
                const SESSION_SETUP: &str = "SET SESSION TRANSACTION ISOLATION LEVEL READ COMMITTED; \
                                      SET SESSION wait_timeout = 30";
                let pool_options =
                    create_pool_options::<sqlx::MySql>().after_connect(|connection, _| {
                        Box::pin(async move {
                            sqlx::raw_sql(SESSION_SETUP).execute(connection).await.map(drop)
                        })
                    });
                Pools::Mysql(pool_options.connect_lazy_with(options.disable_statement_logging()))
            }
        };
        Self { url, pools, schemas, migrated: OnceCell::new() }
    }

    async fn acquire(&self) -> Result<Connection> {
        Ok(Connection::new(match &self.pools {
            #[cfg(feature = "sqlite")]
            Pools::Sqlite(pool) => Driver::Sqlite(pool.acquire().await?),
            #[cfg(feature = "postgres")]
            Pools::Postgres(pool) => Driver::Postgres(pool.acquire().await?),
            #[cfg(feature = "mysql")]
            Pools::Mysql(pool) => Driver::Mysql(pool.acquire().await?),
        }))
    }

    /// Returns a connection. The first successful call migrates the tables.
    pub async fn connection(&self) -> Result<Connection> {
        let migrate = async || {
            self.url.file().map_or(Ok(()), create_database_file)?;
            for &schema in self.schemas {
                schema::migrate(self.acquire().await?, schema).await?;
            }
            Result::<()>::Ok(())
        };
        self.migrated.get_or_try_init(migrate).await?;
        self.acquire().await
    }

    /// Awaits `work` for at most `timeout`, and names the database in any error.
    pub async fn with_timeout<T>(
        &self,
        timeout: Duration,
        work: impl Future<Output = Result<T>>,
    ) -> Result<T> {
        let result = tokio::time::timeout(timeout, work).await.unwrap_or_else(|_| {
            Err(DatabaseError::transient(format_args!("timed out after {timeout:?}")))
        });
        result.map_err(|error| self.url.annotate_error(error))
    }

    pub async fn close(&self) {
        match &self.pools {
            #[cfg(feature = "sqlite")]
            Pools::Sqlite(pool) => pool.close().await,
            #[cfg(feature = "postgres")]
            Pools::Postgres(pool) => pool.close().await,
            #[cfg(feature = "mysql")]
            Pools::Mysql(pool) => pool.close().await,
        }
    }
}
