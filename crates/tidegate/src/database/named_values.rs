//! Integers that nodes share by name. They are rows of `tidegate_revisions`, whose readers ignore unknown
//! names.

use super::{Database, Result};
use crate::sql::connection::OnConflict;

impl Database {
    pub(crate) async fn read_named_value(&self, name: &str) -> Result<Option<i64>> {
        const SQL: &str = "SELECT amount FROM tidegate_revisions WHERE name = ?";
        self.run_for_caller(async {
            let rows = self.0.pool.connection().await?.run(SQL, &[name.into()]).await?;
            rows.first().map(|row| row.number(0)).transpose()
        })
        .await
    }

    pub(crate) async fn write_named_value(&self, name: &str, value: i64) -> Result<()> {
        let rows = [[name.into(), value.into()]];
        self.run_for_caller(async {
            let mut connection = self.0.pool.connection().await?;
            connection.begin(true).await?;
            let columns = ["name", "amount"];
            connection.insert("tidegate_revisions", columns, &rows, OnConflict::Replace).await?;
            connection.commit().await
        })
        .await
    }
}
