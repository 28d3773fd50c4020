//! The query string of a request for the audit log.

use tidegate::database::AuditQuery;
use utoipa::IntoParams;

use crate::base::format::parse_timestamp;
use crate::web::read_query;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Format {
    Json,
    Csv,
    JsonLines,
}

#[derive(IntoParams)]
#[into_params(parameter_in = Query)]
#[expect(dead_code, reason = "describes what `parse_filters` reads")]
pub struct Filters {
    /// Only rows from this time on, in RFC 3339.
    #[param(format = DateTime)]
    from: Option<String>,
    /// Only rows before this time.
    #[param(format = DateTime)]
    to: Option<String>,
    /// Only this rule's rows.
    rule: Option<String>,
    /// `allowed` or `refused`.
    #[param(pattern = "^(allowed|refused)$")]
    outcome: Option<String>,
    /// `json` for a page; `csv` or `jsonl` for every row.
    #[param(pattern = "^(json|csv|jsonl)$")]
    format: Option<String>,
    /// The cursor from the `Link` header of the previous page.
    after: Option<String>,
}

pub fn parse_filters(text: &str) -> Result<(AuditQuery, Format), String> {
    let [client, from, to, rule, outcome, format, after] =
        read_query(text, ["clientId", "from", "to", "rule", "outcome", "format", "after"])?;
    // An unescaped `+` in a UTC offset is decoded as a space.
    let parse_time = |name, text: String| {
        parse_timestamp(name, &text).or_else(|_| parse_timestamp(name, &text.replace(' ', "+")))
    };
    let mut query = AuditQuery::default();
    query.client = client;
    query.rule = rule;
    query.from = from.map(|text| parse_time("from", text)).transpose()?;
    query.to = to.map(|text| parse_time("to", text)).transpose()?;
    query.after =
        after.map(|text| text.parse()).transpose().map_err(|error| format!("`after`: {error}"))?;
    query.is_allowed = match outcome.map(|outcome| outcome.to_ascii_lowercase()).as_deref() {
        None => None,
        Some("allowed") => Some(true),
        Some("refused") => Some(false),
        Some(_) => return Err("`outcome` must be `allowed` or `refused`".into()),
    };
    let format = match format.map(|format| format.to_ascii_lowercase()).as_deref() {
        None | Some("json") => Format::Json,
        Some("csv") => Format::Csv,
        Some("jsonl") => Format::JsonLines,
        Some(_) => return Err("`format` must be `json`, `csv` or `jsonl`".into()),
    };
    Ok((query, format))
}

/// Returns the query string `text` with its cursor set to `after`.
pub fn with_after(text: &str, after: impl ToString) -> String {
    let other_pairs = form_urlencoded::parse(text.as_bytes()).filter(|(name, _)| name != "after");
    let mut next = form_urlencoded::Serializer::new(String::new());
    next.extend_pairs(other_pairs).append_pair("after", &after.to_string()).finish()
}
