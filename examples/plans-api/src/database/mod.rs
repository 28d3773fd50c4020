//! The application's own tables. The same queries run on SQLite and MySQL.

mod accounts;
mod migrations;
mod plans;
mod signing_key;

use std::fs::File;
use std::io::ErrorKind;
use std::time::Duration;

use anyhow::{Context, bail};
use sqlx::AnyPool;
use sqlx::any::AnyPoolOptions;
use sqlx::sqlite::SqliteConnectOptions;

pub use plans::Plan;

/// How long a request waits for a connection before it fails with 503.
const ACQUIRE_TIMEOUT: Duration = Duration::from_secs(3);

#[derive(Clone)]
pub struct Database {
    pool: AnyPool,
}

impl Database {
    /// Connects to `url` and runs the migrations.
    pub async fn open(url: &str) -> anyhow::Result<Self> {
        sqlx::any::install_default_drivers();
        match url.split_once("://") {
            Some(("sqlite", _)) => {
                create_private_file(url)?;
                migrations::run_on_sqlite(url).await?;
            }
            Some(("mysql", _)) => migrations::run_on_mysql(url).await?,
            _ => bail!("the URL must begin with sqlite:// or mysql://"),
        }
        Ok(Self {
            pool: AnyPoolOptions::new().acquire_timeout(ACQUIRE_TIMEOUT).connect(url).await?,
        })
    }
}

/// Creates the SQLite file with owner-only permissions. By default, every local user could read the
/// password hashes and the signing key.
fn create_private_file(url: &str) -> anyhow::Result<()> {
    let sqlite: SqliteConnectOptions = url.parse()?;
    let path = sqlite.get_filename();
    let mut options = File::options();
    #[cfg(unix)]
    std::os::unix::fs::OpenOptionsExt::mode(&mut options, 0o600);
    match options.write(true).create_new(true).open(path) {
        Err(error) if error.kind() != ErrorKind::AlreadyExists => {
            Err(error).with_context(|| format!("cannot create {}", path.display()))
        }
        _ => Ok(()),
    }
}
