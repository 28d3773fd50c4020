//! The layout that surrounds every page.

use axum::http::StatusCode;
use axum::response::{Html as HtmlResponse, IntoResponse, Response};
use maud::{DOCTYPE, Html, html};

use super::{Tone, finalize_html, icon, render_banner};
use crate::dashboard::pages::customer;
use crate::dashboard::{RequestContext, assets, urls};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Section {
    Overview,
    Customers,
    Rules,
    Lists,
    Bans,
    Changes,
    None,
}

const MENU: [(Section, &str, &str, &str); 6] = [
    (Section::Overview, "Overview", urls::OVERVIEW, icon::CHART),
    (Section::Customers, "Customers", urls::CUSTOMERS, icon::PERSON),
    (Section::Rules, "Rules", urls::RULES, icon::SLIDERS),
    (Section::Lists, "Lists", urls::LISTS, icon::LIST),
    (Section::Bans, "Bans", urls::BANS, icon::BAN),
    (Section::Changes, "Changes", urls::CHANGES, icon::CLOCK),
];

pub struct Page {
    pub status: StatusCode,
    section: Section,
    title: String,
    content: Html,
}

impl Page {
    pub fn new(section: Section, title: impl Into<String>, content: Html) -> Self {
        Self { status: StatusCode::OK, section, title: title.into(), content }
    }

    pub fn render(self, context: &RequestContext, message: Option<&str>) -> Response {
        let body = html! {
            a.skip.button href="#content" { "Skip to the content" }
            div.frame {
                header.side { div {
                    (render_brand())
                    nav aria-label="Sections" {
                        @for (section, name, path, icon_path) in MENU {
                            a href=(path) aria-current=[(section == self.section).then_some("page")] {
                                (icon::render_icon(icon_path)) (name)
                            }
                        }
                    }
                    footer {
                        button #theme type="button" aria-label="Switch theme" {
                            (icon::render_icon(icon::THEME)) span.desktop-only { "Switch theme" }
                        }
                        (context.render_form(urls::SIGN_OUT, html! {
                            button { (icon::render_icon(icon::EXIT)) "Sign out" }
                        }))
                    }
                } }
                div.top role="search" { (customer::render_search(context)) }
                main #content tabindex="-1" {
                    @if let Some(message) = message { (render_banner(Tone::Good, message)) }
                    (self.content)
                }
            }
        };
        (self.status, render_document(&self.title, body)).into_response()
    }
}

pub fn render_brand() -> Html {
    html! {
        a.brand href=(urls::OVERVIEW) {
            img src=(assets::build_url("icon.svg")) alt="" width="28" height="28";
            "Tidegate"
        }
    }
}

pub fn render_document(title: &str, body: Html) -> HtmlResponse<String> {
    let document = html! {
        (DOCTYPE)
        html lang="en" {
            head {
                meta charset="utf-8";
                meta name="viewport" content="width=device-width, initial-scale=1";
                title { (title) " · Tidegate" }
                link rel="icon" href=(assets::build_url("icon.svg"));
                link rel="stylesheet" href=(assets::build_url("style.css"));
                script src=(assets::build_url("dashboard.js")) {}
            }
            body { (body) }
        }
    };
    HtmlResponse(finalize_html(document))
}

/// Renders a standalone page for a rejected request, with or without a session.
pub fn render_rejection(status: StatusCode, message: &str) -> Response {
    let body = html! {
        main.sign-in {
            div.card {
                (render_brand())
                (render_banner(Tone::Bad, message))
                a.button href=(urls::OVERVIEW) { "Go to the dashboard" }
            }
        }
    };
    (status, render_document("Refused", body)).into_response()
}
