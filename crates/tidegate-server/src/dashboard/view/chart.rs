//! Charts of a timeline.

use std::fmt::Write;

use maud::{Html, html};
use tidegate::store::BreakerState;

use super::{format_duration, format_rate, format_seconds, format_time_of_day};
pub use crate::base::chart::DECISIONS;
use crate::base::chart::{Label, Plot, SeriesData, find_max_height, render_bars, round_axis_max};
use crate::dashboard::stats::{IntervalCounts, OutcomeCounts, RuleCounts, STEP_COUNT, Timeline};

pub const STORE_CALLS: [Label; 2] = [("allowed", "Answered"), ("refused", "Failed")];

const RULE_LABELS: [Label; 3] = [DECISIONS[0], DECISIONS[1], ("shadowed", "Would refuse")];

fn map_steps<const N: usize>(
    timeline: &Timeline,
    values: impl Fn(&IntervalCounts) -> Option<[f64; N]>,
) -> Box<SeriesData<N>> {
    timeline.steps.iter().map(|step| values(step).filter(|_| step.sampled_ms > 0)).collect()
}

fn compute_rates<const N: usize>(
    timeline: &Timeline,
    counts: impl Fn(&IntervalCounts) -> [u64; N],
) -> (Box<SeriesData<N>>, f64) {
    let data = map_steps(timeline, |step| Some(counts(step).map(|count| step.per_second(count))));
    let highest = find_max_height(&data, |values| values.iter().sum());
    (data, highest)
}

fn compute_rule_rates(timeline: &Timeline, rule: &str) -> (Box<SeriesData<3>>, f64) {
    compute_rates(timeline, |step| {
        let RuleCounts { passed, refused, would_refuse } = step.for_rule(rule);
        [passed, refused, would_refuse]
    })
}

fn format_per_second(value: f64) -> String {
    format!("{}/s", format_rate(value))
}

/// Renders two per-second rates as stacked bars.
pub fn render_stacked(
    timeline: &Timeline,
    labels: [Label; 2],
    split: impl Fn(&IntervalCounts) -> OutcomeCounts,
) -> Html {
    let (data, highest) = compute_rates(timeline, |step| [split(step).passed, split(step).failed]);
    let axis_max = round_axis_max(highest, 1.0);
    let bars = render_bars(&data, labels, axis_max);
    render_plot(timeline, &labels, &data, axis_max, format_per_second, bars)
}

/// Renders the rates of one rule, which may have been a shadow rule for part of the range.
pub fn render_rule_rates(timeline: &Timeline, rule: &str) -> Html {
    let (data, highest) = compute_rule_rates(timeline, rule);
    let axis_max = round_axis_max(highest, 1.0);
    let series_count = if timeline.total.for_rule(rule).would_refuse > 0 { 3 } else { 2 };
    let bars = render_bars(&data, RULE_LABELS, axis_max);
    render_plot(timeline, &RULE_LABELS[..series_count], &data, axis_max, format_per_second, bars)
}

/// Renders the rates of one rule as a sparkline without axes.
pub fn render_sparkline(timeline: &Timeline, rule: &str) -> Html {
    let (data, axis_max) = compute_rule_rates(timeline, rule);
    let width = STEP_COUNT * 10;
    html! {
        svg.spark viewBox={ "0 0 " (width) " 100" } preserveAspectRatio="none" aria-hidden="true" {
            path.grid d={ "M0 100H" (width) } {}
            (render_bars(&data, RULE_LABELS, axis_max))
        }
    }
}

pub fn render_latency(timeline: &Timeline) -> Html {
    let labels = [("allowed", "Median"), ("shadowed", "99th percentile")];
    let data = map_steps(timeline, |step| {
        let get_seconds = |quantile| Some(step.latency.quantile(quantile)?.as_secs_f64());
        Some([get_seconds(0.5)?, get_seconds(0.99)?])
    });
    let axis_max = round_axis_max(find_max_height(&data, |[_, p99]| p99), 1e-3);
    let curves = html! {
        @for (index, (class, _)) in labels.into_iter().enumerate() {
            path.curve.(class) d=(build_line_path(data.iter().map(|values| Some(values.as_ref()?[index] / axis_max)))) {}
        }
    };
    render_plot(timeline, &labels, &data, axis_max, format_seconds, curves)
}

pub fn render_nodes(timeline: &Timeline) -> Html {
    let data = map_steps(timeline, |step| Some([step.nodes as f64, 0.0]));
    let label = ("allowed", "Nodes");
    let axis_max = (timeline.total.nodes + 1).next_multiple_of(2) as f64;
    let bars = render_bars(&data, [label; 2], axis_max);
    render_plot(timeline, &[label], &data, axis_max, format_rate, bars)
}

/// Builds the path of a line that has a gap at each missing value. An isolated value is a dot.
fn build_line_path(shares: impl Iterator<Item = Option<f64>>) -> String {
    let mut line = String::new();
    let mut is_drawing = false;
    for (step, share) in shares.enumerate() {
        if let Some(share) = share {
            let (x, y) = (step * 10 + 5, 100.0 - 100.0 * share);
            let _ = write!(line, "{}{x} {y:.1}h0", if is_drawing { 'L' } else { 'M' });
        }
        is_drawing = share.is_some();
    }
    line
}

/// Adds the axes, and shades the steps in which the breaker was open.
fn render_plot<const N: usize>(
    timeline: &Timeline,
    labels: &[Label],
    data: &SeriesData<N>,
    axis_max: f64,
    format_value: impl Fn(f64) -> String,
    drawing: Html,
) -> Html {
    let Timeline { range, start, steps, total } = timeline;
    let tooltip = |(step, pair): (usize, &Option<[f64; N]>)| {
        let values = labels
            .iter()
            .zip((*pair)?)
            .map(|((_, name), value)| format!("{name} {}", format_value(value)));
        let at = format_time_of_day(*start + step as u64 * range.step_ms);
        Some(format!("{at}: {}", Vec::from_iter(values).join(", ")))
    };
    let tooltips = Vec::from_iter(data.iter().enumerate().map(tooltip));
    let latest = tooltips.iter().flatten().next_back().map_or("Nothing", String::as_str);
    let breaker_label =
        (total.breaker != BreakerState::Closed).then_some(("breaker-legend", "Breaker open"));
    let plot = Plot {
        summary: format!("The last {}. {latest}", range.label),
        y_axis: [axis_max, axis_max / 2.0, 0.0].map(&format_value),
        x_axis: vec![format!("{} ago", format_duration(range.length_ms())), "now".to_owned()],
        tooltips,
        legend: &Vec::from_iter(labels.iter().copied().chain(breaker_label)),
    };
    plot.render(html! {
        @for (step, counts) in steps.iter().enumerate() {
            @if counts.breaker != BreakerState::Closed { rect.breaker-open x=(step * 10) width="10" height="100" {} }
        }
        (drawing)
    })
}

/// Renders the remaining fraction of a limit.
pub fn render_gauge(remaining: u64, capacity: u64) -> Html {
    let share = 100.0 * remaining as f64 / capacity.max(1) as f64;
    html! {
        svg.gauge.low[share < 20.0].exhausted[remaining == 0] aria-hidden="true" {
            rect width=(format!("{share:.1}%")) height="100%" {}
        }
    }
}
