//! The forms for a customer's plan and additional attributes.

use std::collections::BTreeSet;

use maud::{Html, html};
use tidegate::policy::Rule;

use super::identity::ATTRIBUTE_PREFIX;
use super::{CustomerView, search};
use crate::dashboard::view;

pub fn render_plan_card(
    CustomerView { context, policy, customer, status }: CustomerView<'_>,
) -> Html {
    let (subject, version) = match &status.subject {
        Ok(subject) => subject.as_ref().map(|(subject, version)| (subject, version)).unzip(),
        Err(error) => {
            let content = view::render_empty("The plan cannot be read", &error.message);
            return view::render_card("Plan", "", html! {}, content);
        }
    };
    let expiry = subject.and_then(|subject| subject.expires);
    let assigned = subject
        .and_then(|subject| subject.plan.as_deref())
        .filter(|_| expiry.is_none_or(|time| context.now() < time));
    let assigned = assigned.map(|plan| plan.trim().to_lowercase());
    let attribute = customer.attribute();
    let uses_attribute =
        |rule: &&Rule| rule.counts_by().chain(["tenant"]).any(|by| by == attribute);
    let listed =
        policy.iter_rules().filter(uses_attribute).flat_map(Rule::plans).map(|(plan, _)| plan);
    let plans = BTreeSet::from_iter(listed.chain(assigned.as_deref()));
    let active_plan = status.reports().find_map(|report| report.plan.as_ref());
    let logged = &status.logged_plans;
    let hint = html! {
        @if let Some(plan) = &assigned {
            "Assigned " strong { (plan) } @if let Some(time) = expiry { ", ends " (view::render_relative_time(time, context.now())) }
        } @else if !logged.is_empty() {
            "None is assigned. This page assumes the plan of each rule’s last refusal: "
            @for (index, (rule, plan)) in logged.iter().enumerate() {
                @if index > 0 { ", " } strong { (plan) } " under " bdi { (rule) }
            }
            "."
        } @else if let Some(plan) = active_plan {
            strong { (plan.value) } ", from " (view::render_prose(&plan.from))
        } @else {
            "None is assigned"
        }
    };
    let error = context.error_for_form(&[("do", "plan")]);
    let fields = html! {
        input type="hidden" name="version" value=[version];
        div.stack.tight {
            div.fields {
                label {
                    span.visually-hidden { "Assigned plan" }
                    select name="plan" {
                        option value="" { "No plan" }
                        @for &plan in &plans { option value=(plan) selected[Some(plan) == assigned.as_deref()] { (plan) } }
                    }
                }
                button name="do" value="plan" { "Assign" }
            }
            @if let Some(error) = error { (error.render_banner()) }
        }
    };
    html! {
        @if !plans.is_empty() {
            (view::render_card("Plan", hint, html! {}, html! { div.body { (context.render_form(&customer.url(context), fields)) } }))
        }
    }
}

/// Renders links to view the customer on each plan, because a plan sent with requests changes the
/// limits.
pub fn render_plan_links(
    CustomerView { context, policy, customer, status }: CustomerView<'_>,
) -> Html {
    let without_plan =
        status.reports().filter(|report| report.plan.is_none() && report.overridden.is_none());
    let rules = without_plan.filter_map(|report| policy.rule(&report.name));
    let plans = BTreeSet::from_iter(rules.flat_map(Rule::plans).map(|(plan, _)| plan));
    html! {
        @if !plans.is_empty() {
            p.hint.row #plans {
                "A rule with no plan shows its base limit. If the requests specify a plan, select it:"
                @for plan in plans { a href=(customer.clone().with("plan", plan).url(context)) { (plan) } }
            }
        }
    }
}

pub fn render_attributes_card(
    CustomerView { context, policy, customer, .. }: CustomerView<'_>,
) -> Html {
    let mut names = search::list_attributes(policy);
    names.extend(policy.attributes().iter().map(String::as_str).filter(|&name| name == "plan"));
    names.retain(|&name| name != customer.attribute());
    let is_secret = |name: &str, value: &str| policy.show_input(name, value) != value;
    let fields = html! {
        div.fields {
            @for &name in &names {
                @match customer.get(name) {
                    Some(value) if is_secret(name, value) => p.hint { (name) ": " (policy.show_input(name, value)) },
                    value => label { (name) input name={ (ATTRIBUTE_PREFIX) (name) } value=[value] autocomplete="off"; },
                }
            }
            button name="do" value="widen" { "Show" }
        }
    };
    let hint = "Also show the rules that count by these attributes";
    html! {
        @if !names.is_empty() {
            (view::render_card("More attributes", hint, html! {}, html! { div.body { (context.render_form(&customer.url(context), fields)) } }))
        }
    }
}
