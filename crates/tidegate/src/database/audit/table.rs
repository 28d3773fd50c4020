//! Inserts each batch into the database exactly once.
//!
//! The transaction that inserts a writer's batches also counts them. If a commit's response is
//! lost, or a process exits before it clears its spool, that count identifies the inserted batches.

use foldhash::HashMap;

use super::record::{ALLOWED, Record, compute_stream_id, hash_rule};
use super::segment::Batch;
use crate::database::{DatabaseError, Result};
use crate::sql::connection::{Connection, Dialect, OnConflict, Table, Value};
use crate::sql::pool::Pool;

const WRITERS_TABLE: &str = "tidegate_audit_writers";
const TOTALS_TABLE: &str = "tidegate_audit_totals";
const TOTALS_COLUMNS: [&str; 3] = ["client", "requests", "refused"];
const COLUMNS: [&str; 8] =
    ["at_ms", "stream", "complete", "times", "client", "rule", "outcome", "request"];

/// Below this many rows, `COPY`'s round trips cost more than it saves.
const MIN_COPY_ROWS: usize = 256;

type Row<'a> = [Value<'a>; COLUMNS.len()];

/// The amounts to add to each client's requests and refusals.
pub type Totals<'a> = HashMap<&'a str, [i64; 2]>;

/// Inserts a writer's next batch, which must not have been attempted before.
pub async fn insert_next_batch(pool: &Pool, writer: &str, batch: &Batch) -> Result<()> {
    let mut connection = pool.connection().await?;
    let (rows, totals) = to_rows(std::slice::from_ref(batch));

    if connection.dialect() == Dialect::Postgres
        && batch.number > 1
        && !totals.is_empty()
        && rows.len() < MIN_COPY_ROWS
    {
        return insert_in_one_statement(&mut connection, writer, batch.number, &rows, totals).await;
    }
    connection.begin(true).await?;
    let count = [[writer.into(), 1.into()]];
    connection.insert(WRITERS_TABLE, ["name", "amount"], &count, OnConflict::Add).await?;
    insert_rows(&mut connection, (rows, totals)).await?;
    connection.commit().await
}

/// Inserts those of a writer's `batches` that are not yet in the database.
pub async fn insert_missing_batches(pool: &Pool, writer: &str, batches: &[Batch]) -> Result<()> {
    let mut connection = pool.connection().await?;
    connection.begin(true).await?;
    let inserted_count = connection.increment(WRITERS_TABLE, writer, 0).await? as u64;
    let missing = &batches[batches.partition_point(|batch| batch.number <= inserted_count)..];
    if let Some(last) = missing.last() {
        connection.increment(WRITERS_TABLE, writer, (last.number - inserted_count) as i64).await?;
        insert_rows(&mut connection, to_rows(missing)).await?;
    }
    connection.commit().await
}

/// Deletes the batch count of a writer that has nothing left to deliver.
pub async fn delete_writer(pool: &Pool, writer: &str) -> Result<()> {
    let sql = format!("DELETE FROM {WRITERS_TABLE} WHERE name = ?");
    pool.connection().await?.run(&sql, &[writer.into()]).await.map(drop)
}

/// Inserts a batch on PostgreSQL in one round trip instead of seven. The statement autocommits and
/// may arrive after the spool has delivered the same batch, so it has no effect unless `number` is
/// the writer's next.
async fn insert_in_one_statement(
    connection: &mut Connection,
    writer: &str,
    number: u64,
    rows: &[Row<'_>],
    totals: Totals<'_>,
) -> Result<()> {
    const SQL: &str = "
        WITH next_batch AS (
          UPDATE tidegate_audit_writers SET amount = $2 WHERE name = $1 AND amount = $2 - 1 RETURNING 1
        ), added AS (
          INSERT INTO tidegate_audit (at_ms, stream, complete, times, client, rule, outcome, request)
          SELECT * FROM unnest($3, $4, $5, $6, $7, $8, $9, $10) WHERE EXISTS (SELECT FROM next_batch)
        ), summed AS (
          INSERT INTO tidegate_audit_totals AS old (client, requests, refused)
          SELECT * FROM unnest($11, $12, $13) WHERE EXISTS (SELECT FROM next_batch)
          ON CONFLICT (client) DO UPDATE
          SET requests = old.requests + excluded.requests, refused = old.refused + excluded.refused
        ) SELECT * FROM next_batch";
    let values = [writer.into(), (number as i64).into()];
    let totals = to_sorted_rows(totals);
    let tables = [Table::new(rows), Table::new(&totals)];
    let was_next = connection.run_with_arrays(SQL, &values, &tables).await?;
    was_next.ok_or_else(|| DatabaseError::transient("the database has lost commits of this node"))
}

async fn insert_rows(
    connection: &mut Connection,
    (rows, totals): (Vec<Row<'_>>, Totals<'_>),
) -> Result<()> {
    connection.append("tidegate_audit", COLUMNS, &rows).await?;
    add_to_totals(connection, totals).await
}

fn to_rows(batches: &[Batch]) -> (Vec<Row<'_>>, Totals<'_>) {
    let mut rows = Vec::new();
    let mut totals = Totals::default();
    let mut rule_hashes = HashMap::default();
    for record in batches.iter().flat_map(|batch| Record::parse_batch(&batch.records)) {
        let Record { at_ms, is_complete, times, client, rule, outcome, request } = record;
        let rule_hash = *rule_hashes.entry(rule).or_insert_with(|| hash_rule(rule));
        let stream = compute_stream_id(client, rule_hash, times == 0, outcome == ALLOWED);
        rows.push([
            Value::Number(at_ms as i64),
            Value::Number(stream),
            Value::Number(is_complete.into()),
            Value::Number(times as i64),
            client.into(),
            rule.into(),
            outcome.into(),
            request.into(),
        ]);
        if is_complete && times > 0 {
            let [requests, refused] = totals.entry(client).or_default();
            *requests += 1;
            *refused += i64::from(outcome != ALLOWED);
        }
    }
    (rows, totals)
}

/// Begins a transaction that modifies existing rows. Its lock serializes nodes, which could otherwise
/// subtract a row from the totals twice.
pub async fn lock_old_rows(connection: &mut Connection) -> Result<()> {
    connection.begin(true).await?;
    connection.increment("tidegate_revisions", "pruning", 0).await.map(drop)
}

/// Adds `totals`, which may be negative, and deletes the clients that have no request left.
pub async fn adjust_totals(connection: &mut Connection, totals: Totals<'_>) -> Result<()> {
    const SQL: &str = "DELETE FROM tidegate_audit_totals WHERE requests = 0 AND client IN ()";
    if totals.is_empty() {
        return Ok(());
    }
    let clients: Vec<_> = totals.keys().map(|&client| client.into()).collect();
    add_to_totals(connection, totals).await?;
    connection.run_with_list(SQL, &[], &clients).await.map(drop)
}

async fn add_to_totals(connection: &mut Connection, totals: Totals<'_>) -> Result<()> {
    connection.insert(TOTALS_TABLE, TOTALS_COLUMNS, &to_sorted_rows(totals), OnConflict::Add).await
}

/// Sorts `totals`, so that every node locks the rows in the same order.
fn to_sorted_rows(totals: Totals<'_>) -> Vec<[Value<'_>; 3]> {
    let mut totals = Vec::from_iter(totals);
    totals.sort_unstable();
    let row = |(client, [requests, refused]): (_, [i64; 2])| {
        [Value::Text(client), requests.into(), refused.into()]
    };
    totals.into_iter().map(row).collect()
}
