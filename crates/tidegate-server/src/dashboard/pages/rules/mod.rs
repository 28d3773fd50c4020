//! The page that lists the rules, and the keys that shadow rules would refuse.

mod actions;
mod editor;
mod match_summary;
mod shadow;

pub use actions::submit_form;
pub use editor::show_rule;
use maud::{Html, html};
use tidegate::admin::{Origin, RuleText};
use tidegate::policy::Rule;

use crate::dashboard::stats::{RuleCounts, TimeRange};
use crate::dashboard::view::{self, FilteredList, Page, Section, Tone};
use crate::dashboard::{PageError, RequestContext, urls};

pub async fn show_rules(context: &RequestContext) -> Result<Page, PageError> {
    let rules =
        FilteredList::new(context, context.admin().rules().await?, |rule| rule.yaml.clone());
    let warnings = context.render_warnings().await;
    let policy = context.dashboard.gate.policy();
    let hour = context.dashboard.stats.timeline(TimeRange::from_name("1h"));
    let table = html! {
        @if rules.is_source_empty() {
            (view::render_empty("There are no rules", "Every request is allowed. Add a rule, in shadow mode to test it first."))
        } @else {
            table {
                thead { tr {
                    th { "Rule" } th.desktop-only { "Counts by" } th { "Limit" }
                    th.number.desktop-only { "Allowed" } th.number { "Refused" }
                } }
                @for text in &rules.shown { (render_row(text, policy.rule(&text.name), hour.total.for_rule(&text.name))) }
            }
            (rules.render_summary())
        }
    };
    let content = html! {
        (view::render_heading("Rules", "Changes are stored in the database, and override the rules file.", html! {
            a.button.primary href=(urls::RULE) { "New rule" }
        }))
        (warnings)
        (view::render_card("In order", "With this node’s counts for the last hour", rules.render_filter("Filter the rules"), table))
        (shadow::render_shadow_keys(context, &hour, None))
    };
    Ok(Page::new(Section::Rules, "Rules", content))
}

fn render_row(text: &RuleText, rule: Option<&Rule>, counts: RuleCounts) -> Html {
    html! {
        tr {
            td {
                div.row { a href=(urls::for_rule(&text.name)) { (view::render_name(&text.name)) } (render_badges(text.origin, rule)) }
                div.hint { (view::render_name(&match_summary::summarize_match(text))) }
            }
            @if let Some(rule) = rule {
                td.desktop-only {
                    @if rule.counts_by().len() == 0 { "global" } @else { (view::render_name(&Vec::from_iter(rule.counts_by()).join(", "))) }
                }
                td {
                    code { (rule.limit()) }
                    @for (plan, limit) in rule.plans() { div.hint { (view::render_name(plan)) ": " code { (limit) } } }
                }
                td.number.desktop-only { (view::format_count(counts.passed)) }
                td.number { (view::render_refusal_counts(counts, rule.is_shadow())) }
            } @else {
                td.hint colspan="4" { "Inactive" }
            }
        }
    }
}

fn render_badges(origin: Origin, rule: Option<&Rule>) -> Html {
    html! {
        @if rule.is_some_and(Rule::is_shadow) { (view::render_badge(Tone::Shadow, "shadow")) }
        @if rule.is_some_and(Rule::is_by_name) { (view::render_badge(Tone::Plain, "by name")) }
        @match origin {
            Origin::Added => (view::render_badge(Tone::Info, "added")),
            Origin::Replaced => (view::render_badge(Tone::Info, "edited")),
            Origin::Deleted => (view::render_badge(Tone::Bad, "deleted")),
            Origin::Unfit => (view::render_badge(Tone::Warn, "conflicts with the file")),
            Origin::File => {},
        }
    }
}
