//! Simulates one set of rules on an in-memory gate that uses the log's clock.

use std::net::IpAddr;
use std::sync::Arc;

use anyhow::Result;
use tidegate::config::Config;
use tidegate::policy::Policy;
use tidegate::store::MemoryStore;
use tidegate::{Check, CheckError, Decision, Gate, GateBuilder, ManualClock, Settlement};

use super::attributes::AttributeReader;
use super::counts::DecisionCounter;
use super::traffic::{Input, Request};

pub struct Simulation {
    pub policy: Arc<Policy>,
    pub counter: Arc<DecisionCounter>,
    pub attribute_reader: AttributeReader,
    gate: Gate,
    opens_holds: bool,
}

impl Simulation {
    /// Creates a simulation. `gate` may already have other observers.
    pub fn new(config: &Config, clock: &ManualClock, gate: GateBuilder) -> Result<Self> {
        let policy = config.policy.clone();
        let counter = Arc::<DecisionCounter>::default();
        let memory = MemoryStore::with_max_keys(config.store.max_keys)?.with_clock(clock.clone());
        let gate = gate.policy(policy.clone()).memory(memory).observer(counter.clone()).build();
        let attribute_reader = AttributeReader::new(policy.clone());
        Ok(Self { opens_holds: policy.opens_holds(), policy, counter, attribute_reader, gate })
    }

    pub async fn decide(&self, request: Result<Request<'_>, &str>) -> Result<Decision, String> {
        let Request { input, status } = request?;
        let reader = &self.attribute_reader;
        let resolved;
        let extractor;
        let mut derived_check;
        let check = match input {
            Input::Check(check) => check,
            Input::Logged(logged) => {
                resolved = reader.resolve(logged)?;
                extractor = reader.create_extractor(&resolved);
                derived_check = Check::new();
                reader.fill_check(&mut derived_check, &extractor, &resolved);
                reader.record(&resolved, &derived_check);
                &derived_check
            }
        };
        if (self.opens_holds || check.asks_for_hold()) && !check.is_peek() {
            Box::pin(self.hold_and_settle(check, status)).await
        } else {
            self.gate.check(check).await
        }
        .map_err(|error| error.to_string())
    }

    /// Calls `inspect` with the check of `request` under these rules, and with a logged client.
    pub fn inspect_check<T>(
        &self,
        request: Request<'_>,
        inspect: impl FnOnce(&Check<'_>, Option<IpAddr>) -> T,
    ) -> Option<T> {
        let reader = &self.attribute_reader;
        let resolved = match request.input {
            Input::Check(check) => return Some(inspect(check, None)),
            Input::Logged(logged) => reader.resolve(logged).ok()?,
        };
        let extractor = reader.create_extractor(&resolved);
        let mut check = Check::new();
        reader.fill_check(&mut check, &extractor, &resolved);
        Some(inspect(&check, resolved.client))
    }

    /// A log has no request durations, so each hold is settled immediately.
    async fn hold_and_settle(
        &self,
        check: &Check<'_>,
        status: Option<u16>,
    ) -> Result<Decision, CheckError> {
        let (decision, hold) = self.gate.hold(check).await?;
        hold.settle(status.into_iter().fold(Settlement::new(), Settlement::status)).await?;
        // Yield, so that the runtime can drop the cancelled tasks that would have renewed the
        // slots.
        tokio::task::coop::consume_budget().await;
        Ok(decision)
    }
}
