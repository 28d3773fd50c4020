//! The table of bans. A store has only digests of keys, so it cannot list them.

use std::time::Duration;

use super::{Database, Result};
use crate::clock::Millis;
use crate::sql::connection::{OnConflict, Row, Value};

const WRITE_TIMEOUT: Duration = Duration::from_secs(5);

pub(crate) struct BanRow {
    pub id: String,
    pub since: Millis,
    pub until: Millis,
    /// The other fields, in the JSON format of the `admin` module.
    pub ban: String,
}

fn parse_row(row: &Row) -> Result<BanRow> {
    let since = Millis(row.number(1)? as u64);
    let until = Millis(row.number(2)? as u64);
    Ok(BanRow { id: row.text(0)?.into(), since, until, ban: row.text(3)?.into() })
}

fn to_value(at: Millis) -> Value<'static> {
    Value::Number(at.0.try_into().unwrap_or(i64::MAX))
}

impl Database {
    /// Upserts `bans`, which must be unique and sorted by id, and deletes the expired rows.
    pub(crate) async fn write_bans(&self, bans: &[BanRow], now: Millis) -> Result<()> {
        let rows: Vec<_> = (bans.iter())
            .map(|row| {
                [
                    Value::Text(&row.id),
                    to_value(row.since),
                    to_value(row.until),
                    Value::Text(&row.ban),
                ]
            })
            .collect();
        let write = async {
            let mut connection = self.0.pool.connection().await?;
            connection
                .run("DELETE FROM tidegate_bans WHERE until_ms <= ?", &[to_value(now)])
                .await?;
            connection.begin(true).await?;
            let columns = ["id", "since_ms", "until_ms", "ban"];
            connection.insert("tidegate_bans", columns, &rows, OnConflict::Replace).await?;
            connection.commit().await
        };
        self.0.pool.with_timeout(WRITE_TIMEOUT, write).await
    }

    /// Returns the `limit` newest unexpired bans that sort after the one with `since` and `id`.
    pub(crate) async fn read_bans(
        &self,
        (since, id): (Millis, &str),
        now: Millis,
        limit: usize,
    ) -> Result<Vec<BanRow>> {
        const SQL: &str = "SELECT id, since_ms, until_ms, ban FROM tidegate_bans \
                           WHERE since_ms <= ? AND (since_ms < ? OR id < ?) AND until_ms > ? \
                           ORDER BY since_ms DESC, id DESC LIMIT ?";
        let values =
            [to_value(since), to_value(since), id.into(), to_value(now), (limit as i64).into()];
        self.query_bans(SQL, &values).await
    }

    pub(crate) async fn read_ban(&self, id: &str) -> Result<Option<BanRow>> {
        const SQL: &str = "SELECT id, since_ms, until_ms, ban FROM tidegate_bans WHERE id = ?";
        Ok(self.query_bans(SQL, &[id.into()]).await?.pop())
    }

    async fn query_bans(&self, sql: &str, values: &[Value<'_>]) -> Result<Vec<BanRow>> {
        self.run_for_caller(async {
            self.0.pool.connection().await?.run(sql, values).await?.iter().map(parse_row).collect()
        })
        .await
    }
}
