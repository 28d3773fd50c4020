//! Prints a summary of the run and the result of each check.

use tidegate_bench::print_table_header;

use crate::checks::CheckResult;
use crate::history::History;

const MAX_PRINTED_VIOLATIONS: usize = 5;

pub fn print(history: &History, results: &[CheckResult]) {
    let max_failover_ms =
        history.failovers.iter().map(|failover| failover.outage.length()).max().unwrap_or(0);
    let title = format!(
        "{} checks and settlements in {}. Nodes killed: {}. Failovers: {}, of up to {max_failover_ms} ms. \
         Database crashes and stalls: {}. Rule changes: {}.",
        history.requests.len(),
        history.format_elapsed(history.span.end),
        history.kills.len(),
        history.failovers.len(),
        history.database_outages.len(),
        history.rule_change_count,
    );
    print_table_header(&title, &["Check", "Result", "Measurements"]);
    for CheckResult { name, summary, violations } in results {
        println!(
            "| {name} | {} | {summary} |",
            if violations.is_empty() { "Passed" } else { "FAILED" }
        );
    }
    for CheckResult { name, violations, .. } in
        results.iter().filter(|result| !result.violations.is_empty())
    {
        println!("\n{name}: {} violations", violations.len());
        violations
            .iter()
            .take(MAX_PRINTED_VIOLATIONS)
            .for_each(|violation| println!("  {violation}"));
    }
}
