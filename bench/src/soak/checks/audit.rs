//! Checks that each `audit: all` decision that got a response is logged once, with its outcome.

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use reqwest::Method;
use tidegate_testkit::wait_until;

use super::CheckResult;
use crate::history::{History, Outcome};
use crate::nodes::{NODE_COUNT, Nodes, SURVIVOR};
use crate::rules::AUDITED;

/// Waits for the spools to drain, and reads each row's key and outcome from the CSV export.
pub fn export_audit_log(nodes: &Nodes) -> Result<Vec<(u64, bool)>> {
    let fetch_text = |node, path: &str| nodes.request(node, Method::GET, path).send()?.text();
    for node in 0..NODE_COUNT {
        wait_until(|| {
            fetch_text(node, "/health").is_ok_and(|health| !health.contains("spooledBytes"))
        });
    }
    let csv =
        fetch_text(SURVIVOR, &format!("/api/rate-limit/audit?format=csv&rule={}", AUDITED.name))?;
    let parse_row = |line: &str| {
        let [_, client, _, allowed, ..] = line.split("\",\"").collect::<Vec<_>>()[..] else {
            return None;
        };
        Some((client.parse().ok()?, allowed.parse().ok()?))
    };
    csv.lines()
        .skip(1)
        .map(|line| {
            parse_row(line).with_context(|| format!("invalid row in the CSV export: {line}"))
        })
        .collect()
}

pub fn check_audit_log(history: &History) -> CheckResult {
    let mut rows = BTreeMap::<u64, Vec<bool>>::new();
    history
        .audit_log
        .iter()
        .for_each(|&(key, is_allowed)| rows.entry(key).or_default().push(is_allowed));
    let mut decision_count = 0;
    let mut outage_decision_count = 0;
    let mut violations = Vec::new();
    for request in history.requests_of(&AUDITED) {
        let logged = rows.remove(&request.key).unwrap_or_default();
        let is_consistent = if matches!(request.outcome, Outcome::Allowed | Outcome::Refused) {
            decision_count += 1;
            outage_decision_count += history
                .database_outages
                .iter()
                .filter(|outage| outage.overlaps(request.span))
                .count();
            logged == [request.outcome == Outcome::Allowed]
        } else {
            logged.len() <= 1
        };
        if !is_consistent {
            let time = history.format_elapsed(request.span.start);
            let node = request.instance.node;
            violations
                .push(format!("at {time}, key {} on node {node}: rows {logged:?}", request.key));
        }
    }
    violations.extend(rows.keys().map(|key| format!("key {key} has a row, and was never sent")));
    let summary = format!(
        "{decision_count} decisions returned, {outage_decision_count} of them with the database down; {} rows",
        history.audit_log.len()
    );
    CheckResult { name: "Audit log".into(), summary, violations }
}
