//! Parses a test file: a list of steps, or a list of named tests that each have steps.

use std::time::Duration;

use tidegate::config::ConfigError;
use tidegate::internal::{Fields, Node};
use tidegate::{Check, Millis};

use super::expectation::Expectation;

pub type Result<T> = std::result::Result<T, ConfigError>;

/// 2030-01-01T00:00:00Z, the start of a year, a month and a day.
const DEFAULT_START: Millis = Millis(1_893_456_000_000);
const MAX_REQUESTS_PER_FILE: u64 = 10_000_000;
/// A hold lasts at most 24 hours, and must outlast its request.
const MAX_DURATION: Duration = Duration::from_hours(23);
const COMMON_ATTRIBUTES: [&str; 7] = ["ip", "user", "tenant", "plan", "method", "host", "path"];
const STEP_KEYS: &[&str] = &[
    "at",
    "after",
    "key",
    "attributes",
    "cost",
    "rule",
    "repeat",
    "every",
    "duration",
    "status",
    "expect",
];

pub struct Test {
    pub name: Option<String>,
    /// The time from which a duration in `at` counts.
    pub start: Millis,
    pub steps: Vec<Step>,
}

pub struct Step {
    pub line: u64,
    /// The time of the first request.
    pub time: Millis,
    pub check: Check<'static>,
    pub request_count: u64,
    pub interval_ms: u64,
    /// How long each request is in flight.
    pub duration_ms: u64,
    pub status: Option<u16>,
    pub expectation: Expectation,
}

impl Step {
    /// Returns the time of the request at `index`, counted from 0.
    pub fn get_time(&self, index: u64) -> Millis {
        Millis(self.time.0.saturating_add(index.saturating_mul(self.interval_ms)))
    }

    fn get_last_time(&self) -> Millis {
        self.get_time(self.request_count - 1)
    }
}

pub fn read_tests(root: &Node) -> Result<Vec<Test>> {
    let items = read_list(root)?;
    let has_steps = |item: &Node| {
        item.entries().is_ok_and(|entries| entries.iter().any(|(key, _)| key.text() == Ok("steps")))
    };
    let tests = if items.iter().any(has_steps) {
        items.iter().map(read_named_test).collect::<Result<_>>()?
    } else {
        vec![read_test(None, items)?]
    };
    let steps = tests.iter().flat_map(|test| &test.steps);
    if steps.map(|step| step.request_count).sum::<u64>() > MAX_REQUESTS_PER_FILE {
        return Err(root.error("a file may have at most 10,000,000 requests"));
    }
    Ok(tests)
}

fn read_list(node: &Node) -> Result<&[Node]> {
    match node.list() {
        Ok(items @ [_, ..]) => Ok(items),
        _ => Err(node.error(
            "expected a list of steps, such as `- { attributes: { user: ann }, expect: allowed }`",
        )),
    }
}

fn read_named_test(node: &Node) -> Result<Test> {
    let fields = node.fields(&["name", "steps"])?;
    let (Some(name), Some(steps)) = (fields.read("name", Node::text)?, fields.get("steps")) else {
        return Err(node.error("a test needs a `name` and `steps`"));
    };
    read_test(Some(name.trim().into()), read_list(steps)?)
}

fn read_test(name: Option<String>, step_nodes: &[Node]) -> Result<Test> {
    let mut test = Test { name, start: DEFAULT_START, steps: Vec::new() };
    for node in step_nodes {
        let step = read_step(node, &mut test)?;
        test.steps.push(step);
    }
    Ok(test)
}

fn read_step(node: &Node, test: &mut Test) -> Result<Step> {
    let is_attribute = |key: &&Node| key.text().is_ok_and(|name| COMMON_ATTRIBUTES.contains(&name));
    if let Some(key) = node.entries()?.iter().map(|(key, _)| key).find(is_attribute) {
        return Err(
            key.error("put attributes under `attributes`, as in `attributes: { user: ann }`")
        );
    }
    let fields = read_fields(node, STEP_KEYS)?;
    let expectation = fields.read("expect", Expectation::read)?;
    let step = Step {
        line: node.position.0,
        time: read_time(node, &fields, test)?,
        check: read_check(&fields)?,
        request_count: fields.read("repeat", read_request_count)?.unwrap_or(1),
        interval_ms: fields.read("every", read_duration_ms)?.unwrap_or(0),
        duration_ms: fields.read("duration", read_request_duration_ms)?.unwrap_or(0),
        status: fields.read("status", read_status)?,
        expectation: expectation
            .ok_or_else(|| node.error("`expect` is required, as in `expect: allowed`"))?,
    };
    if fields.get("every").is_some() && fields.get("repeat").is_none() {
        return Err(node.error("`every` is the time between repetitions, so it needs `repeat`"));
    }
    if step.get_last_time() > Millis::LATEST {
        return Err(node.error("the time is after the year 2527"));
    }
    Ok(step)
}

/// Like [`Node::fields`], but an empty value is an error, because ignoring it would weaken a test.
pub fn read_fields<'a>(node: &'a Node, keys: &[&str]) -> Result<Fields<'a>> {
    let fields = node.fields(keys)?;
    match fields.entries.iter().find(|(_, value)| value.is_empty()) {
        Some((key, _)) => Err(key.error(format_args!("`{}` has no value", key.text()?))),
        None => Ok(fields),
    }
}

/// Returns the time of the next step of `test`. A date in the first step becomes the test's start.
fn read_time(step: &Node, fields: &Fields<'_>, test: &mut Test) -> Result<Millis> {
    let previous = test.steps.last().map(Step::get_last_time);
    let read_instant = |node: &Node| {
        let is_date = node.text()?.contains(['-', ':', '/']);
        let time = if is_date { node.parse()? } else { test.start + read_duration_ms(node)? };
        if is_date && previous.is_none() {
            test.start = time;
        }
        if previous.is_some_and(|previous| time < previous) {
            return Err(node.error("the time is before that of the previous request"));
        }
        Ok(time)
    };
    match (fields.read("at", read_instant)?, fields.read("after", read_duration_ms)?) {
        (Some(_), Some(_)) => Err(step.error("give `at` or `after`, not both")),
        (Some(time), None) => Ok(time),
        (None, delay_ms) => Ok(previous.unwrap_or(test.start) + delay_ms.unwrap_or(0)),
    }
}

/// Unlike a period, a duration may be zero.
pub fn read_duration_ms(node: &Node) -> Result<u64> {
    if node.text()?.trim_end_matches(char::is_alphabetic).trim() == "0" {
        return Ok(0);
    }
    Ok(node.duration()?.as_millis() as u64)
}

fn read_request_duration_ms(node: &Node) -> Result<u64> {
    let duration_ms = read_duration_ms(node)?;
    if Duration::from_millis(duration_ms) > MAX_DURATION {
        return Err(node.error("a request may last at most 23h"));
    }
    Ok(duration_ms)
}

fn read_request_count(node: &Node) -> Result<u64> {
    match node.integer()? {
        count @ 1..=MAX_REQUESTS_PER_FILE => Ok(count),
        _ => Err(node.error("the count must be from 1 to 10,000,000")),
    }
}

fn read_status(node: &Node) -> Result<u16> {
    match node.integer()? {
        status @ 100..600 => Ok(status as u16),
        _ => Err(node.error("expected an HTTP status, from 100 to 599")),
    }
}

fn read_check(fields: &Fields<'_>) -> Result<Check<'static>> {
    let mut check = Check::new().cost(fields.read("cost", Node::integer)?.unwrap_or(1));
    check = fields.fold("rule", check, |check, name| Ok(check.rule(name.text()?.to_owned())))?;
    check =
        fields.update("key", check, |check, key| Ok(check.with("key", key.text()?.to_owned())))?;
    for (name, value) in fields.read("attributes", Node::entries)?.unwrap_or_default() {
        if check.set(name.text()?.to_owned(), value.text()?.to_owned()) {
            return Err(name.error("the attribute is given twice"));
        }
    }
    Ok(check)
}
