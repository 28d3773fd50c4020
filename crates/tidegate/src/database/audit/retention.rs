//! Deletes old audit rows in small transactions.

use std::time::Duration;

use super::record::ALLOWED;
use super::table::{Totals, adjust_totals, lock_old_rows};
use crate::database::{AuditOptions, BATCH_INTERVAL, QUERY_TIMEOUT, Result, secrets};
use crate::sql::connection::Value;
use crate::sql::pool::Pool;

const ROWS_PER_COMMIT: usize = 2_000;

pub async fn prune(pool: &Pool, options: &AuditOptions) -> Result<()> {
    let now = options.time.now().0;
    let cutoff = |retention: Duration| u128::from(now).saturating_sub(retention.as_millis()) as i64;
    let first_retained =
        pool.with_timeout(QUERY_TIMEOUT, find_first_retained(pool, options.max_refusals)).await?;
    let refusals = first_retained.max((cutoff(options.refusal_retention), 0));
    let complete = options.retention.map(|retention| (true, (cutoff(retention), 0)));
    for (is_complete, before) in [(false, refusals)].into_iter().chain(complete) {
        while pool.with_timeout(QUERY_TIMEOUT, delete_batch(pool, is_complete, before)).await? {
            tokio::time::sleep(BATCH_INTERVAL).await;
        }
    }
    secrets::prune(pool, options.time.now()).await
}

/// Returns the time and id below which refusals exceed `max_count`.
async fn find_first_retained(pool: &Pool, max_count: u64) -> Result<(i64, i64)> {
    const SQL: &str = "SELECT at_ms, id FROM tidegate_audit WHERE complete = 0 \
                       ORDER BY at_ms DESC, id DESC LIMIT 1 OFFSET ?";
    let mut connection = pool.connection().await?;
    connection.begin(false).await?;
    let rows = connection.run(SQL, &[(max_count as i64).into()]).await?;
    connection.commit().await?;
    rows.first().map_or(Ok((0, 0)), |row| Ok((row.number(0)?, row.number(1)? + 1)))
}

/// Deletes one batch of the rows before `at_ms` and `id`, and returns whether more may remain.
async fn delete_batch(pool: &Pool, is_complete: bool, (at_ms, id): (i64, i64)) -> Result<bool> {
    const OLD_ROWS: &str = "FROM tidegate_audit WHERE complete = ? AND at_ms <= ?";
    let mut connection = pool.connection().await?;
    lock_old_rows(&mut connection).await?;
    let complete = Value::Number(is_complete.into());
    let sql = format!(
        "SELECT at_ms, id, client, outcome, times {OLD_ROWS} AND (at_ms < ? OR id < ?) \
         ORDER BY at_ms, id LIMIT {ROWS_PER_COMMIT}"
    );
    let rows = connection.run(&sql, &[complete, at_ms.into(), at_ms.into(), id.into()]).await?;
    let mut ids = Vec::new();
    let mut totals = Totals::default();
    for row in &rows {
        ids.push(row.number(1)?.into());
        if is_complete && row.number(4)? > 0 {
            let [requests, refused] = totals.entry(row.text(2)?).or_default();
            *requests -= 1;
            *refused -= i64::from(row.text(3)? != ALLOWED);
        }
    }
    if let Some(last) = rows.last() {
        let sql = format!("DELETE {OLD_ROWS} AND id IN ()");
        connection.run_with_list(&sql, &[complete, last.number(0)?.into()], &ids).await?;
    }
    adjust_totals(&mut connection, totals).await?;
    connection.commit().await?;
    Ok(rows.len() == ROWS_PER_COMMIT)
}
