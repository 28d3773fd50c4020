//! Explains why a customer is refused.

use std::time::Duration;

use maud::{Html, html};
use tidegate::admin::{Explanation, RuleReport};
use tidegate::policy::Policy;

use super::{CustomerStatus, CustomerView};
use crate::dashboard::urls;
use crate::dashboard::view::{self, Tone};

pub fn is_exhausted(report: &RuleReport) -> bool {
    let has_exhausted_limit = report.limits.iter().any(|limit| !limit.decision.is_allowed());
    !report.is_shadow && (has_exhausted_limit || report.banned_for.is_some())
}

/// Returns true if the rule is exhausted and is known to match the customer's requests.
pub fn refuses_customer(policy: &Policy, status: &CustomerStatus, report: &RuleReport) -> bool {
    let is_per_customer = policy.rule(&report.name).is_some_and(|rule| rule.counts_by().len() > 0);
    let has_refused = status.last_refusal_by(&report.name).is_some()
        || (is_per_customer && report.banned_for.is_some());
    is_exhausted(report) && (has_refused || report.always_applies)
}

/// Returns the time until the rule allows a request, or `Duration::MAX` if it never will.
fn compute_retry_time(report: &RuleReport) -> Duration {
    let exhausted =
        report.limits.iter().map(|limit| &limit.decision).filter(|decision| !decision.is_allowed());
    let waits = exhausted.map(|decision| decision.retry_after().unwrap_or(Duration::MAX));
    waits.chain(report.banned_for).max().unwrap_or_default()
}

pub fn render_banners(page: CustomerView<'_>, explanation: &Explanation) -> Html {
    let CustomerView { context, policy, status, .. } = page;
    let Explanation { decision, denied_by, exempt_by, rules, .. } = explanation;
    let (refusing, others): (Vec<_>, Vec<_>) = rules
        .iter()
        .filter(|report| is_exhausted(report))
        .partition(|report| refuses_customer(policy, status, report));
    let refusing_rule = refusing.into_iter().max_by_key(|report| compute_retry_time(report));
    let text = html! {
        @if let Some(entry) = denied_by {
            strong { "Denied" } " by the entry " code { (entry.text) } " of the "
            a href=(urls::LISTS) { "denylist" } "."
        } @else if let Some(entry) = exempt_by {
            strong { "Exempt" } " by the entry " code { (entry.text) } " of the "
            a href=(urls::LISTS) { "allowlist" } "."
        } @else if let Some(report) = refusing_rule {
            (render_refusal(report))
        } @else {
            strong { @if others.is_empty() { "No limit is exhausted." } @else { "No rule is known to be refusing them." } }
            @if let Some(last) = status.refusals.iter().flatten().next() {
                " They were last refused " (view::render_relative_time(last.at, context.now())) ", by the rule " bdi { (last.rule) } "."
            }
        }
    };
    let tone = if denied_by.is_some() || refusing_rule.is_some() { Tone::Bad } else { Tone::Info };
    html! {
        div #explanation { (view::render_banner(tone, text)) }
        @if denied_by.is_none() && !others.is_empty() {
            p.hint #exhausted {
                "These rules are exhausted, but refuse only the requests that they match: "
                @for (index, report) in others.iter().enumerate() {
                    @if index > 0 { ", " } a href=(urls::for_rule(&report.name)) { (report.name) }
                }
            }
        }
        @if decision.is_degraded() {
            (view::render_banner(Tone::Warn, "These figures may be inaccurate: the database is unavailable, or the memory table is full."))
        }
    }
}

fn render_refusal(report: &RuleReport) -> Html {
    html! {
        strong {
            @if report.banned_for.is_some() { "Banned" } @else { "Refused" }
            " by the rule " bdi { (report.name) }
        }
        @if report.overridden.is_some() { ", under an override" }
        @else if let Some(plan) = report.plan.as_ref().filter(|plan| plan.is_listed) { ", on the plan " strong { (plan.value) } }
        "."
        @if compute_retry_time(report) < Duration::MAX {
            " Their next request is allowed in " (view::format_duration(compute_retry_time(report).as_millis() as u64)) "."
        }
    }
}
