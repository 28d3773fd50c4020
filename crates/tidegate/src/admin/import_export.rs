//! Exports and imports all rules and entries.

use std::collections::HashSet;

use serde_json::{Map, Value, json};

use super::change_set::{ChangeSet, EntryOptions};
use super::document::{apply_defaults, list_node_settings};
use super::item::{Item, Key, Kind, SETTINGS};
use super::overlay::Overlay;
use super::serialize::{Format, format_timestamp, to_value};
use super::size_limits::{check_edit_count, check_edit_length, parse_import};
use super::{Admin, AdminError, Change, Expect, Result, compute_short_digest};
use crate::config::node::{Fields, Node};
use crate::config::rules::read_defaults;
use crate::config::{ConfigError, KEYS};

impl Overlay {
    pub(super) fn export_item(&self, item: &Item) -> Value {
        let value = self.redact_item(item);
        let Some(expiry) = item.expires else { return value };
        let mut entry = json!({ "match": value, "expires": format_timestamp(expiry) });
        if let Some(note) = &item.note {
            entry["note"] = note.as_str().into();
        }
        entry
    }

    pub(super) fn export(&self) -> Value {
        let settings = self
            .list_active_items(Kind::Setting)
            .map(|item| (item.key.name.clone(), self.redact_item(item)));
        let mut file = Map::from_iter(settings);
        for (key, kind) in [("exempt", Kind::Exempt), ("deny", Kind::Deny), ("rules", Kind::Rule)] {
            let items =
                Vec::from_iter(self.list_active_items(kind).map(|item| self.export_item(item)));
            if !items.is_empty() || kind == Kind::Rule {
                file.insert(key.into(), items.into());
            }
        }
        file.into()
    }
}

fn compute_version(export: &Value) -> String {
    compute_short_digest(&export.to_string())
}

impl ChangeSet<'_> {
    fn import(&mut self, root: &Node) -> Result<()> {
        let file = root.fields(KEYS)?;
        for (key, value) in list_node_settings(&file) {
            let name = key.text()?;
            if self.old.document().node_settings.get(name) != Some(&to_value(value)?) {
                let problem = "belongs to each node, and differs from this node's; remove it";
                return Err(key.error(format_args!("`{name}` {problem}")).into());
            }
        }
        let order = self.import_rules(root, &file)?;
        let mut imported = HashSet::new();
        imported.extend(order.iter().map(|name| Kind::Rule.key(name)));
        for kind in [Kind::Exempt, Kind::Deny] {
            for entry in file.get(kind.as_str()).into_iter().flat_map(Node::items) {
                let key = self
                    .import_entry(kind, entry, &imported)
                    .map_err(|error| error.with_context(kind.as_str()));
                if let Some(key) = key? {
                    self.check_import_size(&key)?;
                    imported.insert(key);
                }
            }
        }
        for name in SETTINGS {
            let Some(node) = file.get(name) else { continue };
            let result = self.validate_item(Kind::Setting.key(name), node.clone());
            let (key, value) = result.map_err(|error| error.with_context(name))?;
            self.set_item(&key, Some(value), EntryOptions::default());
            imported.insert(key);
        }
        let kinds = [Kind::Rule, Kind::Exempt, Kind::Deny, Kind::Setting];
        let old = self.old;
        for item in kinds
            .into_iter()
            .flat_map(|kind| old.list_items(kind))
            .filter(|item| !imported.contains(&item.key))
        {
            self.set_item(&item.key, None, EntryOptions::default());
            self.check_import_size(&item.key)?;
        }
        self.reorder_rules(|names| {
            *names = order;
            Ok(())
        })
    }

    /// Stops an import as soon as its result cannot be stored. `key` is the item that was just set.
    fn check_import_size(&self, key: &Key) -> Result<()> {
        // The import may still remove every stored edit.
        let stored_count = self.old.edits.len();
        check_edit_count(self.edits.len().saturating_sub(stored_count), stored_count)?;
        self.edits.get(&key.to_stored()).map_or(Ok(()), |edit| check_edit_length(key, edit))
    }

    /// Imports the rules of `file`, and returns their names in order.
    fn import_rules(&mut self, root: &Node, file: &Fields<'_>) -> Result<Vec<String>> {
        let missing =
            || root.error("the `rules` list is missing; write `rules: []` to limit nothing");
        let rules = file.read("rules", Node::list)?.ok_or_else(missing)?;
        let defaults = read_defaults(file.get("defaults"))?.entries;
        let mut names = Vec::new();
        let mut seen = HashSet::new();
        for (node, number) in rules.iter().zip(1..) {
            let result = apply_defaults(node, defaults)
                .and_then(|node| self.validate_item(Kind::Rule.key(""), node));
            let (key, value) =
                result.map_err(|error| error.with_context(format_args!("rule {number}")))?;
            if !seen.insert(key.name.clone()) {
                let name = value["name"].as_str().unwrap_or_default();
                return Err(node
                    .error(format_args!("two rules are called `{name}`; rename one"))
                    .into());
            }
            self.set_item(&key, Some(value), EntryOptions::default());
            self.check_import_size(&key)?;
            names.push(key.name);
        }
        Ok(names)
    }

    /// Imports `entry` and returns its key, unless it has expired or is already among the
    /// `imported` keys.
    fn import_entry(
        &mut self,
        kind: Kind,
        entry: &Node,
        imported: &HashSet<Key>,
    ) -> Result<Option<Key>, ConfigError> {
        let (matching, mut options) = EntryOptions::parse(entry)?;
        let (key, value) = self.validate_item(kind.key(""), matching.clone())?;
        if options.expires.is_some_and(|at| at <= self.old.now) || imported.contains(&key) {
            return Ok(None);
        }
        options.note = options.note.or_else(|| self.old.item(&key)?.note.clone());
        self.set_item(&key, Some(value), options);
        Ok(Some(key))
    }
}

impl Admin {
    /// Returns the active `enabled`, `response`, `exempt`, `deny` and `rules` with their secrets
    /// redacted, and their version.
    ///
    /// # Errors
    ///
    /// Fails if the gate's rules were built in code.
    pub async fn export(&self, format: Format) -> Result<(String, String), AdminError> {
        self.read_overlay(move |overlay| {
            let export = overlay.export();
            Ok((format.serialize(&export), compute_version(&export)))
        })
        .await
    }

    /// Replaces the keys that [`export`](Self::export) returns with those of `text`, which is a
    /// rules file or an export, in one change.
    ///
    /// # Errors
    ///
    /// Fails if `text` is invalid or too large, if it has another key that differs from this node's
    /// file, or if `expect` does not hold.
    pub async fn import(&self, text: &str, expect: Expect) -> Result<Option<Change>, AdminError> {
        // Imports run one at a time, as a parsed import takes many times the memory of its text.
        let _guard = self.policy_sync()?.import_lock.lock().await;
        let text = text.to_owned();
        let root = self.read_overlay(move |overlay| Ok(parse_import(&text, overlay)?)).await?;
        let modify = move |change_set: &mut ChangeSet<'_>| {
            change_set.import(&root)?;
            drop(root);
            let overwrites = change_set
                .old
                .edits
                .iter()
                .any(|(item, expiry)| change_set.edits.get(item) != Some(expiry));
            expect.check(
                "the set of rules",
                Some(&compute_version(&change_set.old.export())),
                overwrites,
            )?;
            Ok(("Imported the rules".to_owned(), ()))
        };
        Ok(self.commit_edits(None, modify).await?.1)
    }
}
