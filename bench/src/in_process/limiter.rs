//! `Limiter::check` in nanoseconds per check: the wall time divided by the checks of all threads.

use std::hash::{BuildHasher, RandomState};
use std::hint::black_box;
use std::num::NonZeroU32;
use std::sync::Barrier;
use std::time::Instant;

use anyhow::{Result, ensure};
use governor::middleware::StateInformationMiddleware;
use governor::{Quota, RateLimiter};
use tidegate::{Algorithm, Limit, Limiter};
use tidegate_bench::{
    BenchmarkCase, HIGH_LIMIT, format_key, measure_medians, print_table_header, run_on_core,
};

const ROUND_COUNT: usize = 7;
const CHECKS_PER_THREAD: usize = 2_000_000;
/// The hourly limit of the workload whose checks are all refused.
const EXHAUSTED_LIMIT: u32 = 100;

struct Workload {
    /// The keys that are checked before timing starts.
    warm_up: Vec<String>,
    /// Each thread's keys, in random order. Every key is a separate allocation, as in a server.
    sequences: Vec<Vec<String>>,
    expects_refusals: bool,
}

impl Workload {
    fn new(key_count: usize, thread_count: u64, format_key: fn(usize) -> String) -> Self {
        let generate_sequence = |seed| {
            let mut random = fastrand::Rng::with_seed(seed);
            (0..CHECKS_PER_THREAD).map(|_| format_key(random.usize(..key_count))).collect()
        };
        Self {
            warm_up: (0..key_count).map(format_key).collect(),
            sequences: (0..thread_count).map(generate_sequence).collect(),
            expects_refusals: false,
        }
    }

    /// Creates a workload of one key, whose warm-up exhausts [`EXHAUSTED_LIMIT`].
    fn with_exhausted_key(thread_count: u64) -> Self {
        Self {
            warm_up: vec![format_key(0); EXHAUSTED_LIMIT as usize],
            expects_refusals: true,
            ..Self::new(1, thread_count, format_key)
        }
    }

    /// `check` returns the remaining quota, or `None` for a refusal.
    fn build_case<'a>(
        &'a self,
        check: impl Fn(&String) -> Option<u64> + Sync + 'a,
    ) -> BenchmarkCase<'a> {
        self.warm_up.iter().for_each(|key| assert!(check(key).is_some()));
        let expected_count = if self.expects_refusals { 0 } else { CHECKS_PER_THREAD };
        Box::new(move || {
            let barrier = Barrier::new(self.sequences.len());
            let time_sequence = |core: usize| {
                run_on_core(core, || {
                    barrier.wait();
                    let start = Instant::now();
                    let admitted_count =
                        self.sequences[core].iter().filter_map(|key| black_box(check(key))).count();
                    ensure!(
                        admitted_count == expected_count,
                        "expected {expected_count} admissions, got {admitted_count}"
                    );
                    Ok(start.elapsed())
                })
            };
            let max_duration = std::thread::scope(|scope| {
                let second_thread =
                    (self.sequences.len() > 1).then(|| scope.spawn(|| time_sequence(1)));
                let mut duration = time_sequence(0)?;
                if let Some(thread) = second_thread {
                    duration = duration.max(thread.join().expect("the second thread panicked")?);
                }
                anyhow::Ok(duration)
            })?;
            Ok(max_duration.as_nanos() as f64 / (CHECKS_PER_THREAD * self.sequences.len()) as f64)
        })
    }

    fn build_tidegate_case(&self, limit: Limit) -> BenchmarkCase<'_> {
        let limiter = Limiter::new(limit);
        self.build_case(move |key| {
            let decision = limiter.check(key);
            decision.is_allowed().then(|| decision.remaining())
        })
    }

    fn build_governor_case<S: BuildHasher + Clone + Default + Send + Sync + 'static>(
        &self,
        quota: Quota,
    ) -> BenchmarkCase<'_> {
        let limiter = RateLimiter::dashmap_with_hasher(quota, S::default())
            .with_middleware::<StateInformationMiddleware>();
        self.build_case(move |key| {
            limiter.check_key(key).ok().map(|state| state.remaining_burst_capacity().into())
        })
    }
}

/// Returns a limit of `count` per hour for Tidegate, and the same limit for governor.
pub fn build_hourly_limits(count: u32) -> (Limit, Quota) {
    let limit = format!("{count}/1h").parse().expect("the limit is valid");
    (limit, Quota::per_hour(NonZeroU32::new(count).expect("`count` is not zero")))
}

fn compute_geometric_mean(ratios: &[f64]) -> f64 {
    ratios.iter().product::<f64>().powf(1.0 / ratios.len() as f64)
}

pub fn compare_with_governor() -> Result<()> {
    let columns = ["Keys, threads", "Tidegate", "governor", "Speedup", "With ahash", "Speedup"];
    print_table_header("Limiter::check, ns per check", &columns);
    let mut default_speedups = Vec::new();
    let mut ahash_speedups = Vec::new();
    // (key count, thread count, whether the key is exhausted)
    for (key_count, thread_count, is_exhausted) in [
        (1, 1, false),
        (1, 2, false),
        (1, 2, true),
        (10_000, 1, false),
        (10_000, 2, false),
        (1_000_000, 1, false),
        (1_000_000, 2, false),
    ] {
        let workload = if is_exhausted {
            Workload::with_exhausted_key(thread_count)
        } else {
            Workload::new(key_count, thread_count, format_key)
        };
        let (limit, quota) =
            build_hourly_limits(if is_exhausted { EXHAUSTED_LIMIT } else { HIGH_LIMIT });
        let cases = vec![
            workload.build_tidegate_case(limit),
            workload.build_governor_case::<RandomState>(quota),
            workload.build_governor_case::<ahash::RandomState>(quota),
        ];
        let [tidegate, default, ahash] = measure_medians(ROUND_COUNT, cases)?[..] else {
            unreachable!("there is one median per case")
        };
        default_speedups.push(default / tidegate);
        ahash_speedups.push(ahash / tidegate);
        let suffix = if is_exhausted { ", all refused" } else { "" };
        println!(
            "| {key_count}, {thread_count}{suffix} | {tidegate:.1} | {default:.1} | {:.2}× | {ahash:.1} | {:.2}× |",
            default / tidegate,
            ahash / tidegate
        );
    }
    println!(
        "| Geometric mean | | | {:.2}× | | {:.2}× |",
        compute_geometric_mean(&default_speedups),
        compute_geometric_mean(&ahash_speedups)
    );
    Ok(())
}

pub fn compare_algorithms() -> Result<()> {
    print_table_header(
        "Each algorithm, 10,000 keys",
        &["Algorithm", "ns per check", "Relative to the token bucket"],
    );
    let algorithms = [
        Algorithm::TokenBucket,
        Algorithm::IntervalBucket,
        Algorithm::FixedWindow,
        Algorithm::SlidingWindowCounter,
        Algorithm::SlidingWindowLog,
        Algorithm::LeakyBucket,
    ];
    let workload = Workload::new(10_000, 1, format_key);
    let build_case =
        |&algorithm| Ok(workload.build_tidegate_case(Limit::new("100000/1s", algorithm)?));
    let cases = algorithms.iter().map(build_case).collect::<Result<_>>()?;
    let times = measure_medians(ROUND_COUNT, cases)?;
    for (algorithm, time) in algorithms.iter().zip(&times) {
        println!("| {} | {time:.1} | {:.2}× |", algorithm.name(), time / times[0]);
    }
    Ok(())
}

fn measure_row<'a>(
    name: &str,
    tidegate: BenchmarkCase<'a>,
    governor: BenchmarkCase<'a>,
) -> Result<()> {
    let times = measure_medians(ROUND_COUNT, vec![tidegate, governor])?;
    println!("| {name} | {:.1} | {:.1} | {:.2}× |", times[0], times[1], times[1] / times[0]);
    Ok(())
}

/// Measures long keys, the precise clock, stacked limits and insertions.
pub fn compare_variants() -> Result<()> {
    print_table_header(
        "Other workloads, one thread, ns per check",
        &["Workload", "Tidegate", "governor", "Speedup"],
    );
    let (limit, quota) = build_hourly_limits(HIGH_LIMIT);
    let long_keys = Workload::new(10_000, 1, |index| format!("{index:0200}"));
    measure_row(
        "10,000 keys of 200 bytes",
        long_keys.build_tidegate_case(limit.clone()),
        long_keys.build_governor_case::<RandomState>(quota),
    )?;

    let short_keys = Workload::new(10_000, 1, format_key);
    let per_second = Quota::per_second(NonZeroU32::new(1_000_000).expect("the count is not zero"));
    measure_row(
        "On the precise clock",
        short_keys.build_tidegate_case("100000/100ms".parse()?),
        short_keys.build_governor_case::<RandomState>(per_second),
    )?;

    let governors = [quota, per_second].map(RateLimiter::<String, _, _>::dashmap);
    measure_row(
        "Two stacked limits",
        short_keys.build_tidegate_case(limit.clone().and("1000000/1s".parse()?)?),
        short_keys.build_case(move |key| {
            governors.iter().all(|governor| governor.check_key(key).is_ok()).then_some(0)
        }),
    )?;

    let new_keys = Workload {
        warm_up: Vec::new(),
        sequences: vec![(0..CHECKS_PER_THREAD).map(format_key).collect()],
        expects_refusals: false,
    };
    // Each round builds a new limiter, so that every check inserts its key.
    measure_row(
        "2,000,000 new keys",
        Box::new(|| new_keys.build_tidegate_case(limit.clone())()),
        Box::new(|| new_keys.build_governor_case::<RandomState>(quota)()),
    )
}
