//! The customer page: why a customer is refused, the remaining quota, and the actions that raise
//! it.

mod actions;
mod explanation;
mod identity;
mod limits;
mod plan_form;
mod search;
mod status;

pub use actions::submit_form;
use identity::Customer;
pub use identity::{render_key_link, render_link};
use maud::html;
pub use search::{render_search, show_customers, submit_search};
use status::CustomerStatus;
use tidegate::policy::Policy;

use super::refusals;
use crate::dashboard::view::{self, Page, Section};
use crate::dashboard::{PageError, RequestContext};

/// The data from which the parts of the customer page are rendered.
#[derive(Clone, Copy)]
struct CustomerView<'a> {
    context: &'a RequestContext,
    policy: &'a Policy,
    customer: &'a Customer,
    status: &'a CustomerStatus,
}

pub async fn show_customer(context: &RequestContext) -> Result<Page, PageError> {
    let policy = context.dashboard.gate.policy();
    let customer = &Customer::from_request(context)?;
    let status = &CustomerStatus::load(context, &policy, customer).await;
    let page = CustomerView { context, policy: &policy, customer, status };
    let shown = policy.show_input(customer.attribute(), customer.value());
    let hint = html! {
        "Customer, by " code { (customer.attribute()) }
        @if shown != customer.value() { ". That is a secret, so this is its digest." }
    };
    let reset = context.render_form(&customer.url(context), html! {
        button name="do" value="reset" title="Reset this customer’s usage, and lift their bans" { "Reset all usage" }
    });
    // The errors of the other actions are shown next to their forms.
    let error =
        context.error.as_ref().filter(|_| !["override", "plan"].contains(&context.action()));
    let content = html! {
        (view::render_heading(&*shown, hint, html! { @if status.reports().next().is_some() { (reset) } }))
        (context.render_warnings().await)
        @if let Some(error) = error { (error.render_banner()) }
        @match &status.explanation {
            Ok(Some(explanation)) => (explanation::render_banners(page, explanation)),
            Ok(None) => {},
            Err(error) => (error.render_banner()),
        }
        (plan_form::render_plan_links(page))
        div.columns.top-aligned {
            (limits::render_limits(page))
            div.stack {
                (plan_form::render_plan_card(page))
                (refusals::render_recent(context, &status.refusals))
                (plan_form::render_attributes_card(page))
            }
        }
    };
    Ok(Page::new(Section::Customers, shown, content))
}
