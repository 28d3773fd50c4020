//! Each limit of a customer, with its remaining quota and its actions.

use maud::{Html, html};
use tidegate::LimitOutcome;
use tidegate::admin::RuleReport;
use tidegate::policy::Rule;

use super::explanation::{is_exhausted, refuses_customer};
use super::{Customer, CustomerView};
use crate::dashboard::view::{self, Tone, chart};
use crate::dashboard::{RequestContext, urls};

pub fn render_limits(CustomerView { context, policy, customer, status }: CustomerView<'_>) -> Html {
    let mut rules = Vec::from_iter(
        status.reports().filter_map(|report| Some((policy.rule(&report.name)?, report))),
    );
    let is_refusing = |report| refuses_customer(policy, status, report);
    rules.sort_by_key(|(rule, report)| {
        (!is_refusing(report), rule.counts_by().len() == 0, !is_exhausted(report))
    });
    let last_refusing_rule = status.refusals.iter().flatten().next().map(|entry| &entry.rule);
    let content = html! {
        @for (rule, report) in &rules { (render_rule(context, customer, rule, report, is_refusing(report), last_refusing_rule == Some(&report.name))) }
        @if status.explanation.is_err() {
            (view::render_empty("The limits cannot be read", "See the error above."))
        } @else if rules.is_empty() {
            (view::render_empty("No limit to show", "No rule counts by only these attributes, or the allowlist or denylist applies."))
        }
    };
    let hint = "Every rule that counts this customer, on any path";
    view::render_card("Limits", hint, html! {}, content)
}

fn render_rule(
    context: &RequestContext,
    customer: &Customer,
    rule: &Rule,
    report: &RuleReport,
    is_refusing: bool,
    refused_last: bool,
) -> Html {
    let url = customer.url(context);
    let is_per_customer = rule.counts_by().len() > 0;
    // A bucket that refuses most requests still has capacity briefly after each refill.
    let is_expanded = is_exhausted(report) || (refused_last && report.overridden.is_none());
    let rule_input = html! { input type="hidden" name="rule" value=(report.name); };
    let buttons = html! {
        (rule_input)
        div.row {
            @if report.banned_for.is_some() { button.small name="do" value="unban" { "Lift ban" } }
            @if report.overridden.is_some() { button.small name="do" value="restore" { "End override" } }
            button.small name="do" value="reset" { "Reset" }
        }
    };
    html! {
        section.item aria-label=(report.name) {
            div.heading {
                div.row { h3 { a href=(urls::for_rule(&report.name)) { (report.name) } } (render_badges(context, report, is_per_customer, is_refusing)) }
                @if is_per_customer { (context.render_form(&url, buttons)) }
            }
            @for limit in &report.limits { (render_limit(limit)) }
            @if report.limits.is_empty() { p.hint { "Unlimited" } }
            @if is_per_customer { (render_override_form(context, &url, report, rule_input, is_expanded)) }
        }
    }
}

fn render_badges(
    context: &RequestContext,
    report: &RuleReport,
    is_per_customer: bool,
    is_refusing: bool,
) -> Html {
    html! {
        @if let Some(remaining) = report.banned_for {
            (view::render_badge(Tone::Bad, format!("banned for {}", view::format_duration(remaining.as_millis() as u64))))
        } @else if is_refusing { (view::render_badge(Tone::Bad, "refusing")) }
        @else if is_exhausted(report) { (view::render_badge(Tone::Warn, "exhausted")) }
        @if report.is_shadow { (view::render_badge(Tone::Shadow, "shadow")) }
        @if !is_per_customer { (view::render_badge(Tone::Plain, "shared by everyone")) }
        @if let Some(overridden) = &report.overridden {
            (view::render_badge(Tone::Info, html! {
                "override" @if let Some(end) = overridden.expires { ", ends " (view::render_relative_time(end, context.now())) }
            }))
        } @else if let Some(plan) = report.plan.as_ref().filter(|plan| plan.is_listed) {
            (view::render_badge(Tone::Plain, format!("plan {}", plan.value)))
        }
    }
}

fn render_limit(LimitOutcome { quota, decision, .. }: &LimitOutcome) -> Html {
    let remaining = decision.remaining();
    let capacity = quota.capacity();
    let full_in = decision.reset_after().filter(|wait| remaining < capacity && !wait.is_zero());
    html! {
        div.limit {
            div.heading {
                span { strong { (view::format_count(remaining)) } " of " (view::format_count(capacity)) " left" }
                span.hint {
                    code { (quota) }
                    @if let Some(wait) = full_in { " · full in " (view::format_duration(wait.as_millis() as u64)) }
                }
            }
            (chart::render_gauge(remaining, capacity))
        }
    }
}

fn render_override_form(
    context: &RequestContext,
    url: &str,
    report: &RuleReport,
    rule_input: Html,
    is_expanded: bool,
) -> Html {
    let error = context.error_for_form(&[("do", "override"), ("rule", &report.name)]);
    let current_limits =
        Vec::from_iter(report.limits.iter().map(|limit| limit.quota.to_string())).join(", ");
    let submitted_or =
        |name, default| if error.is_some() { context.fields.get(name) } else { default };
    let fields = html! {
        (rule_input)
        div.stack.tight {
            div.fields {
                label.wide {
                    "New limit"
                    input name="limit" value=(submitted_or("limit", &current_limits)) required autocomplete="off"
                        autofocus[error.is_some()] aria-invalid=[error.map(|_| "true")];
                }
                (view::render_duration_select(submitted_or("lasts", "1d")))
                button.primary name="do" value="override" { "Apply" }
            }
            @if let Some(error) = error { (error.render_banner()) }
            p.hint { "With the same period, existing usage still counts. Separate several limits with commas." }
        }
    };
    html! {
        details open[error.is_some() || is_expanded] {
            summary { "Override" }
            (context.render_form(url, fields))
        }
    }
}
