//! Redacts the subjects that were written before their values became secrets.

use crate::database::audit::redact_stored_value;
use crate::database::{Database, Result};
use crate::policy::Policy;
use crate::sql::connection::Value;

const ROWS_PER_PAGE: i64 = 1_000;

impl Database {
    /// Redacts the page of subjects that follows `revision`, and returns the revision of its last row,
    /// unless it is empty. A subject's id does not depend on how it is shown.
    pub(crate) async fn redact_subject_page(
        &self,
        policy: &Policy,
        revision: i64,
    ) -> Result<Option<i64>> {
        const SELECT_SQL: &str = "SELECT revision, digest, attribute, shown FROM tidegate_subjects \
                                  WHERE revision > ? ORDER BY revision LIMIT ?";
        const UPDATE_SQL: &str = "UPDATE tidegate_subjects SET shown = ? WHERE digest = ?";
        self.run_for_caller(async {
            let mut connection = self.0.pool.connection().await?;
            let rows =
                connection.run(SELECT_SQL, &[revision, ROWS_PER_PAGE].map(Value::from)).await?;
            let mut updates = Vec::new();
            for row in &rows {
                if let Some(digest) = redact_stored_value(policy, row.text(2)?, row.text(3)?) {
                    self.0.secrets.add_subject(row.text(3)?.as_bytes());
                    updates.push((row.text(1)?, digest));
                }
            }
            if !updates.is_empty() {
                connection.begin(true).await?;
                for (id, digest) in updates {
                    connection.run(UPDATE_SQL, &[Value::Text(&digest), id.into()]).await?;
                }
                connection.commit().await?;
            }
            rows.last().map(|row| row.number(0)).transpose()
        })
        .await
    }
}
