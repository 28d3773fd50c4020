//! The dashboard's pages, and the responses to page views and form submissions.

pub mod bans;
pub mod changes;
pub mod customer;
pub mod lists;
pub mod overview;
mod refusals;
pub mod rules;

use std::time::Duration;

use axum::http::StatusCode;
use axum::http::header::SET_COOKIE;
use axum::response::{IntoResponse, Redirect, Response};
use maud::html;
use serde::{Deserialize, Serialize};

use super::access::{Sealed, cookie};
use super::view::{Page, Section};
use super::{ActionRedirect, PageError, RequestContext};

const FLASH_COOKIE: &str = "tidegate_notice";
const FLASH_LIFETIME: Duration = Duration::from_secs(30);
const MAX_FLASH_BYTES: usize = 1_000;

/// The result of an action, which a cookie carries to the next page.
#[derive(Serialize, Deserialize)]
struct FlashMessage(String);

impl Sealed for FlashMessage {
    const KIND: &str = "notice 1";
}

/// Renders `page`, or its error, inside the layout and with any pending flash message.
pub fn render_page(context: &RequestContext, page: Result<Page, PageError>) -> Response {
    let mut page =
        page.unwrap_or_else(|error| build_error_page(context.error.as_ref().unwrap_or(&error)));
    if let Some(error) = &context.error {
        page.status = error.status;
    }
    let sealer = &context.dashboard.sessions.sealer;
    match cookie::find_values(&context.headers, FLASH_COOKIE).find_map(|value| sealer.open(value)) {
        Some(FlashMessage(message)) => {
            let clear_cookie = cookie::build_removal(&context.headers, FLASH_COOKIE);
            ([(SET_COOKIE, clear_cookie)], page.render(context, Some(&message))).into_response()
        }
        None => page.render(context, None),
    }
}

impl ActionRedirect {
    pub fn build_response(self, context: &RequestContext) -> Response {
        let set_cookie = self.message.map(|mut message| {
            message.truncate(message.floor_char_boundary(MAX_FLASH_BYTES));
            let sealed = context.dashboard.sessions.sealer.seal(&FlashMessage(message));
            let headers = &context.headers;
            [(SET_COOKIE, cookie::build_set_cookie(headers, FLASH_COOKIE, &sealed, FLASH_LIFETIME))]
        });
        (set_cookie, Redirect::to(&self.location)).into_response()
    }
}

fn build_error_page(error: &PageError) -> Page {
    let title = if error.status == StatusCode::NOT_FOUND { "Not found" } else { "Request failed" };
    let mut page =
        Page::new(Section::None, title, html! { h1 { (title) } (error.render_banner()) });
    page.status = error.status;
    page
}
