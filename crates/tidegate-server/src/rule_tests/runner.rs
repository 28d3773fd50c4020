//! Runs one test on a new in-memory gate.

use std::collections::BTreeMap;
use std::fmt;
use std::time::Duration;

use anyhow::Result;
use tidegate::config::Config;
use tidegate::store::MemoryStore;
use tidegate::{CheckError, Clock, Decision, Gate, Hold, ManualClock, Millis, Settlement};

use super::expectation::{format_duration, format_result};
use super::file::{Step, Test};
use crate::base::format::format_timestamp;

/// The first request of a test whose decision is not the expected one. Later steps do not run,
/// because they would start from unexpected counters.
pub struct Failure<'a> {
    step: &'a Step,
    request_index: u64,
    start: Millis,
    result: Result<Decision, CheckError>,
}

struct Runner {
    gate: Gate,
    clock: ManualClock,
    opens_holds: bool,
    /// The requests in flight, by the time at which they end.
    in_flight: BTreeMap<Millis, Vec<(Hold, Settlement)>>,
}

pub async fn run_test<'a>(test: &'a Test, config: &Config) -> Result<Option<Failure<'a>>> {
    let start = test.start;
    let clock = ManualClock::starting_at(start);
    let memory = MemoryStore::with_max_keys(config.store.max_keys)?.with_clock(clock.clone());
    let mut runner = Runner {
        gate: Gate::builder().policy(config.policy.clone()).memory(memory).build(),
        clock,
        opens_holds: config.policy.opens_holds(),
        in_flight: BTreeMap::new(),
    };
    for step in &test.steps {
        for request_index in 0..step.request_count {
            runner.advance_to(step.get_time(request_index)).await?;
            let result = runner.decide(step).await;
            if !step.expectation.is_met(&result, request_index + 1 == step.request_count) {
                return Ok(Some(Failure { step, request_index, start, result }));
            }
        }
    }
    Ok(None)
}

impl Runner {
    /// Sets the clock to `time`, and settles each request that ends by then at its own end.
    async fn advance_to(&mut self, time: Millis) -> Result<()> {
        while let Some(entry) = self.in_flight.first_entry().filter(|entry| *entry.key() <= time) {
            self.clock.set(*entry.key());
            for (hold, settlement) in entry.remove() {
                hold.settle(settlement).await?;
                // Yield, so that the runtime can drop the cancelled task that renews the slots.
                tokio::task::coop::consume_budget().await;
            }
        }
        self.clock.set(time);
        Ok(())
    }

    async fn decide(&mut self, step: &Step) -> Result<Decision, CheckError> {
        if !self.opens_holds || step.check.is_peek() {
            return self.gate.check(&step.check).await;
        }
        let mut check = step.check.clone();
        if step.duration_ms > 0 {
            // Renewal follows the real clock, so the hold itself must outlast the request.
            check = check.hold_for(Duration::from_millis(step.duration_ms + 1));
        }
        let (decision, hold) = self.gate.hold(&check).await?;
        if !hold.is_empty() {
            let settlement = step.status.into_iter().fold(Settlement::new(), Settlement::status);
            let end = self.clock.now() + step.duration_ms;
            self.in_flight.entry(end).or_default().push((hold, settlement));
        }
        Ok(decision)
    }
}

/// Starts with the step's line number, which follows the file's name in the report.
impl fmt::Display for Failure<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { step, request_index, start, result } = self;
        write!(f, "{}: ", step.line)?;
        if step.request_count > 1 {
            write!(f, "request {} of {}, ", request_index + 1, step.request_count)?;
        }
        let time = step.get_time(*request_index);
        writeln!(f, "at {} ({})", format_duration(time.since(*start)), format_timestamp(time))?;
        writeln!(f, "      expected: {}", step.expectation)?;
        write!(f, "      actual:   {}", format_result(result))
    }
}
