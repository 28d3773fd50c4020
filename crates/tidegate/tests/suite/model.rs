//! Compares random timelines with a reference model, which stores every charge and recomputes the
//! usage.

use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};
use tidegate::{Algorithm, Limit, Limiter, ManualClock, Millis, Quota};

use crate::fixture::{EPOCH, retry_ms};
use crate::timelines::ALGORITHMS;

pub struct Model {
    pub quota: Quota,
    /// The time and cost of each charge.
    pub charges: Vec<(u64, u64)>,
}

impl Model {
    fn period(&self) -> u64 {
        self.quota.period().as_millis() as u64
    }

    pub fn sum_where(&self, predicate: impl Fn(u64) -> bool) -> u64 {
        self.charges.iter().filter(|(time, _)| predicate(*time)).map(|(_, cost)| cost).sum()
    }

    /// Returns the usage at `now`, multiplied by the period.
    pub fn usage(&self, now: u64) -> u64 {
        let (period, count) = (self.period(), self.quota.count());
        let in_window = |window| self.sum_where(|time| time / period == window);
        match self.quota.algorithm() {
            Algorithm::FixedWindow => in_window(now / period) * period,
            Algorithm::SlidingWindowLog => self.sum_where(|time| now < time + period) * period,
            Algorithm::SlidingWindowCounter => {
                in_window(now / period - 1) * (period - now % period)
                    + in_window(now / period) * period
            }
            Algorithm::IntervalBucket => {
                let (mut used, mut next_refill) = (0u64, 0);
                for &(time, cost) in self.charges.iter().chain(&[(now, 0)]) {
                    while used > 0 && next_refill <= time {
                        (used, next_refill) = (used.saturating_sub(count), next_refill + period);
                    }
                    if used == 0 {
                        next_refill = time + period;
                    }
                    used += cost;
                }
                used * period
            }
            // A bucket's level is the maximum, over all start times, of the charges since then
            // minus the drain.
            _ => (self.charges.iter())
                .map(|&(start, _)| {
                    (self.sum_where(|time| time >= start) * period)
                        .saturating_sub((now - start) * count)
                })
                .max()
                .unwrap_or(0),
        }
    }

    fn fits(&self, now: u64, cost: u64) -> bool {
        self.usage(now) + cost * self.period() <= self.quota.capacity() * self.period()
    }

    fn remaining(&self, now: u64) -> u64 {
        self.quota.capacity() - self.usage(now).div_ceil(self.period())
    }
}

/// Generates a stack of one or two limits of any algorithms.
pub fn generate_limits() -> impl Strategy<Value = Limit> {
    let quota = |periods: std::ops::Range<u64>| {
        let algorithm = prop::sample::select(&ALGORITHMS[..]);
        (algorithm, 1..12u64, periods, prop::option::of(1..12u64)).prop_filter_map(
            "not a valid limit",
            |(algorithm, count, period, burst)| {
                let burst = burst.map_or(String::new(), |burst| format!("burst {burst}"));
                let limit = |burst| Limit::new(&format!("{count}/{period}ms {burst}"), algorithm);
                limit(&*burst)
                    .or(limit(""))
                    .ok()
                    .filter(|parsed| parsed.quotas()[0].capacity() < 500)
            },
        )
    };
    (quota(1..100), prop::option::of(quota(100..3_000)))
        .prop_map(|(short, long)| short.and(long.unwrap_or(Limit::UNLIMITED)).unwrap())
}

/// Generates pairs of a pause and a cost.
pub fn generate_steps() -> impl Strategy<Value = Vec<(u64, u64)>> {
    let pause = prop_oneof![4 => Just(0), 4 => 0..30u64, 1 => 0..4_000u64];
    prop::collection::vec((pause, prop_oneof![5 => Just(1), 3 => 0..14u64]), 1..60)
}

pub fn create_seeded_config(cases: u32) -> Config {
    Config { cases, rng_seed: RngSeed::Fixed(2027), failure_persistence: None, ..Config::default() }
}

proptest! {
    #![proptest_config(create_seeded_config(1_500))]

    /// The model records only allowed requests, so this also shows that a refusal changes nothing.
    #[test]
    fn every_decision_matches_the_model(limit in generate_limits(), steps in generate_steps()) {
        let (clock, mut now) = (ManualClock::default(), EPOCH);
        let limiter = Limiter::with_clock(limit.clone(), clock.clone());
        let mut models: Vec<_> = limit.quotas().iter().map(|&quota| Model { quota, charges: Vec::new() }).collect();
        for (pause, cost) in steps {
            now += pause;
            clock.set(Millis(now));
            let decision = limiter.check_n("key", cost);
            let all_fit = |time| models.iter().all(|model| model.fits(time, cost));
            prop_assert_eq!(decision.is_allowed(), all_fit(now));

            let can_ever_fit = models.iter().all(|model| cost <= model.quota.capacity());
            prop_assert_eq!(decision.retry_after().is_some(), !all_fit(now) && can_ever_fit);
            if let Some(retry) = retry_ms(&decision) {
                prop_assert!(!all_fit(now + retry - 1) && all_fit(now + retry));
            }
            if decision.is_allowed() && cost > 0 {
                let queues = models.iter().filter(|model| model.quota.algorithm() == Algorithm::LeakyBucket);
                let delay = queues.map(|model| model.usage(now).div_ceil(model.quota.count())).max();
                prop_assert_eq!(decision.delay().as_millis() as u64, delay.unwrap_or(0));
                models.iter_mut().for_each(|model| model.charges.push((now, cost)));
            }
            prop_assert_eq!(Some(decision.remaining()), models.iter().map(|model| model.remaining(now)).min());
            if let [model] = &models[..] {
                let reset = decision.reset_after().unwrap().as_millis() as u64;
                prop_assert!(model.usage(now + reset) == 0 && (reset == 0 || model.usage(now + reset - 1) > 0));
            }
        }
    }

    #[test]
    fn a_refused_request_passes_at_its_retry_time_and_no_sooner(limit in generate_limits(), steps in generate_steps()) {
        let (clock, mut now) = (ManualClock::default(), EPOCH);
        let limiter = Limiter::with_clock(limit, clock.clone());
        let check_at = |time, cost| {
            clock.set(Millis(time));
            limiter.check_n("key", cost)
        };
        for (pause, cost) in steps {
            now += pause;
            if let Some(retry) = retry_ms(&check_at(now, cost)) {
                now += retry;
                prop_assert_eq!(retry_ms(&check_at(now - 1, cost)), Some(1));
                prop_assert!(check_at(now, cost).is_allowed());
            }
        }
    }
}
