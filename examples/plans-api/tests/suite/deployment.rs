//! One test's database and store, and the instances that use them.

use std::sync::{Arc, Mutex, PoisonError, Weak};

use plans_api::{App, Settings};
use tempfile::TempDir;
use tidegate::{ManualClock, Millis};
use tidegate_testkit::{Redis, SqlKind, SqlServer};
use tokio::net::TcpListener;

use crate::client::Client;

pub struct Deployment {
    pub clock: ManualClock,
    database_url: String,
    backend: Backend,
}

enum Backend {
    Directory { _directory: TempDir },
    Servers { _mariadb: Arc<SqlServer>, redis: Redis },
}

/// MariaDB is slow to start, so tests that overlap share one. A static that owned it would never
/// stop it.
fn shared_mariadb() -> Arc<SqlServer> {
    static RUNNING: Mutex<Weak<SqlServer>> = Mutex::new(Weak::new());
    let mut running = RUNNING.lock().unwrap_or_else(PoisonError::into_inner);
    let server = running.upgrade().unwrap_or_else(|| Arc::new(SqlServer::start(SqlKind::Mysql)));
    *running = Arc::downgrade(&server);
    server
}

impl Deployment {
    pub fn sqlite_and_memory() -> Self {
        let directory = TempDir::new().unwrap();
        let url = format!("sqlite://{}", directory.path().join("test.db").display());
        Self::new(url, Backend::Directory { _directory: directory })
    }

    pub fn mariadb_and_redis() -> Self {
        let mariadb = shared_mariadb();
        let url = mariadb.new_database();
        Self::new(url, Backend::Servers { _mariadb: mariadb, redis: Redis::start() })
    }

    fn new(database_url: String, backend: Backend) -> Self {
        // The start is not on the hour, to detect a refill that is computed from the wrong origin.
        let clock = ManualClock::starting_at(Millis(1_900_000_123_000));
        Self { clock, database_url, backend }
    }

    pub fn settings(&self) -> Settings {
        Settings {
            listen: ([127, 0, 0, 1], 0).into(),
            database_url: self.database_url.clone(),
            redis_url: match &self.backend {
                Backend::Directory { .. } => None,
                Backend::Servers { redis, .. } => Some(redis.url()),
            },
            jwt_secret: None,
            trusted_proxies: Vec::new(),
        }
    }

    /// Starts an instance, which ends with the test's runtime.
    pub async fn start(&self) -> Client {
        self.start_with(self.settings()).await
    }

    pub async fn start_with(&self, settings: Settings) -> Client {
        let app = App::open(&settings, Some(self.clock.clone())).await.unwrap();
        let listener = TcpListener::bind(settings.listen).await.unwrap();
        let client = Client::new(listener.local_addr().unwrap());
        tokio::spawn(app.serve(listener, std::future::pending()));
        client
    }
}
