//! `/admin/subjects/{attribute}/{value}`.

use axum::Json;
use axum::body::Body;
use axum::extract::Path;
use axum::extract::rejection::PathRejection;
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use serde::Deserialize;
use tidegate::Subject;
use tidegate::policy::{Policy, Rule};
use utoipa::IntoParams;

use super::extract::{AdminRequest, PreconditionHeaders, build_etag_header, with_change_headers};
use super::subject_body::{SubjectBody, SubjectPatch};
use crate::web::request::read_fields;
use crate::web::{ApiError, read_body};

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Path)]
pub struct SubjectPath {
    /// `user`, `tenant`, `key`, or any other attribute that rules count by.
    attribute: String,
    /// The attribute's value, percent-encoded, or the `sha256:` digest that is shown for it.
    value: String,
}

type SubjectParams = Result<Path<SubjectPath>, PathRejection>;

/// Read a subject
#[utoipa::path(get, path = "/admin/subjects/{attribute}/{value}", tag = "Admin", operation_id = "get_subject", security(("admin" = [])), params(SubjectPath), responses(
    (status = 200, description = "The subject, even if it has expired", body = SubjectBody, headers(("ETag" = String))),
    (status = "4XX", description = "400 bad input, 401 no admin token, 404 no such subject", body = ApiError),
    (status = 503, description = "The database is unavailable", body = ApiError),
))]
pub async fn get_subject(request: AdminRequest, name: SubjectParams) -> Result<Response, ApiError> {
    let Path(SubjectPath { attribute, value }) = name?;
    let not_found =
        || ApiError::new(StatusCode::NOT_FOUND, "this subject has no plan or overrides");
    let (subject, version) =
        request.admin.subject(&attribute, &value).await?.ok_or_else(not_found)?;
    Ok((build_etag_header(&version), Json(SubjectBody::from(subject))).into_response())
}

/// Set a subject's plan and overrides
///
/// The body replaces the existing subject, and is active on every node within two seconds. Usage is
/// unchanged.
#[utoipa::path(put, path = "/admin/subjects/{attribute}/{value}", tag = "Admin", operation_id = "put_subject", security(("admin" = [])), params(SubjectPath, PreconditionHeaders), request_body = SubjectBody, responses(
    (status = 200, description = "The subject", body = SubjectBody),
    (status = "4XX", description = "400 bad input, 401 no admin token, 409 nodes have different databases, 412 the subject has changed, 428 losing an override needs If-Match", body = ApiError),
    (status = 503, description = "The database is unavailable", body = ApiError),
))]
pub async fn put_subject(
    request: AdminRequest,
    name: SubjectParams,
    body: Body,
) -> Result<Response, ApiError> {
    let Path(SubjectPath { attribute, value }) = name?;
    let fields: SubjectBody =
        read_fields(&read_body(body).await?).map_err(ApiError::bad_request)?;
    let subject = Subject::try_from(fields).map_err(ApiError::bad_request)?;
    let precondition = request.parse_precondition()?;
    let change =
        request.admin.put_subject(&attribute, &value, subject.clone(), precondition).await?;
    Ok(with_change_headers(change, build_subject_response(&request, &attribute, subject)))
}

/// Update a subject
///
/// Omitted fields are unchanged.
#[utoipa::path(patch, path = "/admin/subjects/{attribute}/{value}", tag = "Admin", operation_id = "patch_subject", security(("admin" = [])), params(SubjectPath, PreconditionHeaders), request_body = SubjectPatch, responses(
    (status = 200, description = "The subject", body = SubjectBody),
    (status = "4XX", description = "400 bad input, 401 no admin token, 409 nodes have different databases, 412 the subject has changed", body = ApiError),
    (status = 503, description = "The database is unavailable", body = ApiError),
))]
pub async fn patch_subject(
    request: AdminRequest,
    name: SubjectParams,
    body: Body,
) -> Result<Response, ApiError> {
    let Path(SubjectPath { attribute, value }) = name?;
    let precondition = request.parse_precondition()?;
    let update = read_fields(&read_body(body).await?).and_then(SubjectPatch::into_update);
    let update = update.map_err(ApiError::bad_request)?;
    let change = request.admin.update_subject(&attribute, &value, precondition, update).await?;
    let subject =
        request.admin.subject(&attribute, &value).await?.map_or_default(|(subject, _)| subject);
    Ok(with_change_headers(change, build_subject_response(&request, &attribute, subject)))
}

fn build_subject_response(
    request: &AdminRequest,
    attribute: &str,
    subject: Subject,
) -> Json<SubjectBody> {
    let warning = explain_no_effect(&request.admin.gate().policy(), attribute, &subject);
    Json(SubjectBody::from(subject).with_warning(warning))
}

/// Explains why `subject` has no effect. That is not an error, because the rule or plan may be
/// added next.
fn explain_no_effect(policy: &Policy, attribute: &str, subject: &Subject) -> Option<String> {
    let counts_by_attribute = |rule: &&Rule| {
        rule.counts_by().chain(["tenant"]).any(|by| by.eq_ignore_ascii_case(attribute))
    };
    let rules: Vec<_> = policy.iter_rules().filter(counts_by_attribute).collect();
    if rules.is_empty() {
        return Some(format!("no rule counts by the attribute `{attribute}`"));
    }
    let plan = subject.plan.as_ref()?.trim().to_lowercase();
    let is_listed = rules.iter().flat_map(|rule| rule.plans()).any(|(listed, _)| listed == plan);
    (!is_listed)
        .then(|| "no rule lists this plan, so the subject gets each rule's base limit".to_owned())
}

/// Delete a subject
#[utoipa::path(delete, path = "/admin/subjects/{attribute}/{value}", tag = "Admin", operation_id = "delete_subject", security(("admin" = [])), params(SubjectPath, PreconditionHeaders), responses(
    (status = 204, description = "The subject is deleted"),
    (status = "4XX", description = "400 bad input, 401 no admin token, 409 nodes have different databases, 412 the subject has changed", body = ApiError),
    (status = 503, description = "The database is unavailable", body = ApiError),
))]
pub async fn delete_subject(
    request: AdminRequest,
    name: SubjectParams,
) -> Result<Response, ApiError> {
    let Path(SubjectPath { attribute, value }) = name?;
    let change =
        request.admin.delete_subject(&attribute, &value, request.parse_precondition()?).await?;
    Ok(with_change_headers(change, StatusCode::NO_CONTENT))
}
