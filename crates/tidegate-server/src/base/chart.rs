//! Charts as inline SVG, coloured by CSS class. Each step is 10 units wide, and the plot is 100
//! high.

use std::fmt::Write;

use maud::{Html, html};

/// The CSS class and the display name of a series.
pub type Label = (&'static str, &'static str);

/// The `N` series values at each step, or `None` for a step without data.
pub type SeriesData<const N: usize = 2> = [Option<[f64; N]>];

pub const DECISIONS: [Label; 2] = [("allowed", "Allowed"), ("refused", "Refused")];

/// The axes, tooltips and legend of a chart.
pub struct Plot<'a> {
    /// The accessible description.
    pub summary: String,
    /// The labels at the top, middle and bottom.
    pub y_axis: [String; 3],
    /// The labels, evenly spaced from left to right.
    pub x_axis: Vec<String>,
    /// The tooltip of each step.
    pub tooltips: Vec<Option<String>>,
    pub legend: &'a [Label],
}

impl Plot<'_> {
    pub fn render(self, drawing: Html) -> Html {
        let width = self.tooltips.len() * 10;
        html! {
            figure.chart {
                div.y-axis aria-hidden="true" { @for value in self.y_axis { span { (value) } } }
                svg viewBox={ "0 0 " (width) " 100" } preserveAspectRatio="none" role="img"
                    aria-label=(self.summary)
                {
                    path.grid d=(format!("M0 0H{width}M0 50H{width}M0 100H{width}")) {}
                    (drawing)
                    @for (step, tooltip) in self.tooltips.iter().enumerate() {
                        @if let Some(tooltip) = tooltip {
                            rect.step x=(step * 10) width="10" height="100" { title { (tooltip) } }
                        }
                    }
                }
                div.x-axis aria-hidden="true" { @for label in self.x_axis { span { (label) } } }
                figcaption { @for (class, name) in self.legend { span.(class) { (name) } } }
            }
        }
    }
}

pub fn find_max_height<const N: usize>(
    data: &SeriesData<N>,
    height: impl Fn([f64; N]) -> f64,
) -> f64 {
    data.iter().flatten().copied().map(height).fold(0.0, f64::max)
}

/// Rounds `value` up to a round axis maximum, or returns `default` if it is not positive.
pub fn round_axis_max(value: f64, default: f64) -> f64 {
    let power = 10_f64.powf(value.log10().floor());
    let candidates = [1.0, 2.0, 3.0, 4.0, 6.0, 8.0, 10.0].map(|digit| digit * power);
    candidates.into_iter().find(|&axis_max| axis_max >= value && axis_max > 0.0).unwrap_or(default)
}

/// Renders stacked bars, scaled so that `axis_max` is the full height.
pub fn render_bars<const N: usize>(
    data: &SeriesData<N>,
    labels: [Label; N],
    axis_max: f64,
) -> Html {
    let mut paths = labels.map(|_| String::new());
    for (step, values) in data.iter().enumerate() {
        let mut baseline = 100.0;
        for (path_data, value) in paths.iter_mut().zip(values.unwrap_or([0.0; N])) {
            if value > 0.0 {
                // A minimum height keeps small values visible.
                let height = (100.0 * value / axis_max).max(1.0);
                let _ = write!(path_data, "M{} {baseline:.1}h8v-{height:.1}h-8z", step * 10 + 1);
                baseline -= height;
            }
        }
    }
    html! {
        @for ((class, _), path_data) in labels.iter().zip(paths) { path.bars.(class) d=(path_data) {} }
    }
}
