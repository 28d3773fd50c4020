//! Reads and changes one rule.

use serde_json::{Value, json};

use super::change_set::{ChangeSet, EntryOptions};
use super::document::apply_defaults;
use super::item::{Item, Key, Kind, Origin};
use super::overlay::Overlay;
use super::secrets::compute_fingerprint;
use super::serialize::{Format, to_text_node};
use super::size_limits::parse_item;
use super::{Admin, AdminError, Change, Expect, Result};
use crate::config::node::{Node, Value as Tree};
use crate::error::Invalid;

/// A rule as text, with the file's `defaults` applied and its secrets redacted.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct RuleText {
    /// The rule's name.
    pub name: String,
    /// The rule in YAML.
    pub yaml: String,
    /// The rule in JSON.
    pub json: String,
    /// A version that changes whenever the rule does.
    pub version: String,
    /// Where the rule comes from.
    pub origin: Origin,
}

impl Overlay {
    fn to_rule_text(&self, item: &Item) -> RuleText {
        let mut value = self.redact_item(item);
        // If the text is submitted again, it must not inherit a default that the rule does not have
        // now.
        if let Value::Object(fields) = &mut value {
            for key in self.document().defaults.iter().filter_map(|(key, _)| key.text().ok()) {
                fields.entry(key).or_insert(if key == "match" { json!({}) } else { Value::Null });
            }
        }
        let [yaml, json] = [Format::Yaml, Format::Json].map(|format| format.serialize(&value));
        let name = item.key.name.clone();
        let origin = item.origin;
        RuleText { name, yaml, json, version: compute_version(item), origin }
    }

    fn require_rule(&self, name: &str) -> Result<&Item> {
        let names = || self.list_items(Kind::Rule).map(|item| &*item.key.name);
        let create_error = || AdminError::not_found(Invalid::unknown("rule", name, names()));
        self.item(&Kind::Rule.key(name)).ok_or_else(create_error)
    }
}

fn compute_version(item: &Item) -> String {
    compute_fingerprint(Kind::Rule, &item.value) + if item.origin.is_active() { "" } else { "-off" }
}

/// Moves the rule `name` directly before `target` in `order`.
fn move_rule(order: &mut Vec<String>, name: &str, target: &str) -> Result<()> {
    order.retain(|other| other != name);
    let Some(index) = order.iter().position(|other| other == target) else {
        let cause = Invalid::unknown("rule", target, order.iter().map(String::as_str));
        return Err(AdminError::invalid(format_args!("`before`: {cause}")));
    };
    order.insert(index, name.to_owned());
    Ok(())
}

impl ChangeSet<'_> {
    fn check_precondition(&self, key: &Key, expect: &Expect, overwrites: bool) -> Result<()> {
        let item =
            self.old.item(key).filter(|item| item.origin.is_active() || *expect != Expect::Absent);
        expect.check(&key.to_string(), item.map(compute_version).as_deref(), overwrites)
    }

    fn put_rule(&mut self, name: Option<&str>, mut node: Node, expect: &Expect) -> Result<Key> {
        // The response to a PUT may have this key, and may be submitted again.
        if let Tree::Map(entries) = &mut node.value {
            entries.retain(|(key, _)| key.text() != Ok("warning"));
        }
        let name_node = node.entries()?.iter().find(|(key, _)| key.text() == Ok("name"));
        let name_node = name_node.map(|(_, name)| name.clone());
        if let (None, Some(name), Tree::Map(entries)) = (&name_node, name, &mut node.value) {
            entries.push((to_text_node("name"), to_text_node(&name.replace("${", "$${"))));
        }
        let defaults = &self.old.document().defaults;
        let (key, value) = self.validate_item(
            Kind::Rule.key(name.unwrap_or_default()),
            apply_defaults(&node, defaults)?,
        )?;
        if let Some(name_node) = name_node.filter(|_| name.is_some_and(|name| name != key.name)) {
            let problem = "this is not the rule's name; to rename one, add the new rule and delete the old one";
            return Err(name_node.error(problem).into());
        }
        let is_same = |item: &Item| {
            compute_fingerprint(Kind::Rule, &item.value) == compute_fingerprint(Kind::Rule, &value)
        };
        let differs = self
            .old
            .item(&key)
            .is_some_and(|item| item.origin != Origin::Deleted && !is_same(item));
        self.check_precondition(&key, expect, differs && self.has_stored_edit(&key))?;
        self.set_item(&key, Some(value), EntryOptions::default());
        Ok(key)
    }
}

impl Admin {
    /// Returns the active rules in order, and then the inactive ones.
    ///
    /// # Errors
    ///
    /// Fails if the gate's rules were built in code.
    pub async fn rules(&self) -> Result<Vec<RuleText>, AdminError> {
        self.read_overlay(|overlay| {
            Ok(overlay.list_items(Kind::Rule).map(|rule| overlay.to_rule_text(rule)).collect())
        })
        .await
    }

    /// Returns the rule `name`, even if it is inactive.
    ///
    /// # Errors
    ///
    /// Fails if there is no such rule, or if the gate's rules were built in code.
    pub async fn rule(&self, name: &str) -> Result<RuleText, AdminError> {
        let name = name.to_owned();
        self.read_overlay(move |overlay| Ok(overlay.to_rule_text(overlay.require_rule(&name)?)))
            .await
    }

    /// Adds or replaces a rule. `text` is YAML or JSON as in the rules file, whose `defaults`
    /// apply. With `before`, the rule is moved directly before the rule of that name. Otherwise a
    /// new rule is appended, and an existing one keeps its position.
    ///
    /// # Errors
    ///
    /// Fails if `text` is invalid or has another `name`, if `before` is not an active rule, or if
    /// `expect` does not hold.
    pub async fn put_rule(
        &self,
        name: Option<&str>,
        text: &str,
        before: Option<&str>,
        expect: Expect,
    ) -> Result<Option<Change>, AdminError> {
        let text = text.to_owned();
        let name = name.map(String::from);
        let before = before.map(String::from);
        let modify = move |change_set: &mut ChangeSet<'_>| {
            let key = change_set.put_rule(name.as_deref(), parse_item(&text)?, &expect)?;
            match before {
                Some(target) => {
                    change_set.reorder_rules(|order| move_rule(order, &key.name, &target))?
                }
                None => change_set.repair_placements()?,
            }
            let verb = if change_set.old.active_item(&key).is_some() { "Changed" } else { "Added" };
            Ok((format!("{verb} {key}"), ()))
        };
        Ok(self.commit_edits(None, modify).await?.1)
    }

    /// Deactivates the rule `name`, even if the file defines it.
    ///
    /// # Errors
    ///
    /// Fails if there is no such rule, or if `expect` does not hold.
    pub async fn delete_rule(
        &self,
        name: &str,
        expect: Expect,
    ) -> Result<Option<Change>, AdminError> {
        self.modify_rule(name, expect, "Deleted", |change_set, key| {
            change_set.set_item(key, None, EntryOptions::default())
        })
        .await
    }

    /// Discards the stored changes to the rule `name`, which restores the file's version if there
    /// is one.
    ///
    /// # Errors
    ///
    /// Fails if there is no such rule, or if `expect` does not hold.
    pub async fn revert_rule(
        &self,
        name: &str,
        expect: Expect,
    ) -> Result<Option<Change>, AdminError> {
        let revert = |change_set: &mut ChangeSet<'_>, key: &Key| {
            change_set.revert_item(key);
            change_set.revert_item(&Kind::Placement.key(&key.name));
        };
        self.modify_rule(name, expect, "Reverted", revert).await
    }

    async fn modify_rule(
        &self,
        name: &str,
        expect: Expect,
        verb: &'static str,
        apply: fn(&mut ChangeSet<'_>, &Key),
    ) -> Result<Option<Change>> {
        let key = Kind::Rule.key(name);
        let modify = move |change_set: &mut ChangeSet<'_>| {
            if !change_set.has_stored_edit(&key) {
                change_set.old.require_rule(&key.name)?;
            }
            change_set.check_precondition(&key, &expect, false)?;
            apply(change_set, &key);
            change_set.repair_placements()?;
            Ok((format!("{verb} {key}"), ()))
        };
        Ok(self.commit_edits(None, modify).await?.1)
    }
}
