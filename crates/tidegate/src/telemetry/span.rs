//! Records a decision's span, and extracts the trace that it belongs to.

use std::collections::HashMap;
use std::pin::Pin;
use std::time::{Duration, SystemTime};

use opentelemetry::global::BoxedTracer;
use opentelemetry::propagation::TextMapPropagator;
use opentelemetry::trace::{FutureExt, Span, SpanBuilder, SpanKind, Status, TraceContextExt};
use opentelemetry::{Array, Context, KeyValue, StringValue, Value};
use opentelemetry_sdk::propagation::TraceContextPropagator;

use super::metrics::outcome_name;
use crate::decision::{Decision, Reason};
use crate::gate::{Gate, Observation, Tracer};
use crate::runtime::BoxFuture;

/// The length of `tracestate` that W3C Trace Context requires to be propagated. The header is
/// untrusted.
const MAX_HEADER_BYTES: usize = 512;

/// The trace context of an incoming request.
#[derive(Debug)]
#[must_use]
pub struct Trace(Context);

impl Trace {
    /// Runs `work`, whose decisions join the trace.
    pub fn over<F: Future>(self, work: F) -> Pin<Box<impl Future<Output = F::Output>>> {
        Box::pin(work.with_context(self.0))
    }
}

impl Gate {
    /// Extracts the trace from a request's W3C headers, which `header` returns by lower-case name.
    /// It returns `None` if the gate records no spans, or if this task has a current span, which
    /// decisions join automatically. The middleware calls this for you.
    #[inline]
    pub fn incoming_trace<'a>(&self, header: impl Fn(&str) -> Option<&'a [u8]>) -> Option<Trace> {
        self.extensions().tracer.as_ref()?;
        extract_trace(&header)
    }
}

impl Tracer for super::Telemetry {
    fn join_trace<'a, 'h>(
        &self,
        get_header: &dyn Fn(&str) -> Option<&'h [u8]>,
        work: BoxFuture<'a, Decision>,
    ) -> BoxFuture<'a, Decision> {
        match extract_trace(get_header) {
            Some(trace) => trace.over(work),
            None => work,
        }
    }
}

fn extract_trace<'a>(header: &dyn Fn(&str) -> Option<&'a [u8]>) -> Option<Trace> {
    let has_span = |context: &Context| context.span().span_context().is_valid();
    if Context::map_current(has_span) {
        return None;
    }
    let propagator = TraceContextPropagator::new();
    let headers = propagator.fields().filter_map(|name| {
        let value = header(name).filter(|value| value.len() <= MAX_HEADER_BYTES)?;
        Some((name.to_owned(), str::from_utf8(value).ok()?.to_owned()))
    });
    Some(propagator.extract(&headers.collect::<HashMap<_, _>>())).filter(has_span).map(Trace)
}

/// Records the span after the decision, so that no decision's future has to contain one.
#[expect(clippy::disallowed_methods, reason = "a span is on the same clock as its neighbours")]
pub fn record_span(tracer: &BoxedTracer, latency: Duration, observation: &Observation<'_>) {
    let ended_at = SystemTime::now();
    let parent = Context::current();
    let is_remote = parent.span().span_context().is_remote();
    let mut span = SpanBuilder::from_name("tidegate.decision")
        .with_kind(if is_remote { SpanKind::Server } else { SpanKind::Internal })
        .with_start_time(ended_at - latency)
        .start_with_context(tracer, &parent);
    if span.is_recording() {
        span.set_attributes(list_attributes(observation));
        if observation.decision().reason() == Some(Reason::Unavailable) {
            span.set_status(Status::error("the store or the audit log is unavailable"));
        }
    }
    span.end_with_timestamp(ended_at);
}

fn list_attributes(observation: &Observation<'_>) -> impl Iterator<Item = KeyValue> {
    let evaluation = observation.evaluation;
    let decision = observation.decision();
    let to_integer = |number: u64| Value::I64(number.try_into().unwrap_or(i64::MAX));
    let to_millis = |time: Duration| to_integer(time.as_millis() as u64);
    let to_array =
        |names: Vec<StringValue>| (!names.is_empty()).then_some(Value::Array(Array::String(names)));
    // A denied request is evaluated only so that its rules can log it.
    let applied = evaluation.rules.iter().filter(|_| !evaluation.is_denied);
    [
        ("tidegate.allowed", Some(decision.is_allowed().into())),
        ("tidegate.outcome", Some(outcome_name(decision.reason()).into())),
        ("tidegate.rule", decision.rule().map(Value::from)),
        ("tidegate.rules", to_array(applied.map(|matched| matched.rule.name().into()).collect())),
        ("tidegate.limit", decision.limit().map(to_integer)),
        ("tidegate.remaining", decision.limit().map(|_| to_integer(decision.remaining()))),
        ("tidegate.retry_after_ms", decision.retry_after().map(to_millis)),
        (
            "tidegate.delay_ms",
            Some(decision.delay()).filter(|delay| !delay.is_zero()).map(to_millis),
        ),
        ("tidegate.shadow", to_array(decision.shadow().map(StringValue::from).collect())),
        ("tidegate.degraded", decision.is_degraded().then_some(true.into())),
    ]
    .into_iter()
    .filter_map(|(key, value)| Some(KeyValue::new(key, value?)))
}
