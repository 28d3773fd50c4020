//! The change history page, and its undo action.

use maud::{Html, html};
use tidegate::admin::Change;

use crate::dashboard::view::{self, Page, Section, Tone};
use crate::dashboard::{ActionRedirect, PageError, RequestContext, urls};

/// An import can have thousands of steps.
const MAX_VISIBLE_STEPS: usize = 20;

pub async fn show_changes(context: &RequestContext) -> Result<Page, PageError> {
    context.admin().check_database()?;
    let changes = context.admin().changes(context.fields.find("after")).await?;
    let content = html! {
        (view::render_heading("Changes", "All changes made here, through the admin API or in code, newest first.", html! {}))
        (context.render_warnings().await)
        @if let Some(error) = &context.error { (error.render_banner()) }
        section.card {
            @for change in &changes.items { (render_change(context, change)) }
            @if changes.items.is_empty() {
                (view::render_empty("Nothing has been changed", "Edits of rules, lists, plans and overrides appear here, and can be undone."))
            }
            (view::render_next_link(urls::CHANGES, changes.next.as_deref(), "Older changes"))
        }
    };
    Ok(Page::new(Section::Changes, "Changes", content))
}

fn render_change(context: &RequestContext, change: &Change) -> Html {
    let undo_button = html! {
        button.small name="undo" value=(change.id) aria-label={ "Undo change " (change.id) } { "Undo" }
    };
    let hidden_count = change.steps.len().saturating_sub(MAX_VISIBLE_STEPS);
    html! {
        article.item {
            div.heading.single-line {
                div {
                    strong { (view::render_prose(&change.summary)) }
                    p.hint { "#" (change.id) " · " (view::render_relative_time(change.at, context.now())) " · by " bdi { (change.actor) } }
                }
                @if let Some(undo_id) = change.undone_by { (view::render_badge(Tone::Plain, format!("undone by #{undo_id}"))) }
                @else if change.can_undo { (context.render_form(urls::CHANGES, undo_button)) }
            }
            @if !change.steps.is_empty() {
                details {
                    summary { "What changed" }
                    div.stack.tight {
                        @for step in change.steps.iter().take(MAX_VISIBLE_STEPS) {
                            @let [before, after] = [&step.before, &step.after].map(|text| text.as_deref().unwrap_or_default());
                            div { p.hint { (view::render_prose(&step.what)) } (view::render_diff(before, after)) }
                        }
                        @if hidden_count > 0 { p.hint { "And " (hidden_count) " more, in " code { "/admin/changes/" (change.id) } "." } }
                    }
                }
            }
        }
    }
}

pub async fn submit_form(context: &RequestContext) -> Result<ActionRedirect, PageError> {
    let id = context.fields.get("undo").parse().map_err(|_| PageError::not_found())?;
    let change = context.admin().undo(id).await?;
    Ok(ActionRedirect::new(urls::CHANGES, format!("Change #{id} is undone.")).with_warning(change))
}
