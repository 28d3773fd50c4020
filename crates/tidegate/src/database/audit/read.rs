//! Reads the audit log, in time that is independent of its size.

use super::query::{AuditEntry, AuditPage, AuditQuery, AuditStats, Cursor};
use super::record::{
    ALLOWED, DUPLICATE_BIT, compute_stream_id, compute_stream_range, hash_rule, to_storable,
};
use crate::clock::Millis;
use crate::database::Result;
use crate::policy::redact_secret;
use crate::sql::connection::{Connection, Row, Value};
use crate::sql::pool::Pool;

/// Returns the two forms in which `client` can be logged: as text, and as the digest of a secret.
pub(super) fn list_logged_forms(client: &str) -> [String; 2] {
    [to_storable(client).into_owned(), redact_secret(client.as_bytes())]
}

pub async fn read_stats(pool: &Pool, client: &str) -> Result<Option<AuditStats>> {
    const SQL: &str = "SELECT requests, refused FROM tidegate_audit_totals WHERE client IN (?, ?)";
    let clients = list_logged_forms(client);
    let mut stats = None;
    for row in pool
        .connection()
        .await?
        .run(SQL, &clients.each_ref().map(|client| Value::Text(client)))
        .await?
    {
        let stats = stats.get_or_insert(AuditStats { requests: 0, refused: 0 });
        stats.requests += row.number(0)? as u64;
        stats.refused += row.number(1)? as u64;
    }
    Ok(stats)
}

pub async fn read_page(pool: &Pool, query: &AuditQuery) -> Result<AuditPage> {
    let mut connection = pool.connection().await?;
    let mut entries = Vec::new();
    connection.begin(false).await?;
    let clients = query.client.as_deref().map(list_logged_forms);
    // Each condition selects an index range in time order. The page is the start of their merge.
    let mut ranges = Vec::new();
    for client in clients.iter().flatten() {
        let streams = find_streams(&mut connection, client, query).await?;
        ranges.extend(
            streams.into_iter().map(|stream| ("stream = ?".to_owned(), vec![stream.into()])),
        );
    }
    let rule = query.rule.as_deref().map(to_storable);
    if clients.is_none() {
        ranges.extend(
            [0, 1].map(|complete| build_log_condition(complete, rule.as_deref(), query.is_allowed)),
        );
    }
    let to_integer = |time: Millis| time.min(Millis::LATEST).0 as i64;
    let from = Cursor { at_ms: query.from.map_or(0, to_integer), id: 0 };
    let Cursor { at_ms, id } = from.max(query.after.unwrap_or(from));
    for (condition, mut values) in ranges {
        let sql = format!(
            "SELECT id, at_ms, client, rule, outcome, times, request FROM tidegate_audit \
             WHERE {condition} AND at_ms >= ? AND at_ms < ? AND (at_ms > ? OR id > ?) \
             ORDER BY at_ms, id LIMIT {}",
            AuditQuery::PAGE + 1
        );
        values.extend([at_ms, query.to.map_or(i64::MAX, to_integer), at_ms, id].map(Value::from));
        for row in connection.run(&sql, &values).await? {
            entries.push(parse_entry(&row)?);
        }
        entries.sort_by_key(|entry| (entry.at, entry.id));
        entries.truncate(AuditQuery::PAGE + 1);
    }
    connection.commit().await?;

    let has_more = entries.len() > AuditQuery::PAGE;
    entries.truncate(AuditQuery::PAGE);
    let to_cursor = |last: &AuditEntry| Cursor { at_ms: last.at.0 as i64, id: last.id as i64 };
    let next = entries.last().filter(|_| has_more).map(to_cursor);
    // Stream ids are hashes, so two clients or two rules may share one.
    entries.retain(|entry| {
        clients.as_ref().is_none_or(|clients| clients.contains(&entry.client))
            && query.rule.as_ref().is_none_or(|rule| *rule == entry.rule)
    });
    Ok(AuditPage { entries, next })
}

fn build_log_condition(
    complete: i64,
    rule: Option<&str>,
    is_allowed: Option<bool>,
) -> (String, Vec<Value<'_>>) {
    let rule_condition = if rule.is_some() { "AND rule = ?" } else { "AND times > 0" };
    let outcome_condition = is_allowed.map_or_default(|is_allowed| {
        format!("AND outcome {} '{ALLOWED}'", if is_allowed { "=" } else { "<>" })
    });
    let values = [complete.into()].into_iter().chain(rule.map(Value::from));
    (format!("complete = ? {rule_condition} {outcome_condition}"), values.collect())
}

/// Returns the streams of `client` that `query` selects. Each takes one index seek.
pub(super) async fn find_streams(
    connection: &mut Connection,
    client: &str,
    query: &AuditQuery,
) -> Result<Vec<i64>> {
    const NEXT_STREAM_SQL: &str = "SELECT stream FROM tidegate_audit WHERE stream >= ? AND stream <= ? ORDER BY stream LIMIT 1";
    let mut range = match query.rule.as_deref().map(hash_rule) {
        Some(rule) => {
            compute_stream_id(client, rule, false, false)
                ..=compute_stream_id(client, rule, true, true)
        }
        None => compute_stream_range(client),
    };
    let mut streams = Vec::new();
    while let [row] = &connection
        .run(NEXT_STREAM_SQL, &[(*range.start()).into(), (*range.end()).into()])
        .await?[..]
    {
        let found = row.number(0)?;
        let is_visible = query.rule.is_some() || found & DUPLICATE_BIT == 0;
        if is_visible
            && query.is_allowed.is_none_or(|is_allowed| i64::from(is_allowed) == found & 1)
        {
            streams.push(found);
        }
        let Some(next) = found.checked_add(1) else { break };
        range = next..=*range.end();
    }
    Ok(streams)
}

pub(super) fn parse_entry(row: &Row) -> Result<AuditEntry> {
    Ok(AuditEntry {
        id: row.number(0)? as u64,
        at: Millis(row.number(1)? as u64),
        client: row.text(2)?.to_owned(),
        rule: row.text(3)?.to_owned(),
        reason: Some(row.text(4)?).filter(|&outcome| outcome != ALLOWED).map(String::from),
        count: row.number(5)?.max(1) as u64,
        request: row.text(6)?.to_owned(),
    })
}
