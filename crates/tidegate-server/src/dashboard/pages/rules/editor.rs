//! The page of one rule: its editor and its recent activity.

use axum::http::StatusCode;
use maud::{Html, html};
use tidegate::admin::{Origin, RuleText};
use tidegate::policy::{Policy, Rule};

use super::{render_badges, shadow};
use crate::dashboard::stats::TimeRange;
use crate::dashboard::view::{self, Page, Scope, Section, Tone, chart};
use crate::dashboard::{PageError, RequestContext, urls};

const COMMON_KEYS: [(&str, &str); 9] = [
    ("match", "{ path: /api/**, method: POST }"),
    ("by", "ip, user, header.x-api-key, [ip, user], global"),
    ("limit", "100/1m, 5/1s burst 10, 5000/month, 8 concurrent"),
    ("plans", "{ business: 500/1m, internal: unlimited }"),
    (
        "algorithm",
        "token-bucket, leaky-bucket, fixed-window, sliding-window-log, sliding-window-counter",
    ),
    ("missing", "reject, ip, skip, shared"),
    ("ban", "{ after: 3/10m, for: [1m, 1h] }"),
    ("audit", "refusals, all, off"),
    ("shadow", "true, false"),
];

pub async fn show_rule(context: &RequestContext) -> Result<Page, PageError> {
    let name = context.fields.find("name");
    let stored = match name {
        // After a failed action, a second error must not discard the submitted text.
        Some(name) if context.error.is_some() => context.admin().rule(name).await.ok(),
        Some(name) => Some(context.admin().rule(name).await?),
        None => None,
    };
    let policy = context.dashboard.gate.policy();
    let rule = name.and_then(|name| policy.rule(name));
    let title = name.unwrap_or("New rule");
    let url = name.map_or(urls::RULE.to_owned(), urls::for_rule);
    let hint = html! {
        a href=(urls::RULES) { "All rules" } " "
        @if let Some(stored) = &stored { (render_badges(stored.origin, rule)) }
    };
    let buttons = html! { @if let Some(stored) = &stored { (context.render_form(&url, render_buttons(stored, rule))) } };
    let content = html! {
        (view::render_heading(title, hint, buttons))
        (context.render_warnings().await)
        div.columns.top-aligned {
            div.stack {
                (view::render_card("Definition", "In YAML, as in the rules file", html! {}, html! {
                    div.body { (context.render_form(&url, render_editor(context, stored.as_ref()))) }
                }))
                @if rule.is_some() { (render_common_keys()) }
            }
            div.stack { @if let Some(rule) = rule { (render_activity(context, rule)) } @else { (render_common_keys()) } }
        }
    };
    Ok(Page::new(Section::Rules, title, content))
}

fn render_common_keys() -> Html {
    view::render_card(
        "Common keys",
        "With example values",
        html! {},
        html! {
            dl.body.keys {
                @for (key, values) in COMMON_KEYS { dt { code { (key) } } dd.hint { code { (values) } } }
            }
        },
    )
}

fn render_buttons(stored: &RuleText, rule: Option<&Rule>) -> Html {
    html! {
        input type="hidden" name="version" value=(stored.version);
        div.row {
            @match rule.map(Rule::is_shadow) {
                Some(true) => button name="do" value="enforce" { "Enforce" },
                Some(false) => button name="do" value="shadow" { "Switch to shadow mode" },
                None => {},
            }
            @if matches!(stored.origin, Origin::Replaced | Origin::Deleted | Origin::Unfit) {
                button name="do" value="revert" { "Revert to the file" }
            }
            @if stored.origin != Origin::Deleted { button.danger name="do" value="delete" { "Delete" } }
        }
    }
}

/// Builds the YAML for a new rule, with an unused name.
fn build_template(policy: &Policy) -> String {
    let mut names = (1..).map(|number| format!("rule-{number}"));
    let name = names.find(|name| policy.rule(name).is_none()).unwrap_or_default();
    format!("name: {name}\nmatch: {{ path: /search/** }}\nby: ip\nlimit: 100/1m\nshadow: true\n")
}

fn render_editor(context: &RequestContext, stored: Option<&RuleText>) -> Html {
    let text = context.fields.find("text").filter(|_| context.error.is_some());
    let template = build_template(&context.dashboard.gate.policy());
    let text = text.unwrap_or(stored.map_or(&template, |stored| &stored.yaml));
    let position = context.error.as_ref().and_then(|error| error.position);
    // The form gets the new version only together with its diff, so no edit is overwritten unseen.
    let version = stored.map_or(context.fields.get("version"), |stored| &stored.version);
    let conflicting = stored.filter(|stored| {
        context.error.is_some() && stored.version != context.fields.get("version")
    });
    let conflicting = conflicting.filter(|_| context.action() == "save");
    let is_invalid =
        context.error.as_ref().is_some_and(|error| error.status == StatusCode::BAD_REQUEST);
    // The diff fully describes a conflict, so its error is not shown.
    let is_conflict = |error: &PageError| {
        conflicting.is_some() && error.status == StatusCode::PRECONDITION_FAILED
    };
    let error = context.error.as_ref().filter(|error| !is_conflict(error));
    html! {
        input type="hidden" name="version" value=(version);
        div.stack.tight {
            // Browsers drop a leading line break in a textarea.
            textarea name="text" rows=((text.lines().count() + 2).clamp(10, 30)) required spellcheck="false"
                autocapitalize="off" aria-label="The rule" aria-describedby="error"
                aria-invalid=[is_invalid.then_some("true")]
                data-error-line=[position.map(|(line, _)| line)] { "\n" (text) }
            @if let Some(error) = error { div #error { (render_error(error, text)) } }
            @if let Some(conflicting) = conflicting {
                (view::render_banner(Tone::Warn, "Someone changed this rule while you edited it, so your version is not saved. Saving again applies this diff:"))
                (view::render_diff(&conflicting.yaml, &text.replace('\r', "")))
            }
            div.row {
                button.primary name="do" value="save" { "Save" }
                span.hint { "It is validated first, and reaches every node within two seconds." }
            }
        }
    }
}

fn render_error(error: &PageError, text: &str) -> Html {
    let Some((line, column)) = error.position else { return error.render_banner() };
    let error_line = text.lines().nth((line as usize).saturating_sub(1)).unwrap_or_default();
    let offset = error_line
        .char_indices()
        .nth((column as usize).saturating_sub(1))
        .map_or(0, |(offset, _)| offset);
    view::render_banner(
        Tone::Bad,
        html! {
            strong { "Line " (line) ", column " (column) ": " } (view::render_prose(&error.message))
            pre { (error_line[..offset]) mark { (error_line[offset..]) } }
        },
    )
}

fn render_activity(context: &RequestContext, rule: &Rule) -> Html {
    let hour = &context.dashboard.stats.timeline(TimeRange::from_name("1h"));
    let counts = hour.total.for_rule(rule.name());
    let [refused, would_refuse, total] =
        [counts.refused, counts.would_refuse, counts.total()].map(view::format_count);
    let hint = match (counts.refused, counts.would_refuse) {
        (0, _) if rule.is_shadow() => format!("{would_refuse} of {total} would have been refused"),
        (_, 0) => format!("{refused} of {total} were refused"),
        _ => format!(
            "{refused} of {total} were refused, and {would_refuse} would have been in shadow mode"
        ),
    };
    let content = match counts.total() {
        0 => view::render_empty(
            "No request has matched it",
            "If you expected requests, check its `match`.",
        ),
        _ => html! { div.body { (chart::render_rule_rates(hour, rule.name())) } },
    };
    html! {
        (view::render_card("The last hour", hint, Scope::Node, content))
        @if rule.is_shadow() { (shadow::render_shadow_keys(context, hour, Some(rule.name()))) }
    }
}
