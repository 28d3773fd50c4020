//! A [`Store`] decorator that enforces limits while the store is unavailable.
//!
//! It records every reply. When a call fails, it decides from an [allowance](allowance) that is
//! derived from the last reply, and queues what it admitted. Queued writes are sent ahead of their
//! key's next transaction, or else by the [recovery task](recovery).

mod allowance;
mod flush;
mod key_state;
mod local;
mod operation;
mod pending;
mod reconcile;
mod recovery;
mod replies;
mod snapshot;
mod table;

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};
use std::time::Instant;

use allowance::Conditions;
pub(crate) use allowance::get_unknown_key_allowance;
use flush::Flush;
use operation::{CounterId, KeyId, OwnedOperation, OwnedOperations};
pub(crate) use pending::MAX_SETTLEMENT_AGE_MS;
use polymur_hash::PolymurHash;
use replies::{KnownUsage, ReplyCache};
use smallvec::SmallVec;
pub use snapshot::OutageState;
use table::OutageTable;

use super::{
    Action, Applying, Closing, Counting, Fit, Meter, Operation, Phase, Reply, Store, StoreError,
    StoreStatus, Telling, Verdict, Verdicts, all_fit,
};
use crate::clock::{Millis, TimeSource};
use crate::policy::OnFailure;
use crate::runtime::with_deadline;
use crate::usage_loss::{UsageLossKind, UsageLossLog};
use tidegate_limit::Algorithm;

/// The maximum number of one key's pending writes that are sent ahead of a transaction.
const MAX_WRITES_AHEAD: usize = 16;
/// After an outage, the nodes take this long to announce themselves to the store again.
const NODE_COUNT_SETTLING_MS: u64 = 5_000;

pub(crate) struct FallbackStore {
    shared: Arc<Shared>,
    recovery: recovery::Recovery,
}

struct Shared {
    inner: Box<dyn Store>,
    time: TimeSource,
    usage_losses: Arc<UsageLossLog>,
    hash_secret: u128,
    hasher: PolymurHash,
    replies: ReplyCache,
    table: OutageTable,
    /// The node count of a restored snapshot.
    saved_node_count: Option<u64>,
    first_reply_at: OnceLock<Millis>,
    confirmed_write_count: AtomicU64,
}

/// The inputs of a [`FallbackStore`] that come from its gate.
pub(crate) struct FallbackOptions {
    pub time: TimeSource,
    pub usage_losses: Arc<UsageLossLog>,
    /// The maximum number of keys and deferred settlements that are tracked during an outage.
    pub max_entries: usize,
    pub saved_state: Option<OutageState>,
}

impl FallbackStore {
    pub fn new(inner: Box<dyn Store>, options: FallbackOptions) -> Self {
        let hash_secret = crate::random_u128();
        let mut shared = Shared {
            inner,
            time: options.time,
            usage_losses: options.usage_losses,
            hash_secret,
            hasher: PolymurHash::new(hash_secret),
            replies: ReplyCache::default(),
            table: OutageTable::new(options.max_entries),
            saved_node_count: None,
            first_reply_at: OnceLock::new(),
            confirmed_write_count: AtomicU64::new(0),
        };
        let canary_counts = options.saved_state.map_or_default(|state| shared.restore(state));
        let shared = Arc::new(shared);
        Self { recovery: recovery::Recovery::start(&shared, canary_counts), shared }
    }

    /// Returns whether the store has replied at least once, or its state was restored.
    pub fn is_ready(&self) -> bool {
        self.shared.first_reply_at.get().is_some() || self.shared.saved_node_count.is_some()
    }

    /// Applies the charges of a decision. If the store fails or `deadline` passes, they are decided
    /// by `get_on_failure(index)`, and the verdicts are degraded. An error means `unavailable`.
    #[inline]
    pub fn decide(
        &self,
        operations: &[Operation<'_>],
        get_on_failure: impl Fn(usize) -> OnFailure,
        deadline: Option<Instant>,
    ) -> Reply {
        if let Some(verdicts) = self.try_apply(operations) {
            return Reply::Ready(verdicts);
        }
        let owned = self.shared.to_owned_operations(operations, get_on_failure);
        let flush = self.shared.flush_ahead_of(&owned);
        let mut reply = self.shared.send_borrowed(operations, deadline);
        let shared = self.shared.clone();
        Reply::Pending(Box::pin(async move {
            let result = with_deadline(deadline, &mut reply).await.unwrap_or_else(|| {
                Err(StoreError::unanswered("the caller's deadline passed").with_late_reply(reply))
            });
            if let Some(mut flush) = flush {
                flush.handle_ready_replies();
            }
            match result {
                Ok(verdicts) => {
                    shared.record_reply(&owned, &verdicts);
                    shared.record_bans(&owned, &verdicts);
                    Ok(verdicts)
                }
                Err(error) => shared.handle_failed_decision(owned, error),
            }
        }))
    }

    /// Applies settlements, refunds or late charges. If the store fails, the error is returned, and
    /// they are retried in the background.
    pub fn apply_or_defer(&self, operations: &[Operation<'_>]) -> Applying {
        self.apply_with(operations, |shared, operations, error| {
            shared.adjust_allowances(&operations);
            shared.reconcile_edits(operations, error);
        })
    }

    fn apply_with(
        &self,
        operations: &[Operation<'_>],
        handle_error: fn(&Arc<Shared>, OwnedOperations, StoreError),
    ) -> Applying {
        let shared = self.shared.clone();
        let mut owned = shared.to_owned_operations(operations, |_| OnFailure::Refuse);
        if shared.has_state_for(&owned) {
            shared.edit_local_holds(&mut owned);
        }
        let flush = shared.flush_ahead_of(&owned);
        let reply = (!owned.is_empty()).then(|| shared.send(&owned, None));
        Box::pin(async move {
            let Some(reply) = reply else { return Ok(Verdicts::new()) };
            let result = reply.await;
            if let Some(mut flush) = flush {
                flush.handle_ready_replies();
            }
            match result {
                Ok(verdicts) => {
                    shared.record_reply(&owned, &verdicts);
                    Ok(verdicts)
                }
                Err(error) => {
                    let returned = error.without_late_reply();
                    handle_error(&shared, owned, error);
                    Err(returned)
                }
            }
        })
    }

    /// Records a ban that this node has just started, so that it is enforced during an outage.
    pub fn record_ban(&self, timer: &Meter, key: &[u8], length_ms: u64) {
        self.shared.record_ban(CounterId::new(self.shared.hash_key(key), timer), length_ms);
    }
}

impl Shared {
    #[inline]
    fn hash_key(&self, key: &[u8]) -> KeyId {
        KeyId(self.hasher.hash(key))
    }

    #[inline]
    fn to_owned_operations(
        &self,
        operations: &[Operation<'_>],
        get_on_failure: impl Fn(usize) -> OnFailure,
    ) -> OwnedOperations {
        let to_owned = |(index, operation): (usize, &Operation<'_>)| OwnedOperation {
            meter: *operation.meter,
            key: operation.key.into(),
            key_id: self.hash_key(operation.key),
            action: operation.action,
            on_failure: get_on_failure(index),
        };
        match operations {
            [operation] => OwnedOperations::inline([to_owned((0, operation))]),
            _ => operations.iter().enumerate().map(to_owned).collect(),
        }
    }

    #[inline]
    fn has_state_for(&self, operations: &[OwnedOperation]) -> bool {
        operations.iter().any(|operation| self.table.may_contain(operation.key_id))
    }

    /// Sends the pending writes of the keys of `operations`, so that the store evaluates those
    /// operations with everything that this node has admitted.
    #[inline]
    fn flush_ahead_of(self: &Arc<Self>, operations: &[OwnedOperation]) -> Option<Flush> {
        self.has_state_for(operations).then(|| {
            let mut keys: Vec<_> = operations.iter().map(|operation| operation.key_id).collect();
            keys.sort_unstable();
            keys.dedup();
            Flush::start(self, &keys, MAX_WRITES_AHEAD)
        })
    }

    fn send(&self, operations: &[OwnedOperation], deadline: Option<Instant>) -> Applying {
        let borrowed: SmallVec<_, 4> =
            operations.iter().map(OwnedOperation::as_operation).collect();
        self.send_borrowed(&borrowed, deadline)
    }

    #[inline]
    fn send_borrowed(&self, operations: &[Operation<'_>], deadline: Option<Instant>) -> Applying {
        match deadline {
            Some(deadline) => self.inner.apply_with_deadline(operations, deadline),
            None => self.inner.apply(operations),
        }
    }

    /// Records the store's verdict for each counter, which supersedes any allowance on it.
    #[inline]
    fn record_reply(&self, operations: &[OwnedOperation], verdicts: &[Verdict]) {
        let now = self.time.now();
        self.first_reply_at.get_or_init(|| now);
        for (operation, verdict) in operations.iter().zip(verdicts) {
            let OwnedOperation { meter, action, key_id, .. } = operation;
            if meter.is_rate() {
                let usage = KnownUsage::new(&meter.quota, verdict, now);
                if self.replies.record_usage(operation.counter_id(), usage, action.is_edit()) {
                    self.mark_changed();
                }
            } else if *action != Action::Reset {
                continue;
            } else if self.replies.remove_ban(operation.counter_id()) {
                self.mark_changed();
            }
            if self.table.may_contain(*key_id) {
                self.table.lock().update(*key_id, |state| {
                    state.allowances.retain(|allowance| allowance.meter.id != meter.id);
                });
            }
        }
    }

    /// In a decision, every test for a stopped timer is a test for a ban.
    #[inline]
    fn record_bans(&self, operations: &[OwnedOperation], verdicts: &[Verdict]) {
        for (operation, verdict) in operations.iter().zip(verdicts) {
            if operation.action != Action::Expect(Phase::Stopped) {
                continue;
            }
            if verdict.fit != Fit::Now {
                self.record_ban(operation.counter_id(), verdict.wait_ms);
            } else if self.replies.remove_ban(operation.counter_id()) {
                self.mark_changed();
            }
        }
    }

    fn record_ban(&self, id: CounterId, length_ms: u64) {
        let now = self.time.now();
        if self.replies.record_ban(id, now + length_ms, now) {
            self.mark_changed();
        }
    }

    #[cold]
    fn handle_failed_decision(
        self: &Arc<Self>,
        operations: OwnedOperations,
        error: StoreError,
    ) -> Result<Verdicts, StoreError> {
        let result = self.decide_locally(&operations, &error);
        if error.may_have_run() {
            self.reconcile_charges(operations, error, result.as_ref().is_ok_and(all_fit));
        }
        result
    }

    fn get_conditions(&self) -> Conditions {
        let now = self.time.now();
        let is_count_current = (self.first_reply_at.get())
            .is_some_and(|&first_reply_at| now.since(first_reply_at) >= NODE_COUNT_SETTLING_MS);
        let saved_count = self.saved_node_count.filter(|_| !is_count_current).unwrap_or(1);
        Conditions { now, node_count: self.inner.nodes().max(saved_count) }
    }

    fn mark_changed(&self) {
        self.table.revision.fetch_add(1, Relaxed);
    }

    fn report_loss(&self, kind: UsageLossKind, message: &str) {
        self.usage_losses.record(kind, message.to_owned(), self.time.now());
    }

    fn report_full_table(&self) {
        self.report_loss(
            UsageLossKind::ChargesDropped,
            "charges or settlements were dropped during a store outage, because too many are \
             pending; raise store.max_keys",
        );
    }
}

impl Store for FallbackStore {
    /// Propagates errors. A charge whose late reply shows that it was applied is refunded, as its
    /// caller received an error.
    fn apply(&self, operations: &[Operation<'_>]) -> Applying {
        self.apply_with(operations, |shared, operations, error| {
            let has_charge =
                operations.iter().any(|operation| operation.action.charge_cost() > Some(0));
            if has_charge && error.may_have_run() {
                shared.reconcile_charges(operations, error, false);
            }
        })
    }

    /// A store that replies without waiting has either no outages, or a cached refusal that was recorded
    /// when it was first received.
    #[inline]
    fn try_apply(&self, operations: &[Operation<'_>]) -> Option<Verdicts> {
        let verdicts = self.shared.inner.try_apply(operations)?;
        // A pending refund may reverse a refusal, so it must reach the store first.
        let has_state = |operation: &Operation<'_>| {
            self.shared.table.may_contain(self.shared.hash_key(operation.key))
        };
        (all_fit(&verdicts) || !operations.iter().any(has_state)).then_some(verdicts)
    }

    fn secret(&self) -> Telling<'_> {
        self.shared.inner.secret()
    }

    fn check_algorithm(&self, algorithm: Algorithm) -> Result<(), StoreError> {
        self.shared.inner.check_algorithm(algorithm)
    }

    fn known_refusal(&self, operation: &Operation<'_>) -> Option<Verdict> {
        self.shared.inner.known_refusal(operation)
    }

    fn nodes(&self) -> u64 {
        self.shared.get_conditions().node_count
    }

    fn strangers(&self, database_id: u64) -> Counting<'_> {
        self.shared.inner.strangers(database_id)
    }

    fn status(&self) -> StoreStatus {
        self.shared.inner.status()
    }

    fn close(&self) -> Closing<'_> {
        Box::pin(async {
            self.recovery.stop(&self.shared).await;
            self.shared.inner.close().await;
        })
    }
}
