//! `--html`: the report as one page, which runs no script and loads nothing.

mod charts;

use maud::{DOCTYPE, Html, html};

use super::comparison::ComparisonReport;
use super::format::{
    escape_unprintable, format_count, format_key_count, format_percentage, truncate_key,
};
use super::report::{Report, Summary};
use super::source::Source;
use super::suggest::{LimitSuggestion, Suggestion};
use super::timeline::Timeline;
use crate::base::format::format_quantity;

const STYLE: &str = concat!(
    include_str!("../../base/styles/base.css"),
    include_str!("../../base/styles/charts.css"),
    include_str!("report.css"),
);

pub fn render_report(
    report: &Report,
    timeline: &Timeline,
    logs: &[Source],
    violations: &[String],
) -> String {
    let logs =
        escape_unprintable(&logs.iter().map(|log| &*log.name).collect::<Vec<_>>().join(", "));
    let [first, last] = [timeline.span_s.0, timeline.span_s.1].map(charts::format_time);
    let summary = &report.summary;
    let page = html! {
        (DOCTYPE)
        html lang="en" {
            head {
                meta charset="utf-8";
                meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'";
                meta name="viewport" content="width=device-width, initial-scale=1";
                title { "Tidegate replay of " (logs) }
                style { (Html::from_already_escaped_const(STYLE)) }
            }
            body { main {
                header {
                    h1 { "Tidegate replay" }
                    p.hint { (logs) " · " (first) " to " (last) " UTC" }
                }
                @for violation in violations { p.violation { strong { "Failed: " } (violation) } }
                dl.tiles {
                    (render_tile("Requests", summary.requests, None))
                    (render_tile("Allowed", summary.allowed, Some(summary.requests)))
                    (render_tile("Refused", summary.refused, Some(summary.requests)))
                    (render_tile("Skipped lines", report.skipped, None))
                }
                article { h3 { "Requests" (charts::render_column_width(timeline)) } (charts::render_decisions(timeline)) }
                @if let Some(against) = &report.against { (render_comparison(against, timeline)) }
                section { h2 { "Rules" } (render_rules(summary)) }
                @if let Some(suggested) = &report.suggested { (render_suggestion(suggested)) }
            } }
        }
    };
    page.into_string()
}

fn render_tile(name: &str, count: u64, total: Option<u64>) -> Html {
    html! {
        div {
            dt { (name) }
            dd { (format_count(count, false)) @if let Some(total) = total { " " span.hint { (format_percentage(count, total)) } } }
        }
    }
}

fn render_comparison(against: &ComparisonReport, timeline: &Timeline) -> Html {
    html! {
        section {
            h2 { "Against " (escape_unprintable(&against.file)) }
            @if let Some(note) = against.invalid_note() { p.hint { (note) } }
            @if against.directions().iter().any(|(_, changes)| changes.requests > 0) {
                article { h3 { "Changed decisions" (charts::render_column_width(timeline)) } (charts::render_changes(timeline)) }
            }
            div.cards {
                @for ((title, changes), class) in against.directions().into_iter().zip(["refused", "allowed"]) {
                    @let rows = changes.most.iter().map(|changed| (&*changed.key, Some(changed.rule), changed.requests));
                    article.(class) {
                        h3 { (title) }
                        p.hint {
                            @if changes.requests == 0 { "None" } @else {
                                (format_quantity(changes.requests, "request"))
                                " (" (format_percentage(changes.requests, against.requests)) "), from "
                                (format_key_count(changes.keys, changes.approximate))
                            }
                        }
                        (render_top_keys(rows.collect(), changes.approximate))
                    }
                }
            }
        }
    }
}

fn render_rules(summary: &Summary) -> Html {
    html! {
        div.cards {
            @for rule in summary.used_rules() {
                @let rows = rule.most_refused.iter().map(|entry| (&*entry.key, None, entry.refused));
                article.shadowed[rule.shadow].refused[!rule.shadow] {
                    h3 { (rule.name) " " code { (rule.limit) } }
                    p.hint {
                        "It " (rule.format_outcome())
                        @if rule.refused > 0 { ", from " (format_key_count(rule.refused_keys, rule.approximate)) }
                    }
                    (render_top_keys(rows.collect(), rule.approximate))
                }
            }
        }
        @if summary.denied > 0 { p.hint { "Refused by the denylist: " (format_quantity(summary.denied, "request")) } }
        @if let Some(names) = summary.unused_rules() { p.hint { "Unused rules: " (names) } }
    }
}

/// Renders rows of a key, an optional rule and a count, which must be in descending order of count.
fn render_top_keys(rows: Vec<(&str, Option<&str>, u64)>, is_approximate: bool) -> Html {
    let Some(&(_, rule, max_count)) = rows.first() else { return html! {} };
    html! {
        table.ranking {
            thead { tr { th { "Key" } @if rule.is_some() { th { "Rule" } } th.number colspan="2" { "Requests" } } }
            tbody {
                @for (key, rule, count) in rows {
                    tr {
                        td { code { (truncate_key(key)) } }
                        @if let Some(rule) = rule { td { (rule) } }
                        td.bar {
                            svg aria-hidden="true" {
                                rect.bars width=(format!("{:.1}%", 100.0 * count as f64 / max_count as f64)) height="100%" {}
                            }
                        }
                        td.number { (format_count(count, is_approximate)) }
                    }
                }
            }
        }
    }
}

fn render_suggestion(Suggestion { percentile, limits, summary, yaml }: &Suggestion) -> Html {
    html! {
        section {
            h2 { "Suggested limits" }
            p.hint { "Each key's peak usage, and a limit that covers " (percentile) "% of keys." }
            article.wide tabindex="0" {
                table {
                    thead { tr { @for (column, name) in LimitSuggestion::HEADINGS.iter().enumerate() { th.number[column > 0] { (name) } } } }
                    tbody {
                        @for measure in limits {
                            tr { @for (column, cell) in measure.cells().iter().enumerate() { td.number[column > 0] { (cell) } } }
                        }
                    }
                }
            }
            div.cards {
                @for measure in limits {
                    article {
                        h3 { (measure.name()) " " code { (measure.limit) } }
                        p.hint { "Keys, by their peak usage in one " (measure.period) }
                        (charts::render_peaks(measure))
                    }
                }
            }
        }
        section {
            h2 { "With the suggested limits" }
            p.hint {
                (format_quantity(summary.refused, "request")) " refused (" (format_percentage(summary.refused, summary.requests)) ")."
            }
            (render_rules(summary))
            article { pre { (yaml) } }
        }
    }
}
