//! Applies operations to the table: a single charge, which is refused without locking, or an
//! all-or-nothing transaction.

use smallvec::SmallVec;

use super::entry::{Entry, Staged, Unlocked};
use super::fingerprint::Fingerprint;
use super::sync::Backoff;
use super::table::{EntryGuard, SlotRef};
use super::{ClockMode, MemoryStore};
use crate::algorithm::{self, Action, Fit, Verdict};
use crate::base::clock::{Millis, coarse_now};
use crate::base::verdict::all_fit;
use crate::store::transaction::{TransactionEntry, apply_all_or_nothing, apply_to_initial_state};
use crate::store::{Meter, Operation, Verdicts};

/// The largest transaction that needs no allocation.
const INLINE_CAPACITY: usize = 8;
/// The longest retry time of a refusal by an overflow counter. Other keys may have exhausted that
/// counter, and the refused key may get its own at any moment.
const MAX_OVERFLOW_RETRY_MS: u64 = 2_000;

/// An operation, with a field for its verdict.
#[doc(hidden)]
pub trait TransactionItem {
    fn operation(&self) -> &Operation<'_>;
    fn set_verdict(&mut self, verdict: Verdict);
}

impl TransactionItem for (Operation<'_>, Option<Verdict>) {
    #[inline(always)]
    fn operation(&self) -> &Operation<'_> {
        &self.0
    }

    #[inline(always)]
    fn set_verdict(&mut self, verdict: Verdict) {
        self.1 = Some(verdict);
    }
}

impl MemoryStore {
    /// Charges one counter, and passes the verdict to `on_verdict`. Returning the verdict would
    /// pass it through memory on the common path too, where the stall costs a third of the check.
    #[inline(always)]
    pub(super) fn charge_at<T>(
        &self,
        meter: &Meter,
        key: &[u8],
        cost: u64,
        read_clock: impl FnOnce() -> Millis,
        on_verdict: impl FnOnce(Verdict) -> T,
    ) -> T {
        let fingerprint = self.counters.fingerprints.hash_key(meter, key);
        let found = self.counters.table.find(fingerprint);
        // Reading the clock here overlaps the cache miss on the entry.
        let now = read_clock();
        // A log cannot be read during a concurrent write, so even its refusals take the lock.
        if let Some((_, entry)) = found
            && algorithm::needs_only_state(&meter.quota)
        {
            if let Some(mut counter) = Unlocked::read(entry, fingerprint)
                && let Some(verdict) = algorithm::try_apply_action(
                    &meter.quota,
                    &mut counter,
                    now,
                    Action::Charge(cost),
                )
            {
                return on_verdict(verdict);
            }
            Backoff::default().wait();
        }
        self.charge_locked(meter, fingerprint, cost, now, on_verdict)
    }

    #[inline(never)]
    fn charge_locked<T>(
        &self,
        meter: &Meter,
        fingerprint: Fingerprint,
        cost: u64,
        now: Millis,
        on_verdict: impl FnOnce(Verdict) -> T,
    ) -> T {
        let (table, action) = (&self.counters.table, Action::Charge(cost));
        loop {
            let Some(slot_ref) =
                self.locate(meter, fingerprint, (1..=meter.quota.capacity()).contains(&cost), now)
            else {
                return on_verdict(apply_to_initial_state(&meter.quota, now, action));
            };
            let mut guard = table.lock_entry(slot_ref.position);
            if table.is_current(&guard, slot_ref) {
                let mut verdict = algorithm::apply_action(&meter.quota, &mut guard, now, action);
                if verdict.degraded {
                    let applied = (verdict.fit == Fit::Now).then_some(action);
                    self.finish_overflow(meter, fingerprint, applied, &mut verdict);
                }
                drop(guard);
                return on_verdict(verdict);
            }
        }
    }

    /// Applies the operations of `items` as one transaction, and stores each verdict in its item.
    /// Returns whether they all fit.
    #[doc(hidden)]
    #[inline(always)]
    pub fn transact(&self, items: &mut [impl TransactionItem], clock: ClockMode) -> bool {
        if let [item] = items
            && let Operation { meter, key, action: Action::Charge(cost) } = *item.operation()
        {
            let verdict = self.charge(meter, key, cost, clock, |verdict| verdict);
            item.set_verdict(verdict);
            return verdict.fit == Fit::Now;
        }
        self.try_charge_all(items, clock).is_some() || self.transact_general(items, clock)
    }

    /// Like [`transact`](Self::transact), but returns the verdicts.
    #[doc(hidden)]
    pub fn apply_operations(&self, operations: &[Operation<'_>], clock: ClockMode) -> Verdicts {
        let mut items: SmallVec<_, 4> =
            operations.iter().map(|&operation| (operation, None)).collect();
        self.transact(&mut items, clock);
        items.iter().filter_map(|(_, verdict)| *verdict).collect()
    }

    /// Applies the most common transaction: charges that all fit, each to a different counter that
    /// exists and is not locked. For any other it returns `None`, and changes no counter.
    #[inline(never)]
    fn try_charge_all(&self, items: &mut [impl TransactionItem], clock: ClockMode) -> Option<()> {
        let mut is_coarse = clock == ClockMode::Coarse;
        // All are found before any is locked, so that their cache misses overlap.
        let mut entries = [None; INLINE_CAPACITY];
        let entries = entries.get_mut(..items.len())?;
        for (item, entry) in items.iter().zip(&mut *entries) {
            let Operation { meter, key, action } = item.operation();
            if !matches!(action, Action::Charge(_)) || !algorithm::needs_only_state(&meter.quota) {
                return None;
            }
            is_coarse &= self.allows_coarse_clock(meter);
            let fingerprint = self.counters.fingerprints.hash_key(meter, key);
            *entry = Some((self.counters.table.find(fingerprint)?.1, fingerprint));
        }
        let now = if is_coarse { coarse_now() } else { self.read_precise_time(clock) };
        charge_entries(items, entries, now)
    }

    #[inline(never)]
    fn transact_general(&self, items: &mut [impl TransactionItem], clock: ClockMode) -> bool {
        let mut verdicts = SmallVec::new();
        {
            let operations: SmallVec<_, INLINE_CAPACITY> =
                items.iter().map(|item| *item.operation()).collect();
            self.lock_and_apply(&operations, self.read_precise_time(clock), &mut verdicts);
        }
        items.iter_mut().zip(&verdicts).for_each(|(item, verdict)| item.set_verdict(*verdict));
        all_fit(&verdicts)
    }

    fn lock_and_apply(
        &self,
        operations: &[Operation<'_>],
        now: Millis,
        verdicts: &mut SmallVec<Verdict, INLINE_CAPACITY>,
    ) {
        let (mut entries, mut backoff) = (TransactionEntries::new(), Backoff::default());
        while !self.try_lock_all(operations, now, &mut entries) {
            // Releasing every lock before waiting prevents deadlocks.
            entries.clear();
            backoff.wait();
        }
        let is_applied = apply_all_or_nothing(
            &mut entries,
            |index| (&operations[index].meter.quota, operations[index].action),
            now,
            verdicts,
        );
        for (operation, verdict) in operations.iter().zip(verdicts) {
            if verdict.degraded {
                let key = self.counters.fingerprints.hash_key(operation.meter, operation.key);
                let applied = is_applied.then_some(operation.action);
                self.finish_overflow(operation.meter, key, applied, verdict);
            }
        }
    }

    /// Completes an operation of `key` on an overflow counter: records the `applied` action as that
    /// key's, and caps the times in a refusal. The caller must still hold the counter, or the key
    /// could get its own without this action.
    #[cold]
    fn finish_overflow(
        &self,
        meter: &Meter,
        key: Fingerprint,
        applied: Option<Action>,
        verdict: &mut Verdict,
    ) {
        if let Some(action) = applied {
            let table = &self.counters.table;
            let mut usage = table.lock_overflow_usage(table.get_shard_index(key));
            usage.record_action(key.overflow(meter), key, action, verdict);
        }
        if verdict.fit == Fit::Later {
            verdict.wait_ms = verdict.wait_ms.min(MAX_OVERFLOW_RETRY_MS);
            verdict.reset_ms = verdict.reset_ms.min(MAX_OVERFLOW_RETRY_MS);
        }
    }

    /// Locks each operation's counter. Returns false if one is already locked, or has moved.
    #[inline]
    fn try_lock_all<'a>(
        &'a self,
        operations: &[Operation<'_>],
        now: Millis,
        entries: &mut TransactionEntries<'a>,
    ) -> bool {
        let (table, mut slot_refs) = (&self.counters.table, SmallVec::<_, INLINE_CAPACITY>::new());
        let has_cost = operations.iter().any(|operation| operation.action.charge_cost() > Some(0));
        let has_start = |meter: &Meter| {
            operations
                .iter()
                .any(|other| matches!(other.action, Action::Start(_)) && other.meter.id == meter.id)
        };
        for (index, &Operation { meter, key, action }) in operations.iter().enumerate() {
            // Every operation on a counter must find it, so that they are evaluated together.
            let should_insert = match action {
                Action::Charge(_) | Action::Hold { .. } => has_cost,
                Action::Start(_) | Action::Expect(_) => has_start(meter),
                Action::Adjust { charged, owed, .. } => owed > charged,
                Action::Overdraw(cost) => cost > 0,
                _ => false,
            };
            slot_refs.push(self.locate(
                meter,
                self.counters.fingerprints.hash_key(meter, key),
                should_insert,
                now,
            ));
            entries.push(TransactionEntry::new(index, action));
        }
        let entries = entries.as_mut_slice();
        for (index, slot_ref) in slot_refs.iter().enumerate() {
            let Some(slot_ref) = *slot_ref else { continue };
            entries[index].counter = table.try_lock_entry(slot_ref.position);
            if entries[index].counter.is_none() {
                let is_same_entry = |entry: &TransactionEntry<EntryGuard<'_>>| {
                    entry.counter.as_ref().is_some_and(|guard| guard.position == slot_ref.position)
                };
                let Some(owner) = entries.iter().position(is_same_entry) else { return false };
                TransactionEntry::merge(entries, owner, index);
            }
            if !entries[entries[index].owner]
                .counter
                .as_ref()
                .is_some_and(|guard| table.is_current(guard, slot_ref))
            {
                return false;
            }
        }
        true
    }

    /// Finds a key's counter. With `should_insert`, a missing counter is inserted.
    #[inline(always)]
    fn locate(
        &self,
        meter: &Meter,
        fingerprint: Fingerprint,
        should_insert: bool,
        now: Millis,
    ) -> Option<SlotRef> {
        match self.counters.table.find(fingerprint) {
            Some((position, _)) => Some(SlotRef { position, fingerprint, migration_count: 0 }),
            None => self.locate_in_shard(meter, fingerprint, should_insert, now),
        }
    }

    #[inline(never)]
    fn locate_in_shard(
        &self,
        meter: &Meter,
        fingerprint: Fingerprint,
        should_insert: bool,
        now: Millis,
    ) -> Option<SlotRef> {
        let table = &self.counters.table;
        let mut shard = table.lock_shard(table.get_shard_index(fingerprint));
        if !should_insert {
            return shard.look_up(fingerprint, meter, now);
        }
        let slot_ref = shard.look_up_or_insert(fingerprint, meter, now);
        drop(shard);
        if slot_ref.fingerprint.is_overflow() {
            self.counters.overflow_monitor.record_overflow(now);
        }
        Some(slot_ref)
    }
}

/// Locks and evaluates the first entry, and writes it if the recursion has charged all the others.
fn charge_entries(
    items: &mut [impl TransactionItem],
    entries: &[Option<(&Entry, Fingerprint)>],
    now: Millis,
) -> Option<()> {
    let (item, other_items) = items.split_first_mut()?;
    let operation = item.operation();
    let (&entry, other_entries) = entries.split_first()?;
    let (entry, fingerprint) = entry?;
    // A counter that occurs twice is locked the second time.
    let mut staged = Staged::try_lock(entry, fingerprint)?;
    let action = Action::Charge(operation.action.charge_cost()?);
    let verdict = algorithm::try_apply_action(&operation.meter.quota, &mut staged, now, action)?;
    if verdict.fit != Fit::Now {
        return None;
    }
    item.set_verdict(verdict);
    if !other_items.is_empty() {
        charge_entries(other_items, other_entries, now)?;
    }
    staged.commit();
    Some(())
}

type TransactionEntries<'a> = SmallVec<TransactionEntry<EntryGuard<'a>>, INLINE_CAPACITY>;
