//! The response headers that describe a decision.

use std::cell::RefCell;
use std::fmt::Write;
use std::time::Duration;

use http::header::RETRY_AFTER;
use http::{HeaderName, HeaderValue};

use crate::Algorithm;
use crate::decision::{Decision, LimitOutcome, Reason};
use crate::policy::{HeaderSet, Policy};

/// The largest integer in a structured field (RFC 9651).
const MAX_STRUCTURED_INTEGER: u64 = 999_999_999_999_999;

const X_RATELIMIT_LIMIT: HeaderName = HeaderName::from_static("x-ratelimit-limit");
const X_RATELIMIT_REMAINING: HeaderName = HeaderName::from_static("x-ratelimit-remaining");
const X_RATELIMIT_RESET: HeaderName = HeaderName::from_static("x-ratelimit-reset");
const BUCKET4J_REMAINING: HeaderName = HeaderName::from_static("x-rate-limit-remaining");
const BUCKET4J_RETRY_AFTER: HeaderName =
    HeaderName::from_static("x-rate-limit-retry-after-seconds");

/// A decision, and the header sets that describe it.
#[derive(Clone, Debug)]
pub struct Headers {
    pub decision: Decision,
    /// A bit for each [`HeaderSet`].
    set_mask: u8,
}

/// Rounds up, so that a client who waits that long is not refused again.
fn to_seconds(duration: Duration) -> u64 {
    (duration.as_millis() as u64).div_ceil(1_000)
}

/// Formats `number` as a header value. Most numbers were sent recently, and a clone does not allocate.
#[inline]
fn format_number(number: u64) -> HeaderValue {
    const CAPACITY: usize = 1_024;
    type Entry = Option<(u64, HeaderValue)>;
    thread_local! {
        static CACHE: RefCell<Box<[Entry]>> = RefCell::new(vec![None; CAPACITY].into());
    }
    CACHE.with_borrow_mut(|cache| match &mut cache[number as usize % CAPACITY] {
        Some((cached_number, value)) if *cached_number == number => value.clone(),
        entry => entry.insert((number, number.into())).1.clone(),
    })
}

impl Headers {
    #[inline(always)]
    pub fn new(policy: &Policy, decision: Decision) -> Self {
        let sets = policy.get_header_sets(decision.rule());
        Self { set_mask: sets.iter().fold(0, |mask, &set| mask | 1 << set as u8), decision }
    }

    #[inline(always)]
    pub fn write(&self, write_header: impl FnMut(HeaderName, HeaderValue)) {
        if self.set_mask != 0 || !self.decision.is_allowed() {
            self.write_sets(write_header);
        }
    }

    fn write_sets(&self, mut write_header: impl FnMut(HeaderName, HeaderValue)) {
        let decision = &self.decision;
        let has_set = |set: HeaderSet| self.set_mask & 1 << set as u8 != 0;
        let is_unavailable = decision.reason() == Some(Reason::Unavailable);
        let retry_seconds = decision.retry_after().map(to_seconds).or(is_unavailable.then_some(1));
        if let Some(seconds) = retry_seconds {
            write_header(RETRY_AFTER, format_number(seconds));
        }
        let (Some(limit), Some(reset_at)) = (decision.limit(), decision.reset_at()) else { return };
        if has_set(HeaderSet::XRateLimit) {
            write_header(X_RATELIMIT_LIMIT, format_number(limit));
            write_header(X_RATELIMIT_REMAINING, format_number(decision.remaining()));
            write_header(X_RATELIMIT_RESET, format_number(reset_at.0.div_ceil(1_000)));
        }
        if has_set(HeaderSet::Bucket4j) {
            write_header(BUCKET4J_REMAINING, format_number(decision.remaining()));
            if let Some(seconds) = retry_seconds {
                write_header(BUCKET4J_RETRY_AFTER, format_number(seconds));
            }
        }
        if has_set(HeaderSet::Ietf) {
            build_ietf_headers(decision.limits())
                .for_each(|(name, value)| write_header(name, value));
        }
    }
}

/// Each header has an item for each limit, named after its rule and, if that has several, its period.
fn build_ietf_headers(limits: &[LimitOutcome]) -> impl Iterator<Item = (HeaderName, HeaderValue)> {
    let (mut policies, mut states) = (Vec::new(), Vec::new());
    for LimitOutcome { quota, decision, .. } in limits.iter().filter(|limit| !limit.is_shadow) {
        let is_concurrent = quota.algorithm() == Algorithm::Concurrent;
        let to_printable = |c: char| if c == ' ' || c.is_ascii_graphic() { c } else { '?' };
        let mut name: String =
            decision.rule().unwrap_or_default().chars().map(to_printable).collect();
        if limits.iter().filter(|other| other.decision.rule() == decision.rule()).count() > 1 {
            let _ = match quota.calendar() {
                _ if is_concurrent => write!(name, "-concurrent"),
                Some(unit) => write!(name, "-{}", unit.name()),
                None => write!(name, "-{}s", quota.period().as_secs_f64()),
            };
        }
        let name = name.replace('\\', r"\\").replace('"', r#"\""#);
        let window = match quota.period() {
            _ if is_concurrent => r#";qu="concurrent-requests""#.to_owned(),
            period if period.subsec_millis() > 0 || quota.calendar().is_some() => String::new(),
            period => format!(";w={}", period.as_secs()),
        };
        let count = quota.count().min(MAX_STRUCTURED_INTEGER);
        policies.push(format!("\"{name}\";q={count}{window}"));
        let remaining = decision.remaining().min(MAX_STRUCTURED_INTEGER);
        let reset_seconds = decision.retry_after().or(decision.reset_after()).map_or(0, to_seconds);
        states.push(format!("\"{name}\";r={remaining};t={reset_seconds}"));
    }
    let headers = [("ratelimit-policy", policies), ("ratelimit", states)].into_iter();
    headers.filter(|(_, items)| !items.is_empty()).filter_map(|(name, items)| {
        Some((HeaderName::from_static(name), items.join(", ").try_into().ok()?))
    })
}
