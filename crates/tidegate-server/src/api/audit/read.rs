//! `GET /api/rate-limit/audit` and `/stats`.

use axum::Json;
use axum::extract::rejection::PathRejection;
use axum::extract::{Path, State};
use axum::http::header::LINK;
use axum::http::{HeaderValue, StatusCode, Uri};
use axum::response::{IntoResponse, Response};
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use serde::Serialize;
use tidegate::Gate;
use tidegate::database::{AuditEntry, AuditStats, Database};
use utoipa::ToSchema;

use super::export;
use super::filters::{self, Filters, Format};
use crate::base::format::format_timestamp;
use crate::web::ApiError;

/// One decision, or one key's refusals within a second.
#[derive(Serialize, ToSchema)]
#[serde(rename_all = "camelCase")]
#[schema(as = AuditEntry)]
struct Entry<'a> {
    id: u64,
    /// The key that the rule counted, with each secret replaced by its digest.
    client_id: &'a str,
    /// The rule.
    algorithm: &'a str,
    allowed: bool,
    #[schema(format = DateTime)]
    timestamp: String,
    /// Why it was refused.
    #[serde(skip_serializing_if = "Option::is_none")]
    reason: Option<&'a str>,
    /// The number of aggregated refusals, if more than one.
    #[serde(skip_serializing_if = "Option::is_none")]
    count: Option<u64>,
}

/// A client's totals under `audit: all` rules.
#[derive(Serialize, ToSchema)]
#[serde(rename_all = "camelCase")]
#[schema(as = ClientStats)]
pub struct Stats {
    client_id: String,
    total_requests: u64,
    blocked_count: u64,
    /// The percentage that was allowed, to two decimals.
    allow_rate: f64,
}

fn get_database(gate: &Gate) -> &Database {
    gate.database().expect("the server always has a database")
}

/// Read a client's audit log
///
/// Rows are in chronological order, 1,000 per page. The `Link` header points to the next page.
#[utoipa::path(get, path = "/api/rate-limit/audit/{clientId}", tag = "Audit", operation_id = "audit", params(("clientId" = String, Path), Filters), responses(
    (status = 200, description = "The rows", content(([Entry] = "application/json"), (String = "text/csv"), (String = "application/jsonl"))),
    (status = "4XX", description = "400 bad input, 403 not a client, 404 nothing is logged", body = ApiError),
    (status = 503, description = "The database is unavailable", body = ApiError),
))]
pub async fn get_client_log(
    State(gate): State<Gate>,
    client: Result<Path<String>, PathRejection>,
    uri: Uri,
) -> Result<Response, ApiError> {
    query_log(get_database(&gate), Some(client?.0), &uri).await
}

/// Read the entire audit log
///
/// Without `clientId`, it requires the admin token.
#[utoipa::path(get, path = "/api/rate-limit/audit", tag = "Audit", operation_id = "whole_log", security((), ("token" = []), ("admin" = [])), params(("clientId" = Option<String>, Query), Filters), responses(
    (status = 200, description = "The rows", content(([Entry] = "application/json"), (String = "text/csv"), (String = "application/jsonl"))),
    (status = "4XX", description = "400 bad input, 401 no admin token, 403 not a client, 404 nothing is logged", body = ApiError),
    (status = 503, description = "The database is unavailable", body = ApiError),
))]
pub async fn get_full_log(State(gate): State<Gate>, uri: Uri) -> Result<Response, ApiError> {
    query_log(get_database(&gate), None, &uri).await
}

async fn query_log(
    database: &Database,
    client: Option<String>,
    uri: &Uri,
) -> Result<Response, ApiError> {
    let text = uri.query().unwrap_or_default();
    let (mut query, format) = filters::parse_filters(text).map_err(ApiError::bad_request)?;
    // The segment is encoded again, because the request's path may contain link delimiters.
    let segment =
        client.as_ref().map(|client| format!("/{}", utf8_percent_encode(client, NON_ALPHANUMERIC)));
    if client.is_some() && std::mem::replace(&mut query.client, client).is_some() {
        return Err(ApiError::bad_request("`clientId` is given twice"));
    }
    let page = database.audit(&query).await?;
    let is_filtered = query.rule.is_some()
        || query.is_allowed.is_some()
        || query.after.is_some()
        || query.from.or(query.to).is_some();
    if query.client.is_some() && !is_filtered && page.entries.is_empty() && page.next.is_none() {
        return Err(ApiError::new(StatusCode::NOT_FOUND, "nothing is logged for this client"));
    }
    if format != Format::Json {
        return Ok(export::stream_export(database.clone(), query, page, format));
    }
    let mut response = Json(Vec::from_iter(page.entries.iter().map(to_entry))).into_response();
    if let Some(next) = page.next {
        let (segment, query) = (segment.unwrap_or_default(), filters::with_after(text, next));
        let link = format!("</api/rate-limit/audit{segment}?{query}>; rel=\"next\"");
        response
            .headers_mut()
            .insert(LINK, HeaderValue::try_from(link).expect("the link is percent-encoded"));
    }
    Ok(response)
}

fn to_entry(entry: &AuditEntry) -> Entry<'_> {
    Entry {
        id: entry.id,
        client_id: &entry.client,
        algorithm: &entry.rule,
        allowed: entry.reason.is_none(),
        timestamp: format_timestamp(entry.at),
        reason: entry.reason.as_deref(),
        count: (entry.count > 1).then_some(entry.count),
    }
}

/// Read a client's totals
#[utoipa::path(get, path = "/api/rate-limit/stats/{clientId}", tag = "Audit", operation_id = "stats", params(("clientId" = String, Path)), responses(
    (status = 200, description = "The totals", body = Stats),
    (status = "4XX", description = "403 not a client, 404 nothing is logged", body = ApiError),
    (status = 503, description = "The database is unavailable", body = ApiError),
))]
pub async fn get_stats(
    State(gate): State<Gate>,
    client: Result<Path<String>, PathRejection>,
    uri: Uri,
) -> Result<Json<Stats>, ApiError> {
    if uri.query().is_some_and(|query| !query.is_empty()) {
        return Err(ApiError::bad_request("stats cover the entire log and accept no filter"));
    }
    query_stats(&gate, client?.0).await
}

/// Serves the ids `.` and `..`, which HTTP clients remove from a path.
pub async fn get_stats_by_query(
    State(gate): State<Gate>,
    uri: Uri,
) -> Result<Json<Stats>, ApiError> {
    let mut parameters = form_urlencoded::parse(uri.query().unwrap_or_default().as_bytes());
    match (parameters.next(), parameters.next()) {
        (Some((name, client)), None) if name == "clientId" => {
            query_stats(&gate, client.into()).await
        }
        _ => Err(ApiError::bad_request(
            "expected the client in the path, or `clientId` as the only parameter",
        )),
    }
}

async fn query_stats(gate: &Gate, client_id: String) -> Result<Json<Stats>, ApiError> {
    let not_found =
        || ApiError::new(StatusCode::NOT_FOUND, "no `audit: all` rule has logged this client");
    let AuditStats { requests, refused, .. } =
        get_database(gate).stats(&client_id).await?.ok_or_else(not_found)?;
    let allow_rate = (10_000.0 * (requests - refused) as f64 / requests as f64).round() / 100.0;
    Ok(Json(Stats { client_id, total_requests: requests, blocked_count: refused, allow_rate }))
}
