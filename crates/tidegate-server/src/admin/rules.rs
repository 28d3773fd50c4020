//! `/admin/rules`.

use axum::Json;
use axum::body::Body;
use axum::http::StatusCode;
use axum::http::header::CONTENT_TYPE;
use axum::response::Response;
use serde::Serialize;
use serde_json::Value;
use tidegate::admin::{Conflict, Format, Origin, RuleText};
use utoipa::ToSchema;

use super::extract::{
    AdminRequest, PathSegment, PreconditionHeaders, build_document_response, decode_utf8,
    parse_embedded_json, with_change_headers,
};
use crate::web::{ApiError, read_body};

/// A rule in the format of the rules file.
#[derive(Serialize, ToSchema)]
#[schema(value_type = Object, examples(json!({"by": "user", "limit": "100/1m"})))]
pub struct Rule(Value);

#[derive(Serialize, ToSchema)]
pub struct Rules {
    /// The active rules in order, followed by the inactive ones.
    rules: Vec<ListedRule>,
    /// The stored changes that conflict with the rules file.
    misfits: Vec<StoredConflict>,
}

#[derive(Serialize, ToSchema)]
struct ListedRule {
    name: String,
    /// `file`, `added` or `replaced`; or, if it is inactive, `deleted` or `unfit`.
    origin: &'static str,
    /// The version to send in If-Match.
    version: String,
    rule: Rule,
}

#[derive(Serialize, ToSchema)]
#[schema(as = Misfit)]
struct StoredConflict {
    message: String,
    /// For overrides, up to 20 of the subjects that have them.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    subjects: Vec<String>,
}

/// List the rules
#[utoipa::path(get, path = "/admin/rules", tag = "Admin", operation_id = "list_rules", security(("admin" = [])), responses(
    (status = 200, description = "The rules", body = Rules),
    (status = 401, description = "No admin token", body = ApiError),
))]
pub async fn list_rules(request: AdminRequest) -> Result<Json<Rules>, ApiError> {
    let [] = request.parse_query([])?;
    let to_response = |RuleText { name, json, version, origin, .. }| ListedRule {
        name,
        origin: origin.as_str(),
        version,
        rule: Rule(parse_embedded_json(&json)),
    };
    let rules = request.admin.rules().await?.into_iter().map(to_response).collect();
    let to_conflict = |Conflict { message, subjects, .. }| StoredConflict { message, subjects };
    let misfits = request.admin.gate().conflicts().into_iter().map(to_conflict).collect();
    Ok(Json(Rules { rules, misfits }))
}

/// Read a rule
///
/// The rule includes the file's `defaults`, and contains no secrets.
#[utoipa::path(get, path = "/admin/rules/{name}", tag = "Admin", operation_id = "get_rule", security(("admin" = [])),
    params(("name" = String, Path), ("format" = Option<String>, Query, pattern = "^(json|yaml)$", description = "`json` or `yaml`")), responses(
    (status = 200, description = "The rule", content((Rule = "application/json"), (Rule = "application/yaml")), headers(("ETag" = String))),
    (status = "4XX", description = "401 no admin token, 404 no such rule", body = ApiError),
))]
pub async fn get_rule(request: AdminRequest, name: PathSegment) -> Result<Response, ApiError> {
    let format = request.parse_format()?;
    let rule = request.admin.rule(&name?).await?;
    if rule.origin == Origin::Deleted {
        return Err(ApiError::new(StatusCode::NOT_FOUND, "this rule has been deleted"));
    }
    let text = if format == Format::Yaml { rule.yaml } else { rule.json };
    Ok(build_document_response(format, text, &rule.version))
}

/// Add or replace a rule
///
/// The rule overrides the rules file, and is active on every node within two seconds.
#[utoipa::path(put, path = "/admin/rules/{name}", tag = "Admin", operation_id = "put_rule", security(("admin" = [])),
    params(("name" = String, Path), ("before" = Option<String>, Query, description = "The rule to insert it before"), PreconditionHeaders),
    request_body(content((Rule = "application/json"), (Rule = "application/yaml"))), responses(
    (status = 200, description = "The rule, with a `warning` if its usage restarts from zero", body = Rule),
    (status = "4XX", description = "400 bad input, 401 no admin token, 409 nodes have different databases, 412 it has changed, 428 it needs If-Match", body = ApiError),
    (status = 503, description = "The database is unavailable", body = ApiError),
))]
pub async fn put_rule(
    request: AdminRequest,
    name: PathSegment,
    body: Body,
) -> Result<Response, ApiError> {
    let name = name?.0;
    let [before] = request.parse_query(["before"])?;
    let body = read_body(body).await?;
    let text = decode_utf8(&body)?;
    let precondition = request.parse_precondition()?;
    let change = request.admin.put_rule(Some(&name), text, before.as_deref(), precondition).await?;
    // The text is not parsed, as that would lose the order of the plans.
    let mut json = request.admin.rule(&name).await?.json;
    if let Some(warning) = change.as_ref().and_then(|change| change.warning.as_deref()) {
        json.insert_str(1, &format!("\n  \"warning\": {},", Value::from(warning)));
    }
    Ok(with_change_headers(change, ([(CONTENT_TYPE, "application/json")], json)))
}

/// Delete a rule, or revert it to the file's
#[utoipa::path(delete, path = "/admin/rules/{name}", tag = "Admin", operation_id = "delete_rule", security(("admin" = [])),
    params(("name" = String, Path), ("revert" = Option<bool>, Query, description = "Discard the stored changes and use the file's rule"), PreconditionHeaders), responses(
    (status = 204, description = "The rule is deleted or reverted", headers(("X-Tidegate-Warning" = String, description = "Present if the usage of a rule restarts from zero"))),
    (status = "4XX", description = "401 no admin token, 404 no such rule, 409 nodes have different databases, 412 it has changed", body = ApiError),
    (status = 503, description = "The database is unavailable", body = ApiError),
))]
pub async fn delete_rule(request: AdminRequest, name: PathSegment) -> Result<Response, ApiError> {
    let name = name?.0;
    let [revert] = request.parse_query(["revert"])?;
    let precondition = request.parse_precondition()?;
    let change = match revert.map_or(Ok(false), |flag| flag.to_ascii_lowercase().parse()) {
        Ok(false) => request.admin.delete_rule(&name, precondition).await?,
        Ok(true) => request.admin.revert_rule(&name, precondition).await?,
        Err(_) => return Err(ApiError::bad_request("`revert` must be true or false")),
    };
    Ok(with_change_headers(change, StatusCode::NO_CONTENT))
}
