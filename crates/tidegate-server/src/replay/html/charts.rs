//! The report's charts.

use jiff::Timestamp;
use maud::{Html, html};

use crate::base::chart::{DECISIONS, Label, Plot, find_max_height, render_bars, round_axis_max};
use crate::replay::format::format_count;
use crate::replay::suggest::LimitSuggestion;
use crate::replay::timeline::{Column, Timeline};

/// The minimum number of columns, which limits the width of a bar.
const MIN_COLUMNS: usize = 24;

pub fn format_time(second: u64) -> String {
    let time = Timestamp::from_second(second as i64).unwrap_or(Timestamp::MAX);
    time.strftime("%Y-%m-%d %H:%M:%S").to_string()
}

pub fn render_column_width(timeline: &Timeline) -> Html {
    let mut units = [(86_400, "d"), (3_600, "h"), (60, "m")].into_iter();
    let (unit, name) = units.find(|(unit, _)| timeline.width_s >= *unit).unwrap_or((1, "s"));
    html! { " " span.hint { "per " (timeline.width_s / unit) (name) } }
}

pub fn render_decisions(timeline: &Timeline) -> Html {
    render_time_series(timeline, DECISIONS, |column| [column.allowed, column.refused])
}

pub fn render_changes(timeline: &Timeline) -> Html {
    let labels = [("refused", "Newly refused"), ("allowed", "Newly allowed")];
    render_time_series(timeline, labels, |column| column.changes)
}

fn render_time_series(
    timeline: &Timeline,
    labels: [Label; 2],
    pair: fn(&Column) -> [u64; 2],
) -> Html {
    let mut counts: Vec<_> = timeline.columns.iter().map(pair).collect();
    counts.resize(counts.len().max(MIN_COLUMNS), [0; 2]);
    let start = timeline.starts().next().unwrap_or_default();
    let format_edge = |step: usize| format_time(start + step as u64 * timeline.width_s);
    render_stacked(&counts, labels, vec![format_edge(0), format_edge(counts.len())], format_edge)
}

pub fn render_peaks(measure: &LimitSuggestion) -> Html {
    let labels = [("allowed", "Within the limit"), ("refused", "Above the limit")];
    let format_bound = |step: usize| format_count(2u64.saturating_pow(step as u32), false);
    let x_axis = ["0".to_owned()].into_iter().chain((0..measure.histogram.len()).map(format_bound));
    // A long row of numbers would not fit a phone.
    let x_axis: Vec<_> = match measure.histogram.len() {
        ..=10 => x_axis.collect(),
        steps => vec!["0".to_owned(), format_bound(steps - 1)],
    };
    render_stacked(&measure.histogram, labels, x_axis, |step| {
        format!("Up to {}", format_bound(step))
    })
}

fn render_stacked(
    counts: &[[u64; 2]],
    labels: [Label; 2],
    x_axis: Vec<String>,
    name: impl Fn(usize) -> String,
) -> Html {
    let data: Vec<_> = counts.iter().map(|pair| Some(pair.map(|count| count as f64))).collect();
    // The maximum is even, so that the middle label is an integer.
    let axis_max = (round_axis_max(find_max_height(&data, |[lower, upper]| lower + upper), 1.0)
        as u64)
        .next_multiple_of(2);
    let describe = |pair: [u64; 2]| {
        [0, 1]
            .map(|index| format!("{} {}", labels[index].1, format_count(pair[index], false)))
            .join(", ")
    };
    let tooltips = counts.iter().enumerate().map(|(step, &pair)| {
        (pair != [0; 2]).then(|| format!("{}: {}", name(step), describe(pair)))
    });
    let plot = Plot {
        summary: describe([0, 1].map(|index| counts.iter().map(|pair| pair[index]).sum())),
        y_axis: [axis_max, axis_max / 2, 0].map(|count| format_count(count, false)),
        x_axis,
        tooltips: tooltips.collect(),
        legend: &labels,
    };
    plot.render(render_bars(&data, labels, axis_max as f64))
}
