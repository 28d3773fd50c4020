//! The table of sealed secrets.

use crate::clock::Millis;
use crate::database::{Database, QUERY_TIMEOUT, Result};
use crate::sql::connection::{OnConflict, Row, Value};
use crate::sql::pool::Pool;

/// How long a secret is retained after its last use. It exceeds the longest calendar period.
const RETENTION_MS: u64 = 35 * 24 * 3_600_000;
/// The maximum number of secrets besides those of subjects.
const MAX_RECENT_SECRETS: i64 = 250_000;
const DELETIONS_PER_COMMIT: usize = 1_000;

pub struct SecretRow {
    pub id: String,
    pub used_at: Millis,
    /// The sealed value, in Base64.
    pub sealed: String,
}

fn parse_row(row: &Row) -> Result<SecretRow> {
    let used_at = Millis(row.number(1)? as u64);
    Ok(SecretRow { id: row.text(0)?.into(), used_at, sealed: row.text(2)?.into() })
}

impl Database {
    /// Upserts `secrets`, which must have distinct ids.
    pub(super) async fn write_secrets(&self, mut secrets: Vec<SecretRow>) -> Result<()> {
        // Every node must lock the rows in the same order.
        secrets.sort_unstable_by(|left, right| left.id.cmp(&right.id));
        let rows = Vec::from_iter(secrets.iter().map(|row| {
            [Value::Text(&row.id), (row.used_at.0 as i64).into(), Value::Text(&row.sealed)]
        }));
        self.run_for_caller(async {
            let mut connection = self.0.pool.connection().await?;
            connection.begin(true).await?;
            let columns = ["id", "used_ms", "sealed"];
            connection.insert("tidegate_digests", columns, &rows, OnConflict::Replace).await?;
            connection.commit().await
        })
        .await
    }

    pub(super) async fn read_secrets(&self, ids: [String; 2]) -> Result<Vec<SecretRow>> {
        const SQL: &str = "SELECT id, used_ms, sealed FROM tidegate_digests WHERE id IN (?, ?)";
        let values = ids.each_ref().map(|id| Value::Text(id));
        self.run_for_caller(async {
            self.0.pool.connection().await?.run(SQL, &values).await?.iter().map(parse_row).collect()
        })
        .await
    }
}

/// Deletes the secrets that exceed their retention or their maximum number.
pub async fn prune(pool: &Pool, now: Millis) -> Result<()> {
    const EXCESS_SQL: &str = "SELECT used_ms FROM tidegate_digests WHERE used_ms < ? \
                              ORDER BY used_ms DESC LIMIT 1 OFFSET ?";
    let find_newest_excess = async {
        let values = [Millis::LATEST.0 as i64, MAX_RECENT_SECRETS].map(Value::from);
        let rows = pool.connection().await?.run(EXCESS_SQL, &values).await?;
        rows.first().map_or(Ok(0), |row| row.number(0))
    };
    let cutoff = pool.with_timeout(QUERY_TIMEOUT, find_newest_excess).await?;
    let cutoff = cutoff.max(now.0.saturating_sub(RETENTION_MS) as i64);
    while pool.with_timeout(QUERY_TIMEOUT, delete_batch(pool, cutoff)).await? {
        tokio::time::sleep(crate::database::BATCH_INTERVAL).await;
    }
    Ok(())
}

/// Deletes one batch of the secrets last used before `cutoff`, and returns whether more may remain.
async fn delete_batch(pool: &Pool, cutoff: i64) -> Result<bool> {
    const UNUSED_ROWS: &str = "FROM tidegate_digests WHERE used_ms < ?";
    let mut connection = pool.connection().await?;
    let sql = format!("SELECT id {UNUSED_ROWS} LIMIT {DELETIONS_PER_COMMIT}");
    let rows = connection.run(&sql, &[cutoff.into()]).await?;
    let ids = rows.iter().map(|row| row.text(0).map(Value::Text)).collect::<Result<Vec<_>>>()?;
    if !ids.is_empty() {
        let sql = format!("DELETE {UNUSED_ROWS} AND id IN ()");
        connection.run_with_list(&sql, &[cutoff.into()], &ids).await?;
    }
    Ok(ids.len() == DELETIONS_PER_COMMIT)
}
