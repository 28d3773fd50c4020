//! A histogram of decision latency.

use std::time::Duration;

const BOUNDS_NS: [u64; 20] = {
    let mut bounds = [0; 20];
    let mut index = 0;
    while index < bounds.len() {
        bounds[index] = [1_000, 2_500, 5_000][index % 3] * 10_u64.pow(index as u32 / 3);
        index += 1;
    }
    bounds
};

/// A histogram of decision latency, from 1 µs to 2.5 s, estimated from a sample.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Latency {
    /// One count for each bound, and one for slower decisions.
    counts: [u64; BOUNDS_NS.len() + 1],
    total: Duration,
}

impl Latency {
    pub(super) fn bounds() -> impl Iterator<Item = f64> {
        BOUNDS_NS.into_iter().map(|ns| ns as f64 / 1e9)
    }

    pub(super) fn record(&mut self, latency: Duration, weight: u32) {
        let bucket = BOUNDS_NS.partition_point(|&bound| u128::from(bound) < latency.as_nanos());
        self.counts[bucket] += u64::from(weight);
        self.total += latency * weight;
    }

    /// Adds the decisions of `other`.
    pub fn add(&mut self, other: &Self) {
        self.counts
            .iter_mut()
            .zip(other.counts)
            .for_each(|(count, other_count)| *count += other_count);
        self.total += other.total;
    }

    /// Returns each bucket's upper bound in seconds, and its non-cumulative count. The last bound
    /// is infinite.
    pub fn buckets(&self) -> impl Iterator<Item = (f64, u64)> {
        Self::bounds().chain([f64::INFINITY]).zip(self.counts)
    }

    /// Returns the number of decisions.
    pub fn count(&self) -> u64 {
        self.counts.iter().sum()
    }

    /// Returns the sum of their latencies.
    pub fn total(&self) -> Duration {
        self.total
    }

    /// Returns the decisions that were added since the `earlier` copy.
    pub fn since(&self, earlier: &Self) -> Self {
        let counts =
            std::array::from_fn(|index| self.counts[index].saturating_sub(earlier.counts[index]));
        Self { counts, total: self.total.saturating_sub(earlier.total) }
    }

    /// Returns the latency at the quantile `share`, from 0 to 1. As in Prometheus, it is
    /// interpolated within its bucket, and is at most the last finite bound.
    pub fn quantile(&self, share: f64) -> Option<Duration> {
        let mut rank = self.count() as f64 * share.clamp(0.0, 1.0);
        let mut lower = 0.0;
        for (upper, count) in self.buckets() {
            if count > 0 && rank <= count as f64 {
                let width = if upper.is_finite() { upper - lower } else { 0.0 };
                return Some(Duration::from_secs_f64(lower + width * rank / count as f64));
            }
            (rank, lower) = (rank - count as f64, upper);
        }
        None
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn quantiles_are_weighted() {
        let mut latency = Latency::default();
        let micros = Duration::from_micros;
        assert_eq!(latency.quantile(0.5), None);
        latency.record(micros(10), 90);
        let earlier = latency.clone();
        latency.record(micros(600), 10);
        assert_eq!(latency.quantile(0.45), Some(Duration::from_nanos(7_500)));
        assert_eq!(latency.quantile(0.95), Some(micros(750)));
        assert_eq!(latency.total(), micros(6_900));
        assert_eq!(latency.since(&earlier).quantile(0.0), Some(micros(500)));
        latency.record(Duration::from_secs(60), 1);
        assert_eq!(latency.quantile(1.0), Some(Duration::from_millis(2_500)));
    }
}
