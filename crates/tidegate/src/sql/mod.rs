//! What the database and the SQL store share: URLs, connections, dialects and migrations.

// With one database's feature enabled, a pattern for its dialect is irrefutable.
#![allow(irrefutable_let_patterns)]

pub mod connection;
pub mod disk_space;
mod error;
pub mod error_state;
pub mod permissions;
pub mod pool;
#[cfg(feature = "postgres")]
pub mod postgres;
pub mod schema;
mod url;

use std::sync::Arc;
use std::time::Duration;

pub use disk_space::is_disk_full;
pub use error::{DatabaseError, DatabaseErrorKind};
use pool::Pool;
pub use url::DatabaseUrl;

#[cfg(not(any(feature = "sqlite", feature = "postgres", feature = "mysql")))]
compile_error!("enable `sqlite`, `postgres` or `mysql` instead of `database`");

pub type Result<T, E = DatabaseError> = std::result::Result<T, E>;

/// How long a caller or a background task waits for a query.
pub const QUERY_TIMEOUT: Duration = Duration::from_secs(20);

/// Creates a pool. An SQLite file is opened immediately, unless its disk is full. A server is
/// connected to on first use.
pub async fn open_pool(url: DatabaseUrl, schemas: &'static [schema::Schema]) -> Result<Arc<Pool>> {
    let pool = Arc::new(Pool::new(url, schemas));
    if let Some(file) = pool.url.file()
        && let Err(error) = open_file(&pool).await
    {
        // SQLite reports a full disk under several error codes, so the disk itself is tested.
        let probed = disk_space::probe_directory(file.parent().unwrap_or(file)).await;
        if !(error.is_transient() && probed.as_ref().is_err_and(is_disk_full)) {
            return Err(pool.url.annotate_error(error));
        }
        tracing::error!("cannot open {} until there is space: its disk is full", pool.url);
    }
    Ok(pool)
}

/// Creates the file if necessary, and migrates its tables.
async fn open_file(pool: &Pool) -> Result<()> {
    // SQLite does not wait for another process that is switching the same new file to WAL mode.
    for _ in 0..10 {
        if pool.connection().await.is_ok() {
            return Ok(());
        }
        tokio::time::sleep(Duration::from_millis(50)).await;
    }
    pool.connection().await.map(drop)
}
