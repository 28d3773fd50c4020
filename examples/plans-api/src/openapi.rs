//! The OpenAPI document, and Swagger UI for it.

use utoipa::openapi::security::{Http, HttpAuthScheme, SecurityScheme};
use utoipa::openapi::{Info, OpenApi};
use utoipa_swagger_ui::{Config, SwaggerUi};

/// Completes the document that the routes generated, and serves it.
pub fn build_swagger_ui(mut document: OpenApi) -> SwaggerUi {
    document.info = Info::new("Plans API", env!("CARGO_PKG_VERSION"));
    let bearer = SecurityScheme::Http(Http::new(HttpAuthScheme::Bearer));
    document.components.get_or_insert_default().add_security_scheme("token", bearer);
    // The validator's badge would be fetched from another site.
    let config = Config::default().validator_url("none");
    SwaggerUi::new("/swagger-ui").url("/openapi.json", document).config(config)
}
