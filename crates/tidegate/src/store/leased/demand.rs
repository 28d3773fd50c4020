//! Measures this node's recent demand for one key.

use crate::clock::Millis;

/// A lease is sized for this long, so that it is renewed well before its second is over.
pub const SLICE_MS: u64 = 250;
/// With fewer calls a slice, a lease would save little and strand much.
const MIN_CALLS_PER_SLICE: u64 = 4;

#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Slice {
    pub calls: u64,
    pub units: u64,
}

#[derive(Default)]
pub struct Demand {
    slice_end: Millis,
    current: Slice,
    previous: Slice,
}

impl Demand {
    #[inline]
    pub fn record_call(&mut self, cost: u64, now: Millis) {
        if now >= self.slice_end {
            self.previous = if self.has_expired(now) { Slice::default() } else { self.current };
            (self.slice_end, self.current) = (now + SLICE_MS, Slice::default());
        }
        self.current.calls += 1;
        self.current.units = self.current.units.saturating_add(cost);
    }

    /// Returns the expected demand in the next slice, if it is high enough for a lease.
    pub fn forecast(&self, now: Millis) -> Option<Slice> {
        let busier = self.current.max(self.previous);
        (busier.calls >= MIN_CALLS_PER_SLICE && !self.has_expired(now)).then_some(busier)
    }

    pub fn has_expired(&self, now: Millis) -> bool {
        now >= self.slice_end + SLICE_MS
    }
}
