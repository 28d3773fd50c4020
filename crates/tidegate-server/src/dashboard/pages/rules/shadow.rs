//! The keys that shadow rules would have refused.

use std::cmp::Reverse;

use maud::{Html, html};
use tidegate::policy::Rule;

use crate::dashboard::RequestContext;
use crate::dashboard::pages::customer;
use crate::dashboard::stats::Timeline;
use crate::dashboard::view::{self, Scope};

const MAX_VISIBLE: usize = 10;

/// Renders the keys of the rule `only_rule`, or of all shadow rules.
pub fn render_shadow_keys(
    context: &RequestContext,
    timeline: &Timeline,
    only_rule: Option<&str>,
) -> Html {
    let policy = context.dashboard.gate.policy();
    let is_selected = |rule: &str| {
        only_rule.is_none_or(|name| name == rule) && policy.rule(rule).is_some_and(Rule::is_shadow)
    };
    let mut keys = Vec::from_iter(
        timeline.total.shadow_keys.iter().filter(|((rule, _), _)| is_selected(rule)),
    );
    keys.sort_by_key(|&(key, count)| (Reverse(count), key));
    let content = html! {
        @if !policy.iter_rules().any(Rule::is_shadow) {
            (view::render_empty("No rule is in shadow mode", "With `shadow: true` a rule refuses no request, and the keys that it would refuse appear here."))
        } @else if keys.is_empty() {
            (view::render_empty("No request would have been refused", "Every request so far is within the limit."))
        } @else {
            table {
                thead { tr { th { "Key" } @if only_rule.is_none() { th { "Rule" } } th.number { "Minimum count" } } }
                @for &((rule, key), &count) in keys.iter().take(MAX_VISIBLE) {
                    tr {
                        td { (customer::render_key_link(context, rule, key)) }
                        @if only_rule.is_none() { td { (view::render_name(rule)) } }
                        td.number { (view::format_count(count)) }
                    }
                }
            }
        }
    };
    let hint = format!("By shadow rules, in the last {}", timeline.range.label);
    view::render_card("Would be refused", hint, Scope::Node, content)
}
