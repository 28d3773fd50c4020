//! `/admin/changes`.

use axum::Json;
use axum::extract::Path;
use axum::extract::rejection::PathRejection;
use axum::http::StatusCode;
use axum::response::Response;
use serde::Serialize;
use tidegate::admin::{Change, Step};
use utoipa::ToSchema;

use super::extract::{AdminRequest, with_change_headers};
use crate::base::format::format_timestamp;
use crate::web::ApiError;

type ChangeId = Result<Path<u64>, PathRejection>;

#[derive(Serialize, ToSchema)]
pub struct Changes {
    /// Newest first.
    changes: Vec<ChangeResponse>,
    /// The next page's `after`.
    #[serde(skip_serializing_if = "Option::is_none")]
    next: Option<String>,
}

/// An entry in the history.
#[derive(Serialize, ToSchema)]
#[serde(rename_all = "camelCase")]
#[schema(as = Change)]
pub struct ChangeResponse {
    id: u64,
    #[schema(format = DateTime)]
    timestamp: String,
    /// The request's X-Tidegate-Actor header and address.
    actor: String,
    summary: String,
    /// The first 50 items that it changed.
    steps: Vec<StepResponse>,
    can_undo: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    undone_by: Option<u64>,
    /// The rules whose usage it restarted from zero.
    #[serde(skip_serializing_if = "Option::is_none")]
    warning: Option<String>,
}

/// One item before and after the change, as YAML.
#[derive(Serialize, ToSchema)]
#[schema(as = Step)]
struct StepResponse {
    what: String,
    before: Option<String>,
    after: Option<String>,
}

impl From<Change> for ChangeResponse {
    fn from(change: Change) -> Self {
        let Change { id, at, actor, summary, steps, can_undo, undone_by, warning, .. } = change;
        let step = |Step { what, before, after, .. }| StepResponse { what, before, after };
        let steps = steps.into_iter().map(step).collect();
        let timestamp = format_timestamp(at);
        Self { id, timestamp, actor, summary, steps, can_undo, undone_by, warning }
    }
}

/// Responds with `change`, or with 204 if the request changed nothing.
pub fn build_change_response(change: Option<Change>) -> Response {
    let response = change.clone().map(ChangeResponse::from).map(Json);
    with_change_headers(change, response.ok_or(StatusCode::NO_CONTENT))
}

/// Read the history
#[utoipa::path(get, path = "/admin/changes", tag = "Admin", operation_id = "list_changes", security(("admin" = [])),
    params(("after" = Option<String>, Query, description = "The `next` of the previous page")), responses(
    (status = 200, description = "Up to 100 changes", body = Changes),
    (status = "4XX", description = "400 bad input, 401 no admin token", body = ApiError),
    (status = 503, description = "The database is unavailable", body = ApiError),
))]
pub async fn list_changes(request: AdminRequest) -> Result<Json<Changes>, ApiError> {
    let [after] = request.parse_query(["after"])?;
    let page = request.admin.changes(after.as_deref()).await?;
    Ok(Json(Changes { changes: page.items.into_iter().map(Into::into).collect(), next: page.next }))
}

/// Read one change
#[utoipa::path(get, path = "/admin/changes/{id}", tag = "Admin", operation_id = "get_change", security(("admin" = [])), params(("id" = u64, Path)), responses(
    (status = 200, description = "The change", body = ChangeResponse),
    (status = "4XX", description = "401 no admin token, 404 no such change", body = ApiError),
    (status = 503, description = "The database is unavailable", body = ApiError),
))]
pub async fn get_change(
    request: AdminRequest,
    id: ChangeId,
) -> Result<Json<ChangeResponse>, ApiError> {
    Ok(Json(request.admin.change(id?.0).await?.into()))
}

/// Undo a change
///
/// The undo is itself a change, and can be undone.
#[utoipa::path(post, path = "/admin/changes/{id}/undo", tag = "Admin", operation_id = "undo_change", security(("admin" = [])), params(("id" = u64, Path)), responses(
    (status = 200, description = "The new change", body = ChangeResponse),
    (status = 204, description = "The effect of the change has expired"),
    (status = "4XX", description = "401 no admin token, 404 no such change, 409 a later change conflicts", body = ApiError),
    (status = 503, description = "The database is unavailable", body = ApiError),
))]
pub async fn undo_change(request: AdminRequest, id: ChangeId) -> Result<Response, ApiError> {
    Ok(build_change_response(request.admin.undo(id?.0).await?))
}
