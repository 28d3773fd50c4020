//! One limit for every key, in this process.

#[cfg(feature = "tokio")]
mod wait;

use std::sync::Arc;

use jiff::tz::TimeZone;
use smallvec::SmallVec;
use tidegate_limit::Limit;

use crate::clock::Clock;
use crate::decision::Decision;
use crate::error::Invalid;
use crate::key::Key;
use crate::runtime::WaitQueues;
use crate::store::{Action, ClockMode, MemoryStore, Meter, Operation};

/// Applies one [`Limit`] to every key, in memory. It needs no runtime, and a check cannot fail. Clones
/// share their counters.
///
/// | To | Call |
/// |---|---|
/// | charge one unit | [`check`](Self::check) |
/// | charge several | [`check_n`](Self::check_n) |
/// | read without charging | [`peek`](Self::peek) |
/// | wait for capacity | `wait`, with the `tokio` feature |
/// | clear a key's usage | [`reset`](Self::reset) |
///
/// Calendar quotas are in UTC. A `concurrent` limit needs a [`Gate`](crate::Gate), as a limiter has no
/// way to release a slot.
///
/// On Linux, a limit with a capacity of 10 or more that takes 100 or more kernel ticks to drain reads
/// time to the tick, typically 4 ms. A caller who waits the advertised time is still admitted.
#[derive(Clone, Debug)]
pub struct Limiter {
    meters: Box<[Meter]>,
    has_calendar: bool,
    store: MemoryStore,
    wait_queues: Arc<WaitQueues>,
}

impl Limiter {
    /// Creates a limiter on a new [`MemoryStore`].
    ///
    /// # Panics
    ///
    /// Panics if `limit` has a `concurrent` limit. [`try_new`](Self::try_new) returns an error instead.
    pub fn new(limit: Limit) -> Self {
        Self::with_store(limit, MemoryStore::new())
    }

    /// Creates a limiter on a new [`MemoryStore`].
    ///
    /// # Errors
    ///
    /// Fails if `limit` has a `concurrent` limit.
    pub fn try_new(limit: Limit) -> Result<Self, Invalid> {
        Self::try_with_store(limit, MemoryStore::new())
    }

    /// Creates a limiter that reads time from `clock`.
    ///
    /// # Panics
    ///
    /// Panics if `limit` has a `concurrent` limit.
    pub fn with_clock(limit: Limit, clock: impl Clock) -> Self {
        Self::with_store(limit, MemoryStore::new().with_clock(clock))
    }

    /// Creates a limiter on `store`, for example to cap or save its keys. Limiters on one store share
    /// their usage if their algorithm and period are the same.
    ///
    /// # Panics
    ///
    /// Panics if `limit` has a `concurrent` limit.
    pub fn with_store(limit: Limit, store: MemoryStore) -> Self {
        Self::try_with_store(limit, store).unwrap_or_else(|error| panic!("{error}"))
    }

    fn try_with_store(limit: Limit, store: MemoryStore) -> Result<Self, Invalid> {
        let meters: Box<[_]> = limit.quotas().iter().map(|&quota| Meter::new("", quota)).collect();
        if !meters.iter().all(Meter::is_rate) {
            return Err(Invalid::new(format!(
                "a Limiter cannot release slots; apply `{limit}` with Gate::hold"
            )));
        }
        let has_calendar = meters.iter().any(|meter| meter.quota.calendar().is_some());
        Ok(Self { meters, has_calendar, store, wait_queues: Arc::default() })
    }

    /// Charges one unit to `key`, if it has one remaining.
    #[inline]
    pub fn check(&self, key: impl Key) -> Decision {
        self.check_n(key, 1)
    }

    /// Charges `cost` units to `key`, or none.
    #[inline]
    pub fn check_n(&self, key: impl Key, cost: u64) -> Decision {
        self.charge(key.key_bytes().as_ref(), cost)
    }

    /// Returns whether [`check`](Self::check) would allow `key`, and what remains now. It charges nothing.
    pub fn peek(&self, key: impl Key) -> Decision {
        self.apply_action(key.key_bytes().as_ref(), Action::Look(1), ClockMode::Precise)
    }

    /// Clears the usage of `key`.
    pub fn reset(&self, key: impl Key) {
        let _ = self.apply_action(key.key_bytes().as_ref(), Action::Reset, ClockMode::Precise);
    }

    #[inline]
    fn charge(&self, key: &[u8], cost: u64) -> Decision {
        match &*self.meters {
            [meter] if !self.has_calendar => self.store.charge(
                meter,
                key,
                cost,
                ClockMode::Coarse,
                #[inline(always)]
                |verdict| Decision::from_verdict(None, &meter.quota, &verdict),
            ),
            _ => self.apply_action(key, Action::Charge(cost), ClockMode::Coarse),
        }
    }

    #[inline(never)]
    fn apply_action(&self, key: &[u8], action: Action, mut clock: ClockMode) -> Decision {
        let mut calendar_meters = SmallVec::<_, 4>::new();
        let mut meters = &*self.meters;
        if self.has_calendar {
            let now = self.store.read_precise_time(clock);
            calendar_meters.extend(
                meters.iter().map(|meter| meter.with_calendar_period(&TimeZone::UTC, None, now)),
            );
            (meters, clock) = (&calendar_meters, ClockMode::At(now));
        }
        let mut items = SmallVec::<_, 4>::new();
        for meter in meters {
            items.push((Operation { meter, key, action }, None));
        }
        self.store.transact(&mut items, clock);
        Decision::from_verdicts(items.iter().filter_map(|(operation, verdict)| {
            Some((None, operation.meter.quota(), verdict.as_ref()?))
        }))
    }
}
