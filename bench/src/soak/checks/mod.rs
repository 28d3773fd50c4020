//! Checks a history against the documented guarantees.

mod admissions;
pub mod audit;
mod availability;
mod bounds;
pub mod memory;
mod quotas;
#[cfg(test)]
mod tests;

use crate::history::History;
use crate::rules;

pub struct CheckResult {
    pub name: String,
    /// The check's measurements, which are reported even if it passes.
    pub summary: String,
    pub violations: Vec<String>,
}

pub fn run_all(history: &History) -> Vec<CheckResult> {
    let checks = [
        memory::check_memory,
        availability::check_responses,
        availability::check_latency,
        availability::check_recovery,
        audit::check_audit_log,
    ];
    let quotas = [
        quotas::check_monthly_quota,
        quotas::check_ledger,
        quotas::check_bursts,
        quotas::check_plans,
    ];
    let admissions = rules::BOUNDED_RULES.map(|rule| admissions::check_admissions(history, rule));
    checks.into_iter().chain(quotas).map(|check| check(history)).chain(admissions).collect()
}

fn compute_median(values: impl IntoIterator<Item = f64>) -> Option<f64> {
    let mut values = Vec::from_iter(values);
    values.sort_by(f64::total_cmp);
    values.get(values.len() / 2).copied()
}
