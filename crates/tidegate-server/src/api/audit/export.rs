//! Streams the audit log as CSV or JSON Lines, one page at a time.

use std::borrow::Cow;

use anyhow::Result;
use axum::body::Body;
use axum::http::header::{CONTENT_DISPOSITION, CONTENT_TYPE};
use axum::response::{IntoResponse, Response};
use futures_util::{StreamExt, stream};
use serde::Serialize;
use serde_json::{Map, Value};
use tidegate::database::{AuditEntry, AuditPage, AuditQuery, Database};

use super::filters::Format;
use crate::base::format::format_timestamp;

/// The byte order mark makes spreadsheets decode the file as UTF-8.
const CSV_HEADER: &str = "\u{feff}id,clientId,algorithm,allowed,timestamp,reason,count\r\n";

type Encoder = fn(&[AuditEntry]) -> Result<Vec<u8>>;

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Line<'a> {
    time: String,
    id: u64,
    client_id: &'a str,
    allowed: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    reason: Option<&'a str>,
    count: u64,
    #[serde(flatten)]
    request: Map<String, Value>,
}

/// A database error aborts the connection, so that a truncated export cannot appear complete.
pub fn stream_export(
    database: Database,
    query: AuditQuery,
    first_page: AuditPage,
    format: Format,
) -> Response {
    let (header, content_type, disposition, encode): (_, _, _, Encoder) = match format {
        Format::Csv => {
            (CSV_HEADER, "text/csv; charset=utf-8", "attachment; filename=audit.csv", encode_csv)
        }
        _ => ("", "application/jsonl", "attachment; filename=audit.jsonl", encode_json_lines),
    };
    let rest = stream::try_unfold(first_page.next, move |after| {
        let (database, mut query) = (database.clone(), query.clone());
        async move {
            query.after = after;
            if after.is_none() {
                return anyhow::Ok(None);
            }
            let page = database.audit(&query).await?;
            Ok(Some((encode(&page.entries)?, page.next)))
        }
    });
    let chunks = stream::iter([Ok(header.into()), encode(&first_page.entries)]).chain(rest);
    ([(CONTENT_TYPE, content_type), (CONTENT_DISPOSITION, disposition)], Body::from_stream(chunks))
        .into_response()
}

fn encode_csv(entries: &[AuditEntry]) -> Result<Vec<u8>> {
    let mut builder = csv::WriterBuilder::new();
    // Every field is quoted, because some spreadsheets also split at semicolons.
    builder.quote_style(csv::QuoteStyle::Always).terminator(csv::Terminator::CRLF);
    let mut writer = builder.from_writer(Vec::new());
    for AuditEntry { id, at, client, rule, reason, count, .. } in entries {
        writer.serialize((
            id,
            escape_formula(client),
            escape_formula(rule),
            reason.is_none(),
            format_timestamp(*at),
            reason,
            count,
        ))?;
    }
    Ok(writer.into_inner()?)
}

/// Escapes `cell` if a spreadsheet would evaluate it as a formula.
fn escape_formula(cell: &str) -> Cow<'_, str> {
    const FORMULA_PREFIXES: [char; 8] = ['=', '+', '-', '@', '＝', '＋', '－', '＠'];
    let needs_escape = cell.trim_start().starts_with(FORMULA_PREFIXES)
        || cell.starts_with(['\t', '\r', '\n', '\'']);
    if needs_escape { format!("'{cell}").into() } else { cell.into() }
}

fn encode_json_lines(entries: &[AuditEntry]) -> Result<Vec<u8>> {
    let mut lines = Vec::new();
    for AuditEntry { id, at, client, reason, count, request, .. } in entries {
        let line = Line {
            time: format_timestamp(*at),
            id: *id,
            client_id: client,
            allowed: reason.is_none(),
            reason: reason.as_deref(),
            count: *count,
            request: serde_json::from_str(request)?,
        };
        serde_json::to_writer(&mut lines, &line)?;
        lines.push(b'\n');
    }
    Ok(lines)
}
