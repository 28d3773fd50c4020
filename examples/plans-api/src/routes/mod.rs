//! The routes and their middleware.

mod jokes;
mod login;
mod plans;
mod registration;

use std::sync::Arc;

use axum::Router;
use axum::extract::DefaultBodyLimit;
use axum::middleware::{map_request_with_state, map_response};
use tidegate::http::RateLimit;
use utoipa_axum::router::{OpenApiRouter, UtoipaMethodRouterExt};
use utoipa_axum::routes;

use crate::app::Services;
use crate::authentication::authenticate;
use crate::{error, openapi};

const MAX_BODY_BYTES: usize = 16 * 1024;

pub fn build_router(services: Arc<Services>, limit: RateLimit) -> Router {
    let authentication = map_request_with_state(services.clone(), authenticate);
    let (api, document) = OpenApiRouter::new()
        .routes(routes!(plans::list_plans))
        .routes(routes!(registration::register).map(|route| route.route_layer(limit.clone())))
        .routes(routes!(login::log_in).map(|route| route.route_layer(limit.clone())))
        // This route is not limited, so that an account with an exhausted limit can upgrade.
        .routes(routes!(plans::change_plan).map(|route| route.route_layer(authentication.clone())))
        // The layer added last runs first, so authentication precedes the limit.
        .routes(
            routes!(jokes::get_joke)
                .map(|route| route.route_layer(limit).route_layer(authentication)),
        )
        .split_for_parts();
    api.merge(openapi::build_swagger_ui(document))
        .layer(DefaultBodyLimit::max(MAX_BODY_BYTES))
        .layer(map_response(error::normalize_error_response))
        .with_state(services)
}
