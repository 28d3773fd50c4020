//! `/admin/config`.

use axum::body::Body;
use axum::response::Response;
use serde::Serialize;
use serde_json::Value;
use utoipa::ToSchema;

use super::changes::{ChangeResponse, build_change_response};
use super::extract::{AdminRequest, PreconditionHeaders, build_document_response, decode_utf8};
use crate::web::{ApiError, read_large_body};

const MAX_IMPORT_MIB: usize = 16;

/// The keys `enabled`, `response`, `exempt`, `deny` and `rules` of a rules file.
#[derive(Serialize, ToSchema)]
#[schema(value_type = Object, examples(json!({"rules": [{"name": "api", "by": "user", "limit": "100/1m"}]})))]
pub struct RulesFile(Value);

/// Export the rules
///
/// Returns the active rules, without secrets.
#[utoipa::path(get, path = "/admin/config", tag = "Admin", operation_id = "export_rules", security(("admin" = [])),
    params(("format" = Option<String>, Query, pattern = "^(json|yaml)$", description = "`json` or `yaml`")), responses(
    (status = 200, description = "The rules", content((RulesFile = "application/json"), (RulesFile = "application/yaml")), headers(("ETag" = String))),
    (status = "4XX", description = "400 bad input, 401 no admin token", body = ApiError),
))]
pub async fn export_rules(request: AdminRequest) -> Result<Response, ApiError> {
    let format = request.parse_format()?;
    let (text, version) = request.admin.export(format).await?;
    Ok(build_document_response(format, text, &version))
}

/// Import rules
///
/// Replaces all active rules in one change.
#[utoipa::path(put, path = "/admin/config", tag = "Admin", operation_id = "import_rules", security(("admin" = [])), params(PreconditionHeaders),
    request_body(content((RulesFile = "application/json"), (RulesFile = "application/yaml"))), responses(
    (status = 200, description = "The change", body = ChangeResponse),
    (status = 204, description = "The rules are unchanged"),
    (status = "4XX", description = "400 bad input, 401 no admin token, 409 nodes have different databases, 412 the rules have changed, 413 above 16 MiB, 428 it needs If-Match", body = ApiError),
    (status = 503, description = "The database is unavailable", body = ApiError),
))]
pub async fn import_rules(request: AdminRequest, body: Body) -> Result<Response, ApiError> {
    let [] = request.parse_query([])?;
    let body = read_large_body(body, MAX_IMPORT_MIB).await?;
    Ok(build_change_response(
        request.admin.import(decode_utf8(&body)?, request.parse_precondition()?).await?,
    ))
}
