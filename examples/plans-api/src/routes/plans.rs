//! Lists the plans, and changes an account's plan.

use std::sync::Arc;

use axum::extract::State;
use axum::http::StatusCode;
use axum::{Extension, Json};
use serde::Deserialize;
use utoipa::ToSchema;

use crate::app::Services;
use crate::authentication::{AccountId, invalid_token_error};
use crate::database::Plan;
use crate::error::ApiError;
use crate::json_body::JsonBody;

#[derive(Deserialize, ToSchema)]
#[serde(rename_all = "PascalCase")]
pub struct PlanChoice {
    /// An `Id` from `GET /api/v1/plan`.
    plan_id: String,
}

/// List the plans
#[utoipa::path(get, path = "/api/v1/plan", tag = "Plans", responses(
    (status = 200, description = "Every plan, in ascending order of limit", body = [Plan]),
))]
pub async fn list_plans(
    State(services): State<Arc<Services>>,
) -> Result<Json<Vec<Plan>>, ApiError> {
    Ok(Json(services.database.list_plans().await?))
}

/// Change the account's plan
///
/// This works even when the limit is exhausted. The usage of the current hour is retained.
#[utoipa::path(put, path = "/api/v1/plan", tag = "Plans", security(("token" = [])), request_body = PlanChoice, responses(
    (status = 200, description = "The new plan", body = Plan),
    (status = 400, description = "PlanId is missing", body = ApiError),
    (status = 401, description = "The token is missing, invalid or expired", body = ApiError),
    (status = 404, description = "There is no such plan", body = ApiError),
))]
pub async fn change_plan(
    State(services): State<Arc<Services>>,
    Extension(AccountId(account_id)): Extension<AccountId>,
    JsonBody(choice): JsonBody<PlanChoice>,
) -> Result<Json<Plan>, ApiError> {
    let plan =
        services.database.find_plan(&choice.plan_id).await?.ok_or_else(unknown_plan_error)?;
    if !services.database.set_plan(&account_id, &plan).await? {
        return Err(invalid_token_error());
    }
    // Without this, the old plan would stay cached for up to a second, as it does on other
    // instances.
    services.gate.refresh_plans();
    Ok(Json(plan))
}

pub fn unknown_plan_error() -> ApiError {
    ApiError::new(StatusCode::NOT_FOUND, "No plan has that PlanId. See GET /api/v1/plan.")
}
