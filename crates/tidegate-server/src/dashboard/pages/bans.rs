//! The page of active bans.

use maud::html;

use super::customer;
use crate::dashboard::view::{self, Page, Section};
use crate::dashboard::{ActionRedirect, PageError, RequestContext, urls};

pub async fn show_bans(context: &RequestContext) -> Result<Page, PageError> {
    context.admin().check_database()?;
    let bans = context.admin().bans(context.fields.find("after")).await?;
    let content = html! {
        (view::render_heading("Bans", "Keys that a rule has blocked temporarily after repeated refusals.", html! {}))
        @if let Some(error) = &context.error { (error.render_banner()) }
        section.card {
            @for ban in &bans.items {
                div.item.heading {
                    div {
                        strong { (customer::render_key_link(context, &ban.rule, &ban.client)) }
                        p.hint {
                            "By the rule " bdi { (ban.rule) } ", " (view::render_relative_time(ban.since, context.now()))
                            ". Ends " (view::render_relative_time(ban.until, context.now())) "."
                        }
                    }
                    (context.render_form(urls::BANS, html! {
                        button.small name="lift" value=(ban.id) aria-label={ "Lift the ban of " (ban.client) } { "Lift ban" }
                    }))
                }
            }
            @if bans.items.is_empty() {
                (view::render_empty("No active bans", "A rule bans keys if it has a setting such as `ban: { after: 3/10m, for: 1h }`."))
            }
            (view::render_next_link(urls::BANS, bans.next.as_deref(), "More bans"))
        }
    };
    Ok(Page::new(Section::Bans, "Bans", content))
}

pub async fn submit_form(context: &RequestContext) -> Result<ActionRedirect, PageError> {
    context.admin().lift_ban(context.fields.get("lift")).await?;
    Ok(ActionRedirect::new(urls::BANS, "The ban is lifted."))
}
