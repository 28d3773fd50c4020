//! The store's SQL, in three dialects.
//!
//! Values are inlined in the SQL text, so that several statements take one round trip. They consist
//! only of decimal and hexadecimal digits.
//!
//! A row that does not exist cannot be locked, and InnoDB deadlocks on gap locks. So each counter
//! is guarded by one of [`STRIPES`] locks that always exist, which all nodes acquire in ascending
//! order. Acquiring one writes nothing.

use std::fmt::{Display, Write};
use std::time::Duration;

use crate::clock::Millis;
use crate::sql::connection::{Dialect, OnConflict, conflict_clause};
use crate::sql::schema::Schema;
use crate::store::Change;

pub const SCHEMA: Schema = Schema {
    versions: "tidegate_store_versions",
    migrations: &[[
        include_str!("1-sqlite.sql"),
        include_str!("1-postgres.sql"),
        include_str!("1-mysql.sql"),
    ]],
};

/// Part of the format, so all nodes must agree on it. PostgreSQL allows 6,400 locks by default.
pub const STRIPES: u16 = 1_024;
/// "tide" in ASCII: the first half of each advisory lock's key on PostgreSQL.
const LOCK_CLASS: u32 = 0x7469_6465;
/// Twice the rows that a call can add, so that deletion keeps up with a flood of new keys.
pub const ROWS_PER_SWEEP: i64 = 2_048;

pub fn get_stripe(id: u128) -> u16 {
    (id >> (u128::BITS - STRIPES.ilog2())) as u16
}

/// Begins a transaction, and locks `stripes`, which must be sorted. It selects one row: the number
/// of locks acquired. The server waits about `timeout` for a lock, and as long for an idle lock
/// holder.
pub fn lock(dialect: Dialect, stripes: &[u16], timeout: Duration) -> String {
    let (ms, count, stripes) =
        (timeout.as_millis(), stripes.len(), join_with_commas(stripes, |stripe| stripe));
    // An idle node uses its connection once per second.
    let seconds = ms.div_ceil(1_000) + 2;
    match dialect {
        Dialect::Sqlite => format!("BEGIN IMMEDIATE; SELECT {count};"),
        Dialect::Postgres => format!(
            "BEGIN ISOLATION LEVEL READ COMMITTED; SET LOCAL enable_seqscan = off; \
             SET LOCAL lock_timeout = {ms}; SET LOCAL idle_in_transaction_session_timeout = {ms}; \
             SELECT count(pg_advisory_xact_lock({LOCK_CLASS}, stripe)) \
             FROM unnest('{{{stripes}}}'::int[]) stripe;"
        ),
        Dialect::Mysql => format!(
            "SET wait_timeout = {seconds}, innodb_lock_wait_timeout = {seconds}; BEGIN; \
             SELECT COUNT(*) FROM tidegate_locks WHERE stripe IN ({stripes}) FOR UPDATE;"
        ),
    }
}

/// Selects one row with the time, then the id and state, in hexadecimal, of each of `ids` that
/// exists.
pub fn read(dialect: Dialect, ids: &[u128]) -> String {
    let rows = match dialect {
        // The subquery prevents the planner from estimating each id separately.
        Dialect::Postgres => format!(
            "SELECT encode(uuid_send(id), 'hex'), encode(state, 'hex') FROM tidegate_counters \
             WHERE id = ANY((SELECT '{{{}}}'::uuid[])::uuid[])",
            join_with_commas(ids, |id| hex::encode(id.to_be_bytes()))
        ),
        _ => format!(
            "SELECT HEX(id), HEX(state) FROM tidegate_counters WHERE id IN (x'{}')",
            join_with(ids, "',x'", |id| hex::encode(id.to_be_bytes()))
        ),
    };
    format!("SELECT {}; {rows}", get_time_expression(dialect))
}

/// Upserts `rows`, if there are any, and commits.
pub fn commit(dialect: Dialect, rows: &[Change]) -> String {
    let values = match dialect {
        _ if rows.is_empty() => return "COMMIT".to_owned(),
        Dialect::Postgres => format!(
            "SELECT id, decode(state, 'hex'), expires_ms \
             FROM unnest('{{{}}}'::uuid[], '{{{}}}'::text[], '{{{}}}'::bigint[]) \
             AS changes (id, state, expires_ms)",
            join_with_commas(rows, |row| hex::encode(row.id.to_be_bytes())),
            join_with_commas(rows, |row| hex::encode(&row.bytes)),
            join_with_commas(rows, |row| row.expires.0),
        ),
        _ => {
            let values = |Change { id, bytes, expires }: &Change| {
                format!(
                    "(x'{}',x'{}',{})",
                    hex::encode(id.to_be_bytes()),
                    hex::encode(bytes),
                    expires.0
                )
            };
            format!("VALUES {}", join_with_commas(rows, values))
        }
    };
    let columns = ["id", "state", "expires_ms"];
    let on_conflict = conflict_clause(dialect, "tidegate_counters", &columns, OnConflict::Replace);
    format!("INSERT INTO tidegate_counters {values} {on_conflict}; COMMIT")
}

/// Selects the number of rows that [`sweep`] would delete. It reads them, so that they are in the
/// server's cache during the sweep, which blocks all nodes.
pub fn count_expired(dialect: Dialect, cutoff: Millis) -> String {
    format!("SELECT COUNT(state) FROM (SELECT state {}) idle", select_expired(dialect, cutoff))
}

/// Deletes the rows that expired first, and commits. It requires every stripe's lock.
pub fn sweep(dialect: Dialect, cutoff: Millis) -> String {
    let rows = select_expired(dialect, cutoff);
    match dialect {
        Dialect::Sqlite => {
            format!("DELETE FROM tidegate_counters WHERE id IN (SELECT id {rows}); COMMIT")
        }
        Dialect::Postgres => {
            format!(
                "DELETE FROM tidegate_counters WHERE ctid = ANY(ARRAY(SELECT ctid {rows})); COMMIT"
            )
        }
        Dialect::Mysql => format!("DELETE {rows}; COMMIT"),
    }
}

/// Inserts a prefix and its secret, unless the prefix already has one.
pub fn insert_secret(dialect: Dialect) -> &'static str {
    match dialect {
        Dialect::Mysql => "INSERT IGNORE INTO tidegate_secrets VALUES (?, ?)",
        _ => "INSERT INTO tidegate_secrets VALUES (?, ?) ON CONFLICT DO NOTHING",
    }
}

pub const READ_SECRET: &str = "SELECT secret FROM tidegate_secrets WHERE prefix = ?";

/// `cutoff` protects live rows from a step forward of the database's clock.
fn select_expired(dialect: Dialect, Millis(cutoff): Millis) -> String {
    let now = get_time_expression(dialect);
    format!(
        "FROM tidegate_counters WHERE expires_ms <= (SELECT {now}) AND expires_ms <= {cutoff} \
         ORDER BY expires_ms LIMIT {ROWS_PER_SWEEP}"
    )
}

/// Returns an expression for the statement's time in Unix milliseconds, in any session time zone.
fn get_time_expression(dialect: Dialect) -> &'static str {
    match dialect {
        Dialect::Sqlite => "CAST(round(unixepoch('subsec') * 1000) AS INTEGER)",
        Dialect::Postgres => "floor(date_part('epoch', clock_timestamp()) * 1000)::bigint",
        Dialect::Mysql => "TIMESTAMPDIFF(MICROSECOND, '1970-01-01', UTC_TIMESTAMP(3)) DIV 1000",
    }
}

fn join_with_commas<'a, T, D: Display>(items: &'a [T], format: impl Fn(&'a T) -> D) -> String {
    join_with(items, ",", format)
}

fn join_with<'a, T, D: Display>(
    items: &'a [T],
    separator: &str,
    format: impl Fn(&'a T) -> D,
) -> String {
    let mut text = String::new();
    for (index, item) in items.iter().enumerate() {
        let _ = write!(text, "{}{}", if index == 0 { "" } else { separator }, format(item));
    }
    text
}
