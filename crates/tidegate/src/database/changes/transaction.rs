//! The transaction of one change. It locks the history from its first read to its commit, which
//! serializes the changes of all nodes.

use std::sync::Arc;

use tokio::sync::SemaphorePermit;

use super::snapshot::Version;
use super::{CHANGES_ROW, ChangeRow, EDITS_ROW, Edits, MAX_LIST_LEN, StepRow};
use crate::clock::Millis;
use crate::database::subjects::table::REVISIONS_TABLE;
use crate::database::subjects::{SubjectRow, table};
use crate::database::{Database, QUERY_TIMEOUT, Result};
use crate::gate::subjects::{Subject, SubjectId};
use crate::sql::connection::{Connection, OnConflict, Value};

/// A transaction that is rolled back if it is dropped before its commit.
pub(crate) struct ChangeTransaction<'d> {
    database: &'d Database,
    connection: Connection,
    /// The id of the change.
    pub id: u64,
    _permit: Option<SemaphorePermit<'d>>,
}

impl Database {
    pub(crate) async fn begin_change(&self) -> Result<ChangeTransaction<'_>> {
        let pool = &*self.0.pool;
        let open = async {
            let _permit = self.0.caller_permits.acquire().await.ok();
            let mut connection = pool.connection().await?;
            connection.begin(true).await?;
            let id = connection.increment(REVISIONS_TABLE, CHANGES_ROW, 1).await? as u64;
            Ok(ChangeTransaction { database: self, connection, id, _permit })
        };
        pool.with_timeout(QUERY_TIMEOUT, open).await
    }
}

impl ChangeTransaction<'_> {
    /// Returns the edits as of the previous change.
    pub async fn read_edits(&mut self) -> Result<Arc<Edits>> {
        const SQL: &str = "SELECT amount FROM tidegate_revisions WHERE name = ?";
        let previous = self.database.0.replica.snapshot.load_full();
        let read = async {
            let rows = self.connection.run(SQL, &[EDITS_ROW.into()]).await?;
            let edits_revision = rows.first().map_or(Ok(0), |row| row.number(0))?;
            let version = Version { edits_revision, last_change_id: self.id as i64 - 1 };
            previous.read_update(&mut self.connection, version).await
        };
        let update = self.database.0.pool.with_timeout(QUERY_TIMEOUT, read).await?;
        Ok(update.map_or_else(|| previous.edits.clone(), |snapshot| snapshot.edits))
    }

    pub async fn write_edits(&mut self, steps: &[StepRow]) -> Result<()> {
        let mut removed = Vec::new();
        let mut replaced = Vec::new();
        for StepRow { item, became, .. } in steps {
            match &**became {
                "" => removed.push(Value::Text(item)),
                edit => replaced.push([Value::Text(item), Value::Text(edit)]),
            }
        }
        let connection = &mut self.connection;
        let write = async {
            for items in removed.chunks(MAX_LIST_LEN) {
                let sql = "DELETE FROM tidegate_edits WHERE item IN ()";
                connection.run_with_list(sql, &[], items).await?;
            }
            connection
                .insert("tidegate_edits", ["item", "edit"], &replaced, OnConflict::Replace)
                .await?;
            // The increment is random, so that a restored backup does not reach a revision that a
            // node has already seen.
            connection
                .increment(REVISIONS_TABLE, EDITS_ROW, 1 + i64::from(crate::random_u128() as u16))
                .await
        };
        self.database.0.pool.with_timeout(QUERY_TIMEOUT, write).await.map(drop)
    }

    /// Returns a subject, and locks it until the transaction ends.
    pub async fn lock_subject(&mut self, id: SubjectId) -> Result<Subject> {
        self.database
            .0
            .pool
            .with_timeout(QUERY_TIMEOUT, table::lock(&mut self.connection, id))
            .await
    }

    pub async fn write_subject(&mut self, row: &SubjectRow) -> Result<()> {
        let write = table::write(&mut self.connection, std::slice::from_ref(row));
        self.database.0.pool.with_timeout(QUERY_TIMEOUT, write).await
    }

    /// Adds the change to the history, and commits.
    pub async fn commit(
        mut self,
        at: Millis,
        summary_json: String,
        steps: &[StepRow],
        undone_id: Option<u64>,
    ) -> Result<ChangeRow> {
        let id = Value::Number(self.id as i64);
        let connection = &mut self.connection;
        let steps: Vec<_> = (steps.iter())
            .map(|step| {
                [id, Value::Text(&step.item), Value::Text(&step.was), Value::Text(&step.became)]
            })
            .collect();
        let write = async {
            let row = [id, (at.0 as i64).into(), 0.into(), Value::Text(&summary_json)];
            let columns = ["id", "at_ms", "undone_by", "account"];
            connection.insert("tidegate_changes", columns, &[row], OnConflict::Fail).await?;
            let columns = ["change_id", "item", "was", "became"];
            connection.insert("tidegate_steps", columns, &steps, OnConflict::Fail).await?;
            if let Some(undone) = undone_id {
                let sql = "UPDATE tidegate_changes SET undone_by = ? WHERE id = ?";
                connection.run(sql, &[id, (undone as i64).into()]).await?;
            }
            connection.commit().await
        };
        self.database.0.pool.with_timeout(QUERY_TIMEOUT, write).await?;
        Ok(ChangeRow { id: self.id, at, undone_by: None, summary_json })
    }
}
