//! A Misra-Gries summary, which finds the most frequent keys in bounded memory.

use std::cmp::Reverse;
use std::hash::Hash;

use foldhash::HashMap;

/// Counts are exact up to `MAX_KEYS` distinct keys, and are lower bounds beyond that.
#[derive(Default)]
pub struct HeavyHitters<K, const MAX_KEYS: usize> {
    /// The number of recorded occurrences, which is always exact.
    pub total: u64,
    /// Whether infrequent keys have been evicted.
    pub is_approximate: bool,
    counts: HashMap<K, u64>,
}

impl<K: Hash + Ord, const MAX_KEYS: usize> HeavyHitters<K, MAX_KEYS> {
    pub fn record(&mut self, key: K) {
        self.total += 1;
        if self.counts.len() == MAX_KEYS && !self.counts.contains_key(&key) {
            // Subtracting the median evicts at least half of the keys and retains the frequent ones.
            let mut counts: Vec<u64> = self.counts.values().copied().collect();
            let median = *counts.select_nth_unstable(MAX_KEYS / 2).1;
            self.counts.retain(|_, count| {
                *count = count.saturating_sub(median);
                *count > 0
            });
            self.is_approximate = true;
        }
        *self.counts.entry(key).or_default() += 1;
    }

    /// Returns the number of distinct keys, or a lower bound if the summary is approximate.
    pub fn key_count(&self) -> u64 {
        (if self.is_approximate { MAX_KEYS } else { self.counts.len() }) as u64
    }

    /// Returns the `limit` most frequent keys with their counts, in descending order.
    pub fn find_top(&self, limit: usize) -> impl Iterator<Item = (&K, u64)> {
        let mut entries: Vec<_> = self.counts.iter().map(|(key, &count)| (key, count)).collect();
        entries.sort_unstable_by_key(|&(key, count)| (Reverse(count), key));
        entries.into_iter().take(limit)
    }

    pub fn into_counts(self) -> HashMap<K, u64> {
        self.counts
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn memory_is_bounded_and_a_frequent_key_is_retained() {
        const MAX_KEYS: usize = 100_000;
        let mut summary = HeavyHitters::<_, MAX_KEYS>::default();
        for index in 0..3 * MAX_KEYS {
            summary.record(if index % 100 == 0 { 0 } else { index });
            assert!(summary.counts.len() <= MAX_KEYS);
        }
        assert!(summary.is_approximate);
        assert!(matches!(summary.find_top(1).next(), Some((0, 2_990..=3_000))));
    }
}
