//! Account registration.

use std::sync::Arc;

use axum::extract::State;
use axum::http::StatusCode;
use serde::Deserialize;
use utoipa::ToSchema;

use super::plans::unknown_plan_error;
use crate::app::Services;
use crate::email::Email;
use crate::error::ApiError;
use crate::json_body::JsonBody;

#[derive(Deserialize, ToSchema)]
#[serde(rename_all = "PascalCase")]
pub struct Registration {
    #[schema(example = "alice@example.org")]
    email_id: String,
    #[schema(format = Password)]
    password: String,
    /// An `Id` from `GET /api/v1/plan`.
    plan_id: String,
}

/// Create an account
#[utoipa::path(post, path = "/api/v1/user", tag = "Accounts", request_body = Registration, responses(
    (status = 201, description = "The account was created"),
    (status = 400, description = "A field is missing or invalid", body = ApiError),
    (status = 404, description = "There is no such plan", body = ApiError),
    (status = 409, description = "The e-mail address has an account", body = ApiError),
    (status = 429, description = "Too many registrations from this caller", body = ApiError),
))]
pub async fn register(
    State(services): State<Arc<Services>>,
    JsonBody(form): JsonBody<Registration>,
) -> Result<StatusCode, ApiError> {
    let email = Email::parse(&form.email_id).ok_or_else(|| {
        ApiError::new(StatusCode::BAD_REQUEST, "EmailId must be an e-mail address.")
    })?;
    if form.password.trim().is_empty() {
        return Err(ApiError::new(StatusCode::BAD_REQUEST, "Password must not be blank."));
    }
    let plan = services.database.find_plan(&form.plan_id).await?.ok_or_else(unknown_plan_error)?;
    let password_hash = services.passwords.hash(form.password).await?;
    if !services.database.add_account(&email, &password_hash, &plan).await? {
        return Err(ApiError::new(StatusCode::CONFLICT, "That EmailId already has an account."));
    }
    Ok(StatusCode::CREATED)
}
