//! One counter in 32 bytes: its fingerprint, state, expiry and lock.
//!
//! The lock is a sequence lock. A read writes nothing, so refusals of one key do not contend, and a
//! charge takes one atomic read-modify-write.

use super::fingerprint::Fingerprint;
use super::sync::Backoff;
use super::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use super::sync::atomic::{AtomicU64, fence};
use crate::algorithm::{CounterAccess, ExtendedState, Record, State};
use crate::base::clock::Millis;

const LOCKED: u64 = 1;
/// The header is the state's time, followed by a sequence number and the lock bit. The time extends
/// the sequence number.
const TIME_SHIFT: u32 = 20;
const SEQUENCE_MASK: u64 = (1 << TIME_SHIFT) - 1;
/// Each of the state's two numbers leaves this many bits for half of the encoded lifetime.
const SPARE_BITS: u32 = 10;
const SPARE_MASK: u64 = (1 << SPARE_BITS) - 1;
/// A lifetime is encoded as a shift and this many leading bits, which rounds it up by at most
/// 0.013%.
const LIFETIME_BITS: u32 = 14;

#[derive(Default)]
#[repr(C, align(32))]
pub struct Entry {
    header: AtomicU64,
    fingerprint: AtomicU64,
    numbers: [AtomicU64; 2],
}

/// A consistent copy of an entry's words.
#[derive(Clone, Copy)]
pub struct Snapshot {
    header: u64,
    pub fingerprint: Fingerprint,
    numbers: [u64; 2],
}

impl Snapshot {
    #[inline(always)]
    pub fn state(&self) -> State {
        let [used, extra] = self.numbers.map(|word| word >> SPARE_BITS);
        State { at: Millis(self.header >> TIME_SHIFT), used, extra }
    }

    #[inline(always)]
    pub fn record(&self) -> Record {
        let [high, low] = self.numbers.map(|word| word & SPARE_MASK);
        let packed = high << SPARE_BITS | low;
        let (shift, leading) = (packed >> LIFETIME_BITS, packed & ((1 << LIFETIME_BITS) - 1));
        let state = self.state();
        Record { state, expires: state.at + (((leading + 1) << shift) - 1) }
    }

    #[inline(always)]
    fn set(&mut self, Record { state, expires }: Record) {
        let lifetime = expires.0 - state.at.0;
        let shift = (lifetime | ((1 << LIFETIME_BITS) - 1)).ilog2() + 1 - LIFETIME_BITS;
        let packed = u64::from(shift) << LIFETIME_BITS | lifetime >> shift;
        self.header = state.at.0 << TIME_SHIFT | (self.header + 2) & SEQUENCE_MASK;
        self.numbers = [
            state.used << SPARE_BITS | packed >> SPARE_BITS,
            state.extra << SPARE_BITS | packed & SPARE_MASK,
        ];
    }
}

impl Entry {
    /// Returns the fingerprint, which may be stale. Use a [`Snapshot`] to read it with the state.
    #[inline(always)]
    pub fn fingerprint(&self) -> Fingerprint {
        Fingerprint(self.fingerprint.load(Relaxed))
    }

    #[inline(always)]
    fn load_words(&self, header: u64) -> Snapshot {
        let numbers = [self.numbers[0].load(Relaxed), self.numbers[1].load(Relaxed)];
        Snapshot { header, fingerprint: self.fingerprint(), numbers }
    }

    /// Returns `None` if the entry is locked, or was written during the read.
    #[inline(always)]
    pub fn try_read(&self) -> Option<Snapshot> {
        let snapshot = self.load_words(self.header.load(Acquire));
        fence(Acquire);
        let is_consistent =
            snapshot.header & LOCKED == 0 && self.header.load(Relaxed) == snapshot.header;
        is_consistent.then_some(snapshot)
    }

    #[inline(always)]
    fn lock_from(&self, header: u64) -> Option<Locked<'_>> {
        self.header.compare_exchange(header, header | LOCKED, Acquire, Relaxed).ok()?;
        // A reader that sees any write made under the lock must then see the lock.
        fence(Release);
        Some(Locked { entry: self, snapshot: self.load_words(header) })
    }

    #[inline(always)]
    pub fn try_lock(&self) -> Option<Locked<'_>> {
        // The load may be stale. If it decided, two transactions could keep backing off from locks
        // that the other has already released.
        self.lock_from(self.header.load(Relaxed) & !LOCKED)
    }

    #[inline(always)]
    pub fn lock(&self) -> Locked<'_> {
        let mut backoff = Backoff::default();
        loop {
            let header = self.header.load(Relaxed);
            if header & LOCKED == 0
                && let Some(locked) = self.lock_from(header)
            {
                return locked;
            }
            backoff.wait();
        }
    }
}

/// An entry that was read optimistically, and is locked only for a write.
pub struct Unlocked<'a> {
    entry: &'a Entry,
    snapshot: Snapshot,
    locked: Option<Locked<'a>>,
}

impl<'a> Unlocked<'a> {
    /// Returns `None` if the read raced with a write, or `entry` now belongs to another key.
    #[inline(always)]
    pub fn read(entry: &'a Entry, fingerprint: Fingerprint) -> Option<Self> {
        let snapshot = entry.try_read().filter(|snapshot| snapshot.fingerprint == fingerprint)?;
        Some(Self { entry, snapshot, locked: None })
    }
}

impl CounterAccess for Unlocked<'_> {
    #[inline(always)]
    fn state(&self) -> State {
        self.snapshot.state()
    }

    fn extended(&mut self) -> &mut ExtendedState {
        unreachable!("the extended state requires the entry's lock")
    }

    fn has_extended(&self) -> bool {
        false
    }

    #[inline(always)]
    fn prepare_write(&mut self) -> bool {
        self.locked = self.entry.lock_from(self.snapshot.header);
        // The sequence number can wrap while a thread is descheduled, so the words are compared
        // too.
        self.locked.as_ref().is_some_and(|Locked { snapshot: current, .. }| {
            let ([used, extra], snapshot) = (current.numbers, self.snapshot);
            used == snapshot.numbers[0]
                && extra == snapshot.numbers[1]
                && current.fingerprint == snapshot.fingerprint
        })
    }

    #[inline(always)]
    fn write(&mut self, record: Record) {
        self.locked.take().expect("`prepare_write` has locked the entry").set(record);
    }
}

/// Exclusive access to an entry. Dropping it releases the lock.
pub struct Locked<'a> {
    entry: &'a Entry,
    snapshot: Snapshot,
}

impl Locked<'_> {
    #[inline(always)]
    pub fn snapshot(&self) -> &Snapshot {
        &self.snapshot
    }

    #[inline(always)]
    pub fn set(&mut self, record: Record) {
        self.snapshot.set(record);
        self.entry.numbers[0].store(self.snapshot.numbers[0], Relaxed);
        self.entry.numbers[1].store(self.snapshot.numbers[1], Relaxed);
    }

    /// Assigns the entry to the key with `fingerprint`.
    #[inline(always)]
    pub fn assign(&mut self, fingerprint: Fingerprint, record: Record) {
        self.snapshot.fingerprint = fingerprint;
        self.entry.fingerprint.store(fingerprint.0, Relaxed);
        self.set(record);
    }
}

/// A locked entry whose write takes effect only on [`commit`](Self::commit).
pub struct Staged<'a> {
    locked: Locked<'a>,
    record: Option<Record>,
}

impl<'a> Staged<'a> {
    /// Returns `None` if `entry` is locked, or now belongs to another key than `fingerprint`.
    #[inline(always)]
    pub fn try_lock(entry: &'a Entry, fingerprint: Fingerprint) -> Option<Self> {
        let locked =
            entry.try_lock().filter(|locked| locked.snapshot.fingerprint == fingerprint)?;
        Some(Self { locked, record: None })
    }

    #[inline(always)]
    pub fn commit(mut self) {
        if let Some(record) = self.record {
            self.locked.set(record);
        }
    }
}

impl CounterAccess for Staged<'_> {
    #[inline(always)]
    fn state(&self) -> State {
        self.locked.snapshot.state()
    }

    fn extended(&mut self) -> &mut ExtendedState {
        unreachable!("the extended state requires an `EntryGuard`")
    }

    fn has_extended(&self) -> bool {
        false
    }

    #[inline(always)]
    fn write(&mut self, record: Record) {
        self.record = Some(record);
    }
}

impl Drop for Locked<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        self.entry.header.store(self.snapshot.header, Release);
    }
}

#[cfg(all(test, not(tidegate_loom)))]
mod tests {
    use super::*;
    use tidegate_limit::MAX_EXACT;

    #[test]
    fn the_largest_state_round_trips_and_never_expires_early() {
        let state = State { at: Millis::LATEST, used: MAX_EXACT, extra: MAX_EXACT - 1 };
        for lifetime in (0..=54).flat_map(|bit| [(1 << bit) - 1, 1 << bit, (1 << bit) + 1]) {
            let entry = Entry::default();
            entry.lock().set(Record { state, expires: state.at + lifetime });
            let record = entry.try_read().unwrap().record();
            assert_eq!(record.state, state);
            let stored = record.expires.since(state.at);
            assert!(
                (lifetime..=lifetime + lifetime / 8_192).contains(&stored),
                "{lifetime}: {stored}"
            );
        }
    }
}
