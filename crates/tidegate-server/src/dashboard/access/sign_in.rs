//! Signing in, which exchanges the admin token for a session and is rate-limited, and signing out.

use std::sync::Arc;

use axum::extract::State;
use axum::http::header::{RETRY_AFTER, SET_COOKIE, WWW_AUTHENTICATE};
use axum::http::{StatusCode, Uri};
use axum::response::{IntoResponse, Redirect, Response};
use maud::html;
use tidegate::store::MemoryStore;
use tidegate::{Algorithm, Limit, Limiter};

use super::extract::FormRequest;
use crate::dashboard::view::{self, Tone};
use crate::dashboard::{Dashboard, RequestContext, urls};

const ATTEMPT_LIMITS: [&str; 2] = ["5/1m", "30/1h"];
const MAX_ADDRESSES: u64 = 100_000;

pub struct SignIn(Limiter);

impl SignIn {
    pub fn new() -> Self {
        let limit =
            Limit::stack(&ATTEMPT_LIMITS, Algorithm::SlidingWindowLog).expect("the limit is valid");
        let store = MemoryStore::with_max_keys(MAX_ADDRESSES).expect("the size is valid");
        Self(Limiter::with_store(limit, store))
    }

    /// Renders the form that replaces every page until there is a session. It redirects to `next`.
    pub fn render_form(next: &str, error: Option<&str>) -> Response {
        let body = html! {
            main.sign-in {
                form.card method="post" action=(urls::SIGN_IN) {
                    (view::render_brand())
                    h1 { "Sign in" }
                    @if let Some(error) = error { (view::render_banner(Tone::Bad, html! { (error) })) }
                    input type="hidden" name="next" value=(next);
                    label {
                        "Admin token"
                        input type="password" name="token" required autofocus
                            autocomplete="current-password" aria-describedby="where";
                    }
                    button.primary { "Sign in" }
                    p.hint #where {
                        "It is " code { "TIDEGATE_ADMIN_TOKEN" } ", or else in the file "
                        code { "admin-token" } " of the server’s data directory."
                    }
                }
            }
        };
        let page = view::render_document("Sign in", body);
        (StatusCode::UNAUTHORIZED, [(WWW_AUTHENTICATE, "Bearer")], page).into_response()
    }
}

pub async fn handle_sign_in(
    State(dashboard): State<Arc<Dashboard>>,
    request: FormRequest,
) -> Response {
    let FormRequest { head, client, fields } = request;
    let Dashboard { sessions, sign_in: SignIn(limiter), .. } = &*dashboard;
    let next = sanitize_redirect(fields.get("next"));
    // The attempt is charged before the token is compared, so parallel guesses are limited too.
    if let Some(wait) = limiter.check(client).retry_after() {
        let seconds = wait.as_millis().div_ceil(1_000) as u64;
        let error =
            format!("Too many attempts. Try again in {}.", view::format_duration(seconds * 1_000));
        let form = SignIn::render_form(next, Some(&error));
        return (StatusCode::TOO_MANY_REQUESTS, [(RETRY_AFTER, seconds)], form).into_response();
    }
    if !sessions.token.matches(fields.get("token")) {
        tracing::warn!("{client} sent an invalid admin token to the dashboard");
        return SignIn::render_form(next, Some("The admin token is incorrect."));
    }
    limiter.reset(client);
    ([(SET_COOKIE, sessions.create_session(&head.headers))], Redirect::to(next)).into_response()
}

pub async fn handle_sign_out(context: RequestContext) -> Response {
    let RequestContext { dashboard, headers, session, .. } = context;
    let (cookie, store_result) = dashboard.sessions.revoke_session(&headers, &session).await;
    let warning = "This browser is signed out. The store is unavailable, so other nodes would still \
accept a copy of its cookie.";
    let next = match store_result {
        Ok(()) => Redirect::to(urls::OVERVIEW).into_response(),
        Err(_) => SignIn::render_form(urls::OVERVIEW, Some(warning)),
    };
    ([(SET_COOKIE, cookie)], next).into_response()
}

/// Returns `next` if it is a dashboard URL, and otherwise the overview, to prevent open redirects.
fn sanitize_redirect(next: &str) -> &str {
    let is_dashboard_url = next.is_ascii()
        && next
            .parse::<Uri>()
            .is_ok_and(|uri| uri.host().is_none() && urls::is_dashboard_path(uri.path()));
    if is_dashboard_url { next } else { urls::OVERVIEW }
}
