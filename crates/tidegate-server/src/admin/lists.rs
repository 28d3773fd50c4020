//! `/admin/exempt` and `/admin/deny`.

use axum::Json;
use axum::body::Body;
use axum::http::StatusCode;
use axum::response::Response;
use serde::Serialize;
use serde_json::Value;
use tidegate::admin::{Entry, List};
use utoipa::ToSchema;

use super::extract::{
    AdminRequest, PathSegment, decode_utf8, parse_embedded_json, with_change_headers,
};
use crate::base::format::format_timestamp;
use crate::web::{ApiError, read_body};

/// An entry of `exempt` or `deny`.
#[derive(Serialize, ToSchema)]
#[schema(as = Entry, examples(json!({"match": {"ip": "203.0.113.0/24"}, "expires": "2030-01-31T12:00:00Z"})))]
pub struct ListedEntry {
    /// A digest of what it matches.
    #[schema(read_only, required = false)]
    id: String,
    /// Attributes and their patterns.
    #[schema(value_type = Object)]
    r#match: Value,
    /// When the entry expires.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(format = DateTime)]
    expires: Option<String>,
    /// Why it was added.
    #[serde(skip_serializing_if = "Option::is_none")]
    note: Option<String>,
    /// `file`, `added` or `replaced`; or, if it is inactive, `deleted` or `unfit`.
    #[schema(read_only, required = false)]
    origin: &'static str,
}

#[derive(Serialize, ToSchema)]
pub struct Entries {
    entries: Vec<ListedEntry>,
}

impl From<Entry> for ListedEntry {
    fn from(Entry { id, json, expires, note, origin, .. }: Entry) -> Self {
        let expires = expires.map(format_timestamp);
        Self { id, r#match: parse_embedded_json(&json), expires, note, origin: origin.as_str() }
    }
}

async fn read_list(list: List, request: AdminRequest) -> Result<Json<Entries>, ApiError> {
    let [] = request.parse_query([])?;
    let entries = request.admin.entries(list).await?;
    Ok(Json(Entries { entries: entries.into_iter().map(ListedEntry::from).collect() }))
}

async fn add_to_list(list: List, request: AdminRequest, body: Body) -> Result<Response, ApiError> {
    let [] = request.parse_query([])?;
    let body = read_body(body).await?;
    let (entry, change) = request.admin.add_entry(list, decode_utf8(&body)?, None, None).await?;
    Ok(with_change_headers(change, Json(ListedEntry::from(entry))))
}

async fn remove_from_list(
    list: List,
    request: AdminRequest,
    id: PathSegment,
) -> Result<Response, ApiError> {
    Ok(with_change_headers(request.admin.remove_entry(list, &id?).await?, StatusCode::NO_CONTENT))
}

/// utoipa requires a separate function for each path.
macro_rules! define_handlers {
    ($module:ident, $list:expr, $path:literal, $entry_path:literal, [$list_id:literal, $add_id:literal, $remove_id:literal]) => {
        pub mod $module {
            use super::*;

            /// List the entries
            #[utoipa::path(get, path = $path, tag = "Admin", operation_id = $list_id, security(("admin" = [])), responses(
                (status = 200, description = "The active entries, followed by the inactive ones", body = Entries),
                (status = 401, description = "No admin token", body = ApiError),
            ))]
            pub async fn list_entries(request: AdminRequest) -> Result<Json<Entries>, ApiError> {
                read_list($list, request).await
            }

            /// Add an entry
            #[utoipa::path(post, path = $path, tag = "Admin", operation_id = $add_id, security(("admin" = [])), request_body = ListedEntry, responses(
                (status = 200, description = "The entry", body = ListedEntry),
                (status = "4XX", description = "400 bad input, 401 no admin token, 409 the entry exists with another expiry, or nodes have different databases", body = ApiError),
                (status = 503, description = "The database is unavailable", body = ApiError),
            ))]
            pub async fn add_entry(request: AdminRequest, body: Body) -> Result<Response, ApiError> {
                add_to_list($list, request, body).await
            }

            /// Remove an entry
            #[utoipa::path(delete, path = $entry_path, tag = "Admin", operation_id = $remove_id, security(("admin" = [])), params(("id" = String, Path)), responses(
                (status = 204, description = "The entry is inactive"),
                (status = "4XX", description = "401 no admin token, 404 no such entry, 409 nodes have different databases", body = ApiError),
                (status = 503, description = "The database is unavailable", body = ApiError),
            ))]
            pub async fn remove_entry(request: AdminRequest, id: PathSegment) -> Result<Response, ApiError> {
                remove_from_list($list, request, id).await
            }
        }
    };
}

define_handlers!(
    exempt,
    List::Exempt,
    "/admin/exempt",
    "/admin/exempt/{id}",
    ["list_exempt", "add_exempt", "remove_exempt"]
);
define_handlers!(
    deny,
    List::Deny,
    "/admin/deny",
    "/admin/deny/{id}",
    ["list_deny", "add_deny", "remove_deny"]
);
