//! The customer search.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use maud::{Html, html};
use tidegate::policy::{Policy, Rule};

use super::identity::Customer;
use crate::dashboard::pages::refusals;
use crate::dashboard::stats::TimeRange;
use crate::dashboard::view::{self, Page, Section, Tone};
use crate::dashboard::{ActionRedirect, PageError, RequestContext, urls};

/// Returns the attributes that can identify a customer, ordered by their use in rules with plans.
pub fn list_attributes(policy: &Policy) -> Vec<&str> {
    let mut uses = BTreeMap::<_, (usize, usize)>::new();
    for rule in policy.iter_rules() {
        let has_plans = rule.plans().next().is_some();
        for name in rule.counts_by() {
            let (with_plans, total) = uses.entry(name).or_default();
            *with_plans += usize::from(has_plans);
            *total += 1;
        }
        if has_plans {
            uses.entry("tenant").or_default();
        }
    }
    let mut names = Vec::from_iter(uses.keys().copied());
    names.sort_by_key(|name| Reverse(uses[name]));
    names
}

/// Renders the search form. It uses POST, because the value may be a secret.
pub fn render_search(context: &RequestContext) -> Html {
    let policy = context.dashboard.gate.policy();
    let names = list_attributes(&policy);
    let current = context.fields.get("attribute");
    let form = html! {
        div.find {
            select name="attribute" aria-label="Attribute" {
                @for name in &names { option selected[*name == current] { (name) } }
            }
            input #find type="search" name="value" required autocomplete="off" autocapitalize="off"
                spellcheck="false" placeholder="Find a customer" aria-label="Find a customer"
                aria-keyshortcuts="/";
            button { "Find" }
        }
    };
    html! { @if !names.is_empty() { (context.render_form(urls::CUSTOMERS, form)) } }
}

pub async fn submit_search(context: &RequestContext) -> Result<ActionRedirect, PageError> {
    let customer = Customer::from_request(context)?.normalize(&context.dashboard.gate.policy());
    Ok(ActionRedirect { location: customer.url(context), message: None })
}

pub async fn show_customers(context: &RequestContext) -> Result<Page, PageError> {
    if let Some(client) = context.fields.find("client") {
        return Ok(show_key(context, client).await);
    }
    let hint =
        "Search above to see a customer’s refusals and remaining quota, and to raise their limits.";
    let policy = context.dashboard.gate.policy();
    let content = html! {
        (view::render_heading("Customers", hint, html! {}))
        @if let Some(error) = &context.error { (error.render_banner()) }
        @if policy.iter_rules().flat_map(Rule::counts_by).next().is_none() {
            (view::render_banner(Tone::Info, "No rule counts by an attribute yet, so there are no customers to search for."))
        }
        (refusals::render_top_keys(context, TimeRange::from_name("24h")).await)
    };
    Ok(Page::new(Section::Customers, "Customers", content))
}

/// Shows a logged key whose attributes cannot be recovered.
async fn show_key(context: &RequestContext, client: &str) -> Page {
    let entries = refusals::load_refusals(context, client).await;
    let explanation = if client.contains("sha256:") {
        "This is a digest, as Tidegate stores no secret in plain text. To see and change this \
         customer’s limits, find them above by this digest or by the value."
    } else {
        "This key does not name one customer, so it has no limits of its own to show."
    };
    let content = html! {
        (view::render_heading(client, "A key in the audit log", html! {}))
        (view::render_banner(Tone::Info, explanation))
        (refusals::render_recent(context, &entries))
    };
    Page::new(Section::Customers, client, content)
}
