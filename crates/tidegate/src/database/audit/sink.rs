//! Turns a decision into audit rows: one for each key that a rule logs.

use std::borrow::Cow;
use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use smallvec::SmallVec;

use super::aggregator::Refusal;
use super::record::{ALLOWED, Record};
use super::to_storable;
use crate::database::Database;
use crate::decision::Reason;
use crate::gate::{AuditSink, CommitAck, DatabaseStatus, Observation};
use crate::policy::{Audit, RuleView};

/// A line of input for `replay`, without its time.
#[derive(Serialize, Deserialize)]
pub(super) struct LoggedRequest<'a> {
    rule: Vec<Cow<'a, str>>,
    pub attributes: BTreeMap<Cow<'a, str>, Cow<'a, str>>,
    cost: u64,
}

impl AuditSink for Database {
    fn record_decision(&self, observation: &Observation<'_>) -> Option<CommitAck> {
        let log = &self.0.audit;
        let reason = observation.decision().reason();
        let outcome = reason.map_or(ALLOWED, Reason::as_str);
        let mut logged_keys = SmallVec::<&[u8], 4>::new();
        let mut is_first_for_key = |key| {
            let is_first = !logged_keys.contains(&key);
            logged_keys.extend(is_first.then_some(key));
            is_first
        };

        let mut records = Vec::new();
        for view in
            select_rules(observation, Audit::All).filter(|view| is_first_for_key(view.key()))
        {
            self.queue_secrets(observation.policy, view, || observation.now());
            append_records(observation, view, outcome, &mut records);
        }
        let refusals = select_rules(observation, Audit::Refusals).enumerate();
        let refusals = refusals.filter(|(index, view)| match reason {
            None => false,
            // No single rule refused, so the first represents them all.
            Some(Reason::Denied | Reason::Unavailable) => *index == 0,
            Some(_) => !view.has_capacity(),
        });
        for (_, view) in refusals.filter(|(_, view)| is_first_for_key(view.key())) {
            log.aggregator.add(Refusal {
                rule: view.rule().name(),
                outcome,
                key: view.key(),
                now: || observation.now().0,
                describe: || {
                    self.queue_secrets(observation.policy, view, || observation.now());
                    describe_request(observation, view)
                },
            });
        }
        if records.is_empty() {
            return None;
        }
        let result = log.submit(&records);
        Some(Box::pin(async { result.await == Ok(true) }))
    }

    fn status(&self) -> DatabaseStatus {
        Self::status(self)
    }
}

/// Returns the rules with the setting `audit`. A peek charges nothing, and a shadow rule must not delay a
/// reply, so neither is logged.
fn select_rules<'a>(
    observation: &Observation<'a>,
    audit: Audit,
) -> impl Iterator<Item = RuleView<'a, 'a>> {
    observation.evaluation.iter_rules().filter(move |view| {
        view.rule().audit == audit && !view.matched.is_peek && !view.rule().is_shadow()
    })
}

/// Returns the rules that share one row with `view`, including itself.
fn select_row_rules<'a>(
    observation: &Observation<'a>,
    view: RuleView<'a, 'a>,
) -> impl Iterator<Item = RuleView<'a, 'a>> {
    select_rules(observation, view.rule().audit).filter(move |other| other.key() == view.key())
}

/// Appends a record for each rule of one key. Only that of the refusing rule, or else of the first,
/// counts as a request.
fn append_records<'a>(
    observation: &Observation<'a>,
    first: RuleView<'a, 'a>,
    outcome: &str,
    records: &mut Vec<u8>,
) {
    let decision = observation.decision();
    let refusing_rule = decision.rule().filter(|_| !decision.is_allowed());
    let is_refusing = |view: &RuleView<'_, '_>| Some(view.rule().name()) == refusing_rule;
    let counted = select_row_rules(observation, first).find(is_refusing).unwrap_or(first);
    let (client, request) = &describe_request(observation, first);
    let at_ms = observation.now().0;
    for view in select_row_rules(observation, first) {
        let rule = view.rule().name();
        let is_counted = std::ptr::eq(view.matched, counted.matched);
        if is_counted || rule != counted.rule().name() {
            let times = is_counted.into();
            Record { at_ms, is_complete: true, times, client, rule, outcome, request }
                .append_to(records);
        }
    }
}

/// Returns the columns `client` and `request`.
fn describe_request<'a>(
    observation: &Observation<'a>,
    first: RuleView<'a, 'a>,
) -> (String, String) {
    let mut request =
        LoggedRequest { rule: Vec::new(), attributes: BTreeMap::new(), cost: first.matched.cost };
    for view in select_row_rules(observation, first) {
        request.rule.push(view.rule().name().into());
        for (name, mut value) in view.list_attributes(observation.policy) {
            if let Cow::Owned(shortened) = to_storable(&value) {
                value = shortened.into();
            }
            request.attributes.insert(name.into(), value);
        }
    }
    let request = serde_json::to_string(&request).expect("serializing to memory cannot fail");
    (to_storable(&first.format_key(observation.policy)).into_owned(), request)
}
