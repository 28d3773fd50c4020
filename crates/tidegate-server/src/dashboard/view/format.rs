//! Formats numbers and times for display.

use maud::{Html, html};
use tidegate::Millis;

use crate::base::format::format_timestamp;
use crate::dashboard::stats::RuleCounts;

pub fn format_count(count: u64) -> String {
    indicatif::HumanCount(count).to_string()
}

/// Formats `value` with about three significant digits and no trailing zeros.
fn format_compact(value: f64) -> String {
    let scale = [(100.0, 1.0), (1.0, 10.0)].into_iter().find(|(minimum, _)| value >= *minimum);
    let scale = scale.map_or(100.0, |(_, scale)| scale);
    match (value * scale).round() / scale {
        0.0 if value > 0.0 => "<0.01".to_owned(),
        rounded => rounded.to_string(),
    }
}

pub fn format_rate(value: f64) -> String {
    match value {
        1e6.. => format!("{}M", format_compact(value / 1e6)),
        1e3.. => format!("{}k", format_compact(value / 1e3)),
        _ => format_compact(value),
    }
}

/// Renders a rule's refusals, and separately those that it would have made as a shadow rule.
pub fn render_refusal_counts(counts: RuleCounts, is_shadow: bool) -> Html {
    html! {
        @if counts.refused > 0 || !is_shadow { div { (format_count(counts.refused)) } }
        @if is_shadow {
            div { span.hint { "would " } (format_count(counts.would_refuse)) }
        } @else if counts.would_refuse > 0 {
            div.hint title="While in shadow mode" { "would " (format_count(counts.would_refuse)) }
        }
    }
}

pub fn format_percent(part: u64, total: u64) -> String {
    format!("{}%", format_compact(100.0 * part as f64 / total.max(1) as f64))
}

pub fn format_seconds(seconds: f64) -> String {
    match seconds {
        0.0 => "0".to_owned(),
        1.0.. => format!("{} s", format_compact(seconds)),
        1e-3.. => format!("{} ms", format_compact(seconds * 1e3)),
        _ => format!("{} µs", format_compact(seconds * 1e6)),
    }
}

/// Formats `ms`, rounded to the largest unit that fits at least twice.
pub fn format_duration(ms: u64) -> String {
    let units = [(86_400_000, "days"), (3_600_000, "h"), (60_000, "min")];
    let (unit, name) = units.into_iter().find(|(unit, _)| ms >= 2 * unit).unwrap_or((1_000, "s"));
    format!("{} {name}", (ms.saturating_add(unit / 2) / unit).max(1))
}

/// Renders `time` relative to `now`, with the exact time as a tooltip.
pub fn render_relative_time(time: Millis, now: Millis) -> Html {
    let exact = format_timestamp(time);
    html! {
        time datetime=(exact) title=(exact) {
            // Another node's clock may be a little ahead.
            @if time.0.abs_diff(now.0) < 2_000 { "just now" }
            @else if time < now { (format_duration(now.since(time))) " ago" }
            @else { "in " (format_duration(time.since(now))) }
        }
    }
}

pub fn format_time_of_day(time: Millis) -> String {
    format!("{} UTC", &format_timestamp(time)[11..19])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn values_are_compact_and_small_values_are_not_shown_as_zero() {
        assert_eq!(
            [0.0, 0.001, 0.25, 12.34, 1_250.0].map(format_rate),
            ["0", "<0.01", "0.25", "12.3", "1.3k"]
        );
        assert_eq!([12e-6, 0.0025, 3.0].map(format_seconds), ["12 µs", "2.5 ms", "3 s"]);
        assert_eq!(
            [1, 90_000, 86_399_000, 604_799_000].map(format_duration),
            ["1 s", "90 s", "24 h", "7 days"]
        );
    }
}
