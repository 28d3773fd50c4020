//! Exchanges credentials for an access token.

use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use axum::http::StatusCode;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::app::Services;
use crate::email::Email;
use crate::error::ApiError;
use crate::json_body::JsonBody;

#[derive(Deserialize, ToSchema)]
#[serde(rename_all = "PascalCase")]
pub struct Credentials {
    #[schema(example = "alice@example.org")]
    email_id: String,
    #[schema(format = Password)]
    password: String,
}

#[derive(Serialize, ToSchema)]
#[serde(rename_all = "PascalCase")]
pub struct Session {
    /// Send it as `Authorization: Bearer`. It expires after one day.
    access_token: String,
}

/// Log in
#[utoipa::path(post, path = "/api/v1/auth/login", tag = "Accounts", request_body = Credentials, responses(
    (status = 200, description = "A token", body = Session),
    (status = 400, description = "A field is missing", body = ApiError),
    (status = 401, description = "The e-mail address or the password is wrong", body = ApiError),
    (status = 429, description = "Too many attempts from this caller", body = ApiError),
))]
pub async fn log_in(
    State(services): State<Arc<Services>>,
    JsonBody(form): JsonBody<Credentials>,
) -> Result<Json<Session>, ApiError> {
    let account = match Email::parse(&form.email_id) {
        Some(email) => services.database.find_account(&email).await?,
        None => None,
    };
    let hash = account.as_ref().map(|account| account.password_hash.as_str());
    let is_valid = services.passwords.matches(form.password, hash).await?;
    let account = account.filter(|_| is_valid).ok_or_else(|| {
        ApiError::new(StatusCode::UNAUTHORIZED, "The EmailId or the Password is wrong.")
    })?;
    Ok(Json(Session { access_token: services.tokens.issue(account.id, services.gate.now())? }))
}
