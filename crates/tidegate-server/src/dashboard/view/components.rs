//! Small pieces that many pages share.

use std::time::Duration;

use maud::{Html, Output, ToHtml, html};
use similar::{ChangeTag, TextDiff};

use super::icon;
use crate::dashboard::urls;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Tone {
    Good,
    Warn,
    Bad,
    /// The tone of shadow rules.
    Shadow,
    Info,
    Plain,
}

impl ToHtml for Tone {
    fn append_html_to(&self, class: &mut Output) {
        class.push(match self {
            Self::Good => "good",
            Self::Warn => "warn",
            Self::Bad => "bad",
            Self::Shadow => "shadow",
            Self::Info => "info",
            Self::Plain => "plain",
        });
    }
}

/// The source of a card's statistics.
#[derive(Clone, Copy)]
pub enum Scope {
    Node,
    Fleet,
    /// All nodes that share this node's database.
    Database,
}

impl ToHtml for Scope {
    fn append_html_to(&self, output: &mut Output) {
        output.push(match self {
            Self::Node => render_badge(Tone::Plain, "This node"),
            Self::Fleet => render_badge(Tone::Info, "All nodes"),
            Self::Database => render_badge(Tone::Plain, "This database"),
        });
    }
}

/// Renders text in which backticks mark code, as they do in error messages.
pub fn render_prose(text: &str) -> Html {
    html! {
        @if text.matches('`').count() % 2 == 1 { (text) } @else {
            @for (index, piece) in text.split('`').enumerate() {
                @if index % 2 == 1 { code { (piece) } } @else { (piece) }
            }
        }
    }
}

pub fn render_badge(tone: Tone, text: impl ToHtml) -> Html {
    html! { span.badge.(tone) { (text) } }
}

pub fn render_banner(tone: Tone, content: impl ToHtml) -> Html {
    let (icon_path, role) = match tone {
        Tone::Good => (icon::SUCCESS, "status"),
        Tone::Bad => (icon::ALERT, "alert"),
        Tone::Warn => (icon::ALERT, "note"),
        Tone::Shadow | Tone::Info | Tone::Plain => (icon::INFO, "note"),
    };
    html! { div.banner.(tone) role=(role) { (icon::render_icon(icon_path)) div { (content) } } }
}

pub fn render_heading(title: impl ToHtml, hint: impl ToHtml, aside: Html) -> Html {
    html! { div.heading { div { h1 { (title) } p.hint { (hint) } } div.row { (aside) } } }
}

pub fn render_card(title: &str, hint: impl ToHtml, aside: impl ToHtml, content: Html) -> Html {
    html! {
        section.card aria-label=(title) {
            header { div { h2 { (title) } p.hint { (hint) } } (aside) }
            (content)
        }
    }
}

/// Renders an empty state, with `help` on how to fill it.
pub fn render_empty(title: &str, help: impl AsRef<str>) -> Html {
    html! { div.empty { strong { (title) } p.hint { (render_prose(help.as_ref())) } } }
}

/// Renders the link to the next page of a list, if there is one.
pub fn render_next_link(page: &str, after: Option<&str>, text: &str) -> Html {
    html! {
        @if let Some(after) = after { footer { a href=(urls::with_query(page, [("after", after)])) { (text) } } }
    }
}

pub fn render_diff(before: &str, after: &str) -> Html {
    let [before, after] = [before, after].map(|text| Vec::from_iter(text.lines()));
    let diff =
        TextDiff::configure().timeout(Duration::from_millis(20)).diff_slices(&before, &after);
    html! {
        pre.diff {
            @for line in diff.iter_all_changes() {
                @match line.tag() {
                    ChangeTag::Equal => span { (line.value()) },
                    ChangeTag::Delete => del { (line.value()) },
                    ChangeTag::Insert => ins { (line.value()) },
                }
            }
        }
    }
}

/// Renders the selector for the duration of a change, as the field `lasts`.
pub fn render_duration_select(selected_value: &str) -> Html {
    let choices = [
        ("1h", "1 hour"),
        ("1d", "1 day"),
        ("7d", "7 days"),
        ("30d", "30 days"),
        ("ever", "No expiry"),
    ];
    html! {
        label {
            "For"
            select name="lasts" {
                @for (value, text) in choices {
                    option value=(value) selected[value == selected_value] { (text) }
                }
            }
        }
    }
}
