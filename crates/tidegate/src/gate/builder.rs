//! Builds a gate.

use std::fmt;
use std::sync::Arc;

use arc_swap::ArcSwap;

use super::batch::MAX_CHECKS_IN_FLIGHT;
use super::subjects::{SubjectProvider, SubjectProviders};
use super::{ActivePolicy, Extensions, Gate, Inner, Observer};
use crate::clock::{Clock, TimeSource};
use crate::policy::Policy;
use crate::runtime::Semaphore;
use crate::store::fallback::{FallbackOptions, FallbackStore};
use crate::store::leased::LeasedStore;
use crate::store::{MemoryStore, OutageState, Store};
use crate::usage_loss::UsageLossLog;

/// A key's state during an outage takes far more memory than a counter, so it counts as this many
/// against `max_keys`.
const KEYS_PER_OUTAGE_ENTRY: u64 = 10;

type CreateProvider = Box<dyn FnOnce(TimeSource) -> Arc<dyn SubjectProvider> + Send + Sync>;

/// Builds a [`Gate`].
#[derive(Default)]
#[must_use]
pub struct GateBuilder {
    policy: Arc<Policy>,
    memory: MemoryStore,
    pub(crate) store: Option<Box<dyn Store>>,
    pub(crate) extensions: Extensions,
    /// It takes precedence over `plan_source`.
    pub(crate) database_subjects: Option<Arc<dyn SubjectProvider>>,
    pub(super) plan_source: Option<CreateProvider>,
    pub(super) outage_state: Option<OutageState>,
}

impl GateBuilder {
    /// Sets the rules.
    pub fn policy(self, policy: impl Into<Arc<Policy>>) -> Self {
        Self { policy: policy.into(), ..self }
    }

    /// Stores counters in `store`, except those of rules whose engine is `local`.
    pub fn store(self, store: impl Store) -> Self {
        Self { store: Some(Box::new(store)), ..self }
    }

    /// Stores this process's own counters in `memory`, and uses its clock.
    pub fn memory(self, memory: MemoryStore) -> Self {
        Self { memory, ..self }
    }

    /// Reads time from `clock` for the counters in memory. A shared store has its own clock.
    pub fn clock(self, clock: impl Clock) -> Self {
        Self { memory: self.memory.with_clock(clock), ..self }
    }

    /// Notifies `observer` of every decision.
    pub fn observer(mut self, observer: Arc<impl Observer>) -> Self {
        self.extensions.observers.push(observer);
        self
    }

    /// Returns the gate, and starts its background tasks.
    pub fn build(self) -> Gate {
        let plan_source = self.plan_source.map(|create| create(self.memory.time.clone()));
        let usage_losses = Arc::<UsageLossLog>::default();
        let fallback_options = FallbackOptions {
            time: self.memory.time.clone(),
            usage_losses: usage_losses.clone(),
            max_entries: (self.memory.stats().max_keys / KEYS_PER_OUTAGE_ENTRY).max(1) as usize,
            saved_state: self.outage_state,
        };
        let fallback = self.store.map(|store| FallbackStore::new(store, fallback_options));
        let gate = Gate(Arc::new(Inner {
            active: ArcSwap::from_pointee(ActivePolicy::new(self.policy)),
            shared: fallback.map(|store| LeasedStore::new(store, self.memory.clone())),
            memory: self.memory,
            subjects: SubjectProviders::new(self.database_subjects.into_iter().chain(plan_source)),
            extensions: self.extensions,
            usage_losses,
            wait_queues: Default::default(),
            batch_permits: Semaphore::new(MAX_CHECKS_IN_FLIGHT),
        }));
        for task in &gate.0.extensions.tasks {
            task.start(&gate);
        }
        gate
    }
}

impl fmt::Debug for GateBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("GateBuilder")
            .field("rules", &self.policy.rule_count())
            .finish_non_exhaustive()
    }
}
