//! The rules with the most refusals, each with a sparkline.

use std::cmp::Reverse;

use maud::{Html, html};
use tidegate::policy::Rule;

use crate::dashboard::stats::Timeline;
use crate::dashboard::view::{self, Scope, Tone, chart};
use crate::dashboard::{RequestContext, urls};

const MAX_VISIBLE: usize = 10;

pub fn render_top_rules(context: &RequestContext, timeline: &Timeline) -> Html {
    let policy = context.dashboard.gate.policy();
    let mut rules = Vec::from_iter(&timeline.total.rules);
    rules.sort_by_key(|&(name, counts)| (Reverse(counts.rank()), name));
    let content = html! {
        @if rules.is_empty() {
            (view::render_empty("No rule has matched", "Each appears here once a request matches it."))
        } @else {
            table {
                thead { tr { th { "Rule" } th.desktop-only { "Trend" } th.number { "Allowed" } th.number { "Refused" } } }
                @for &(&name, &counts) in rules.iter().take(MAX_VISIBLE) {
                    // Rules from Envoy's files have no page.
                    @let rule = policy.rule(name);
                    @let is_shadow = rule.is_some_and(Rule::is_shadow);
                    tr {
                        td {
                            @if rule.is_some() { a href=(urls::for_rule(name)) { (view::render_name(name)) } } @else { (view::render_name(name)) }
                            @if is_shadow { " " (view::render_badge(Tone::Shadow, "shadow")) }
                        }
                        td.desktop-only.trend { (chart::render_sparkline(timeline, name)) }
                        td.number { (view::format_count(counts.passed)) }
                        td.number { (view::render_refusal_counts(counts, is_shadow)) }
                    }
                }
            }
            @if rules.len() > MAX_VISIBLE { footer { a href=(urls::RULES) { "All rules" } } }
        }
    };
    view::render_card("By rule", "Ordered by refusals", Scope::Node, content)
}
