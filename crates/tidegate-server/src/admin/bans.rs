//! `/admin/bans` and `/admin/reset`.

use axum::Json;
use axum::body::Body;
use axum::http::StatusCode;
use axum::response::Response;
use serde::Serialize;
use tidegate::admin::Ban;
use utoipa::ToSchema;

use super::explain::ExplanationResponse;
use super::extract::{AdminRequest, PathSegment, with_change_headers};
use crate::base::format::format_timestamp;
use crate::web::request::read_check;
use crate::web::schema::CheckRequest;
use crate::web::{ApiError, read_body};

#[derive(Serialize, ToSchema)]
pub struct Bans {
    /// Newest first.
    bans: Vec<ListedBan>,
    /// The next page's `after`.
    #[serde(skip_serializing_if = "Option::is_none")]
    next: Option<String>,
}

#[derive(Serialize, ToSchema)]
#[schema(as = Ban)]
struct ListedBan {
    id: String,
    rule: String,
    /// The banned key, with each secret replaced by its digest.
    client: String,
    #[schema(format = DateTime)]
    since: String,
    #[schema(format = DateTime)]
    until: String,
}

/// List the active bans
#[utoipa::path(get, path = "/admin/bans", tag = "Admin", operation_id = "list_bans", security(("admin" = [])),
    params(("after" = Option<String>, Query, description = "The `next` of the previous page")), responses(
    (status = 200, description = "Up to 200", body = Bans),
    (status = "4XX", description = "400 bad input, 401 no admin token", body = ApiError),
    (status = 503, description = "The database or the store is unavailable", body = ApiError),
))]
pub async fn list_bans(request: AdminRequest) -> Result<Json<Bans>, ApiError> {
    let [after] = request.parse_query(["after"])?;
    let page = request.admin.bans(after.as_deref()).await?;
    let to_response = |Ban { id, rule, client, since, until, .. }| ListedBan {
        id,
        rule,
        client,
        since: format_timestamp(since),
        until: format_timestamp(until),
    };
    Ok(Json(Bans { bans: page.items.into_iter().map(to_response).collect(), next: page.next }))
}

/// Lift a ban
///
/// The key's usage is unchanged.
#[utoipa::path(delete, path = "/admin/bans/{id}", tag = "Admin", operation_id = "lift_ban", security(("admin" = [])), params(("id" = String, Path)), responses(
    (status = 204, description = "The ban is lifted"),
    (status = "4XX", description = "401 no admin token, 404 no such ban", body = ApiError),
    (status = 503, description = "The database or the store is unavailable", body = ApiError),
))]
pub async fn lift_ban(request: AdminRequest, id: PathSegment) -> Result<Response, ApiError> {
    Ok(with_change_headers(request.admin.lift_ban(&id?).await?, StatusCode::NO_CONTENT))
}

/// Reset a client's usage
///
/// Resets every limit that the check would charge, and lifts its bans. It cannot be undone.
#[utoipa::path(post, path = "/admin/reset", tag = "Admin", operation_id = "reset", security(("admin" = [])), request_body = CheckRequest, responses(
    (status = 200, description = "The explanation of the check after the reset. Its `rules` are those that were reset", body = ExplanationResponse),
    (status = "4XX", description = "400 bad input, 401 no admin token", body = ApiError),
    (status = 503, description = "The store is unavailable", body = ApiError),
))]
pub async fn reset_usage(request: AdminRequest, body: Body) -> Result<Response, ApiError> {
    let body = read_body(body).await?;
    let check = read_check(&body).map_err(ApiError::bad_request)?;
    let change = request.admin.reset(&check).await?;
    let explanation = ExplanationResponse::from(request.admin.explain(&check).await?);
    Ok(with_change_headers(change, Json(explanation)))
}
