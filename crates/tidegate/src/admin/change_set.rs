//! Uncommitted edits to the rules, and the transaction that commits them.

use std::cell::OnceCell;
use std::collections::HashSet;
use std::sync::Arc;

use serde_json::Value;

use super::error::to_unsaved_error;
use super::history::{Change, ChangeSummary, Step};
use super::item::{Edit, Item, Key, Kind, ParsedItem};
use super::overlay::{Overlay, compute_placements};
use super::secrets::{HiddenPatterns, compute_fingerprint, redact_for_storage};
use super::serialize::{Format, to_value};
use super::size_limits::{check_edit_count, check_edit_length};
use super::{Admin, AdminError, Result, run_blocking};
use crate::clock::Millis;
use crate::config::node::{Node, Value as Tree};
use crate::config::rules::HIDDEN_PREFIX;
use crate::config::{ConfigError, check_store};
use crate::database::changes::{Edits, StepRow};
use crate::gate::Gate;
use crate::policy::parse_digest;

pub struct ChangeSet<'a> {
    /// The committed state, which no other change can modify until the transaction ends.
    pub old: &'a Overlay,
    pub edits: Edits,
    last_preview: Overlay,
    change_id: u64,
    hidden_patterns: OnceCell<HiddenPatterns>,
}

/// The fields that only a list entry has.
#[derive(Clone, Default, PartialEq)]
pub struct EntryOptions {
    pub expires: Option<Millis>,
    pub note: Option<String>,
}

impl ChangeSet<'_> {
    /// Validates an item from an operator, and returns its key and its stored form. The name of a rule or
    /// an entry comes from `node`, and may be empty in `key`.
    pub fn validate_item(&self, mut key: Key, mut node: Node) -> Result<(Key, Value), ConfigError> {
        let own_patterns = HiddenPatterns::new(self.old.item(&key));
        self.restore_patterns(key.kind, &mut node, &own_patterns);
        let parsed = key.parse_node(&self.old.document().variables.expand(&key, node.clone())?)?;
        let value = redact_for_storage(&self.old.base, key.kind, to_value(&node)?);
        match parsed {
            ParsedItem::Rule(rule) => key.name = rule.name().into(),
            ParsedItem::Entry(_) => key.name = compute_fingerprint(key.kind, &value),
            _ => {}
        }
        Ok((key, value))
    }

    /// Replaces each `hidden:` token in `node` with its pattern. Every item is searched only for a token
    /// that `own_patterns` lacks.
    fn restore_patterns(&self, kind: Kind, node: &mut Node, own_patterns: &HiddenPatterns) {
        let Tree::Map(entries) = &mut node.value else { return };
        let collect_patterns = || {
            let kinds = [Kind::Rule, Kind::Exempt, Kind::Deny].into_iter();
            HiddenPatterns::new(kinds.flat_map(|kind| self.old.list_items(kind)))
        };
        for (key, value) in entries {
            let key = key.text().unwrap_or_default();
            for item in value.items_mut() {
                match &mut item.value {
                    Tree::Map(_) if kind == Kind::Rule && ["match", "except"].contains(&key) => {
                        self.restore_patterns(Kind::Deny, item, own_patterns);
                    }
                    Tree::Text(text)
                        if kind.is_entry() && parse_digest(text, HIDDEN_PREFIX).is_some() =>
                    {
                        let pattern = own_patterns.get(key, text).or_else(|| {
                            self.hidden_patterns.get_or_init(collect_patterns).get(key, text)
                        });
                        *text = pattern.unwrap_or(text).to_owned();
                    }
                    _ => {}
                }
            }
        }
    }

    pub fn has_stored_edit(&self, key: &Key) -> bool {
        self.old.edits.get(&key.to_stored()).is_some()
    }

    /// Sets the item at `key` to `value`, or deletes it. An item that equals the file's needs no edit.
    pub fn set_item(&mut self, key: &Key, value: Option<Value>, options: EntryOptions) {
        let base = self.old.document().compute_fingerprint(key);
        let fingerprint = value.as_ref().map(|value| compute_fingerprint(key.kind, value));
        if base == fingerprint && options.expires.is_none() {
            return self.revert_item(key);
        }
        let stored_key = key.to_stored();
        let previous = self.edits.get(&stored_key).and_then(|edit| serde_json::from_str(edit).ok());
        let rank = previous.map_or((self.change_id, self.edits.len()), |edit: Edit| edit.rank);
        let expires = options.expires.map(|expiry| expiry.0);
        let edit = Edit { value, base, rank, expires, note: options.note };
        let json = serde_json::to_string(&edit).expect("serializing to memory cannot fail");
        self.edits.set(&stored_key, &json);
    }

    pub fn revert_item(&mut self, key: &Key) {
        self.edits.remove(&key.to_stored());
    }

    /// Returns the overlay that committing now would produce.
    pub fn preview(&mut self) -> Overlay {
        self.last_preview = self.last_preview.update(Arc::new(self.edits.clone()), self.old.now);
        self.last_preview.clone()
    }

    /// Rewrites the placements if one of them has lost its rule or its target.
    pub fn repair_placements(&mut self) -> Result<()> {
        if self.preview().has_stale_placement() { self.reorder_rules(|_| Ok(())) } else { Ok(()) }
    }

    /// Passes the names of the active rules to `reorder`, and stores placements for the resulting order.
    /// It takes time in proportion to the number of rules.
    pub fn reorder_rules(
        &mut self,
        reorder: impl FnOnce(&mut Vec<String>) -> Result<()>,
    ) -> Result<()> {
        let new = self.preview();
        let mut rules = Vec::from_iter(new.list_active_items(Kind::Rule));
        let get_name = |rule: &Item| rule.key.name.clone();
        let current_order = Vec::from_iter(rules.iter().copied().map(get_name));
        let mut order = current_order.clone();
        // The rules that were before a deleted rule keep their positions.
        if new.has_stale_placement() {
            let mut seen = HashSet::new();
            order = self.old.list_active_items(Kind::Rule).map(get_name).chain(order).collect();
            order.retain(|name| new.policy.rule(name).is_some() && seen.insert(name.clone()));
        }
        reorder(&mut order)?;
        if order == current_order && !new.has_stale_placement() {
            return Ok(());
        }
        rules.sort_by_key(|rule| rule.position);
        let default_order = Vec::from_iter(rules.iter().map(|rule| &*rule.key.name));
        let targets = compute_placements(&default_order, &order);
        for name in new.list_moved_rules().filter(|name| !targets.contains_key(name)) {
            self.revert_item(&Kind::Placement.key(name));
        }
        for (name, target) in targets {
            let target = target.replace("${", "$${");
            self.set_item(&Kind::Placement.key(name), Some(target.into()), EntryOptions::default());
        }
        Ok(())
    }

    /// Validates the result, and returns the change's summary and steps.
    fn finish(mut self, description: String, gate: &Gate) -> Result<(ChangeSummary, Vec<StepRow>)> {
        let old = self.old;
        let new = self.preview();
        for (stored_key, conflict) in new.list_new_conflicts(old) {
            if let Some(error) = conflict.error.as_ref().filter(|_| !old.has_error(stored_key)) {
                return Err(AdminError::conflict(format_args!("this would break {error}")));
            }
        }
        check_store(&new.policy, new.policy.iter_unshared_rules(&old.policy), gate.store())?;
        check_edit_count(new.edits.len(), old.edits.len())?;
        let mut summary = ChangeSummary::new(description);
        summary.set_warning(gate.describe_counter_resets(&old.policy, &new.policy));
        let mut rows = Vec::new();
        for stored_key in old.edits.list_changed(&new.edits) {
            let Some(key) = Key::from_stored(stored_key) else { continue };
            let [was, became] =
                [old, &new].map(|overlay| overlay.edits.get(stored_key).unwrap_or_default());
            check_edit_length(&key, became)?;
            rows.push(StepRow { item: stored_key.into(), was: was.into(), became: became.into() });
            summary.add_step(|| {
                let [before, after] = [old, &new].map(|overlay| {
                    Some(Format::Yaml.serialize(&overlay.export_item(overlay.active_item(&key)?)))
                });
                Step { what: key.to_string(), before, after }
            });
        }
        Ok((summary, rows))
    }
}

impl Admin {
    /// Commits the edits that `modify` makes, and deletes the expired ones. `modify` returns a
    /// description for the history, and a value for the caller.
    pub(super) async fn commit_edits<T: Send + 'static>(
        &self,
        undone_id: Option<u64>,
        modify: impl FnOnce(&mut ChangeSet<'_>) -> Result<(String, T)> + Send + 'static,
    ) -> Result<(T, Option<Change>)> {
        let overlay = self.gate.load_overlay();
        overlay.require_source()?;
        let database = self.require_writable_database().await?;
        let mut transaction = database.begin_change().await.map_err(to_unsaved_error)?;
        let stored_edits = transaction.read_edits().await.map_err(to_unsaved_error)?;
        let change_id = transaction.id;
        let gate = self.gate.clone();
        let (output, (summary, rows), purges) = run_blocking(move || {
            let now = gate.now();
            let mut edits = Edits::clone(&stored_edits);
            let mut purges = Vec::new();
            for item in stored_edits.list_expiring(Millis(0), now) {
                edits.remove(item);
                purges.push(StepRow {
                    item: item.into(),
                    was: String::new(),
                    became: String::new(),
                });
            }
            let old = &overlay.update(Arc::new(edits.clone()), now);
            let last_preview = old.clone();
            let mut change_set =
                ChangeSet { old, edits, last_preview, change_id, hidden_patterns: OnceCell::new() };
            let (description, output) = modify(&mut change_set)?;
            Ok((output, change_set.finish(description, &gate)?, purges))
        })
        .await?;
        if rows.is_empty() {
            return Ok((output, None));
        }
        if !purges.is_empty() {
            transaction.write_edits(&purges).await.map_err(to_unsaved_error)?;
        }
        transaction.write_edits(&rows).await.map_err(to_unsaved_error)?;
        let change = self.commit_change(transaction, summary, &rows, undone_id).await?;
        self.gate.sync_edits().await;
        Ok((output, Some(change)))
    }
}
