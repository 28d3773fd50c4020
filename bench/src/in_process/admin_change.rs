//! The CPU time of one admin change to a large policy, relative to the same change to a small one.

use std::net::Ipv4Addr;
use std::time::Duration;

use anyhow::{Result, ensure};
use rustix::time::{ClockId, clock_gettime};
use tempfile::TempDir;
use tidegate::admin::{Expect, List};
use tidegate::{Check, Gate};
use tidegate_bench::{BenchmarkCase, measure_medians, print_table_header};
use tokio::runtime::Runtime;

use crate::gate::{build_gate, build_runtime, format_sqlite_settings};
use crate::rule_count::format_unmatched_rule;

const SMALL_POLICY_SIZE: usize = 1_000;
/// The database stores at most 20,000 rules and entries, so larger policies must be in the file.
const MAX_STORED_ENTRY_COUNT: usize = 16_000;
const ROUND_COUNT: usize = 5;
/// How long the measurement continues after a change, to include work deferred to other threads.
const DEFERRED_WORK_WAIT: Duration = Duration::from_millis(100);

/// What a policy consists of before it is changed.
#[derive(Clone, Copy)]
enum Contents {
    FileRules,
    FileEntries,
    StoredEntries,
}

#[derive(Clone, Copy)]
enum ChangeKind {
    AddDenyEntry,
    PutRule,
}

struct Fixture {
    gate: Gate,
    _directory: TempDir,
}

impl Fixture {
    async fn new(contents: Contents, size: usize) -> Result<Self> {
        let directory = tempfile::tempdir()?;
        let settings = format_sqlite_settings(directory.path());
        let gate = match contents {
            Contents::FileRules => {
                build_gate(&format!("{settings}\n{}", format_rules(size))).await?
            }
            Contents::FileEntries => {
                build_gate(&format!("{settings}\n{}", format_deny_list(size))).await?
            }
            Contents::StoredEntries => {
                let gate = build_gate(&format!("{settings}\nrules: []")).await?;
                gate.admin("benchmark").import(&format_deny_list(size), Expect::Any).await?;
                gate
            }
        };
        Ok(Self { gate, _directory: directory })
    }

    /// Makes a change that refuses a new client, and verifies that it takes effect.
    async fn apply_change(&self, kind: ChangeKind, change_index: usize) -> Result<()> {
        let admin = self.gate.admin("benchmark");
        let (attribute, value) = match kind {
            ChangeKind::AddDenyEntry => ("ip", format!("203.0.113.{change_index}")),
            ChangeKind::PutRule => ("user", format!("blocked-{change_index}")),
        };
        let check = Check::new().with(attribute, &value);
        ensure!(
            self.gate.check(&check).await?.is_allowed(),
            "{value} is refused before the change"
        );
        let pattern = format!("{{ {attribute}: {value} }}");
        match kind {
            ChangeKind::AddDenyEntry => {
                admin.add_entry(List::Deny, &pattern, None, None).await?;
            }
            ChangeKind::PutRule => {
                let rule = format!("{{ match: {pattern}, by: user, limit: 0/1h }}");
                admin.put_rule(Some(&value), &rule, None, Expect::Absent).await?;
            }
        }
        ensure!(
            !self.gate.check(&check).await?.is_allowed(),
            "{value} is allowed after the change"
        );
        Ok(())
    }

    /// Builds a case that measures the CPU milliseconds of one change, on all threads.
    fn build_case<'a>(&'a self, runtime: &'a Runtime, kind: ChangeKind) -> BenchmarkCase<'a> {
        let mut change_index = 0;
        Box::new(move || {
            change_index += 1;
            let start = read_process_cpu_time()?;
            runtime.block_on(self.apply_change(kind, change_index))?;
            std::thread::sleep(DEFERRED_WORK_WAIT);
            Ok((read_process_cpu_time()? - start).as_secs_f64() * 1e3)
        })
    }
}

fn format_rules(count: usize) -> String {
    let rules: Vec<_> = (0..count).map(format_unmatched_rule).collect();
    format!("defaults: {{ limit: 100/1m }}\nrules:\n- {}", rules.join("\n- "))
}

/// Formats a rules file that denies `count` addresses, none of them adjacent.
fn format_deny_list(count: usize) -> String {
    let first_address = Ipv4Addr::new(100, 64, 0, 0).to_bits();
    let entries: Vec<_> = (0..count as u32)
        .map(|index| format!("{{ ip: {} }}", Ipv4Addr::from_bits(first_address + 3 * index)))
        .collect();
    format!("rules: []\ndeny:\n- {}", entries.join("\n- "))
}

fn read_process_cpu_time() -> Result<Duration> {
    Ok(clock_gettime(ClockId::ProcessCPUTime).try_into()?)
}

pub fn run(policy_size: usize) -> Result<()> {
    let runtime = build_runtime()?;
    print_table_header(
        "One admin change, in CPU milliseconds",
        &["Policy", "Change", "With 1,000", "At full size", "Ratio"],
    );
    for (description, contents, large_size) in [
        ("rules in the file", Contents::FileRules, policy_size),
        ("deny entries in the file", Contents::FileEntries, policy_size),
        ("stored deny entries", Contents::StoredEntries, policy_size.min(MAX_STORED_ENTRY_COUNT)),
    ] {
        let fixtures = [
            runtime.block_on(Fixture::new(contents, SMALL_POLICY_SIZE))?,
            runtime.block_on(Fixture::new(contents, large_size))?,
        ];
        for (change, kind) in
            [("Add a deny entry", ChangeKind::AddDenyEntry), ("Put a rule", ChangeKind::PutRule)]
        {
            let cases = fixtures.iter().map(|fixture| fixture.build_case(&runtime, kind));
            let times = measure_medians(ROUND_COUNT, cases.collect())?;
            println!(
                "| {large_size} {description} | {change} | {:.2} | {:.2} | {:.2}× |",
                times[0],
                times[1],
                times[1] / times[0]
            );
        }
        for fixture in &fixtures {
            runtime.block_on(fixture.gate.shutdown());
        }
    }
    Ok(())
}
