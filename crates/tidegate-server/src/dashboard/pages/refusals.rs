//! Tables of the audit log's refusals.

use std::collections::BTreeMap;

use maud::{Html, html};
use serde::Deserialize;
use tidegate::admin::AdminError;
use tidegate::database::AuditEntry;

use super::customer;
use crate::dashboard::stats::TimeRange;
use crate::dashboard::view::{self, Scope, Tone};
use crate::dashboard::{PageError, RequestContext, urls};

const MAX_VISIBLE: usize = 20;

#[derive(Default, Deserialize)]
#[serde(default)]
struct LoggedRequest {
    rule: Vec<String>,
    attributes: BTreeMap<String, String>,
}

fn parse_request(entry: &AuditEntry) -> LoggedRequest {
    serde_json::from_str(&entry.request).unwrap_or_default()
}

/// Returns the attributes that formed the entry's key, and its plan.
pub fn parse_attributes(entry: &AuditEntry) -> BTreeMap<String, String> {
    parse_request(entry).attributes
}

/// Returns the rules that counted the request under this key, whether or not they refused it.
pub fn parse_rule_names(entry: &AuditEntry) -> Vec<String> {
    parse_request(entry).rule
}

/// Loads the newest refusals of `client`, and the last one of each rule.
pub async fn load_refusals(
    context: &RequestContext,
    client: &str,
) -> Result<Vec<AuditEntry>, PageError> {
    context.admin().check_database()?;
    let entries = context.dashboard.database.refusals_of(client, MAX_VISIBLE).await;
    Ok(entries.map_err(AdminError::from)?)
}

pub async fn render_top_keys(context: &RequestContext, range: TimeRange) -> Html {
    let dashboard = &context.dashboard;
    let top_keys = dashboard.top_keys.get(dashboard, range).await;
    let content = match top_keys.as_deref() {
        Err(error) => view::render_empty("The audit log cannot be read", error),
        Ok(top_keys) if top_keys.keys.is_empty() => view::render_empty(
            "No refusals",
            "A key that exceeds a limit appears here, unless its rule has `audit: off`.",
        ),
        Ok(top_keys) => html! {
            table {
                thead { tr { th { "Key" } th { "Rule" } th.number { "Refused" } } }
                @for entry in &top_keys.keys {
                    @let attributes = parse_attributes(entry);
                    tr {
                        td { (customer::render_link(context, &entry.rule, &entry.client, |name| attributes.get(name).cloned())) }
                        td { (view::render_name(&entry.rule)) }
                        td.number { (view::format_count(entry.count)) }
                    }
                }
            }
        },
    };
    let (hint, scope) = match top_keys.as_deref() {
        Ok(top) if top.is_partial => {
            ("From only the newest rows of the audit log".into(), top.scope)
        }
        result => (
            format!("In the last {}", range.label),
            result.map_or(Scope::Database, |top| top.scope),
        ),
    };
    view::render_card("Most refused", hint, scope, content)
}

pub fn render_recent(
    context: &RequestContext,
    entries: &Result<Vec<AuditEntry>, PageError>,
) -> Html {
    let content = match entries {
        Err(error) => view::render_empty("The audit log cannot be read", &error.message),
        Ok(entries) if entries.is_empty() => view::render_empty(
            "No refusals in the log",
            "A 429 for this customer may be logged under another attribute, such as the IP address, or come from \
             a rule with `audit: off`.",
        ),
        Ok(entries) => html! {
            table {
                thead { tr { th { "Time" } th { "Rule" } th { "Plan" } th { "Reason" } th.number { "Count" } } }
                @for entry in entries.iter().take(MAX_VISIBLE) {
                    tr {
                        td { (view::render_relative_time(entry.at, context.now())) }
                        td { a href=(urls::for_rule(&entry.rule)) { (view::render_name(&entry.rule)) } }
                        td { (view::render_name(parse_attributes(entry).get("plan").map_or("–", String::as_str))) }
                        td.nowrap { (view::render_badge(Tone::Bad, entry.reason.as_deref().unwrap_or_default())) }
                        td.number { (view::format_count(entry.count)) }
                    }
                }
            }
        },
    };
    view::render_card("Recent refusals", "Newest first, from the audit log", html! {}, content)
}
