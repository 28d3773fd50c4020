//! Prints docs/algorithms.svg, which charts each algorithm's decisions on one bursty timeline.

use std::time::Duration;

use tidegate::{Algorithm, Limit, Limiter, ManualClock, Millis};

const LIMIT: &str = "10/10s";
const PERIOD_MS: u64 = 10_000;
const END_MS: u64 = 50_000;
const ROWS: [(&str, Algorithm, &str); 6] = [
    ("token-bucket", Algorithm::TokenBucket, LIMIT),
    ("token-bucket, refill: interval", Algorithm::IntervalBucket, LIMIT),
    ("leaky-bucket, burst 10", Algorithm::LeakyBucket, "10/10s burst 10"),
    ("fixed-window", Algorithm::FixedWindow, LIMIT),
    ("sliding-window-log", Algorithm::SlidingWindowLog, LIMIT),
    ("sliding-window-counter", Algorithm::SlidingWindowCounter, LIMIT),
];

const WIDTH: u64 = 790;
const MARGIN: u64 = 20;
const HEADER_HEIGHT: u64 = 60;
const ROW_HEIGHT: u64 = 112;
const DOT_PITCH: u64 = 7;
/// The chart has its own background, so that it is readable when the page's theme differs from the
/// browser's.
const STYLE: &str = "\
svg { --paper: #fff; --ink: #1f2328; --faint: #59636e; --grid: #d1d9e0; --yes: #0969da; --no: #bc4c00 }
@media (prefers-color-scheme: dark) {
  svg { --paper: #0d1117; --ink: #f0f6fc; --faint: #9198a1; --grid: #3d444d; --yes: #4493f8; --no: #f0883e }
}
rect { fill: var(--paper) }
line { stroke: var(--grid) }
text { font: 13px system-ui, sans-serif; fill: var(--faint) }
.name { font-weight: 600; fill: var(--ink) }
.allowed { fill: var(--yes) }
.refused { fill: none; stroke: var(--no); stroke-width: 1.2 }";

/// Returns the arrival times: one request, a burst on each side of a window boundary, a pause, and
/// then twice the limit's rate.
fn list_arrival_times() -> impl Iterator<Item = u64> {
    let bursts = [8_500; 12].into_iter().chain([11_500; 12]);
    [1_000].into_iter().chain(bursts).chain((23_000..40_000).step_by(500))
}

/// The time at which a request proceeded or was refused.
struct Point {
    time_ms: u64,
    is_allowed: bool,
}

fn simulate_requests(limit: Limit) -> Vec<Point> {
    let clock = ManualClock::starting_at(Millis(0));
    let limiter = Limiter::with_clock(limit, clock.clone());
    let check_at = |time_ms| {
        clock.set(Millis(time_ms));
        let decision = limiter.check("client");
        Point {
            time_ms: time_ms + decision.delay().as_millis() as u64,
            is_allowed: decision.is_allowed(),
        }
    };
    list_arrival_times().map(check_at).collect()
}

fn to_x_coordinate(time_ms: u64) -> u64 {
    MARGIN + time_ms * (WIDTH - 2 * MARGIN) / END_MS
}

fn render_dot(x: u64, y: u64, is_allowed: bool) -> String {
    let (class, radius) = if is_allowed { ("allowed", 3.0) } else { ("refused", 2.4) };
    format!(r#"<circle class="{class}" cx="{x}" cy="{y}" r="{radius}"/>"#)
}

fn render_text(x: u64, y: u64, attribute: &str, content: &str) -> String {
    format!(r#"<text x="{x}" y="{y}" {attribute}>{content}</text>"#)
}

fn render_line([x1, y1]: [u64; 2], [x2, y2]: [u64; 2]) -> String {
    format!(r#"<line x1="{x1}" y1="{y1}" x2="{x2}" y2="{y2}"/>"#)
}

fn render_row(top: u64, name: &str, points: &[Point]) -> Vec<String> {
    let allowed: Vec<_> =
        points.iter().filter(|point| point.is_allowed).map(|point| point.time_ms).collect();
    let count_in_period = |&from: &u64| {
        allowed.iter().filter(|&time_ms| (from..from + PERIOD_MS).contains(time_ms)).count()
    };
    let max_per_period = allowed.iter().map(count_in_period).max().unwrap_or(0);
    let period = Duration::from_millis(PERIOD_MS).as_secs();
    let summary = format!("{} allowed, at most {max_per_period} in any {period} s", allowed.len());
    let baseline = top + ROW_HEIGHT - 4;
    let right = WIDTH - MARGIN;
    let mut shapes = vec![
        render_text(MARGIN, top + 14, r#"class="name""#, name),
        render_text(right, top + 14, r#"text-anchor="end""#, &summary),
        render_line([MARGIN, baseline], [right, baseline]),
    ];
    let windows = (0..=END_MS).step_by(PERIOD_MS as usize).map(to_x_coordinate);
    shapes.extend(windows.map(|x| render_line([x, top + 22], [x, baseline])));
    for (index, point) in points.iter().enumerate() {
        let stack_index =
            points[..index].iter().filter(|other| other.time_ms == point.time_ms).count() as u64;
        shapes.push(render_dot(
            to_x_coordinate(point.time_ms),
            baseline - 5 - stack_index * DOT_PITCH,
            point.is_allowed,
        ));
    }
    shapes
}

fn render_chart() -> String {
    let title =
        format!("The same {} requests under a limit of {LIMIT}", list_arrival_times().count());
    let height = HEADER_HEIGHT + ROW_HEIGHT * ROWS.len() as u64 + 24;
    let mut shapes = vec![
        format!(
            r#"<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{height}" viewBox="0 0 {WIDTH} {height}" role="img">"#
        ),
        format!("<title>{title}</title>\n<style>\n{STYLE}\n</style>"),
        format!(r#"<rect width="{WIDTH}" height="{height}" rx="6"/>"#),
        render_text(MARGIN, 24, r#"class="name""#, &title),
        render_dot(MARGIN + 3, 40, true),
        render_text(MARGIN + 12, 44, "", "Allowed, drawn when it goes ahead"),
        render_dot(MARGIN + 263, 40, false),
        render_text(MARGIN + 272, 44, "", "Refused"),
    ];
    for (index, (name, algorithm, limit)) in (0..).zip(ROWS) {
        let points = simulate_requests(Limit::new(limit, algorithm).expect("the limit is valid"));
        shapes.extend(render_row(HEADER_HEIGHT + index * ROW_HEIGHT, name, &points));
    }
    for time_ms in (0..=END_MS).step_by(PERIOD_MS as usize) {
        let label = format!("{} s", time_ms / 1_000);
        shapes.push(render_text(
            to_x_coordinate(time_ms),
            height - 11,
            r#"text-anchor="middle""#,
            &label,
        ));
    }
    shapes.join("\n") + "\n</svg>\n"
}

fn main() {
    print!("{}", render_chart());
}

#[test]
fn committed_chart_is_up_to_date() {
    assert!(
        render_chart() == include_str!("../../docs/algorithms.svg"),
        "run: cargo run -p tidegate-bench --bin algorithm-chart > docs/algorithms.svg"
    );
}
