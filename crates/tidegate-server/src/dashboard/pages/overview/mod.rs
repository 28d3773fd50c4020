//! The live overview.

mod by_rule;
mod tiles;

use std::collections::BTreeMap;

use axum::http::StatusCode;
use axum::response::{Html as HtmlResponse, IntoResponse, Response};
use maud::{Html, html};
use serde_json::json;
use tidegate::policy::Rule;

use super::refusals;
use crate::dashboard::stats::{TimeRange, Timeline};
use crate::dashboard::view::{self, Page, Scope, Section, Tone, chart};
use crate::dashboard::{PageError, RequestContext, urls};

const REFRESH_INTERVAL_MS: u64 = 2_000;

pub async fn show_overview(context: &RequestContext) -> Result<Page, PageError> {
    let range = TimeRange::from_name(context.fields.get("range"));
    let controls = html! {
        nav.tabs aria-label="Time range" {
            @for option in TimeRange::ALL {
                a href=(urls::with_query(urls::OVERVIEW, [("range", option.name)]))
                    aria-current=[(option == range).then_some("true")] { (option.name) }
            }
        }
        button #pause type="button" title="Pause or resume" { "Live" }
    };
    let content = html! {
        (view::render_heading("Overview", html! { "The last " (range.label) }, controls))
        div.stack #live data-source=(urls::with_query(urls::LIVE, [("range", range.name)]))
            data-interval-ms=(REFRESH_INTERVAL_MS) { (render_stats(context, range).await) }
    };
    Ok(Page::new(Section::Overview, "Overview", content))
}

/// Serves the fragment that an open page polls. The page names its node, so that it does not
/// alternate between nodes behind a load balancer.
pub async fn get_live_stats(context: RequestContext) -> Response {
    if !["", &context.dashboard.stats.id].contains(&context.fields.get("node")) {
        return StatusCode::NO_CONTENT.into_response();
    }
    let range = TimeRange::from_name(context.fields.get("range"));
    HtmlResponse(view::finalize_html(render_stats(&context, range).await)).into_response()
}

async fn render_stats(context: &RequestContext, range: TimeRange) -> Html {
    let dashboard = &context.dashboard;
    let top_keys = refusals::render_top_keys(context, range).await;
    let timeline = &dashboard.stats.timeline(range);
    let latency = html! { div.body { (chart::render_latency(timeline)) } };
    html! {
        (context.render_errors(context.admin().was_writable()))
        @if !dashboard.gate.policy().is_enabled() {
            (view::render_banner(Tone::Warn, view::render_prose("The rules have `enabled: false`, so every request is allowed without being counted.")))
        }
        (tiles::render_tiles(context, timeline))
        div.columns {
            (render_decisions(context, timeline))
            (view::render_card("Latency", "Time to decide, from a sample", Scope::Node, latency))
        }
        div.columns {
            (by_rule::render_top_rules(context, timeline))
            (top_keys)
        }
        (render_store_charts(context, timeline))
        p.hint data-node=(dashboard.stats.id) {
            "This node is " strong { (dashboard.node_name) } ". Its statistics begin when it started."
        }
    }
}

/// Builds a `curl` command for a check that is valid under this node's rules.
fn build_sample_command(context: &RequestContext) -> String {
    let policy = context.dashboard.gate.policy();
    let address = context.dashboard.address;
    let names = policy.iter_rules().flat_map(Rule::counts_by);
    let sample = |name| (name, if name == "ip" { "203.0.113.9" } else { "alice" });
    let body = json!({ "attributes": BTreeMap::from_iter(names.map(sample)) });
    if address.ip().is_unspecified() {
        format!("curl -d '{body}' localhost:{}/check", address.port())
    } else {
        format!("curl -d '{body}' {address}/check")
    }
}

fn render_decisions(context: &RequestContext, timeline: &Timeline) -> Html {
    let total = timeline.total.decisions;
    let content = if total.total() > 0 {
        html! { div.body { (chart::render_stacked(timeline, chart::DECISIONS, |step| step.decisions)) } }
    } else {
        let help = format!("Send a check to see it here: `{}`", build_sample_command(context));
        view::render_empty("No traffic in this range", help)
    };
    let hint = format!(
        "{} allowed, {} refused",
        view::format_count(total.passed),
        view::format_count(total.failed)
    );
    view::render_card("Decisions", hint, Scope::Node, content)
}

fn render_store_charts(context: &RequestContext, timeline: &Timeline) -> Html {
    let calls = chart::render_stacked(timeline, chart::STORE_CALLS, |step| step.store_calls);
    let hint = "One call can contain many decisions";
    html! {
        @if context.dashboard.gate.store().is_some() {
            div.columns {
                (view::render_card("Store calls", hint, Scope::Node, html! { div.body { (calls) } }))
                (view::render_card("Nodes", "Nodes seen using the store", Scope::Fleet, html! {
                    div.body { (chart::render_nodes(timeline)) }
                }))
            }
        }
    }
}
