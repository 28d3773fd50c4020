//! Benchmarks of the library that need no server. Cases are interleaved, results are medians, and
//! decisions are verified while they are timed.

mod admin_change;
mod footprint;
mod gate;
mod limiter;
mod middleware;
mod rule_count;
mod rules_file;
mod subject_limits;

use anyhow::Result;
use clap::{Parser, ValueEnum};

#[derive(Parser)]
struct Args {
    /// The benchmarks to run, which `bench/run --help` describes
    benchmarks: Vec<Benchmark>,
    /// The number of rules or list entries in the large policies of admin-change
    #[arg(long, value_name = "COUNT", default_value_t = 100_000)]
    policy_size: usize,
    /// Runs as the child process of the footprint benchmark
    #[arg(long, hide = true, num_args = 2, value_names = ["LIBRARY", "KEY_COUNT"])]
    fill: Option<Vec<String>>,
}

#[derive(Clone, Copy, ValueEnum)]
enum Benchmark {
    Limiter,
    LimiterVariants,
    Algorithms,
    Footprint,
    RulesFile,
    #[cfg(feature = "limitador")]
    LimitadorCrate,
    RuleCount,
    SubjectLimits,
    AdminChange,
    Middleware,
}

fn main() -> Result<()> {
    let args = Args::parse();
    if let Some([library, key_count]) = args.fill.as_deref() {
        return footprint::fill_limiter(library, key_count.parse()?);
    }
    let benchmarks =
        if args.benchmarks.is_empty() { Benchmark::value_variants() } else { &args.benchmarks };
    benchmarks.iter().try_for_each(|benchmark| match benchmark {
        Benchmark::Limiter => limiter::compare_with_governor(),
        Benchmark::LimiterVariants => limiter::compare_variants(),
        Benchmark::Algorithms => limiter::compare_algorithms(),
        Benchmark::Footprint => footprint::run(),
        Benchmark::RulesFile => rules_file::compare_with_governor(),
        #[cfg(feature = "limitador")]
        Benchmark::LimitadorCrate => rules_file::compare_with_limitador(),
        Benchmark::RuleCount => rule_count::run(),
        Benchmark::SubjectLimits => subject_limits::run(),
        Benchmark::AdminChange => admin_change::run(args.policy_size),
        Benchmark::Middleware => middleware::run(),
    })
}
