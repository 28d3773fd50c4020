//! Inserts keys into the table and evicts expired ones, under one shard's lock.
//!
//! There is no background thread. A shard that is low on slots evicts its expired keys, and grows
//! only if that is not enough. A thread that holds a shard's lock may wait for an entry, so a
//! thread that holds an entry must never wait for a shard.

use super::fingerprint::Fingerprint;
use super::sync::MutexGuard;
use super::sync::atomic::Ordering::Relaxed;
use super::table::{CHUNK_LEN, Counter, EntryGuard, SlotRef, Table};
use crate::algorithm::{self, Action, OwnedCounter, Record, State};
use crate::base::clock::Millis;
use crate::store::Meter;
use tidegate_limit::Algorithm;

/// How many slots a full table scans for an expired key before it uses an overflow counter.
const MAX_EVICTION_SCAN: u32 = 512;
/// Until the table is full, an expired key is retained for this long after its last charge, because
/// it is often used again.
const MIN_RETENTION_MS: u64 = 1_000;

/// Returns the minimum slot count for `keys`. A small shard stays half empty, for short probes; a
/// large one fills to 86%, to save memory.
fn get_min_capacity(keys: u32) -> u32 {
    keys + (keys / 6).max(keys.min(128))
}

/// Returns the slot count to grow to, at which a large shard is 75% full. It is rounded to the
/// nearest chunk, because rounding up in many small shards would waste memory.
fn get_target_capacity(keys: u32) -> u32 {
    (keys + (keys / 3).max((3 * keys).min(256)) + CHUNK_LEN / 2) / CHUNK_LEN * CHUNK_LEN
}

/// Returns how many timers may exceed `max_keys`. An overflow counter cannot hold a timer, and a
/// hold whose timer is missing cannot be settled.
fn get_timer_headroom(max_keys: u64) -> u64 {
    (max_keys / 16).max(1_024)
}

#[derive(Default)]
pub struct ShardState {
    /// The number of occupied slots.
    occupied: u32,
    /// The slot at which the scan for an expired key resumes.
    eviction_cursor: u32,
    /// The time of the last eviction. If the key is inserted again with an older clock reading, it
    /// must not return to a window that it had exhausted.
    last_eviction_at: Millis,
}

pub struct Shard<'a> {
    table: &'a Table,
    index: u32,
    state: MutexGuard<'a, ShardState>,
}

impl<'a> Shard<'a> {
    pub fn new(table: &'a Table, index: u32, state: MutexGuard<'a, ShardState>) -> Self {
        Self { table, index, state }
    }

    fn slot_count(&self) -> u32 {
        self.table.slot_count(self.index).load(Relaxed)
    }

    fn next_slot(&self, slot: u32) -> u32 {
        if slot + 1 == self.slot_count() { 0 } else { slot + 1 }
    }

    fn fingerprint_at(&self, slot: u32) -> Fingerprint {
        self.table.entry(self.table.position(self.index, slot)).fingerprint()
    }

    fn lock_slot(&self, slot: u32) -> EntryGuard<'a> {
        self.table.lock_entry(self.table.position(self.index, slot))
    }

    /// Iterates over the counters, locking one at a time.
    pub fn counters(&self) -> impl Iterator<Item = EntryGuard<'a>> {
        let is_occupied = |&slot: &u32| self.fingerprint_at(slot) != Fingerprint::VACANT;
        (0..self.slot_count()).filter(is_occupied).map(|slot| self.lock_slot(slot))
    }

    fn create_slot_ref(&self, position: u32, fingerprint: Fingerprint) -> SlotRef {
        SlotRef {
            position,
            fingerprint,
            migration_count: self.table.migration_count(self.index).load(Relaxed),
        }
    }

    fn find(&self, fingerprint: Fingerprint) -> Option<SlotRef> {
        self.table
            .find(fingerprint)
            .map(|(position, _)| self.create_slot_ref(position, fingerprint))
    }

    fn find_overflow(&self, fingerprint: Fingerprint, meter: &Meter) -> Option<SlotRef> {
        let has_overflow_counters = self.table.stats.has_overflow_counters.load(Relaxed);
        has_overflow_counters.then(|| self.find(fingerprint.overflow(meter)))?
    }

    /// Returns the key's counter, or the overflow counter that it uses, if there is one.
    pub fn look_up(
        &mut self,
        fingerprint: Fingerprint,
        meter: &Meter,
        now: Millis,
    ) -> Option<SlotRef> {
        if let Some(slot_ref) = self.find(fingerprint) {
            return Some(slot_ref);
        }
        let is_live =
            |slot_ref: &SlotRef| self.table.lock_entry(slot_ref.position).record().expires > now;
        self.find_overflow(fingerprint, meter).filter(is_live)?;
        // A live overflow counter applies to the key only while the table is still full.
        self.try_insert_key(fingerprint, meter, now)
            .or_else(|| self.find_overflow(fingerprint, meter))
    }

    /// Returns the key's counter, which is inserted if necessary, or an overflow counter if the
    /// table is full.
    pub fn look_up_or_insert(
        &mut self,
        fingerprint: Fingerprint,
        meter: &Meter,
        now: Millis,
    ) -> SlotRef {
        let dedicated =
            self.find(fingerprint).or_else(|| self.try_insert_key(fingerprint, meter, now));
        dedicated.unwrap_or_else(|| {
            self.table.stats.overflowed.fetch_add(1, Relaxed);
            self.find_overflow(fingerprint, meter).unwrap_or_else(|| {
                self.insert(self.create_counter(fingerprint.overflow(meter), now))
            })
        })
    }

    /// Inserts a counter for a key that has none, or returns `None` if the table is full. In both
    /// cases the shard has a free slot afterwards.
    fn try_insert_key(
        &mut self,
        fingerprint: Fingerprint,
        meter: &Meter,
        now: Millis,
    ) -> Option<SlotRef> {
        self.ensure_free_slot(now);
        self.reserve_key(meter, now).then_some(())?;
        let initial = self.create_counter(fingerprint, now);
        let inherited = (self.find_overflow(fingerprint, meter))
            .and_then(|overflow| self.inherit_usage(overflow, meter, &initial));
        Some(self.insert(inherited.unwrap_or(initial)))
    }

    /// Increments the key count if `max_keys` allows it, evicting expired keys if necessary.
    fn reserve_key(&mut self, meter: &Meter, now: Millis) -> bool {
        let stats = &self.table.stats;
        let increment_below = |cap: u64| {
            stats.keys.try_update(Relaxed, Relaxed, |keys| (keys < cap).then_some(keys + 1)).is_ok()
        };
        while !increment_below(stats.max_keys) {
            if !self.evict_expired_key(now) {
                return meter.quota.algorithm() == Algorithm::Timer
                    && increment_below(stats.max_keys + get_timer_headroom(stats.max_keys));
            }
            stats.keys.fetch_sub(1, Relaxed);
        }
        true
    }

    fn create_counter(&self, fingerprint: Fingerprint, now: Millis) -> Counter {
        let at = now.max(self.state.last_eviction_at);
        // It must not be expired yet, or the transaction's next new key could evict it.
        let record = Record { state: State { at, used: 0, extra: 0 }, expires: at + 1 };
        Counter { fingerprint, record, extended: None }
    }

    /// Returns `initial` with its key's usage of the counter `overflow`, or `None` if none of that
    /// usage still counts.
    fn inherit_usage(
        &self,
        overflow: SlotRef,
        meter: &Meter,
        initial: &Counter,
    ) -> Option<Counter> {
        let (fingerprint, now) = (initial.fingerprint, initial.record.state.at);
        self.table.migration_count(self.index).fetch_add(1, Relaxed);
        let mut shared = self.table.lock_entry(overflow.position);
        let cost = (self.table.lock_overflow_usage(self.index)).take_cost(
            overflow.fingerprint,
            fingerprint,
            now,
        );
        if cost == 0 {
            return None;
        }
        let quota = &meter.quota;
        let remaining = algorithm::apply_action(quota, &mut shared, now, Action::Look(0)).remaining;
        // Slots and custom states cannot be rebuilt from a cost.
        let can_rebuild = meter.is_rate() && !quota.algorithm().is_custom();
        let inherited = if can_rebuild && cost < quota.capacity().saturating_sub(remaining) {
            let mut counter = OwnedCounter::default();
            let verdict = algorithm::apply_action(quota, &mut counter, now, Action::Charge(cost));
            let record = Record { state: counter.state, expires: verdict.at + verdict.reset_ms };
            let extended = (!algorithm::needs_only_state(quota)).then(|| counter.extended.into());
            Counter { fingerprint, record, extended }
        } else {
            Counter { fingerprint, ..shared.copy() }
        };
        (inherited.record.expires > now).then_some(inherited)
    }

    /// Returns the live usage summaries, in the form that [`restore`](Self::restore) takes.
    pub fn encode_overflow_usage(&self, now: Millis) -> Vec<Counter> {
        self.table.lock_overflow_usage(self.index).encode_summaries(now)
    }

    /// Inserts a saved counter, even above `max_keys`, or a saved usage summary.
    pub fn restore(&mut self, counter: Counter, now: Millis) {
        if counter.fingerprint.is_summary() {
            return self.table.lock_overflow_usage(self.index).restore_summary(counter);
        }
        self.ensure_free_slot(now);
        self.table.stats.keys.fetch_add(u64::from(!counter.fingerprint.is_overflow()), Relaxed);
        self.insert(counter);
    }

    fn insert(&mut self, counter: Counter) -> SlotRef {
        let fingerprint = counter.fingerprint;
        if fingerprint.is_overflow() {
            self.table.stats.has_overflow_counters.store(true, Relaxed);
        }
        let mut slot = Table::get_home_slot(fingerprint, self.slot_count());
        while self.fingerprint_at(slot) != Fingerprint::VACANT {
            slot = self.next_slot(slot);
        }
        self.lock_slot(slot).put(counter);
        self.state.occupied += 1;
        self.create_slot_ref(self.table.position(self.index, slot), fingerprint)
    }

    /// Rebuilds the shard in place if one more key would exceed its load factor. A concurrent
    /// lookup that misses its key then waits for the shard's lock.
    fn ensure_free_slot(&mut self, now: Millis) {
        if get_min_capacity(self.state.occupied + 1) <= self.slot_count() {
            return;
        }
        self.table.lock_overflow_usage(self.index).remove_expired(now);
        let mut retained = Vec::with_capacity(self.state.occupied as usize);
        let mut evicted_count = 0;
        for counter in self.counters().map(EntryGuard::take) {
            if counter.record.expires.max(counter.record.state.at + MIN_RETENTION_MS) > now {
                retained.push(counter);
            } else {
                evicted_count += u64::from(!counter.fingerprint.is_overflow());
            }
        }
        if retained.len() < self.state.occupied as usize {
            self.state.last_eviction_at = self.state.last_eviction_at.max(now);
            self.table.stats.keys.fetch_sub(evicted_count, Relaxed);
        }
        let slots = get_target_capacity(retained.len() as u32 + 1).max(self.slot_count());
        self.table.slot_count(self.index).store(slots, Relaxed);
        self.state.occupied = 0;
        retained.into_iter().for_each(|counter| _ = self.insert(counter));
    }

    /// Evicts one expired key, and returns false if a bounded scan finds none.
    fn evict_expired_key(&mut self, now: Millis) -> bool {
        let is_expired_key = |fingerprint: Fingerprint, record: Record| {
            fingerprint != Fingerprint::VACANT
                && !fingerprint.is_overflow()
                && record.expires <= now
        };
        for _ in 0..MAX_EVICTION_SCAN.min(self.slot_count()) {
            let slot = self.next_slot(self.state.eviction_cursor);
            self.state.eviction_cursor = slot;
            let snapshot = self.table.entry(self.table.position(self.index, slot)).try_read();
            let guard = snapshot
                .filter(|snapshot| is_expired_key(snapshot.fingerprint, snapshot.record()))
                .map(|_| self.lock_slot(slot));
            if let Some(guard) =
                guard.filter(|guard| is_expired_key(guard.fingerprint(), guard.record()))
            {
                guard.take();
                self.close_gap(slot);
                self.state.occupied -= 1;
                self.state.last_eviction_at = self.state.last_eviction_at.max(now);
                return true;
            }
        }
        false
    }

    /// Performs a backward-shift deletion, because a probe stops at the first vacant slot.
    fn close_gap(&self, mut gap: u32) {
        let (len, mut slot) = (self.slot_count(), self.next_slot(gap));
        while self.fingerprint_at(slot) != Fingerprint::VACANT {
            let distance_from = |start| (slot + len - start) % len;
            if distance_from(Table::get_home_slot(self.fingerprint_at(slot), len))
                >= distance_from(gap)
            {
                let counter = self.lock_slot(slot).take();
                self.lock_slot(gap).put(counter);
                gap = slot;
            }
            slot = self.next_slot(slot);
        }
    }
}
