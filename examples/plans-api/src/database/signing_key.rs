//! The default key for signing tokens. It is stored in the database, so that it survives a restart
//! and all instances share it.

use super::Database;
use crate::tokens::KEY_BYTES;

impl Database {
    /// Inserts a random key unless one exists, and returns the stored key.
    pub async fn load_signing_key(&self) -> anyhow::Result<Vec<u8>> {
        let mut candidate_key = vec![0; KEY_BYTES];
        getrandom::fill(&mut candidate_key)?;
        let insert =
            sqlx::query("INSERT INTO signing_key (id, secret) VALUES (1, ?)").bind(candidate_key);
        match insert.execute(&self.pool).await {
            Ok(_) => {}
            Err(sqlx::Error::Database(error)) if error.is_unique_violation() => {}
            Err(error) => return Err(error.into()),
        }
        Ok(sqlx::query_scalar("SELECT secret FROM signing_key").fetch_one(&self.pool).await?)
    }
}
