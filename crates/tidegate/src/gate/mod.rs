//! Makes decisions: evaluates a check against the policy, charges its limits in the stores, and reports
//! the outcome.

mod bans;
mod batch;
mod builder;
mod charges;
mod counter_resets;
mod execution;
mod extension;
mod hold;
mod latency;
mod observer;
mod options;
mod outage_state;
mod proxy;
mod reset;
pub mod subjects;
mod unknown_plan;
#[cfg(feature = "tokio")]
mod wait;

use std::fmt;
use std::sync::{Arc, Weak};

use arc_swap::{ArcSwap, Guard};
pub use builder::GateBuilder;
pub(crate) use execution::Execution;
pub use extension::DatabaseStatus;
pub(crate) use extension::{
    AuditSink, BackgroundTask, BanListener, CommitAck, Extensions, PolicyOverlay, Tracer,
};
pub use hold::{Hold, Settlement};
pub(crate) use latency::Timing;
pub use observer::{Observation, Observer, RuleOutcome};
pub(crate) use options::{HoldMode, Options};
pub use proxy::{ProxyCheck, ProxyOptions};
use subjects::{SubjectProviders, TermsCache};

use crate::check::Check;
use crate::clock::Millis;
use crate::decision::Decision;
use crate::error::CheckError;
use crate::policy::{Evaluation, EvaluationArena, Policy};
use crate::runtime::{Semaphore, WaitQueues};
use crate::store::fallback::FallbackStore;
use crate::store::leased::LeasedStore;
use crate::store::{Applying, MemoryStore, Operation, Secret, Store, StoreError};
use crate::usage_loss::{UsageLoss, UsageLossKind, UsageLossLog};

/// Applies a [`Policy`] to requests. Clones are cheap and share all state.
///
/// ```
/// use tidegate::policy::{By, Policy, Rule};
/// use tidegate::{Check, Gate};
///
/// # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
/// let rule = Rule::new("api", By::new(["user"])?, "10/1m".parse()?)?;
/// let gate = Gate::builder().policy(Policy::builder().rule(rule)?.build()).build();
///
/// // An error means that the check was invalid. A refusal is an ordinary decision.
/// let decision = gate.check(&Check::new().with("user", "alice").cost(4)).await?;
/// assert_eq!(decision.remaining(), 6);
/// # Ok(()) }
/// ```
#[derive(Clone)]
pub struct Gate(Arc<Inner>);

/// A reference to a gate that does not keep it alive, for its background tasks.
#[derive(Clone)]
pub(crate) struct WeakGate(Weak<Inner>);

struct Inner {
    active: ArcSwap<ActivePolicy>,
    memory: MemoryStore,
    shared: Option<LeasedStore>,
    subjects: SubjectProviders,
    extensions: Extensions,
    usage_losses: Arc<UsageLossLog>,
    wait_queues: WaitQueues,
    batch_permits: Semaphore,
}

/// A policy, with the subjects that have been compiled for it.
pub(crate) struct ActivePolicy {
    pub policy: Arc<Policy>,
    terms: TermsCache,
}

impl ActivePolicy {
    pub fn new(policy: Arc<Policy>) -> Self {
        Self { policy, terms: TermsCache::default() }
    }
}

impl Gate {
    /// Creates a builder of a gate that has no rules and counts in memory.
    pub fn builder() -> GateBuilder {
        GateBuilder::default()
    }

    /// Decides on one request, and charges either every limit that applies or none.
    ///
    /// # Errors
    ///
    /// Fails, with nothing charged, if `check` lacks an attribute that a rule needs, has an invalid one,
    /// or names an unknown rule. A store failure is not an error: each rule's `on_failure` decides.
    #[inline]
    pub fn check(&self, check: &Check<'_>) -> impl Future<Output = Result<Decision, CheckError>> {
        self.check_all(std::slice::from_ref(check))
    }

    /// Makes one decision of several checks, and charges either all of them or none.
    ///
    /// # Errors
    ///
    /// Fails as [`check`](Self::check) does. [`CheckError::index`] identifies the check.
    pub async fn check_all(&self, checks: &[Check<'_>]) -> Result<Decision, CheckError> {
        let active = self.load_policy();
        let mut arena = EvaluationArena::default();
        let mut evaluation = Evaluation::new(&mut arena);
        for (index, check) in checks.iter().enumerate() {
            active.policy.evaluate(check, index, &mut evaluation)?;
        }
        Ok(Execution::new(self, &active, &mut evaluation, &Options::DEFAULT).run().await)
    }

    /// Returns the active policy.
    pub fn policy(&self) -> Arc<Policy> {
        self.load_policy().policy.clone()
    }

    /// Activates `policy`. Usage is stored under a rule's name, algorithm and period, so new capacities
    /// apply immediately and nothing is refilled. The live changes in the gate's database stay applied
    /// on top of it.
    pub fn set_policy(&self, policy: impl Into<Arc<Policy>>) {
        match &self.0.extensions.policy_overlay {
            Some(overlay) => overlay.set_base_policy(self, policy.into()),
            None => self.activate_policy(policy.into()),
        }
    }

    /// Makes the [plan source](GateBuilder::plan_source) be queried again at each subject's next use.
    /// Call it after changing a plan, to apply the change on this node immediately.
    pub fn refresh_plans(&self) {
        self.0.subjects.invalidate_all();
    }

    /// Returns the losses of usage detected in the last hour: the most recent one of each kind.
    pub fn usage_losses(&self) -> Vec<UsageLoss> {
        self.0.usage_losses.list_recent(self.now())
    }

    /// Logs a loss of usage, and adds it to [`usage_losses`](Self::usage_losses). `message` must
    /// contain no secret.
    pub fn report_usage_loss(&self, kind: UsageLossKind, message: impl Into<String>) {
        self.0.usage_losses.record(kind, message.into(), self.now());
    }

    /// Returns the time by this node's clock.
    #[inline]
    pub fn now(&self) -> Millis {
        self.0.memory.time.now()
    }

    /// Returns the counters that are stored in this process.
    pub fn memory(&self) -> &MemoryStore {
        &self.0.memory
    }

    /// Returns the shared store, if there is one.
    pub fn store(&self) -> Option<&dyn Store> {
        Some(self.fallback_store()?)
    }

    /// Returns whether this node has reached its store and its database once, or has restored its saved
    /// state of them. Until then its decisions may ignore usage, bans, plans and live changes.
    pub fn is_ready(&self) -> bool {
        self.0.extensions.tasks.iter().all(|task| task.is_ready())
            && self.fallback_store().is_none_or(FallbackStore::is_ready)
    }

    /// Returns the gate's leases, flushes the audit log and the telemetry, and stops its background
    /// tasks. The gate still decides on checks afterwards.
    pub async fn shutdown(&self) {
        for task in &self.0.extensions.tasks {
            task.stop(self).await;
        }
        if let Some(shared) = &self.0.shared {
            shared.close().await;
        }
        for task in &self.0.extensions.tasks {
            task.close().await;
        }
    }
}

/// What the layers above the gate build on.
impl Gate {
    /// Returns the active policy. The guard is cheap, and is meant for the length of one decision.
    #[inline(always)]
    pub(crate) fn load_policy(&self) -> Guard<Arc<ActivePolicy>> {
        self.0.active.load()
    }

    /// Replaces the active policy, bypassing any overlay, and reports the counters that this resets.
    pub(crate) fn activate_policy(&self, policy: Arc<Policy>) {
        self.report_policy_change(&policy);
        self.replace_policy(policy);
    }

    /// Like [`activate_policy`](Self::activate_policy), but reports nothing.
    pub(crate) fn replace_policy(&self, policy: Arc<Policy>) {
        let fallback_log = policy.identification().fallback_log();
        fallback_log.inherit_totals(self.policy().identification().fallback_log());
        self.0.active.store(Arc::new(ActivePolicy::new(policy)));
        if let Some(shared) = &self.0.shared {
            shared.end_leases();
        }
    }

    pub(crate) fn downgrade(&self) -> WeakGate {
        WeakGate(Arc::downgrade(&self.0))
    }

    pub(crate) fn is_same_gate(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }

    #[inline(always)]
    pub(crate) fn extensions(&self) -> &Extensions {
        &self.0.extensions
    }

    #[inline(always)]
    pub(crate) fn has_shared_store(&self) -> bool {
        self.0.shared.is_some()
    }

    /// Returns how many of this node's leases have quota remaining.
    pub(crate) fn count_open_leases(&self) -> u64 {
        self.0.shared.as_ref().map_or(0, LeasedStore::count_open_leases)
    }

    /// Applies a transaction in the shared store if `is_shared`, and otherwise in memory.
    pub(crate) fn apply(&self, is_shared: bool, operations: &[Operation<'_>]) -> Applying {
        match self.fallback_store() {
            Some(store) if is_shared && !operations.is_empty() => store.apply(operations),
            _ => self.0.memory.apply(operations),
        }
    }

    /// Like [`apply`](Self::apply), for settlements, refunds and late charges. If the shared store
    /// fails, the error is returned and they are retried in the background.
    fn apply_or_defer(&self, is_shared: bool, operations: &[Operation<'_>]) -> Applying {
        match self.fallback_store() {
            Some(store) if is_shared && !operations.is_empty() => store.apply_or_defer(operations),
            _ => self.0.memory.apply(operations),
        }
    }

    /// Returns the secret of the shared store if `is_shared` and there is one, and otherwise that of memory.
    pub(crate) async fn read_store_secret(&self, is_shared: bool) -> Result<Secret, StoreError> {
        self.store().filter(|_| is_shared).unwrap_or(self.memory()).secret().await
    }

    fn fallback_store(&self) -> Option<&FallbackStore> {
        self.0.shared.as_ref().map(LeasedStore::inner)
    }
}

impl WeakGate {
    pub fn upgrade(&self) -> Option<Gate> {
        self.0.upgrade().map(Gate)
    }
}

impl fmt::Debug for Gate {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Gate").field("rules", &self.policy().rule_count()).finish_non_exhaustive()
    }
}
