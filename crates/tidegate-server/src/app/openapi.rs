//! The OpenAPI document and Swagger UI.

use axum::Router;
use utoipa::OpenApi;
use utoipa::openapi::security::{ApiKey, ApiKeyValue, Http, HttpAuthScheme, SecurityScheme};
use utoipa_swagger_ui::{Config, SwaggerUi};

use crate::web::TOKEN_HEADER;
use crate::{admin, api, envoy};

#[derive(OpenApi)]
#[openapi(
    info(title = "Tidegate", description = "The HTTP API of the Tidegate rate limiter."),
    security((), ("token" = [])),
)]
struct Document;

pub fn build_router() -> Router {
    let mut document = Document::openapi()
        .merge_from(api::Document::openapi())
        .merge_from(envoy::Document::openapi())
        .merge_from(admin::Document::openapi());
    let description =
        "If the server has client tokens, required unless the caller is in a client network.";
    let token = ApiKey::Header(ApiKeyValue::with_description(TOKEN_HEADER, description));
    let components = document.components.get_or_insert_default();
    components.add_security_scheme("token", SecurityScheme::ApiKey(token));
    components
        .add_security_scheme("admin", SecurityScheme::Http(Http::new(HttpAuthScheme::Bearer)));
    // The validator badge would send the document's URL to a third party.
    let config = Config::default().validator_url("none");
    SwaggerUi::new("/swagger-ui").url("/openapi.json", document).config(config).into()
}
