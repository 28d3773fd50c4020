//! The sliding window log: each charge counts for exactly one period.

use std::collections::VecDeque;

use super::{Refund, Reservations, State, Usage};
use crate::base::clock::Millis;
use tidegate_limit::Quota;

/// A key's charges, oldest first. Charges in the same millisecond are merged.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Log {
    hits: VecDeque<Hit>,
    total: u64,
    /// Copies of both ends, which serve most checks without a cache miss in `hits`.
    oldest: Hit,
    newest: Millis,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
struct Hit {
    at: Millis,
    /// The log's running total before this hit, so that summing a range takes one subtraction.
    before: u64,
}

impl Log {
    /// Appends a charge. `at` must not precede the newest charge.
    #[inline]
    pub fn push(&mut self, at: Millis, cost: u64) {
        let hit = Hit { at, before: self.total };
        if self.hits.is_empty() {
            self.oldest = hit;
        }
        if self.hits.is_empty() || self.newest < at {
            self.hits.push_back(hit);
            self.newest = at;
        }
        self.total += cost;
    }

    /// Returns each charge's time and cost, oldest first.
    pub fn charges(&self) -> impl ExactSizeIterator<Item = (Millis, u64)> {
        (0..self.hits.len()).map(|index| (self.hits[index].at, self.get_cost(index)))
    }

    /// Moves every charge back by `step_ms`.
    pub(super) fn shift_back(&mut self, step_ms: u64) {
        let mut shifted = Self::default();
        for (at, cost) in self.charges() {
            shifted.push(Millis(at.0.saturating_sub(step_ms)), cost);
        }
        *self = shifted;
    }

    #[inline]
    fn get_hit(&self, index: usize) -> Hit {
        if index == 0 { self.oldest } else { self.hits[index] }
    }

    #[inline]
    fn get_total_before(&self, index: usize) -> u64 {
        if index < self.hits.len() { self.get_hit(index).before } else { self.total }
    }

    fn get_cost(&self, index: usize) -> u64 {
        self.get_total_before(index + 1) - self.get_total_before(index)
    }
}

pub(super) struct SlidingLog<'a> {
    quota: &'a Quota,
    now: Millis,
    log: &'a mut Log,
    /// The number of expired hits. The next charge removes them, because a refusal writes nothing.
    expired_count: usize,
    used: u64,
}

impl<'a> SlidingLog<'a> {
    #[inline(always)]
    pub fn new(quota: &'a Quota, log: &'a mut Log, now: Millis) -> Self {
        let is_expired = |hit: &Hit| hit.at + quota.period_ms() <= now;
        // On a busy key at most one hit usually expires between checks, and a binary search would
        // touch more cache lines.
        let first_live = (0..log.hits.len().min(3)).find(|&index| !is_expired(&log.get_hit(index)));
        let expired_count = first_live.unwrap_or_else(|| log.hits.partition_point(is_expired));
        let used = log.total - log.get_total_before(expired_count);
        Self { quota, now, log, expired_count, used }
    }

    #[inline]
    fn get_time_to_live(&self, index: usize) -> u64 {
        (self.log.get_hit(index).at + self.quota.period_ms()).since(self.now)
    }

    /// Refunds up to `amount` from the hit at `index`, and returns the refunded cost.
    fn refund_hit(&mut self, index: usize, amount: u64) -> u64 {
        let refunded = amount.min(self.log.get_cost(index));
        let hits = &mut self.log.hits;
        // Only differences of totals matter, so either side of the hit can absorb the refund.
        if index < hits.len() / 2 {
            hits.range_mut(..=index).for_each(|earlier| earlier.before += refunded);
            self.log.oldest = hits[0];
        } else {
            hits.range_mut(index + 1..).for_each(|later| later.before -= refunded);
            self.log.total -= refunded;
        }
        self.used -= refunded;
        if self.log.get_cost(index) == 0 {
            self.log.hits.remove(index);
            self.log.oldest = self.log.hits.front().copied().unwrap_or_default();
            self.log.newest = self.log.hits.back().map_or(self.now, |newest| newest.at);
        }
        refunded
    }
}

impl Usage for SlidingLog<'_> {
    #[inline]
    fn fits(&self, cost: u64) -> bool {
        self.used + cost <= self.quota.capacity()
    }

    #[inline]
    fn remaining(&self) -> u64 {
        self.quota.capacity().saturating_sub(self.used)
    }

    #[inline]
    fn get_wait_ms(&self, cost: u64) -> u64 {
        let target_total = self.log.total + cost - self.quota.capacity();
        if self.log.get_total_before(self.expired_count + 1) >= target_total {
            return self.get_time_to_live(self.expired_count);
        }
        self.get_time_to_live(self.log.hits.partition_point(|hit| hit.before < target_total) - 1)
    }

    #[inline]
    fn reset_after(&self) -> u64 {
        if self.used == 0 { 0 } else { (self.log.newest + self.quota.period_ms()).since(self.now) }
    }

    #[inline(always)]
    fn charge(&mut self, cost: u64) {
        if self.expired_count > 0 {
            self.log.hits.drain(..std::mem::take(&mut self.expired_count));
            self.log.oldest = self.log.hits.front().copied().unwrap_or_default();
        }
        self.log.push(self.now, cost);
        self.used += cost;
    }

    fn get_max_debt(&self, max_usage: u64) -> u64 {
        u64::from(u32::MAX).min(max_usage).saturating_sub(self.used)
    }

    fn refund(&mut self, Refund { mut amount, charged_at, .. }: Refund, _: &mut Reservations) {
        if charged_at > self.now {
            while amount > 0 && self.used > 0 {
                amount -= self.refund_hit(self.log.hits.len() - 1, amount);
            }
        } else if let Ok(index) = self.log.hits.binary_search_by_key(&charged_at, |hit| hit.at)
            && index >= self.expired_count
        {
            self.refund_hit(index, amount);
        }
    }

    #[inline]
    fn state(&self) -> State {
        State { at: self.now, used: 0, extra: 0 }
    }
}
