//! The peak usage of each key within one period. An inexact peak is an overestimate.

use std::collections::VecDeque;

use foldhash::HashMap;
use tidegate::Millis;

/// Once this many charges (64 MB) are allocated, the charges within one step are merged.
const MAX_CHARGES: usize = 4_000_000;
const STEPS_PER_PERIOD: u64 = 60;
/// Above this many keys, only a sample is measured.
const MAX_KEYS: usize = 50_000;

pub struct Peaks {
    period_ms: u64,
    /// Whether the limit is a sliding-window counter, whose estimate can exceed the actual usage.
    is_estimated: bool,
    may_sample: bool,
    /// Keyed by the hash of the key.
    keys: HashMap<u64, Window>,
    /// The sample consists of the keys whose hash has this many leading zeros. It is independent of
    /// usage, and each sampled key has been measured from the start.
    sample_bits: u32,
    step_ms: u64,
    /// The number of charges that may still be allocated while `step_ms` is 1.
    charge_budget: usize,
}

#[derive(Default)]
struct Window {
    /// The latest time in each step that had traffic, and the step's cost.
    charges: VecDeque<(u64, u64)>,
    used: u64,
    /// The index of the latest fixed window, and the costs of the previous and the current window.
    fixed: (u64, [u64; 2]),
    peak: u64,
}

impl Peaks {
    pub fn new(period_ms: u64, is_estimated: bool, may_sample: bool) -> Self {
        Self {
            period_ms,
            is_estimated,
            may_sample,
            keys: HashMap::default(),
            sample_bits: 0,
            step_ms: 1,
            charge_budget: MAX_CHARGES,
        }
    }

    /// Records a charge. `now` must not decrease. A refunded request still needs capacity while it
    /// runs.
    pub fn add(&mut self, key: u64, Millis(now): Millis, cost: u64, is_refunded: bool) {
        if key.leading_zeros() < self.sample_bits || is_refunded && !self.keys.contains_key(&key) {
            return;
        }
        let window = self.keys.entry(key).or_default();
        let estimate = window.estimate(now, self.period_ms);
        let used =
            window.used(now, self.period_ms).max(if self.is_estimated { estimate } else { 0 });
        window.peak = window.peak.max(used.saturating_add(cost));
        if is_refunded {
            return;
        }
        let old_capacity = window.charges.capacity();
        window.charge(now, cost, self.step_ms);
        self.charge_budget =
            self.charge_budget.saturating_sub(window.charges.capacity() - old_capacity);
        if self.charge_budget == 0 {
            self.step_ms = self.period_ms.div_ceil(STEPS_PER_PERIOD);
            self.charge_budget = usize::MAX;
            self.keys.values_mut().for_each(|window| window.coarsen(self.step_ms));
        }
        if self.may_sample && self.keys.len() > MAX_KEYS {
            self.sample_bits += 1;
            self.keys.retain(|key, _| key.leading_zeros() >= self.sample_bits);
        }
    }

    pub fn is_sampled(&self) -> bool {
        self.sample_bits > 0
    }

    pub fn sorted(&self) -> Vec<u64> {
        let mut peaks: Vec<_> = self.keys.values().map(|window| window.peak).collect();
        peaks.sort_unstable();
        peaks
    }
}

impl Window {
    fn used(&mut self, now: u64, period_ms: u64) -> u64 {
        while let Some((_, expired)) =
            self.charges.pop_front_if(|charge| charge.0 + period_ms <= now)
        {
            self.used -= expired;
        }
        self.used
    }

    /// Returns a sliding-window counter's usage estimate, rounded up.
    fn estimate(&mut self, now: u64, period_ms: u64) -> u64 {
        let index = now / period_ms;
        let (last, costs) = self.fixed;
        let [previous, current] = match index - last {
            0 => costs,
            1 => [costs[1], 0],
            _ => [0, 0],
        };
        self.fixed = (index, [previous, current]);
        let weighted = u128::from(previous) * u128::from(period_ms - now % period_ms);
        current.saturating_add(weighted.div_ceil(period_ms.into()) as u64)
    }

    fn charge(&mut self, now: u64, cost: u64, step_ms: u64) {
        let cost = cost.min(u64::MAX - self.used);
        self.used += cost;
        self.fixed.1[1] = self.fixed.1[1].saturating_add(cost);
        self.push(now, cost, step_ms);
    }

    /// A step expires with its last charge, so that no charge expires early.
    fn push(&mut self, time: u64, cost: u64, step_ms: u64) {
        match self.charges.back_mut() {
            Some(last) if last.0 / step_ms == time / step_ms => *last = (time, last.1 + cost),
            _ => self.charges.push_back((time, cost)),
        }
    }

    fn coarsen(&mut self, step_ms: u64) {
        for (time, cost) in std::mem::take(&mut self.charges) {
            self.push(time, cost, step_ms);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn many_keys_are_sampled_without_bias() {
        let mut peaks = Peaks::new(60_000, false, true);
        // The first tenth of the keys occur three more times.
        for key in (0..300_000).chain((0..3).flat_map(|_| 0..30_000u64)) {
            peaks.add(key.wrapping_mul(0x9e37_79b9_7f4a_7c15), Millis(0), 1, false);
            assert!(peaks.keys.len() <= MAX_KEYS);
        }
        let sorted = peaks.sorted();
        let at = |thousandths| sorted[sorted.len() * thousandths / 1_000];
        assert_eq!((peaks.is_sampled(), at(895), at(905), at(999)), (true, 1, 4, 4));
    }

    #[test]
    fn peak_is_exact_within_the_budget_and_otherwise_overestimates_by_at_most_one_step() {
        for seed in 1..50u64 {
            let time =
                |index: u64| (index * index * seed).wrapping_mul(0x9e37_79b9_7f4a_7c15) % 30_000;
            let mut times = Vec::from_iter((0..300).map(time));
            times.sort_unstable();
            let exact_peak = |period: u64| {
                let from = |at: u64| {
                    times.iter().filter(|&&time| at <= time && time < at + period).count()
                };
                times.iter().copied().map(from).max().unwrap() as u64
            };
            let measured = |charge_budget| {
                let mut peaks = Peaks { charge_budget, ..Peaks::new(6_000, false, true) };
                times.iter().for_each(|&time| peaks.add(0, Millis(time), 1, false));
                (peaks.sorted()[0], peaks.step_ms)
            };
            assert_eq!(measured(MAX_CHARGES), (exact_peak(6_000), 1));
            let (peak, step_ms) = measured(20);
            assert!(step_ms == 100 && (exact_peak(6_000)..=exact_peak(6_100)).contains(&peak));
        }
    }
}
