//! The state of every key that has an allowance or a pending write.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering::Relaxed};
use std::sync::{Mutex, MutexGuard};

use super::key_state::KeyState;
use super::operation::{KeyId, OwnedOperation};
use crate::lock;

const FILTER_SIZE: usize = 4_096;

/// One lock guards all keys, so that a decision on several of them is atomic.
pub struct OutageTable {
    keys: Mutex<Keys>,
    /// A counting filter of the keys, so that decisions on other keys take no lock.
    filter: Box<[AtomicU32]>,
    max_entries: usize,
    /// Increases with each change that a snapshot must include.
    pub revision: AtomicU64,
}

#[derive(Default)]
struct Keys {
    states: BTreeMap<KeyId, Box<KeyState>>,
    entry_count: usize,
}

pub struct TableGuard<'a> {
    table: &'a OutageTable,
    keys: MutexGuard<'a, Keys>,
}

impl OutageTable {
    pub fn new(max_entries: usize) -> Self {
        Self {
            keys: Mutex::default(),
            filter: (0..FILTER_SIZE).map(|_| AtomicU32::new(0)).collect(),
            max_entries,
            revision: AtomicU64::new(0),
        }
    }

    #[inline]
    fn filter_slot(&self, key_id: KeyId) -> &AtomicU32 {
        &self.filter[key_id.0 as usize % FILTER_SIZE]
    }

    /// Returns false if the key definitely has no state.
    #[inline]
    pub fn may_contain(&self, key_id: KeyId) -> bool {
        self.filter_slot(key_id).load(Relaxed) > 0
    }

    pub fn lock(&self) -> TableGuard<'_> {
        TableGuard { table: self, keys: lock(&self.keys) }
    }
}

impl TableGuard<'_> {
    pub fn is_full(&self) -> bool {
        self.keys.entry_count >= self.table.max_entries
    }

    pub fn contains(&self, key_id: KeyId) -> bool {
        self.keys.states.contains_key(&key_id)
    }

    /// Runs `change` on the state of `key_id`, if it has any.
    pub fn update<T>(
        &mut self,
        key_id: KeyId,
        change: impl FnOnce(&mut KeyState) -> T,
    ) -> Option<T> {
        self.contains(key_id).then(|| self.update_or_insert(key_id, change))
    }

    /// Runs `change` on the state of the key of `operation`, which is created if necessary.
    pub fn upsert<T>(
        &mut self,
        operation: &OwnedOperation,
        change: impl FnOnce(&mut KeyState) -> T,
    ) -> T {
        self.update_or_insert(operation.key_id, |state| {
            if state.count_entries() == 0 {
                state.key = operation.key.clone();
            }
            change(state)
        })
    }

    /// Keeps the entry count and the filter up to date, and removes a state that is left empty.
    pub fn update_or_insert<T>(
        &mut self,
        key_id: KeyId,
        change: impl FnOnce(&mut KeyState) -> T,
    ) -> T {
        let keys = &mut *self.keys;
        let state = keys.states.entry(key_id).or_default();
        let old_count = state.count_entries();
        let output = change(state);
        let new_count = state.count_entries();
        keys.entry_count = keys.entry_count + new_count - old_count;
        if new_count == 0 {
            keys.states.remove(&key_id);
        }
        match (old_count, new_count) {
            (0, 1..) => _ = self.table.filter_slot(key_id).fetch_add(1, Relaxed),
            (1.., 0) => _ = self.table.filter_slot(key_id).fetch_sub(1, Relaxed),
            _ => {}
        }
        output
    }

    /// Returns up to `max_count` keys in order, beginning after `cursor`.
    pub fn list_keys(&self, cursor: Option<KeyId>, max_count: usize) -> Vec<KeyId> {
        use std::ops::Bound::{Excluded, Unbounded};

        let states = self.keys.states.range((cursor.map_or(Unbounded, Excluded), Unbounded));
        states.map(|(&key_id, _)| key_id).take(max_count).collect()
    }
}
