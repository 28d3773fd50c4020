//! A realistic rules file, compared with the same logic on other libraries.
//!
//! Every implementation starts from the same request strings and returns the lowest remaining
//! quota. Each timed request matches three of the five rules.

mod on_governor;
#[cfg(feature = "limitador")]
mod on_limitador;
mod on_tidegate;
mod requests;
mod verify;

use std::hash::RandomState;
use std::hint::black_box;

use anyhow::{Result, ensure};
use tidegate_bench::{BenchmarkCase, measure_medians, print_table_header};
use tokio::runtime::Runtime;

use self::on_governor::GovernorRules;
use self::on_tidegate::TidegateRules;
use self::requests::{Request, Workload};
use crate::gate::{build_runtime, build_timed_case};

const ROUND_COUNT: usize = 9;
/// The factor by which the plan `pro` raises the limit of the rule `user`.
const PRO_PLAN_FACTOR: u32 = 2;

/// The hourly limit of each rule.
#[derive(Clone, Copy, Debug)]
struct HourlyLimits {
    login: u32,
    export: u32,
    address: u32,
    user: u32,
    tenant: u32,
}

impl HourlyLimits {
    /// Limits that no key reaches during a run.
    const HIGH: Self = Self {
        login: 1_000_000,
        export: 1_000_000,
        address: 1_000_000,
        user: 1_000_000,
        tenant: 10_000_000,
    };
}

/// One implementation of the rules in [`on_tidegate`].
trait Rules: Sized + Sync {
    const NAME: &str;

    async fn new(limits: HourlyLimits) -> Result<Self>;

    /// Charges `request`. Returns `None` if it is refused, and otherwise the lowest remaining quota
    /// of the rules that matched, which is `u64::MAX` if none did.
    async fn check(&self, request: &Request) -> Result<Option<u64>>;
}

/// Builds the rules, creates every counter, and returns a case that times `workload`.
fn build_case<'a, R: Rules + 'a>(
    runtime: &'a Runtime,
    workload: &'a Workload,
) -> Result<BenchmarkCase<'a>> {
    let rules = runtime.block_on(R::new(HourlyLimits::HIGH))?;
    for request in &workload.warm_up {
        runtime.block_on(rules.check(request))?;
    }
    Ok(build_timed_case(runtime, &workload.timed, async move |request| {
        let remaining = black_box(rules.check(request).await?);
        ensure!(
            remaining.is_some_and(|remaining| remaining < u64::MAX),
            "{} returned {remaining:?} for {request:?}",
            R::NAME
        );
        Ok(())
    }))
}

pub fn compare_with_governor() -> Result<()> {
    let runtime = build_runtime()?;
    runtime.block_on(verify::compare_decisions::<GovernorRules<RandomState>>())?;
    runtime.block_on(verify::compare_decisions::<GovernorRules<ahash::RandomState>>())?;
    let workload = Workload::generate();
    let cases = vec![
        build_case::<TidegateRules>(&runtime, &workload)?,
        build_case::<GovernorRules<RandomState>>(&runtime, &workload)?,
        build_case::<GovernorRules<ahash::RandomState>>(&runtime, &workload)?,
    ];
    let times = measure_medians(ROUND_COUNT, cases)?;
    print_table_header(
        "Five rules of which three match, 10,000 users",
        &["Implementation", "ns per request", "Tidegate's relative time"],
    );
    let names = ["Gate::check", "Hand-written on governor", "Hand-written on governor with ahash"];
    for (name, time) in names.iter().zip(&times) {
        println!("| {name} | {time:.0} | {:.2}× |", times[0] / time);
    }
    Ok(())
}

#[cfg(feature = "limitador")]
pub fn compare_with_limitador() -> Result<()> {
    use self::on_limitador::LimitadorRules;

    let runtime = build_runtime()?;
    runtime.block_on(verify::compare_decisions::<LimitadorRules>())?;
    let workload = Workload::generate();
    let cases = vec![
        build_case::<TidegateRules>(&runtime, &workload)?,
        build_case::<LimitadorRules>(&runtime, &workload)?,
    ];
    let times = measure_medians(ROUND_COUNT, cases)?;
    print_table_header(
        "Five rules of which three match, 10,000 users",
        &["Implementation", "ns per request", "Tidegate's relative rate"],
    );
    for (name, time) in ["Gate::check", "The limitador crate, in memory"].iter().zip(&times) {
        println!("| {name} | {time:.0} | {:.2}× |", time / times[0]);
    }
    Ok(())
}
