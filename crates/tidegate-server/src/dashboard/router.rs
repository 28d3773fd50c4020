//! Maps URLs to pages and form actions. A form is posted to the URL of the page that shows it.

use std::sync::Arc;

use axum::Router;
use axum::http::HeaderValue;
use axum::http::header::{
    CACHE_CONTROL, CONTENT_SECURITY_POLICY, REFERRER_POLICY, X_CONTENT_TYPE_OPTIONS,
};
use axum::middleware::map_response;
use axum::response::{Redirect, Response};
use axum::routing::get;
use tower_http::normalize_path::NormalizePath;

use super::access::{handle_sign_in, handle_sign_out};
use super::pages::{bans, changes, customer, lists, overview, render_page, rules};
use super::{Dashboard, PageError, RequestContext, assets, urls};

const CSP_DIRECTIVES: &str = "default-src 'none'; script-src 'self'; style-src 'self'; \
    img-src 'self'; connect-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'";

/// Routes GET to `$show` and POST to `$submit`. If `$submit` fails, the page is shown with the error.
macro_rules! page {
    ($show:path $(, $submit:path)?) => {
        get(async |context: RequestContext| render_page(&context, $show(&context).await))
        $(.post(async |mut context: RequestContext| match $submit(&context).await {
            Ok(redirect) => redirect.build_response(&context),
            Err(error) => {
                context.error = Some(error);
                render_page(&context, $show(&context).await)
            }
        }))?
    };
}

impl Dashboard {
    /// Builds the router for every path under `/dashboard`.
    pub fn into_router(self) -> Router {
        let redirect_to_overview = get(async |_: RequestContext| Redirect::to(urls::OVERVIEW));
        let not_found =
            async |context: RequestContext| render_page(&context, Err(PageError::not_found()));
        let router = assets::build_router()
            .route(urls::SIGN_IN, redirect_to_overview.clone().post(handle_sign_in))
            .route(urls::SIGN_OUT, redirect_to_overview.post(handle_sign_out))
            .route(urls::OVERVIEW, page!(overview::show_overview))
            .route(urls::LIVE, get(overview::get_live_stats))
            .route(urls::CUSTOMERS, page!(customer::show_customers, customer::submit_search))
            .route(urls::CUSTOMER, page!(customer::show_customer, customer::submit_form))
            .route(urls::RULES, page!(rules::show_rules))
            .route(urls::RULE, page!(rules::show_rule, rules::submit_form))
            .route(urls::LISTS, page!(lists::show_lists, lists::submit_form))
            .route(urls::BANS, page!(bans::show_bans, bans::submit_form))
            .route(urls::CHANGES, page!(changes::show_changes, changes::submit_form))
            .method_not_allowed_fallback(not_found)
            .fallback(not_found)
            .layer(map_response(add_security_headers))
            .with_state(Arc::new(self));
        let service = NormalizePath::trim_trailing_slash(router);
        ["", "/", "/{*path}"].into_iter().fold(Router::new(), |outer, suffix| {
            outer.route_service(&format!("{}{suffix}", urls::OVERVIEW), service.clone())
        })
    }
}

async fn add_security_headers(mut response: Response) -> Response {
    for (name, value) in [
        (CONTENT_SECURITY_POLICY, CSP_DIRECTIVES),
        (X_CONTENT_TYPE_OPTIONS, "nosniff"),
        (REFERRER_POLICY, "same-origin"),
        (CACHE_CONTROL, "no-store"),
    ] {
        response.headers_mut().entry(name).or_insert(HeaderValue::from_static(value));
    }
    response
}
