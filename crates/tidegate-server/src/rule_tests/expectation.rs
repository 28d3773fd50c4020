//! The `expect` key of a step, and its comparison with a decision.

use std::fmt;
use std::time::Duration;

use tidegate::internal::Node;
use tidegate::{CheckError, Decision, Reason};

use super::file::{Result, read_duration_ms, read_fields};

const OUTCOMES: [(&str, Outcome); 7] = [
    ("allowed", Outcome::Allowed),
    ("refused", Outcome::Refused),
    ("limit", Outcome::RefusedFor(Reason::Limit)),
    ("banned", Outcome::RefusedFor(Reason::Banned)),
    ("denied", Outcome::RefusedFor(Reason::Denied)),
    ("never", Outcome::RefusedFor(Reason::Never)),
    ("invalid", Outcome::Invalid),
];

#[derive(Clone, Copy)]
enum Outcome {
    Allowed,
    Refused,
    RefusedFor(Reason),
    /// The check is an error, for which a server returns 400.
    Invalid,
}

/// The expected decision. A detail that is `None` is not compared.
pub struct Expectation {
    outcome: Outcome,
    details: Details,
}

#[derive(Default)]
struct Details {
    rule: Option<String>,
    /// Sorted.
    shadow: Option<Vec<String>>,
    remaining: Option<u64>,
    retry_after_ms: Option<u64>,
    delay_ms: Option<u64>,
}

impl Expectation {
    pub fn read(node: &Node) -> Result<Self> {
        if node.entries().is_err() {
            return Ok(Self { outcome: node.choice(&OUTCOMES)?, details: Details::default() });
        }
        let keys = ["decision", "rule", "shadow", "remaining", "retry_after", "delay"];
        let fields = read_fields(node, &keys)?;
        let outcome = fields.read("decision", |decision| decision.choice(&OUTCOMES))?;
        let outcome = outcome
            .ok_or_else(|| node.error("`decision` is required, as in `decision: refused`"))?;
        if matches!(outcome, Outcome::Invalid) && fields.entries.len() > 1 {
            return Err(node.error("an `invalid` check has no other details"));
        }
        let read_names = |list: &Node| {
            let names = list.items().iter().map(|name| Ok(name.text()?.to_owned()));
            names.collect::<Result<_>>().map(sort_names)
        };
        let details = Details {
            rule: fields.read("rule", Node::text)?.map(String::from),
            shadow: fields.read("shadow", read_names)?,
            remaining: fields.read("remaining", Node::integer)?,
            retry_after_ms: fields.read("retry_after", read_duration_ms)?,
            delay_ms: fields.read("delay", read_duration_ms)?,
        };
        Ok(Self { outcome, details })
    }

    /// The numbers differ between repetitions, so they are compared only if `is_last` is set.
    pub fn is_met(
        &self,
        result: &std::result::Result<Decision, CheckError>,
        is_last: bool,
    ) -> bool {
        let Ok(decision) = result else { return matches!(self.outcome, Outcome::Invalid) };
        let has_outcome = match self.outcome {
            Outcome::Allowed => decision.is_allowed(),
            Outcome::Refused => !decision.is_allowed(),
            Outcome::RefusedFor(reason) => decision.reason() == Some(reason),
            Outcome::Invalid => false,
        };
        let expected = &self.details;
        let actual = Details::from_decision(decision);
        let has_numbers = is_expected(&expected.remaining, &actual.remaining)
            && is_expected(&expected.retry_after_ms, &actual.retry_after_ms)
            && is_expected(&expected.delay_ms, &actual.delay_ms);
        has_outcome
            && is_expected(&expected.rule, &actual.rule)
            && is_expected(&expected.shadow, &actual.shadow)
            && (has_numbers || !is_last)
    }
}

fn is_expected<T: PartialEq>(expected: &Option<T>, actual: &Option<T>) -> bool {
    expected.is_none() || expected == actual
}

fn sort_names(mut names: Vec<String>) -> Vec<String> {
    names.sort_unstable();
    names
}

/// Formats a decision in the same way as an [`Expectation`].
pub fn format_result(result: &std::result::Result<Decision, CheckError>) -> String {
    let decision = match result {
        Ok(decision) => decision,
        Err(error) => return format!("invalid: {error}"),
    };
    let mut details = Details::from_decision(decision);
    details.shadow.take_if(|names| names.is_empty());
    details.delay_ms.take_if(|delay_ms| *delay_ms == 0);
    let outcome = decision.reason().map_or(Outcome::Allowed, Outcome::RefusedFor);
    let note = if decision.is_allowed() && decision.rule().is_none() {
        ", counted by no rule"
    } else {
        ""
    };
    format!("{}{note}", Expectation { outcome, details })
}

impl Details {
    fn from_decision(decision: &Decision) -> Self {
        let to_ms = |duration: Duration| duration.as_millis() as u64;
        Self {
            rule: decision.rule().map(String::from),
            shadow: Some(sort_names(decision.shadow().map(String::from).collect())),
            remaining: decision.limit().map(|_| decision.remaining()),
            retry_after_ms: decision.retry_after().map(to_ms),
            delay_ms: Some(to_ms(decision.delay())),
        }
    }
}

impl fmt::Display for Expectation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.outcome {
            Outcome::Allowed => write!(f, "allowed"),
            Outcome::Refused => write!(f, "refused"),
            Outcome::RefusedFor(reason) => write!(f, "refused ({})", reason.as_str()),
            Outcome::Invalid => write!(f, "invalid"),
        }?;
        let Details { rule, shadow, remaining, retry_after_ms, delay_ms } = &self.details;
        let details = [
            ("rule", rule.clone()),
            ("shadow", shadow.as_ref().map(|names| format!("[{}]", names.join(", ")))),
            ("remaining", remaining.map(|count| count.to_string())),
            ("retry_after", retry_after_ms.map(format_duration)),
            ("delay", delay_ms.map(format_duration)),
        ];
        let mut present = details.into_iter().filter_map(|(key, value)| Some((key, value?)));
        present.try_for_each(|(key, value)| write!(f, ", {key}: {value}"))
    }
}

/// Formats `duration_ms` exactly, as in `1m 30s`, which a test file accepts.
pub fn format_duration(duration_ms: u64) -> String {
    format!("{:#}", jiff::SignedDuration::from_millis(duration_ms as i64))
}
