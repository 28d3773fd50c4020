//! The audit log and subjects: one suite, on SQLite, PostgreSQL and MariaDB.

mod audit;
mod changes;
mod lookup_load;
mod outage;
mod subjects;
mod usage_loss;

use std::path::PathBuf;
use std::time::Duration;

use tempfile::TempDir;
use tidegate::config::Reader;
use tidegate::database::{AuditEntry, AuditOptions, AuditQuery, Database};
use tidegate::{Gate, ManualClock, Millis};

use crate::fixture::{EPOCH, Fixture};

/// A connection attempt that started during an outage times out within this time.
const RECONNECT_TIME: Duration = Duration::from_secs(3);

/// Generates tests that run each `async fn(TestDatabase)` on an empty database of each kind.
macro_rules! on_every_database {
    ($($scenario:ident),+ $(,)?) => {
        mod sqlite {$(
            #[tokio::test]
            async fn $scenario() {
                super::$scenario(crate::database::TestDatabase::sqlite()).await;
            }
        )+}

        /// A server takes a second or two to start, so all scenarios share one.
        async fn all_on(kind: tidegate_testkit::SqlKind) {
            let server = tidegate_testkit::SqlServer::start(kind);
            $($scenario(crate::database::TestDatabase::from_url(server.new_database())).await;)+
        }

        #[tokio::test]
        async fn all_on_postgres() {
            all_on(tidegate_testkit::SqlKind::Postgres).await;
        }

        #[tokio::test]
        async fn all_on_mariadb() {
            all_on(tidegate_testkit::SqlKind::Mysql).await;
        }
    };
}
use on_every_database;

/// A database, and a directory for its nodes' spool.
struct TestDatabase {
    url: String,
    directory: TempDir,
}

impl TestDatabase {
    fn from_url(url: String) -> Self {
        Self { url, directory: tempfile::tempdir().unwrap() }
    }

    fn sqlite() -> Self {
        let directory = tempfile::tempdir().unwrap();
        Self { url: format!("sqlite://{}/new/tidegate.db", directory.path().display()), directory }
    }

    fn spool(&self) -> PathBuf {
        self.directory.path().join("spool")
    }

    async fn start_node(&self, yaml: &str) -> Fixture {
        let config = Reader::default().yaml(yaml).unwrap();
        let clock = ManualClock::starting_at(Millis(EPOCH));
        let options: AuditOptions = config.audit.or_spool(self.spool()).clock(clock.clone());
        let database = Database::connect(self.url.parse().unwrap(), options).await.unwrap();
        let gate = Gate::builder().policy(config.policy).clock(clock.clone()).database(database);
        Fixture { gate: gate.build(), clock }
    }
}

impl Fixture {
    fn database(&self) -> &Database {
        self.gate.database().unwrap()
    }

    /// Returns the entries of every page.
    async fn read_entries(&self, mut query: AuditQuery) -> Vec<AuditEntry> {
        let mut entries = Vec::new();
        loop {
            let page = self.database().audit(&query).await.unwrap();
            entries.extend(page.entries);
            query.after = page.next;
            if page.next.is_none() {
                return entries;
            }
        }
    }

    /// Returns the numbers of requests and refusals.
    async fn read_totals(&self, client: &str) -> Option<(u64, u64)> {
        self.database().stats(client).await.unwrap().map(|stats| (stats.requests, stats.refused))
    }
}
