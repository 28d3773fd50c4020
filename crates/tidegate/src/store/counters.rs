//! Runs the algorithms on counters that a store holds as bytes.

use foldhash::HashMap;
use smallvec::SmallVec;

use super::encoding::{decode, encode};
use super::hashed_operation::{HashedOperation, HashedOperations};
use super::transaction::{TransactionEntry, apply_all_or_nothing};
use super::{Operation, StoreError, Verdicts};
use crate::algorithm::{CounterAccess, ExtendedState, OwnedCounter, Record, State};
use crate::clock::Millis;

/// An owned transaction, which contains digests instead of keys.
#[derive(Clone, Debug)]
pub struct Transaction(HashedOperations);

impl Transaction {
    /// Copies the `operations` that were passed to [`Store::apply`](super::Store::apply).
    pub fn new(operations: &[Operation<'_>]) -> Self {
        Self(HashedOperation::from_operations(operations))
    }

    /// Returns the id of each operation's counter, a digest of its meter and key. Ids may repeat.
    pub fn counters(&self) -> impl Iterator<Item = u128> {
        self.0.iter().map(|op| op.counter)
    }
}

/// A working set of counters. A store locks the counters, loads them, applies any number of
/// transactions, and commits all of the changes or none. It then releases the locks and replies.
///
/// ```
/// use std::collections::HashMap;
/// use tidegate::store::{Action, Counters, Meter, Operation, Transaction};
/// use tidegate::{Limit, Millis};
///
/// let meter = &Meter::new("api", "5/1m".parse::<Limit>()?.quotas()[0]);
/// let transaction = Transaction::new(&[Operation { meter, key: b"alice", action: Action::Charge(2) }]);
/// let mut stored = HashMap::<u128, Vec<u8>>::new();
/// for remaining in [3, 1] {
///     let mut counters = Counters::default();
///     for id in transaction.counters() {
///         if let Some(bytes) = stored.get(&id) {
///             counters.load(id, bytes)?;
///         }
///     }
///     assert_eq!(counters.apply(&transaction, Millis(1_000))[0].remaining, remaining);
///     stored.extend(counters.changes().map(|change| (change.id, change.bytes)));
/// }
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Debug, Default)]
pub struct Counters(HashMap<u128, Entry>);

#[derive(Debug, Default)]
struct Entry {
    counter: TrackedCounter,
    /// The index of the operation that has taken `counter`, while a transaction is applied.
    owner: Option<usize>,
}

#[derive(Debug, Default)]
struct TrackedCounter {
    value: OwnedCounter,
    /// `None` until the counter is written.
    expires: Option<Millis>,
}

/// The new value of a counter, which replaces the one that was loaded.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Change {
    /// The counter's id, from [`Transaction::counters`].
    pub id: u128,
    /// The encoded state, whose first byte is the format version.
    pub bytes: Vec<u8>,
    /// When the counter becomes equivalent to a new one. It may be deleted then, but not earlier.
    pub expires: Millis,
}

impl Counters {
    /// Loads the counter `id` from the bytes of its last [`Change`]. A counter that is not loaded
    /// has no usage.
    ///
    /// # Errors
    ///
    /// Fails if `bytes` is corrupt or from a newer release.
    pub fn load(&mut self, id: u128, bytes: &[u8]) -> Result<(), StoreError> {
        let counter = TrackedCounter { value: decode(bytes)?, expires: None };
        self.0.insert(id, Entry { counter, owner: None });
        Ok(())
    }

    /// Applies `transaction` atomically. `now` is the store's time.
    pub fn apply(&mut self, transaction: &Transaction, now: Millis) -> Verdicts {
        self.apply_ops(&transaction.0, now)
    }

    pub(super) fn apply_ops(&mut self, ops: &[HashedOperation], now: Millis) -> Verdicts {
        let (mut entries, mut verdicts) = (SmallVec::<_, 2>::new(), Verdicts::new());
        for (index, op) in ops.iter().enumerate() {
            entries.push(TransactionEntry::new(index, op.action));
            let entry = self.0.entry(op.counter).or_default();
            match *entry.owner.get_or_insert(index) {
                owner if owner < index => TransactionEntry::merge(&mut entries, owner, index),
                _ => entries[index].counter = Some(std::mem::take(&mut entry.counter)),
            }
        }
        let operation = |index: usize| (&ops[index].quota, ops[index].action);
        apply_all_or_nothing(&mut entries, operation, now.min(Millis::LATEST), &mut verdicts);
        for (op, entry) in ops.iter().zip(entries) {
            self.0
                .extend(entry.counter.map(|counter| (op.counter, Entry { counter, owner: None })));
        }
        verdicts
    }

    /// Returns the counters that were written, in arbitrary order. A refusal writes none, unless
    /// the clock has stepped back.
    pub fn changes(&self) -> impl Iterator<Item = Change> {
        self.0.iter().filter_map(|(&id, Entry { counter, .. })| {
            counter.expires.map(|expires| Change { id, bytes: encode(&counter.value), expires })
        })
    }

    /// Returns the time of each loaded counter's last write.
    pub(super) fn write_times(&self) -> impl Iterator<Item = Millis> {
        self.0.values().map(|entry| entry.counter.value.state.at)
    }

    pub(super) fn get_counter(&self, id: u128) -> Option<&OwnedCounter> {
        self.0.get(&id).map(|entry| &entry.counter.value)
    }
}

impl CounterAccess for TrackedCounter {
    fn state(&self) -> State {
        self.value.state
    }

    fn extended(&mut self) -> &mut ExtendedState {
        &mut self.value.extended
    }

    fn has_extended(&self) -> bool {
        true
    }

    fn write(&mut self, record: Record) {
        (self.value.state, self.expires) = (record.state, Some(record.expires));
    }
}
