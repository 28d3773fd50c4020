//! Finds the subjects' overrides that no longer fit their rules.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::Conflict;
use super::overlay::Overlay;
use crate::clock::Millis;
use crate::database::subjects::gate_api::validate_override;
use crate::gate::Gate;
use crate::policy::Rule;

const MAX_LISTED_SUBJECTS: usize = 20;

/// The inputs of the last scan.
#[derive(Default)]
pub(super) struct OverrideScanner {
    overlay: Option<Arc<Overlay>>,
    /// If it found conflicts: the subjects' revision, and the first expiry of those overrides.
    conflict_state: Option<(i64, Millis)>,
}

impl OverrideScanner {
    /// Returns whether a scan under `new` could have another result than the last.
    fn is_affected_by(&self, new: &Overlay) -> bool {
        let Some(old) = &self.overlay else { return true };
        let accepts_same_overrides = |old_rule: &Rule| {
            new.policy.rule(old_rule.name()).is_some_and(|rule| {
                rule.algorithm == old_rule.algorithm && rule.counts_by().eq(old_rule.counts_by())
            })
        };
        let is_added = |rule: &Rule| old.policy.rule(rule.name()).is_none();
        !Arc::ptr_eq(&old.base, &new.base)
            || !old.policy.iter_unshared_rules(&new.policy).all(accepts_same_overrides)
            || self.conflict_state.is_some()
                && new.policy.iter_unshared_rules(&old.policy).any(is_added)
    }

    /// Scans the overrides again, if the result may have changed.
    pub async fn scan_if_outdated(&mut self, gate: &Gate) {
        let (Some(database), Some(sync)) = (gate.database(), gate.policy_sync()) else { return };
        let overlay = gate.load_overlay();
        let now = gate.now();
        let revision = database.0.replica.subjects_revision.load(Relaxed);
        let has_same_subjects = (self.conflict_state)
            .is_none_or(|(scanned_revision, expiry)| scanned_revision == revision && now < expiry);
        if has_same_subjects && !self.is_affected_by(&overlay) {
            self.overlay = Some(overlay);
            return;
        }
        let Ok(rows) = database.read_overridden_subjects(now).await else { return };
        let policy = &overlay.policy;
        let mut subjects_by_rule = BTreeMap::<&str, Vec<_>>::new();
        let mut first_expiry = Millis::LATEST;
        for row in &rows {
            let subject = &row.subject;
            for rule in subject.overrides.keys() {
                let Some(limits) = subject.get_override(rule, now) else { continue };
                if policy.rule(rule).is_none()
                    || validate_override(policy, &row.attribute, rule, limits).is_err()
                {
                    let name = format!("{}/{}", row.attribute, row.shown);
                    subjects_by_rule.entry(rule).or_default().push(name);
                    let expiries = subject.expires.iter().chain(subject.overrides_expire.get(rule));
                    first_expiry = expiries.copied().fold(first_expiry, Millis::min);
                }
            }
        }
        let to_conflict = |(rule, mut subjects): (&str, Vec<String>)| {
            let cause = if policy.rule(rule).is_some() { "accepts them" } else { "exists" };
            let rule = policy.name_redactor.redact(rule);
            let message =
                format!("overrides of rule `{rule}` are inactive, as the rule no longer {cause}");
            subjects.sort_unstable();
            subjects.truncate(MAX_LISTED_SUBJECTS);
            Conflict { message, subjects }
        };
        let conflicts = Arc::new(Vec::from_iter(subjects_by_rule.into_iter().map(to_conflict)));
        let previous = sync.override_conflicts.swap(conflicts.clone());
        for Conflict { message, .. } in &*conflicts {
            if previous.iter().all(|conflict| conflict.message != *message) {
                tracing::warn!("{message}");
            }
        }
        self.conflict_state = (!conflicts.is_empty()).then_some((revision, first_expiry));
        self.overlay = Some(overlay);
    }
}
