//! Redacts the audit rows that were written before one of their values became a secret.

use super::query::Cursor;
use super::record::{ALLOWED, compute_stream_id, hash_rule, split_truncated, to_storable};
use super::sink::LoggedRequest;
use super::stored_text::{redact_stored_value, replace_key_part};
use super::table::{Totals, adjust_totals, lock_old_rows};
use crate::clock::Millis;
use crate::database::{Database, Result};
use crate::policy::{Policy, strip_ipv6_prefix};
use crate::sql::connection::{Connection, Row, Value};

const ROWS_PER_PAGE: usize = 1_000;

/// The new columns of a row, and the values that it no longer shows.
struct RedactedRow {
    client: String,
    request: String,
    secrets: Vec<String>,
}

/// Returns `None` if the row with `client` and `request` shows no secret.
fn redact_row(policy: &Policy, client: &str, request: &str) -> Option<RedactedRow> {
    let mut request: LoggedRequest<'_> = serde_json::from_str(request).ok()?;
    let is_truncated = split_truncated(client).is_some();
    let mut redacted_client = client.to_owned();
    let mut secrets = Vec::new();
    for (name, value) in &mut request.attributes {
        // `client` has an IPv6 address with its prefix length.
        let is_network = |part: &&str| name == "ip" && strip_ipv6_prefix(part) == *value;
        let part = client.split([' ', ',']).find(is_network).unwrap_or(value);
        let Some(digest) = redact_stored_value(policy, name, part) else { continue };
        let replaced = replace_key_part(&redacted_client, part, &digest);
        // A cost and a plan are not part of the key, and are never logged as digests.
        if replaced != redacted_client || (is_truncated && name != "plan") {
            redacted_client = replaced;
            secrets.push(part.to_owned());
            *value = digest.into();
        }
    }
    if secrets.is_empty() {
        return None;
    }
    if split_truncated(&redacted_client).is_some() {
        let attributes = request.attributes.iter().filter(|(name, _)| *name != "plan");
        redacted_client = Vec::from_iter(attributes.map(|(_, value)| &**value)).join(", ");
    }
    secrets.retain(|value| split_truncated(value).is_none());
    let request = serde_json::to_string(&request).expect("serializing to memory cannot fail");
    Some(RedactedRow { client: to_storable(&redacted_client).into_owned(), request, secrets })
}

async fn read_page(
    connection: &mut Connection,
    is_complete: bool,
    after: Cursor,
) -> Result<Vec<Row>> {
    let sql = format!(
        "SELECT at_ms, id, client, request, rule, outcome, times FROM tidegate_audit \
         WHERE complete = ? AND at_ms >= ? AND (at_ms > ? OR id > ?) \
         ORDER BY at_ms, id LIMIT {ROWS_PER_PAGE}"
    );
    connection
        .run(&sql, &[is_complete.into(), after.at_ms, after.at_ms, after.id].map(Value::Number))
        .await
}

fn list_redactions<'r>(policy: &Policy, rows: &'r [Row]) -> Result<Vec<(&'r Row, RedactedRow)>> {
    let mut redactions = Vec::new();
    for row in rows {
        redactions.extend(redact_row(policy, row.text(2)?, row.text(3)?).map(|new| (row, new)));
    }
    Ok(redactions)
}

/// Updates the rows, and moves their totals to their new clients.
async fn write_redactions(
    connection: &mut Connection,
    is_complete: bool,
    redactions: &[(&Row, RedactedRow)],
) -> Result<()> {
    const SQL: &str = "UPDATE tidegate_audit SET client = ?, request = ?, stream = ? \
                       WHERE complete = ? AND at_ms = ? AND id = ?";
    let mut totals = Totals::default();
    for (row, RedactedRow { client, request, .. }) in redactions {
        let is_allowed = row.text(5)? == ALLOWED;
        let is_duplicate = row.number(6)? == 0;
        let stream = compute_stream_id(client, hash_rule(row.text(4)?), is_duplicate, is_allowed);
        let numbers =
            [stream, is_complete.into(), row.number(0)?, row.number(1)?].map(Value::Number);
        connection
            .run(SQL, &[&[Value::Text(client), Value::Text(request)], &numbers[..]].concat())
            .await?;
        if is_complete && !is_duplicate {
            for (client, delta) in [(row.text(2)?, -1), (client, 1)] {
                let [requests, refused] = totals.entry(client).or_default();
                *requests += delta;
                *refused += delta * i64::from(!is_allowed);
            }
        }
    }
    adjust_totals(connection, totals).await
}

impl Cursor {
    /// Returns the position before the rows of the time `at_ms`.
    pub(crate) fn from_time(at_ms: i64) -> Self {
        Self { at_ms, id: 0 }
    }

    pub(crate) fn at_ms(self) -> i64 {
        self.at_ms
    }
}

impl Database {
    /// Redacts the page that follows `after`, among the rows of `audit: all` rules if `is_complete`, and
    /// otherwise among the others. Returns the position of its last row, unless it is empty.
    pub(crate) async fn redact_audit_page(
        &self,
        policy: &Policy,
        is_complete: bool,
        after: Cursor,
        now: Millis,
    ) -> Result<Option<Cursor>> {
        self.run_for_caller(async {
            let mut connection = self.0.pool.connection().await?;
            connection.begin(false).await?;
            let mut rows = read_page(&mut connection, is_complete, after).await?;
            // Most pages need no change, and so take no lock.
            if !list_redactions(policy, &rows)?.is_empty() {
                connection.commit().await?;
                lock_old_rows(&mut connection).await?;
                rows = read_page(&mut connection, is_complete, after).await?;
                let redactions = list_redactions(policy, &rows)?;
                for secret in redactions.iter().flat_map(|(_, row)| &row.secrets) {
                    self.0.secrets.add_recent(secret.as_bytes(), now);
                }
                write_redactions(&mut connection, is_complete, &redactions).await?;
            }
            connection.commit().await?;
            rows.last()
                .map(|row| Ok(Cursor { at_ms: row.number(0)?, id: row.number(1)? }))
                .transpose()
        })
        .await
    }
}
