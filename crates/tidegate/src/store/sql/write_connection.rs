//! The node's single connection for writes.

use std::sync::Arc;

use tokio::sync::{Mutex, MutexGuard};

use crate::sql::connection::Connection;
use crate::sql::pool::Pool;
use crate::sql::{DatabaseError, QUERY_TIMEOUT, Result};

pub struct WriteConnection {
    pub pool: Arc<Pool>,
    /// The idle connection. It is not returned to the pool, which takes a round trip each time.
    /// This mutex is fair, unlike SQLite's lock.
    idle_connection: Mutex<Option<Connection>>,
}

/// Exclusive use of the connection. If it is dropped without [`release`](Self::release), the next
/// guard opens a new connection.
pub struct ConnectionGuard<'a> {
    pub connection: Connection,
    /// Whether the connection was used before, so that the server may have closed it since.
    pub is_reused: bool,
    /// Where the connection is stored for the next guard.
    pub idle_connection: MutexGuard<'a, Option<Connection>>,
}

impl WriteConnection {
    pub fn new(pool: Arc<Pool>) -> Self {
        Self { pool, idle_connection: Mutex::new(None) }
    }

    pub async fn lock(&self) -> Result<ConnectionGuard<'_>> {
        let mut idle_connection = self.idle_connection.lock().await;
        let is_reused = idle_connection.is_some();
        let connection = match idle_connection.take() {
            Some(connection) => connection,
            // If the caller is cancelled, connecting continues, and the connection goes to the
            // pool.
            None => {
                let pool = self.pool.clone();
                let connect =
                    async move { tokio::time::timeout(QUERY_TIMEOUT, pool.connection()).await };
                let connected = tokio::spawn(connect).await.map_err(DatabaseError::transient)?;
                connected.map_err(DatabaseError::transient)??
            }
        };
        Ok(ConnectionGuard { connection, is_reused, idle_connection })
    }
}

impl ConnectionGuard<'_> {
    pub fn release(mut self) {
        *self.idle_connection = Some(self.connection);
    }
}
