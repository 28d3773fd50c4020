//! Derives one policy from another, in time proportional to the difference.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::{Match, Policy, Position, Response, Rule, Settings};

/// Changes to a policy. In each map, `Some` inserts or replaces the item at a position, and `None`
/// removes it. The caller must keep rule names unique.
#[derive(Debug, Default)]
pub struct PolicyChanges {
    pub rules: BTreeMap<Position, Option<Rule>>,
    pub exempt: BTreeMap<Position, Option<Match>>,
    pub deny: BTreeMap<Position, Option<Match>>,
    pub is_enabled: Option<bool>,
    pub response: Option<Response>,
}

#[doc(hidden)]
impl Policy {
    /// Returns a copy of this policy with `changes` applied. The copy has no [`source`](Self::source).
    pub fn with_changes(&self, changes: PolicyChanges) -> Self {
        let mut summary = self.summary.clone();
        let rules =
            self.rules.with_changes(changes.rules, |rule, delta| summary.count_rule(rule, delta));
        let mut count_entry =
            |entry: &Match, delta| summary.count_attributes(entry.attributes(), delta);
        let exempt = self.exempt.with_changes(changes.exempt, &mut count_entry);
        let deny = self.deny.with_changes(changes.deny, &mut count_entry);
        let settings = Settings {
            is_enabled: changes.is_enabled.unwrap_or(self.settings.is_enabled),
            response: changes.response.unwrap_or_else(|| self.settings.response.clone()),
            ..self.settings.clone()
        };
        summary.update(&settings.identification, &settings.response);
        let name_redactor = self.name_redactor.clone();
        Self { rules, exempt, deny, settings, summary, name_redactor, source: None }
    }

    /// Returns the rules that `other` does not share with this policy, which include every rule that it
    /// lacks or defines differently. If one policy was derived from the other, it takes time in
    /// proportion to the changes.
    pub fn iter_unshared_rules<'a>(&'a self, other: &'a Self) -> impl Iterator<Item = &'a Rule> {
        self.rules.iter_unshared(&other.rules)
    }

    /// Returns an equivalent policy in which each item is at [`Position::from_index`] of its index.
    pub fn with_default_positions(self: Arc<Self>) -> Arc<Self> {
        if self.rules.has_default_positions()
            && self.exempt.has_default_positions()
            && self.deny.has_default_positions()
        {
            return self;
        }
        let policy = self.to_empty_builder().build().with_changes(PolicyChanges {
            rules: to_insertions(self.rules.as_slice()),
            exempt: to_insertions(self.exempt.as_slice()),
            deny: to_insertions(self.deny.as_slice()),
            ..PolicyChanges::default()
        });
        Arc::new(Self { name_redactor: self.name_redactor.clone(), ..policy })
    }

    /// Returns the `response` section.
    pub fn default_response(&self) -> &Response {
        &self.settings.response
    }
}

fn to_insertions<T: Clone>(items: &[T]) -> BTreeMap<Position, Option<T>> {
    (0..).map(Position::from_index).zip(items.iter().cloned().map(Some)).collect()
}
