//! The time of `Gate::check` as the number of rules grows.

use std::time::Instant;

use anyhow::{Result, ensure};
use tidegate::{Check, Gate};
use tidegate_bench::{
    BenchmarkCase, HIGH_LIMIT, format_key, measure_medians, print_table_header, run_on_core,
};
use tokio::runtime::Builder;

const CHECK_COUNT: usize = 500_000;

/// Formats a rule that matches no request of the benchmarks. `index` selects its kind of pattern.
pub fn format_unmatched_rule(index: usize) -> String {
    let pattern = match index % 5 {
        0 => format!("path: '/api/v1/resource{index}/**'"),
        1 => format!("path: '/api/*/orders/{{id}}/step{index}', method: GET"),
        2 => format!("tenant: tenant-{index}"),
        3 => format!("ip: {}.{}.{}.0/24", 10 + (index >> 16), (index >> 8) as u8, index as u8),
        _ => format!("user: '*@company{index}.example'"),
    };
    format!("{{ name: other{index}, by: user, match: {{ {pattern} }} }}")
}

/// Formats a file of `rule_count` rules, of which the first, the middle and the last match.
fn format_rules_file(rule_count: usize) -> String {
    let mut rules: Vec<_> = (3..rule_count).map(format_unmatched_rule).collect();
    rules.insert(0, "{ name: address, by: ip, match: { path: /api/** } }".into());
    rules.insert(
        rule_count / 2,
        "{ name: orders, by: user, match: { path: '/api/v1/orders/{id}', method: GET } }".into(),
    );
    rules.push("{ name: tenant, by: tenant, match: { tenant: acme } }".into());
    format!("defaults: {{ limit: {HIGH_LIMIT}/1h }}\nrules:\n- {}", rules.join("\n- "))
}

fn build_case<'a>(
    yaml: &str,
    expected_match_count: usize,
    checks: &'a [Check<'a>],
) -> Result<BenchmarkCase<'a>> {
    let runtime = Builder::new_current_thread().build()?;
    let gate = runtime.block_on(Gate::from_yaml(yaml))?;
    let match_count = runtime.block_on(gate.check(&checks[0].clone().detail(true)))?.limits().len();
    ensure!(
        match_count == expected_match_count,
        "expected {expected_match_count} limits to apply, got {match_count}"
    );
    Ok(Box::new(move || {
        let time_checks = async {
            let start = Instant::now();
            for check in checks.iter().cycle().take(CHECK_COUNT) {
                ensure!(gate.check(check).await?.is_allowed(), "a check was refused");
            }
            Ok(start.elapsed().as_nanos() as f64 / CHECK_COUNT as f64)
        };
        run_on_core(0, || runtime.block_on(time_checks))
    }))
}

pub fn run() -> Result<()> {
    print_table_header(
        "Gate::check, 10,000 users",
        &["Rules", "ns per check", "Relative to 3 among 10"],
    );
    let build_check = |index: usize| {
        Check::new()
            .with("user", format_key(index))
            .with("tenant", "acme")
            .with("ip", format!("198.18.{}.{}", index / 256, index % 256))
            .with("method", "GET")
            .with("path", format!("/api/v1/orders/{index}"))
    };
    let mut checks: Vec<_> = (0..10_000).map(build_check).collect();
    fastrand::Rng::with_seed(1).shuffle(&mut checks);
    let single_rule = format!("rules: [{{ name: all, by: user, limit: {HIGH_LIMIT}/1h }}]");
    let mut cases = vec![build_case(&single_rule, 1, &checks)?];
    for rule_count in [10, 1_000, 10_000] {
        cases.push(build_case(&format_rules_file(rule_count), 3, &checks)?);
    }
    let times = measure_medians(7, cases)?;
    let names = ["1, for every request", "3 among 10", "3 among 1,000", "3 among 10,000"];
    for (name, time) in names.iter().zip(&times) {
        println!("| {name} | {time:.0} | {:.2}× |", time / times[1]);
    }
    Ok(())
}
