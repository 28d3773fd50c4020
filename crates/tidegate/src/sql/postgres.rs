//! Bulk inserts for PostgreSQL.

use sqlx::{AssertSqlSafe, PgConnection};

use super::Result;
use super::connection::{Table, Value};

/// Inserts `rows` with `COPY`, in its binary format.
pub async fn copy<const N: usize>(
    connection: &mut PgConnection,
    target: &str,
    rows: &[[Value<'_>; N]],
) -> Result<()> {
    let mut data = b"PGCOPY\n\xff\r\n\0\0\0\0\0\0\0\0\0".to_vec();
    for row in rows {
        data.extend_from_slice(&(N as i16).to_be_bytes());
        for value in row {
            let bytes = match value {
                Value::Number(number) => &number.to_be_bytes(),
                Value::Text(text) => text.as_bytes(),
            };
            data.extend_from_slice(&(bytes.len() as i32).to_be_bytes());
            data.extend_from_slice(bytes);
        }
    }
    data.extend_from_slice(&(-1i16).to_be_bytes());
    let mut stream = connection.copy_in_raw(&format!("COPY {target} FROM STDIN BINARY")).await?;
    stream.send(data).await?;
    Ok(stream.finish().await.map(drop)?)
}

/// Inserts `rows` as one array per column, so that one prepared statement serves any row count.
pub async fn insert<const N: usize>(
    connection: &mut PgConnection,
    target: &str,
    rows: &[[Value<'_>; N]],
    on_conflict: &str,
) -> Result<()> {
    let arrays: Vec<_> = (1..=N).map(|number| format!("${number}")).collect();
    let sql =
        format!("INSERT INTO {target} SELECT * FROM unnest({}) {on_conflict}", arrays.join(","));
    let query = bind_columns(sqlx::query(AssertSqlSafe(sql)), &Table::new(rows));
    Ok(query.execute(connection).await.map(drop)?)
}

type Query = sqlx::query::Query<'static, sqlx::Postgres, sqlx::postgres::PgArguments>;

/// Binds an array for each column of `table`, which must not be empty.
pub fn bind_columns(mut query: Query, table: &Table<'_>) -> Query {
    for column in 0..table.column_count {
        let mut numbers = Vec::new();
        let mut texts = Vec::new();
        for row in table.values.chunks(table.column_count) {
            match row[column] {
                Value::Number(number) => numbers.push(number),
                Value::Text(text) => texts.push(text),
            }
        }
        query = if texts.is_empty() { query.bind(numbers) } else { query.bind(texts) };
    }
    query
}
