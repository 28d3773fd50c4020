//! An open-addressing hash table of [`Entry`]s, in which finding and charging a key usually touch
//! one cache line.
//!
//! Keys are distributed over shards, which grow independently. Their entries interleave in one
//! array, so that a large table is dense and uses huge pages. A lookup takes no lock, and may miss
//! a key that is being moved. Inserting, moving and removing keys take the [`Shard`]'s lock.
#![allow(unsafe_code)]

use std::cell::UnsafeCell;
use std::sync::PoisonError;

use super::entry::{Entry, Locked};
use super::fingerprint::Fingerprint;
use super::overflow_usage::OverflowUsage;
use super::segments::{Segments, Zeroed};
use super::shard::{Shard, ShardState};
use super::sync::atomic::Ordering::Relaxed;
use super::sync::atomic::{AtomicBool, AtomicU32, AtomicU64};
use super::sync::{Mutex, MutexGuard};
use crate::algorithm::{CounterAccess, ExtendedState, Record, State};

/// With this many shards, growing one takes under 2 ms at ten million keys. All shards grow at
/// about the same time, so longer pauses would add up.
const MAX_SHARDS: usize = if cfg!(tidegate_loom) { 2 } else { 512 };
/// Smaller shards would fill too unevenly to make full use of a small table.
const MIN_KEYS_PER_SHARD: u64 = 4_096;
/// A shard's entries are stored in contiguous chunks of this length, which few probes cross.
pub const CHUNK_LEN: u32 = if cfg!(tidegate_loom) { 4 } else { 64 };

struct Chunk<T>([T; CHUNK_LEN as usize]);

impl<T: Default> Default for Chunk<T> {
    fn default() -> Self {
        Self(std::array::from_fn(|_| T::default()))
    }
}

/// The extended state of the entry at the same position, guarded by that entry's lock.
#[derive(Default)]
struct ExtendedCell(UnsafeCell<Option<Box<ExtendedState>>>);

// SAFETY: the cell is accessed only through `EntryGuard`, which holds the lock of its entry.
unsafe impl Sync for ExtendedCell {}
// SAFETY: `Option<Box<_>>` is guaranteed to be `None` when null.
unsafe impl Zeroed for Chunk<ExtendedCell> {}
// SAFETY: an entry consists of atomic integers.
unsafe impl Zeroed for Chunk<Entry> {}

pub struct Table {
    shard_bits: u32,
    shard_mask: u32,
    /// Each shard's slot count, a multiple of [`CHUNK_LEN`].
    slot_counts: [AtomicU32; MAX_SHARDS],
    entries: Segments<Chunk<Entry>>,
    extended_states: Segments<Chunk<ExtendedCell>>,
    shards: Box<[ShardLock]>,
    pub stats: TableStats,
}

#[repr(align(64))]
struct ShardLock {
    state: Mutex<ShardState>,
    /// See [`SlotRef::arrivals`].
    migration_count: AtomicU64,
    overflow_usage: Mutex<OverflowUsage>,
}

/// The alignment keeps writes to these counters off the cache lines that every check reads.
#[derive(Default)]
#[repr(align(128))]
pub struct TableStats {
    pub max_keys: u64,
    /// The number of keys with a dedicated counter.
    pub keys: AtomicU64,
    /// The number of charges sent to an overflow counter.
    pub overflowed: AtomicU64,
    /// The number of transactions that changed a counter other than by charging it.
    pub edits: AtomicU64,
    pub has_overflow_counters: AtomicBool,
}

/// The position at which a counter was found. It may have moved by the time that it is locked; see
/// [`Table::is_current`].
#[derive(Clone, Copy)]
pub struct SlotRef {
    pub position: u32,
    pub fingerprint: Fingerprint,
    /// For an overflow counter, how many keys had left this shard's overflow counters. If the count
    /// changes, the key may now have its own counter, which would miss a charge made here.
    pub migration_count: u64,
}

/// A copy of everything that the table stores for one counter.
#[derive(Clone, Default)]
pub struct Counter {
    pub fingerprint: Fingerprint,
    pub record: Record,
    pub extended: Option<Box<ExtendedState>>,
}

impl Table {
    pub fn new(max_keys: u64) -> Self {
        let shard_bits = (max_keys / MIN_KEYS_PER_SHARD).clamp(1, MAX_SHARDS as u64).ilog2();
        let create_lock = |_| ShardLock {
            state: Mutex::default(),
            migration_count: AtomicU64::new(0),
            overflow_usage: Mutex::default(),
        };
        Self {
            shard_bits,
            shard_mask: (1 << shard_bits) - 1,
            slot_counts: std::array::from_fn(|_| AtomicU32::new(CHUNK_LEN)),
            entries: Segments::new(),
            extended_states: Segments::new(),
            shards: (0..1 << shard_bits).map(create_lock).collect(),
            stats: TableStats { max_keys, ..TableStats::default() },
        }
    }

    /// Returns the total slot count. It takes no lock, so a metrics scrape never waits for a save.
    pub fn slots(&self) -> u64 {
        (0..=self.shard_mask).map(|shard| u64::from(self.slot_count(shard).load(Relaxed))).sum()
    }

    pub fn shards(&self) -> impl Iterator<Item = Shard<'_>> {
        (0..=self.shard_mask).map(|index| self.lock_shard(index))
    }

    #[inline]
    pub fn get_shard_index(&self, fingerprint: Fingerprint) -> u32 {
        fingerprint.0 as u32 & self.shard_mask
    }

    pub fn lock_shard(&self, shard: u32) -> Shard<'_> {
        let state = self.shards[shard as usize].state.lock();
        Shard::new(self, shard, state.unwrap_or_else(PoisonError::into_inner))
    }

    /// Locks the usage summaries of `shard`. This lock may be taken while holding a shard or an
    /// entry, so no other lock may be taken while holding it.
    pub fn lock_overflow_usage(&self, shard: u32) -> MutexGuard<'_, OverflowUsage> {
        self.shards[shard as usize].overflow_usage.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn migration_count(&self, shard: u32) -> &AtomicU64 {
        &self.shards[shard as usize].migration_count
    }

    #[inline]
    pub fn slot_count(&self, shard: u32) -> &AtomicU32 {
        &self.slot_counts[shard as usize % MAX_SHARDS]
    }

    /// Returns the slot at which probing for `fingerprint` starts, in a shard of `len` slots.
    #[inline]
    pub fn get_home_slot(fingerprint: Fingerprint, len: u32) -> u32 {
        ((u64::from((fingerprint.0 >> 24) as u32) * u64::from(len)) >> 32) as u32
    }

    #[inline]
    fn get_chunk_index(&self, shard: u32, slot: u32) -> u32 {
        (slot / CHUNK_LEN) << self.shard_bits | shard
    }

    /// Returns the index in `entries` of `slot` in `shard`.
    #[inline]
    pub fn position(&self, shard: u32, slot: u32) -> u32 {
        self.get_chunk_index(shard, slot) * CHUNK_LEN + slot % CHUNK_LEN
    }

    #[inline]
    pub fn entry(&self, position: u32) -> &Entry {
        &self.entries.get_or_grow(position / CHUNK_LEN).0[(position % CHUNK_LEN) as usize]
    }

    /// Looks up a key. A result of `None` is certain only while the shard's lock is held.
    #[inline(always)]
    pub fn find(&self, fingerprint: Fingerprint) -> Option<(u32, &Entry)> {
        let shard = self.get_shard_index(fingerprint);
        let len = self.slot_count(shard).load(Relaxed);
        let home = Self::get_home_slot(fingerprint, len);
        let chunk_index = self.get_chunk_index(shard, home);
        let entries = &self.entries.get(chunk_index)?.0;
        for offset in home % CHUNK_LEN..CHUNK_LEN {
            match entries[offset as usize].fingerprint() {
                found if found == fingerprint => {
                    return Some((chunk_index * CHUNK_LEN + offset, &entries[offset as usize]));
                }
                Fingerprint::VACANT => return None,
                _ => {}
            }
        }
        let position = self.find_in_later_chunks(fingerprint, shard, home, len)?;
        Some((position, self.entry(position)))
    }

    #[cold]
    fn find_in_later_chunks(
        &self,
        fingerprint: Fingerprint,
        shard: u32,
        home: u32,
        len: u32,
    ) -> Option<u32> {
        let positions = ((home / CHUNK_LEN + 1) * CHUNK_LEN..len)
            .chain(0..home)
            .map(|slot| self.position(shard, slot));
        let mut probes = positions.map(|position| (position, self.entry(position).fingerprint()));
        let (position, found) =
            probes.find(|&(_, found)| found == fingerprint || found == Fingerprint::VACANT)?;
        (found == fingerprint).then_some(position)
    }

    #[inline]
    pub fn lock_entry(&self, position: u32) -> EntryGuard<'_> {
        EntryGuard {
            locked: self.entry(position).lock(),
            extended_states: &self.extended_states,
            position,
        }
    }

    #[inline]
    pub fn try_lock_entry(&self, position: u32) -> Option<EntryGuard<'_>> {
        Some(EntryGuard {
            locked: self.entry(position).try_lock()?,
            extended_states: &self.extended_states,
            position,
        })
    }

    /// Returns whether `guard` is still the counter that `slot_ref` was created for.
    #[inline]
    pub fn is_current(&self, guard: &EntryGuard<'_>, slot_ref: SlotRef) -> bool {
        let migration_count =
            || self.migration_count(self.get_shard_index(slot_ref.fingerprint)).load(Relaxed);
        guard.fingerprint() == slot_ref.fingerprint
            && (!slot_ref.fingerprint.is_overflow()
                || migration_count() == slot_ref.migration_count)
    }
}

/// Exclusive access to a counter, including its extended state.
pub struct EntryGuard<'a> {
    locked: Locked<'a>,
    extended_states: &'a Segments<Chunk<ExtendedCell>>,
    pub position: u32,
}

impl EntryGuard<'_> {
    #[inline]
    pub fn fingerprint(&self) -> Fingerprint {
        self.locked.snapshot().fingerprint
    }

    #[inline]
    pub fn record(&self) -> Record {
        self.locked.snapshot().record()
    }

    #[inline]
    fn existing_extended(&self) -> Option<&ExtendedState> {
        let extended_cell = &self.extended_states.get(self.position / CHUNK_LEN)?.0
            [(self.position % CHUNK_LEN) as usize];
        // SAFETY: `self` holds the entry's lock, and `&self` excludes the mutable borrow below.
        unsafe { &*extended_cell.0.get() }.as_deref()
    }

    #[inline]
    fn extended_mut(&mut self) -> &mut Option<Box<ExtendedState>> {
        let extended_cell = &self.extended_states.get_or_grow(self.position / CHUNK_LEN).0
            [(self.position % CHUNK_LEN) as usize];
        // SAFETY: `self` holds the entry's lock, and `&mut self` makes this the only borrow.
        unsafe { &mut *extended_cell.0.get() }
    }

    pub fn copy(&self) -> Counter {
        let extended = self.existing_extended().cloned().map(Box::new);
        Counter { fingerprint: self.fingerprint(), record: self.record(), extended }
    }

    /// Removes and returns the counter, leaving the entry vacant.
    #[inline]
    pub fn take(mut self) -> Counter {
        let extended =
            if self.existing_extended().is_some() { self.extended_mut().take() } else { None };
        let counter = Counter { fingerprint: self.fingerprint(), record: self.record(), extended };
        self.locked.assign(Fingerprint::VACANT, Record::default());
        counter
    }

    /// Stores `counter` in this entry, which must be vacant.
    #[inline]
    pub fn put(mut self, counter: Counter) {
        self.locked.assign(counter.fingerprint, counter.record);
        if counter.extended.is_some() {
            *self.extended_mut() = counter.extended;
        }
    }
}

impl CounterAccess for EntryGuard<'_> {
    #[inline]
    fn state(&self) -> State {
        self.locked.snapshot().state()
    }

    #[inline]
    fn extended(&mut self) -> &mut ExtendedState {
        self.extended_mut().get_or_insert_default()
    }

    fn has_extended(&self) -> bool {
        self.existing_extended().is_some()
    }

    #[inline]
    fn write(&mut self, record: Record) {
        self.locked.set(record);
    }

    #[inline]
    fn is_overflow(&self) -> bool {
        self.fingerprint().is_overflow()
    }
}
