//! Reads the history of changes, and rewrites an entry that has been redacted.

use crate::clock::Millis;
use crate::database::{Database, Result};
use crate::sql::connection::{Row, Value};

/// A row of `tidegate_changes`.
pub(crate) struct ChangeRow {
    pub id: u64,
    pub at: Millis,
    pub undone_by: Option<u64>,
    /// The column `account`, which describes the change and its actor.
    pub summary_json: String,
}

/// A row of `tidegate_steps`: an item's value before and after a change. An empty string means that
/// it had none.
pub(crate) struct StepRow {
    pub item: String,
    pub was: String,
    pub became: String,
}

fn parse_change(row: &Row) -> Result<ChangeRow> {
    Ok(ChangeRow {
        id: row.number(0)? as u64,
        at: Millis(row.number(1)? as u64),
        undone_by: Some(row.number(2)? as u64).filter(|&id| id > 0),
        summary_json: row.text(3)?.to_owned(),
    })
}

impl Database {
    /// Returns the `limit` newest changes whose id is at most `last_id`.
    pub(crate) async fn read_changes(&self, last_id: u64, limit: usize) -> Result<Vec<ChangeRow>> {
        const SQL: &str = "SELECT id, at_ms, undone_by, account FROM tidegate_changes \
                           WHERE id <= ? ORDER BY id DESC LIMIT ?";
        self.query_changes(SQL, [last_id.try_into().unwrap_or(i64::MAX), limit as i64]).await
    }

    /// Returns the `limit` oldest changes whose id exceeds `id`.
    pub(crate) async fn read_changes_after(&self, id: i64, limit: usize) -> Result<Vec<ChangeRow>> {
        const SQL: &str = "SELECT id, at_ms, undone_by, account FROM tidegate_changes \
                           WHERE id > ? ORDER BY id LIMIT ?";
        self.query_changes(SQL, [id, limit as i64]).await
    }

    async fn query_changes(&self, sql: &str, values: [i64; 2]) -> Result<Vec<ChangeRow>> {
        self.run_for_caller(async {
            let rows = self.0.pool.connection().await?.run(sql, &values.map(Value::from)).await?;
            rows.iter().map(parse_change).collect()
        })
        .await
    }

    /// Replaces the description of the change `id`, and those of its steps that are in `steps`.
    pub(crate) async fn rewrite_change(
        &self,
        id: u64,
        summary_json: &str,
        steps: &[StepRow],
    ) -> Result<()> {
        const CHANGE_SQL: &str = "UPDATE tidegate_changes SET account = ? WHERE id = ?";
        const STEP_SQL: &str =
            "UPDATE tidegate_steps SET was = ?, became = ? WHERE change_id = ? AND item = ?";
        let id = Value::Number(id as i64);
        self.run_for_caller(async {
            let mut connection = self.0.pool.connection().await?;
            connection.begin(true).await?;
            connection.run(CHANGE_SQL, &[summary_json.into(), id]).await?;
            for StepRow { item, was, became } in steps {
                connection
                    .run(STEP_SQL, &[Value::Text(was), Value::Text(became), id, Value::Text(item)])
                    .await?;
            }
            connection.commit().await
        })
        .await
    }

    pub(crate) async fn read_steps(&self, change_id: u64) -> Result<Vec<StepRow>> {
        const SQL: &str = "SELECT item, was, became FROM tidegate_steps WHERE change_id = ?";
        let parse_step = |row: &Row| {
            let item = row.text(0)?;
            let was = row.text(1)?;
            let became = row.text(2)?;
            Ok(StepRow { item: item.into(), was: was.into(), became: became.into() })
        };
        self.run_for_caller(async {
            let mut connection = self.0.pool.connection().await?;
            connection
                .run(SQL, &[(change_id as i64).into()])
                .await?
                .iter()
                .map(parse_step)
                .collect()
        })
        .await
    }
}
