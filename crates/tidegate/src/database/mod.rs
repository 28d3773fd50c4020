//! The audit log, customers' plans and [live changes](crate::admin), in SQLite, PostgreSQL or MySQL.
//!
//! The rules file's `database` key configures it. In code:
//!
//! ```
//! use tidegate::database::{AuditOptions, AuditQuery, Database};
//! use tidegate::policy::{Audit, By, Policy, Rule};
//! use tidegate::{Check, Gate, Subject};
//!
//! # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
//! # let directory = tempfile::tempdir()?;
//! # let url = format!("sqlite://{}/tidegate.db", directory.path().display());
//! let database = Database::connect(url.parse()?, AuditOptions::default()).await?;
//! let rule = Rule::new("api", By::new(["user"])?, "20/1h".parse()?)?
//!     .plan("business", "40/1h".parse()?)?
//!     .audit(Audit::All);
//! let policy = Policy::builder().rule(rule)?.build();
//! let gate = Gate::builder().policy(policy).database(database.clone()).build();
//!
//! gate.set_subject("user", "alice", Subject::on_plan("business")).await?;
//! assert_eq!(gate.check(&Check::new().with("user", "alice")).await?.remaining(), 39);
//! assert_eq!(database.audit(&AuditQuery::of("alice")).await?.entries.len(), 1);
//! gate.shutdown().await;
//! # Ok(()) }
//! ```

pub(crate) mod audit;
pub(crate) mod bans;
mod cache;
pub(crate) mod changes;
mod named_values;
mod options;
pub(crate) mod secrets;
pub(crate) mod subjects;

use std::sync::Arc;
use std::time::Duration;

use audit::AuditLog;
pub use audit::{AuditEntry, AuditPage, AuditQuery, AuditStats, Cursor, RecentRefusals};
pub use cache::DatabaseCache;
pub use options::AuditOptions;
use subjects::Subjects;
use tokio::runtime::Handle;
use tokio::sync::Semaphore;
use tokio::task::JoinSet;

pub use crate::gate::DatabaseStatus;
use crate::gate::{BackgroundTask, Gate, GateBuilder};
use crate::runtime::BoxFuture;
use crate::sql::pool::{self, Pool};
use crate::sql::schema::Schema;
pub use crate::sql::{DatabaseError, DatabaseErrorKind, DatabaseUrl};
use crate::sql::{QUERY_TIMEOUT, Result, open_pool};

/// The digests have their own version, so that a release that lacks them still starts on the database.
const SCHEMAS: &[Schema] = &[
    Schema {
        versions: "tidegate_versions",
        migrations: &[[
            include_str!("migrations/1-sqlite.sql"),
            include_str!("migrations/1-postgres.sql"),
            include_str!("migrations/1-mysql.sql"),
        ]],
    },
    Schema {
        versions: "tidegate_digest_versions",
        migrations: &[[
            include_str!("secrets/1-sqlite.sql"),
            include_str!("secrets/1-postgres.sql"),
            include_str!("secrets/1-mysql.sql"),
        ]],
    },
];
/// The pause between the transactions of a long job. SQLite's writers poll for its lock, and would
/// otherwise never find it free.
pub(crate) const BATCH_INTERVAL: Duration = Duration::from_millis(20);
const SHUTDOWN_TIMEOUT: Duration = Duration::from_secs(3);

/// A database and its background tasks. Clones share both.
#[derive(Clone)]
pub struct Database(pub(crate) Arc<Inner>);

pub(crate) struct Inner {
    pool: Arc<Pool>,
    /// Limits concurrent callers, so that each background task can always get a connection.
    caller_permits: Semaphore,
    pub audit: Arc<AuditLog>,
    pub subjects: Arc<Subjects>,
    pub replica: changes::EditReplica,
    pub secrets: secrets::SecretQueue,
    pub runtime: Handle,
    /// Aborts the tasks on drop.
    _tasks: JoinSet<()>,
}

impl Database {
    /// Connects to `url` on the current Tokio runtime, and migrates the tables. An unreachable
    /// server or a full disk is not an error: the database is used once it becomes available.
    ///
    /// # Errors
    ///
    /// Fails if an SQLite file cannot be opened for another reason, or if the tables are from a
    /// newer release.
    ///
    /// # Panics
    ///
    /// Panics if it is called outside a Tokio runtime.
    pub async fn connect(url: DatabaseUrl, options: AuditOptions) -> Result<Self, DatabaseError> {
        let pool = open_pool(url, SCHEMAS).await?;
        let mut tasks = JoinSet::new();
        let subjects = Subjects::start(pool.clone(), &mut tasks).await?;
        let audit = AuditLog::start(pool.clone(), options, &mut tasks);
        let caller_permits = Semaphore::new(pool::CALLER_CONNECTIONS);
        let replica = changes::EditReplica::default();
        let runtime = Handle::current();
        let database = Self(Arc::new(Inner {
            pool,
            caller_permits,
            audit,
            subjects,
            replica,
            secrets: secrets::SecretQueue::default(),
            runtime,
            _tasks: tasks,
        }));
        // This applies the live changes before a gate's first decision.
        if database.0.subjects.error().is_none() {
            database.poll_edits().await;
        }
        Ok(database)
    }

    pub(crate) async fn check_file(url: DatabaseUrl) -> Result<()> {
        open_pool(url, SCHEMAS).await?.close().await;
        Ok(())
    }

    /// Returns a page of the audit log, which includes every decision that this process has
    /// returned.
    ///
    /// # Errors
    ///
    /// Fails if the database is unavailable.
    pub async fn audit(&self, query: &AuditQuery) -> Result<AuditPage, DatabaseError> {
        // A later page continues from the first, which has already flushed.
        if query.after.is_none() {
            self.0.audit.flush().await?;
        }
        self.run_for_caller(audit::read_page(&self.0.pool, query)).await
    }

    /// Returns the totals of the rows that `audit: all` rules logged for `client`, if there are
    /// any.
    ///
    /// # Errors
    ///
    /// Fails if the database is unavailable.
    pub async fn stats(&self, client: &str) -> Result<Option<AuditStats>, DatabaseError> {
        self.0.audit.flush().await?;
        self.run_for_caller(audit::read_stats(&self.0.pool, client)).await
    }

    /// Deletes the audit rows that exceed their retention or `max_refusals`. A background task does
    /// this every minute.
    ///
    /// # Errors
    ///
    /// Fails if the database is unavailable.
    pub async fn prune(&self) -> Result<(), DatabaseError> {
        self.0.audit.flush().await?;
        self.0.audit.prune().await
    }

    /// Returns the health of the database and the spool.
    pub fn status(&self) -> DatabaseStatus {
        let status = self.0.audit.status();
        let error = status.error.or_else(|| self.0.subjects.error());
        DatabaseStatus { error: error.or_else(|| self.0.replica.error_state.message()), ..status }
    }

    /// Flushes the audit log, and closes the connections. Rows that cannot be written stay in the
    /// spool for the next start. [`Gate::shutdown`] calls this.
    pub async fn close(&self) {
        self.0.audit.close(SHUTDOWN_TIMEOUT).await;
        self.0.subjects.stop();
        let _ = tokio::time::timeout(SHUTDOWN_TIMEOUT, self.0.pool.close()).await;
    }

    /// Runs `work` with a timeout, once a connection for callers is free.
    pub(crate) async fn run_for_caller<T>(
        &self,
        work: impl Future<Output = Result<T>>,
    ) -> Result<T> {
        let with_permit = async {
            let _permit = self.0.caller_permits.acquire().await;
            work.await
        };
        self.0.pool.with_timeout(QUERY_TIMEOUT, with_permit).await
    }
}

impl BackgroundTask for Database {
    fn is_ready(&self) -> bool {
        self.has_loaded()
    }

    fn close(&self) -> BoxFuture<'_, ()> {
        Box::pin(Self::close(self))
    }
}

impl GateBuilder {
    /// Makes `database` the gate's audit log and its first source of subjects.
    pub(crate) fn attach_database(&mut self, database: Database) {
        let database = Arc::new(database);
        self.database_subjects = Some(database.0.subjects.clone());
        self.extensions.audit_sink = Some(database.clone());
        self.extensions.set_task(database);
    }
}

impl Gate {
    /// Returns the database, if there is one.
    pub fn database(&self) -> Option<&Database> {
        self.extensions().get_task()
    }

    pub(crate) fn require_database(&self) -> Result<&Database> {
        self.database().ok_or_else(|| {
            DatabaseError::permanent(
                "subjects and live changes require a database; set `database` in the rules file",
            )
        })
    }
}

impl std::fmt::Debug for Database {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("Database").field(&self.0.pool.url).finish()
    }
}
