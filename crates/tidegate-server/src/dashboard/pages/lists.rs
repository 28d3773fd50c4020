//! The exempt and deny lists.

use maud::{Html, html};
use tidegate::admin::{Entry, List, Origin};

use crate::dashboard::view::{self, FilteredList, Page, Section, Tone};
use crate::dashboard::{ActionRedirect, PageError, RequestContext, urls};

pub async fn show_lists(context: &RequestContext) -> Result<Page, PageError> {
    let content = html! {
        (view::render_heading("Lists", "These lists apply before any rule, and deny takes precedence over exempt.", html! {}))
        (context.render_warnings().await)
        @for list in [List::Deny, List::Exempt] { (render_list(context, list, context.admin().entries(list).await?)) }
    };
    Ok(Page::new(Section::Lists, "Lists", content))
}

fn render_list(context: &RequestContext, list: List, mut entries: Vec<Entry>) -> Html {
    entries.retain(|entry| entry.origin != Origin::Deleted);
    let (title, hint, example) = match list {
        List::Deny => ("Deny", "A request that matches is refused", "ip: 203.0.113.0/24"),
        List::Exempt => (
            "Exempt",
            "A request that matches is allowed without being counted",
            "path: /health/**",
        ),
    };
    let entries = FilteredList::new(context, entries, |entry| {
        format!("{} {}", entry.text, entry.note.as_deref().unwrap_or_default())
    });
    let list_input = html! { input type="hidden" name="list" value=(list.as_str()); };
    let error = context.error_for_form(&[("list", list.as_str())]);
    let submitted = |name| error.and_then(|_| context.fields.find(name));
    let add_form = html! {
        (list_input)
        div.stack.tight {
            div.fields {
                label.wide {
                    "New entry"
                    input name="entry" value=[submitted("entry")] placeholder=(example) required autocomplete="off"
                        autocapitalize="off" autofocus[submitted("entry").is_some()]
                        aria-invalid=[submitted("entry").map(|_| "true")];
                }
                label.wide { "Note" input name="note" value=[submitted("note")] placeholder="The reason for this entry"; }
                (view::render_duration_select(submitted("lasts").unwrap_or("1d")))
                button.primary name="do" value="add" { (title) }
            }
            @if let Some(error) = error { (error.render_banner()) }
        }
    };
    let content = html! {
        @for entry in &entries.shown { (render_entry(context, entry, &list_input)) }
        @if entries.is_source_empty() {
            (view::render_empty("The list is empty", format!("An entry is written like a rule’s `match`, such as `{example}`.")))
        }
        (entries.render_summary())
        footer { (context.render_form(urls::LISTS, add_form)) }
    };
    view::render_card(title, hint, entries.render_filter("Filter the lists"), content)
}

fn render_entry(context: &RequestContext, entry: &Entry, list_input: &Html) -> Html {
    let remove_form = html! {
        (list_input)
        input type="hidden" name="id" value=(entry.id);
        button.small name="do" value="remove" aria-label={ "Remove " (entry.text) } { "Remove" }
    };
    html! {
        div.item.heading {
            div.row {
                code { (entry.text) }
                @if entry.origin == Origin::File { (view::render_badge(Tone::Plain, "from the file")) }
                @if entry.origin == Origin::Unfit { (view::render_badge(Tone::Warn, "inactive")) }
                @if let Some(end) = entry.expires { (view::render_badge(Tone::Info, html! { "ends " (view::render_relative_time(end, context.now())) })) }
                @if let Some(note) = &entry.note { span.hint { (note) } }
            }
            (context.render_form(urls::LISTS, remove_form))
        }
    }
}

pub async fn submit_form(context: &RequestContext) -> Result<ActionRedirect, PageError> {
    let admin = context.admin();
    let fields = &context.fields;
    let list =
        [List::Deny, List::Exempt].into_iter().find(|list| list.as_str() == fields.get("list"));
    match (context.action(), list) {
        ("add", Some(list)) => {
            let note = Some(fields.get("note").trim()).filter(|note| !note.is_empty());
            admin.add_entry(list, fields.get("entry"), context.parse_expiry()?, note).await?;
            Ok(ActionRedirect::new(urls::LISTS, "The entry is added."))
        }
        ("remove", Some(list)) => {
            admin.remove_entry(list, fields.get("id")).await?;
            Ok(ActionRedirect::new(
                urls::LISTS,
                "The entry is removed. You can undo that under Changes.",
            ))
        }
        _ => Err(PageError::not_found()),
    }
}
