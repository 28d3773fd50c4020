//! A connection to any of the three databases, which translates statements to its dialect.

use std::fmt::Write;

use sqlx::pool::PoolConnection;
use sqlx::{AssertSqlSafe, Row as _};

use super::Result;

/// Only inserts of one row or of this many stay prepared, as MySQL limits the number of prepared
/// statements across all clients.
const ROWS_PER_STATEMENT: usize = 128;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Dialect {
    Sqlite,
    Postgres,
    Mysql,
}

pub enum Driver {
    #[cfg(feature = "sqlite")]
    Sqlite(PoolConnection<sqlx::Sqlite>),
    #[cfg(feature = "postgres")]
    Postgres(PoolConnection<sqlx::Postgres>),
    #[cfg(feature = "mysql")]
    Mysql(PoolConnection<sqlx::MySql>),
}

pub enum Row {
    #[cfg(feature = "sqlite")]
    Sqlite(sqlx::sqlite::SqliteRow),
    #[cfg(feature = "postgres")]
    Postgres(sqlx::postgres::PgRow),
    #[cfg(feature = "mysql")]
    Mysql(sqlx::mysql::MySqlRow),
}

/// Expands `$body` once for each database. In it, `$row` is the [`Row`] constructor of that
/// database.
macro_rules! with_each_database {
    ($kind:ident, $value:expr, |$inner:ident $(, $row:ident)?| $body:expr) => {
        match $value {
            #[cfg(feature = "sqlite")]
            $kind::Sqlite($inner) => { $(let $row = Row::Sqlite;)? $body }
            #[cfg(feature = "postgres")]
            $kind::Postgres($inner) => { $(let $row = Row::Postgres;)? $body }
            #[cfg(feature = "mysql")]
            $kind::Mysql($inner) => { $(let $row = Row::Mysql;)? $body }
        }
    };
}

macro_rules! build_query {
    ($sql:expr, $values:expr) => {
        $values.iter().fold(sqlx::query(AssertSqlSafe($sql)), |query, value| match *value {
            Value::Number(number) => query.bind(number),
            Value::Text(text) => query.bind(text),
        })
    };
}

/// The value of a `?` placeholder. Text from callers reaches the database only as a value.
#[derive(Clone, Copy)]
pub enum Value<'a> {
    Number(i64),
    Text(&'a str),
}

impl From<i64> for Value<'_> {
    fn from(number: i64) -> Self {
        Self::Number(number)
    }
}

impl<'a> From<&'a str> for Value<'a> {
    fn from(text: &'a str) -> Self {
        Self::Text(text)
    }
}

/// Rows in row-major order, for binding by column.
pub struct Table<'a> {
    pub values: &'a [Value<'a>],
    pub column_count: usize,
}

impl<'a> Table<'a> {
    pub fn new<const N: usize>(rows: &'a [[Value<'a>; N]]) -> Self {
        Self { values: rows.as_flattened(), column_count: N }
    }
}

// Types are unchecked because MySQL stores text as bytes, so that no collation can equate two ids.
impl Row {
    pub fn number(&self, column: usize) -> Result<i64> {
        Ok(with_each_database!(Row, self, |row| row.try_get_unchecked(column))?)
    }

    pub fn text(&self, column: usize) -> Result<&str> {
        Ok(with_each_database!(Row, self, |row| row.try_get_unchecked(column))?)
    }
}

/// What an insert does if a row with the same first column exists.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum OnConflict {
    Fail,
    Replace,
    Add,
}

/// A pooled connection. If it is dropped during a transaction or a statement, it is closed instead
/// of being reused.
pub struct Connection {
    driver: Driver,
    is_in_transaction: bool,
    is_in_statement: bool,
}

impl Connection {
    pub fn new(driver: Driver) -> Self {
        Self { driver, is_in_transaction: false, is_in_statement: false }
    }

    pub fn dialect(&self) -> Dialect {
        match self.driver {
            #[cfg(feature = "sqlite")]
            Driver::Sqlite(_) => Dialect::Sqlite,
            #[cfg(feature = "postgres")]
            Driver::Postgres(_) => Dialect::Postgres,
            #[cfg(feature = "mysql")]
            Driver::Mysql(_) => Dialect::Mysql,
        }
    }

    /// Runs statements that have no placeholders and return no rows.
    pub async fn run_script(&mut self, sql: &'static str) -> Result<()> {
        self.is_in_statement = true;
        with_each_database!(Driver, &mut self.driver, |connection| sqlx::raw_sql(sql)
            .execute(&mut **connection)
            .await
            .map(drop))?;
        self.is_in_statement = false;
        Ok(())
    }

    /// Runs several statements in one round trip, and returns all their rows. `stays_open` must be
    /// true if they leave a transaction open.
    pub async fn run_batch(&mut self, sql: String, stays_open: bool) -> Result<Vec<Row>> {
        self.is_in_statement = true;
        let rows = with_each_database!(Driver, &mut self.driver, |connection, row| {
            let rows = sqlx::raw_sql(AssertSqlSafe(sql)).fetch_all(&mut **connection).await?;
            rows.into_iter().map(row).collect()
        });
        (self.is_in_statement, self.is_in_transaction) = (false, stays_open);
        Ok(rows)
    }

    /// Begins a transaction at the isolation level READ COMMITTED.
    pub async fn begin(&mut self, is_write: bool) -> Result<()> {
        self.is_in_transaction = true;
        self.run_script(match self.dialect() {
            Dialect::Sqlite if is_write => "BEGIN IMMEDIATE",
            // The timeout releases the locks of a partitioned node. Sorting is disabled because,
            // with stale statistics, the planner would sort all rows of a client to find one page.
            Dialect::Postgres => {
                "BEGIN ISOLATION LEVEL READ COMMITTED; \
                 SET LOCAL idle_in_transaction_session_timeout = '30s'; SET LOCAL enable_sort = off"
            }
            _ => "BEGIN",
        })
        .await
    }

    pub async fn commit(&mut self) -> Result<()> {
        self.run_script("COMMIT").await?;
        self.is_in_transaction = false;
        Ok(())
    }

    /// Runs a statement, and returns its rows.
    pub async fn run(&mut self, sql: &str, values: &[Value<'_>]) -> Result<Vec<Row>> {
        self.run_prepared(sql, values, true).await
    }

    /// Runs `sql` with its `()` replaced by placeholders for `list`, which must not be empty.
    /// `values` are bound first.
    pub async fn run_with_list(
        &mut self,
        sql: &str,
        values: &[Value<'_>],
        list: &[Value<'_>],
    ) -> Result<Vec<Row>> {
        let sql = sql.replacen("()", &format_placeholders(list.len()), 1);
        self.run_prepared(&sql, &[values, list].concat(), list.len() == 1).await
    }

    async fn run_prepared(
        &mut self,
        sql: &str,
        values: &[Value<'_>],
        is_persistent: bool,
    ) -> Result<Vec<Row>> {
        let sql = if self.dialect() == Dialect::Postgres {
            number_placeholders(sql)
        } else {
            sql.to_owned()
        };
        self.is_in_statement = true;
        let rows = with_each_database!(Driver, &mut self.driver, |connection, row| {
            let rows = build_query!(sql, values)
                .persistent(is_persistent)
                .fetch_all(&mut **connection)
                .await?;
            rows.into_iter().map(row).collect()
        });
        self.is_in_statement = false;
        Ok(rows)
    }

    /// Runs a PostgreSQL statement, and returns whether it produced a row. It binds `values`, and then
    /// an array for each column of `tables`. Another database runs nothing.
    #[cfg_attr(not(feature = "postgres"), expect(unused_variables))]
    pub async fn run_with_arrays(
        &mut self,
        sql: &'static str,
        values: &[Value<'_>],
        tables: &[Table<'_>],
    ) -> Result<bool> {
        #[cfg(feature = "postgres")]
        if let Driver::Postgres(connection) = &mut self.driver {
            let query =
                tables.iter().fold(build_query!(sql, values), super::postgres::bind_columns);
            self.is_in_statement = true;
            let rows = query.fetch_all(&mut **connection).await?;
            self.is_in_statement = false;
            return Ok(!rows.is_empty());
        }
        Ok(false)
    }

    /// Inserts `rows`, which must conflict with no existing row. It requires a transaction.
    pub async fn append<const N: usize>(
        &mut self,
        table: &str,
        columns: [&str; N],
        rows: &[[Value<'_>; N]],
    ) -> Result<()> {
        #[cfg(feature = "postgres")]
        if let Driver::Postgres(connection) = &mut self.driver {
            return super::postgres::copy(connection, &format_target(table, &columns), rows).await;
        }
        self.insert(table, columns, rows, OnConflict::Fail).await
    }

    /// Inserts `rows`, which must not conflict with each other. It requires a transaction.
    pub async fn insert<const N: usize>(
        &mut self,
        table: &str,
        columns: [&str; N],
        rows: &[[Value<'_>; N]],
        on_conflict: OnConflict,
    ) -> Result<()> {
        let target = format_target(table, &columns);
        let clause = conflict_clause(self.dialect(), table, &columns, on_conflict);
        #[cfg(feature = "postgres")]
        if let (Driver::Postgres(connection), [_, _, ..]) = (&mut self.driver, rows) {
            return super::postgres::insert(connection, &target, rows, &clause).await;
        }
        for rows in rows.chunks(ROWS_PER_STATEMENT) {
            let sql = format!(
                "INSERT INTO {target} VALUES {} {clause}",
                vec![&*format_placeholders(N); rows.len()].join(",")
            );
            let is_persistent = [1, ROWS_PER_STATEMENT].contains(&rows.len());
            self.run_prepared(&sql, rows.as_flattened(), is_persistent).await?;
        }
        Ok(())
    }

    /// Adds `amount` to the row `name` of `table`, and returns the sum. The row stays locked until
    /// the transaction ends.
    pub async fn increment(&mut self, table: &str, name: &str, amount: i64) -> Result<i64> {
        self.insert(table, ["name", "amount"], &[[name.into(), amount.into()]], OnConflict::Add)
            .await?;
        let sql = format!("SELECT amount FROM {table} WHERE name = ?");
        self.run(&sql, &[name.into()]).await?.iter().map(|row| row.number(0)).sum()
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        if self.is_in_transaction || self.is_in_statement {
            with_each_database!(Driver, &mut self.driver, |connection| connection.close_on_drop());
        }
    }
}

fn format_target(table: &str, columns: &[&str]) -> String {
    format!("{table} ({})", columns.join(", "))
}

fn format_placeholders(count: usize) -> String {
    format!("({})", vec!["?"; count].join(","))
}

fn number_placeholders(sql: &str) -> String {
    let mut pieces = sql.split('?');
    let first = pieces.next().unwrap_or_default().to_owned();
    pieces.zip(1..).fold(first, |mut sql, (piece, number)| {
        let _ = write!(sql, "${number}{piece}");
        sql
    })
}

pub fn conflict_clause(
    dialect: Dialect,
    table: &str,
    columns: &[&str],
    on_conflict: OnConflict,
) -> String {
    let assign = |column: &&str| {
        let old = if on_conflict == OnConflict::Add {
            format!("{table}.{column} +")
        } else {
            String::new()
        };
        match dialect {
            Dialect::Mysql => format!("{column} = {old} VALUES({column})"),
            _ => format!("{column} = {old} excluded.{column}"),
        }
    };
    let assignments = columns[1..].iter().map(assign).collect::<Vec<_>>().join(", ");
    match (on_conflict, dialect) {
        (OnConflict::Fail, _) => String::new(),
        (_, Dialect::Mysql) => format!("ON DUPLICATE KEY UPDATE {assignments}"),
        _ => format!("ON CONFLICT ({}) DO UPDATE SET {assignments}", columns[0]),
    }
}
