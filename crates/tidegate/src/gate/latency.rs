//! Chooses which decisions are timed, as reading the clock twice costs as much as a decision.

use std::cell::Cell;
use std::time::Instant;

use crate::clock::coarse_now;

/// In each second a thread times this many decisions, and after that one in this many. It is prime, so
/// that the sample does not synchronize with a batch or a cycle of clients.
const SAMPLING_INTERVAL: u32 = 61;

#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Timing {
    #[default]
    Off,
    Sampled,
    Always,
}

/// A decision that is being timed.
#[derive(Clone, Copy)]
pub struct LatencySample {
    pub started_at: Instant,
    /// How many decisions it represents.
    pub weight: u32,
}

impl Timing {
    #[inline(always)]
    pub(super) fn start_sample(self) -> Option<LatencySample> {
        let weight = match self {
            Self::Off => return None,
            Self::Sampled => get_sample_weight(count_decision())?,
            Self::Always => 1,
        };
        Some(LatencySample { started_at: Instant::now(), weight })
    }
}

/// Returns how many decisions this thread has started in the current second, including this one.
#[inline(always)]
fn count_decision() -> u32 {
    thread_local!(static COUNT: Cell<(u64, u32)> = const { Cell::new((0, 0)) });
    let (counted_second, count) = COUNT.get();
    let second = coarse_now().0 / 1_000;
    let count = if second == counted_second { count + 1 } else { 1 };
    COUNT.set((second, count));
    count
}

#[inline(always)]
fn get_sample_weight(ordinal: u32) -> Option<u32> {
    if ordinal <= SAMPLING_INTERVAL {
        return Some(1);
    }
    ordinal.is_multiple_of(SAMPLING_INTERVAL).then_some(SAMPLING_INTERVAL)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sample_is_small_and_its_weights_sum_to_the_decision_count() {
        for decision_count in [1, 61, 62, 122, 100_000] {
            let weights = (1..=decision_count).filter_map(get_sample_weight);
            assert!(decision_count - weights.clone().sum::<u32>() < SAMPLING_INTERVAL);
            assert!(
                weights.count() as u32 <= SAMPLING_INTERVAL + decision_count / SAMPLING_INTERVAL
            );
        }
    }
}
