//! Middleware that admits only requests with a valid access token.

use std::sync::Arc;

use axum::extract::{Request, State};
use axum::http::header::AUTHORIZATION;
use axum::http::{HeaderMap, StatusCode};
use tidegate::Identity;

use crate::app::Services;
use crate::error::ApiError;

/// The authenticated account's id, as a request extension.
#[derive(Clone)]
pub struct AccountId(pub String);

pub async fn authenticate(
    State(services): State<Arc<Services>>,
    mut request: Request,
) -> Result<Request, ApiError> {
    let account_id = extract_bearer_token(request.headers())
        .and_then(|token| services.tokens.verify(token, services.gate.now()))
        .ok_or_else(invalid_token_error)?;
    // This is the `user` that the rules count by.
    request.extensions_mut().insert(Identity::user(&account_id));
    request.extensions_mut().insert(AccountId(account_id));
    Ok(request)
}

pub fn invalid_token_error() -> ApiError {
    ApiError::new(StatusCode::UNAUTHORIZED, "The access token is missing, invalid or expired.")
}

fn extract_bearer_token(headers: &HeaderMap) -> Option<&str> {
    let (scheme, token) = headers.get(AUTHORIZATION)?.to_str().ok()?.split_once(' ')?;
    scheme.eq_ignore_ascii_case("bearer").then_some(token.trim_start())
}
