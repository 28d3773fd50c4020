//! The record of every request, response and fault. It is the only input of the checks.

use std::time::SystemTime;

use crate::rules::Rule;

/// Returns Unix time in milliseconds. Redis and the nodes use the same clock.
pub fn read_unix_ms() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().expect("the system time is after the Unix epoch").as_millis()
        as u64
}

/// A closed interval of Unix time in milliseconds.
#[derive(Clone, Copy, Default)]
pub struct Span {
    pub start: u64,
    pub end: u64,
}

impl Span {
    pub fn since(start: u64) -> Self {
        Self { start, end: read_unix_ms() }
    }

    pub fn length(self) -> u64 {
        self.end - self.start
    }

    pub fn extended_by(self, ms: u64) -> Self {
        Self { end: self.end + ms, ..self }
    }

    pub fn overlaps(self, other: Self) -> bool {
        self.start <= other.end && other.start <= self.end
    }

    pub fn contains(self, other: Self) -> bool {
        self.start <= other.start && other.end <= self.end
    }
}

/// Identifies one process of a node. A restart creates a new instance.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Instance {
    pub node: usize,
    pub start_ms: u64,
}

#[derive(Clone, PartialEq)]
pub enum Outcome {
    Allowed,
    Refused,
    Unavailable,
    Settled,
    /// A response that is never valid for the request.
    Invalid(Box<str>),
    Missing,
}

/// One check, alone or in a batch, or one settlement.
#[derive(Clone)]
pub struct Request {
    pub rule: &'static Rule,
    pub key: u64,
    pub instance: Instance,
    /// The interval from before the request was sent until after its response arrived.
    pub span: Span,
    pub outcome: Outcome,
    pub is_degraded: bool,
    /// The time until which the request certainly held its slot, if it opened a hold.
    pub held_until: u64,
}

/// A node's downtime, from just before it was killed until its next process listened.
pub struct Kill {
    pub instance: Instance,
    pub span: Span,
}

pub struct Failover {
    /// The interval from the replica's last confirmed synchronization until the primary stopped.
    pub unreplicated: Span,
    /// The interval from the same start until every Sentinel reported the new primary.
    pub outage: Span,
}

/// An interval in which a rule's reduced limit was certainly active on every node.
pub struct LimitReduction {
    pub rule: &'static Rule,
    pub span: Span,
}

/// Many batches that were sent to one process concurrently.
pub struct Burst {
    pub instance: Instance,
    pub span: Span,
    pub key_count: usize,
    /// The number of checks that the store admitted.
    pub admitted_count: usize,
    /// The number of checks that were refused because of overload.
    pub unavailable_count: usize,
    /// The number of checks that were degraded or got an invalid response.
    pub invalid_count: usize,
}

pub struct Sample {
    pub instance: Instance,
    pub time_ms: u64,
    pub bytes: f64,
}

#[derive(Default)]
pub struct History {
    pub span: Span,
    pub requests: Vec<Request>,
    pub kills: Vec<Kill>,
    pub failovers: Vec<Failover>,
    pub database_outages: Vec<Span>,
    pub bursts: Vec<Burst>,
    /// The `ledger` key's usage in the store, after the load.
    pub ledger_usage: u64,
    pub limit_reductions: Vec<LimitReduction>,
    pub rule_change_count: usize,
    pub memory: Vec<Sample>,
    /// Each row's key, and whether it was allowed.
    pub audit_log: Vec<(u64, bool)>,
}

impl History {
    pub fn requests_of(&self, rule: &Rule) -> impl Iterator<Item = &Request> {
        self.requests.iter().filter(move |request| request.rule.name == rule.name)
    }

    /// Formats `time_ms` as the seconds since the start of the load.
    pub fn format_elapsed(&self, time_ms: u64) -> String {
        format!("{:.1} s", time_ms.saturating_sub(self.span.start) as f64 / 1e3)
    }
}
