//! The tiles with the node's current state.

use maud::{Html, html};
use tidegate::store::BreakerState;

use crate::base::format::format_quantity;
use crate::dashboard::RequestContext;
use crate::dashboard::stats::{IntervalCounts, STEP_COUNT, TimeRange, Timeline};
use crate::dashboard::view::{self, Tone};

/// Renders the tiles. The average covers `timeline`, and the other values about the last ten
/// seconds.
pub fn render_tiles(context: &RequestContext, timeline: &Timeline) -> Html {
    let finest = context.dashboard.stats.timeline(TimeRange::ALL[0]);
    let recent = IntervalCounts::sum(&finest.steps[STEP_COUNT - 3..]);
    let total = &timeline.total;
    let render_rate =
        |count| html! { (view::format_rate(recent.per_second(count))) small { " /s" } };
    let latency = |share| {
        recent
            .latency
            .quantile(share)
            .map_or("–".into(), |latency| view::format_seconds(latency.as_secs_f64()))
    };
    let average =
        format!("{} /s on average", view::format_rate(total.per_second(total.decisions.passed)));
    let share = view::format_percent(recent.decisions.failed, recent.decisions.total());
    html! {
        div.tiles {
            (render_tile("Allowed here", render_rate(recent.decisions.passed), average))
            (render_tile("Refused here", render_rate(recent.decisions.failed), format!("{share} of decisions")))
            (render_tile("Latency here", html! { (latency(0.99)) small { " p99" } }, format!("Median {}", latency(0.5))))
            (render_store_tile(context))
        }
    }
}

fn render_store_tile(context: &RequestContext) -> Html {
    let gate = &context.dashboard.gate;
    let Some(store) = gate.store() else {
        let keys = format_quantity(gate.memory().stats().keys, "counter");
        return render_tile("Store", html! { "In memory" }, format!("{keys}, on this node alone"));
    };
    let status = store.status();
    let (tone, state) = match status.breaker {
        BreakerState::Closed if status.error.is_none() => (Tone::Good, "Healthy"),
        BreakerState::Closed => (Tone::Warn, "Failing"),
        BreakerState::HalfOpen => (Tone::Warn, "Retrying"),
        BreakerState::Open => (Tone::Bad, "Unavailable"),
    };
    let detail =
        format!("Breaker {}, {}", status.breaker.as_str(), format_quantity(store.nodes(), "node"));
    render_tile("Shared store", html! { span.toned.(tone) { (state) } }, detail)
}

fn render_tile(name: &str, value: Html, detail: String) -> Html {
    html! { section.card.tile aria-label=(name) { h2 { (name) } strong { (value) } p.hint { (detail) } } }
}
