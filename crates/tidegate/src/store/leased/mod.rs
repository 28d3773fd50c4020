//! `engine: leased`: a layer over the shared store that charges quota there ahead of use, and debits it
//! in memory.
//!
//! A lease only admits. What it cannot cover is sent to the store like any shared charge, so every
//! refusal comes from the store.

mod demand;
mod pause;
mod renewal;
mod retry_cap;
mod state;

use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Instant;

use foldhash::HashMap;
use smallvec::SmallVec;
use state::{ChargedWindow, Lease, RESERVED_CALLS};

use super::fallback::FallbackStore;
use super::{Action, Fit, MemoryStore, Meter, Operation, Reply, Store, Verdict, all_fit};
use crate::clock::Millis;
use crate::key::KeyBytes;
use crate::lock;
use crate::policy::OnFailure;
use crate::runtime::TaskSet;

const SHARD_COUNT: usize = 32;
/// Further keys are not leased until idle ones have been evicted.
const MAX_LEASES_PER_SHARD: usize = 2_048;

/// How one operation of a decision is treated.
#[derive(Clone, Copy)]
pub struct ChargeMode {
    pub is_leased: bool,
    pub on_failure: OnFailure,
}

pub struct LeasedStore(Arc<Shared>);

struct Shared {
    inner: FallbackStore,
    /// Provides the clock and the hash of keys.
    memory: MemoryStore,
    shards: [Shard; SHARD_COUNT],
    /// Renewals and refunds in flight.
    tasks: TaskSet,
    is_sweeping: AtomicBool,
    is_closed: AtomicBool,
}

/// By fingerprint.
type Leases = HashMap<u64, Lease>;

#[derive(Default)]
#[repr(align(64))]
struct Shard(Mutex<Leases>);

/// The units that one operation took from its lease.
#[derive(Default)]
struct LeaseDebit {
    units: u64,
    window: ChargedWindow,
    /// The operation's verdict, if the lease covered all of its cost.
    admission: Option<Verdict>,
}

/// A leased operation whose transaction is in flight.
struct PendingDebit {
    operation_index: usize,
    meter: Meter,
    key: KeyBytes,
    is_charge: bool,
    debit: LeaseDebit,
}

impl LeasedStore {
    pub fn new(inner: FallbackStore, memory: MemoryStore) -> Self {
        Self(Arc::new(Shared {
            inner,
            memory,
            shards: Default::default(),
            tasks: TaskSet::default(),
            is_sweeping: AtomicBool::new(false),
            is_closed: AtomicBool::new(false),
        }))
    }

    #[inline]
    pub fn inner(&self) -> &FallbackStore {
        &self.0.inner
    }

    /// Applies the `operations` of a decision, each with the mode at the same index. It sends the store
    /// only what no lease covers.
    #[inline]
    pub fn decide(
        &self,
        operations: &[Operation<'_>],
        modes: &[ChargeMode],
        deadline: Option<Instant>,
    ) -> Reply {
        if !modes.iter().any(|mode| mode.is_leased) {
            return self.0.inner.decide(operations, |index| modes[index].on_failure, deadline);
        }
        let now = self.0.read_time();
        let mut debits = SmallVec::<_, 4>::new();
        for (&operation, mode) in operations.iter().zip(modes) {
            debits.push(if mode.is_leased {
                self.0.debit(operation, now)
            } else {
                LeaseDebit::default()
            });
        }
        if debits.iter().all(|debit| debit.admission.is_some()) {
            return Reply::Ready(debits.iter().filter_map(|debit| debit.admission).collect());
        }

        let (mut remainder, mut on_failures) = (SmallVec::<_, 4>::new(), SmallVec::<_, 4>::new());
        let mut pending_debits = SmallVec::<_, 1>::new();
        for (operation_index, debit) in debits.into_iter().enumerate() {
            let Operation { meter, key, action } = operations[operation_index];
            if debit.admission.is_none() {
                let action = action
                    .charge_cost()
                    .map_or(action, |cost| action.with_cost(cost - debit.units));
                remainder.push(Operation { meter, key, action });
                on_failures.push(modes[operation_index].on_failure);
            }
            if modes[operation_index].is_leased {
                let is_charge = action.charge_cost() > Some(0);
                let (meter, key) = (*meter, key.into());
                pending_debits.push(PendingDebit { operation_index, meter, key, is_charge, debit });
            }
        }
        let reply = self.0.inner.decide(&remainder, |index| on_failures[index], deadline);
        let shared = self.0.clone();
        Reply::Pending(Box::pin(async move {
            let mut result = reply.into_result().await;
            let is_admitted = result.as_ref().is_ok_and(all_fit);
            for pending in &pending_debits {
                let verdict = result.as_mut().ok().map(|verdicts| {
                    if let Some(admission) = pending.debit.admission {
                        verdicts.insert(pending.operation_index, admission);
                    }
                    &mut verdicts[pending.operation_index]
                });
                shared.finish_debit(pending, verdict, is_admitted, now);
            }
            result
        }))
    }

    /// Returns how many leases have quota remaining.
    pub fn count_open_leases(&self) -> u64 {
        let now = self.0.read_time();
        let count_in_shard =
            |shard: &Shard| lock(&shard.0).values().filter(|lease| lease.balance(now) > 0).count();
        self.0.shards.iter().map(count_in_shard).sum::<usize>() as u64
    }
}

impl Shared {
    #[inline]
    fn read_time(&self) -> Millis {
        self.memory.time.monotonic_now()
    }

    #[inline]
    fn lock_shard(&self, meter: &Meter, key: &[u8]) -> (MutexGuard<'_, Leases>, u64) {
        let fingerprint = self.memory.fingerprint(meter, key);
        (lock(&self.shards[fingerprint as usize % SHARD_COUNT].0), fingerprint)
    }

    fn update_lease<T>(
        &self,
        meter: &Meter,
        key: &[u8],
        update: impl FnOnce(&mut Lease) -> Option<T>,
    ) -> Option<T> {
        let (mut leases, fingerprint) = self.lock_shard(meter, key);
        leases.get_mut(&fingerprint).filter(|lease| lease.is_for(meter, key)).and_then(update)
    }

    /// Takes as much of the operation's cost from its lease as that has.
    #[inline]
    fn debit(self: &Arc<Self>, operation: Operation<'_>, now: Millis) -> LeaseDebit {
        let Operation { meter, key, action } = operation;
        let capacity = meter.quota.capacity();
        let Some(cost) = action.charge_cost().filter(|cost| (1..=capacity).contains(cost)) else {
            return LeaseDebit::default();
        };
        let (mut leases, fingerprint) = self.lock_shard(meter, key);
        // A smaller limit is never leased.
        let can_insert = leases.len() < MAX_LEASES_PER_SHARD && capacity > RESERVED_CALLS;
        let lease = match leases.get_mut(&fingerprint) {
            Some(lease) => lease,
            None if can_insert => leases.entry(fingerprint).or_insert_with(|| Lease::new(*meter)),
            None => return LeaseDebit::default(),
        };
        self.ensure_sweeper();
        let is_outdated = !lease.is_for(meter, key);
        // A hold is charged in the store, where it will be settled.
        let is_hold = matches!(action, Action::Hold { .. });
        if is_outdated || (is_hold && lease.may_block_charge(cost)) {
            lease.end();
        }
        // The refund goes ahead of the charge, which may need it.
        self.return_unused_quota(lease, now);
        if is_outdated {
            *lease = Lease::new(*meter);
        }
        if is_hold {
            return LeaseDebit::default();
        }
        let (units, window) = lease.debit(cost, now);
        if units < cost {
            return LeaseDebit { units, window, admission: None };
        }
        self.renew_if_low(lease, key, now);
        LeaseDebit { units, window, admission: lease.create_admission(now) }
    }

    /// Records the transaction's outcome, and adds the lease's balance to what `verdict` has remaining.
    fn finish_debit(
        self: &Arc<Self>,
        pending: &PendingDebit,
        verdict: Option<&mut Verdict>,
        is_admitted: bool,
        requested_at: Millis,
    ) {
        let PendingDebit { meter, key, debit, .. } = pending;
        self.update_lease(meter, key, |lease| {
            let credited_units = if is_admitted { 0 } else { debit.units };
            lease.credit(credited_units, debit.window);
            let verdict = verdict?;
            let mut unused_units = credited_units;
            if debit.admission.is_none() && !verdict.degraded {
                let now = self.read_time();
                lease.record_verdict(verdict, requested_at);
                if verdict.fit == Fit::Later && (self.inner.nodes() > 1 || lease.is_renewing) {
                    let max_wait_ms = lease.retry_cap.record_refusal(verdict.remaining, now);
                    verdict.wait_ms = verdict.wait_ms.min(max_wait_ms);
                } else if is_admitted && pending.is_charge {
                    lease.retry_cap.clear();
                    self.renew_if_low(lease, key, now);
                }
                unused_units = lease.balance(now);
            }
            verdict.remaining = (verdict.remaining + unused_units).min(meter.quota.capacity());
            Some(())
        });
    }
}
