//! Resolves one stored edit against the rules file.

use std::fmt::Display;
use std::sync::Arc;

use serde_json::Value;

use super::Overlay;
use crate::admin::item::{Edit, Item, Key, Kind, Origin, ParsedItem};
use crate::admin::secrets::compute_fingerprint;
use crate::admin::serialize::to_node;
use crate::clock::Millis;
use crate::policy::Position;

/// A conflict between a stored edit and the rules file.
#[derive(PartialEq, Eq)]
pub struct EditConflict {
    pub message: String,
    /// If the edit has no effect, its item and the cause.
    pub error: Option<String>,
}

impl Overlay {
    /// Replaces the item and the conflict at `stored_key` with those of its current edit. It returns
    /// the parsed key, if that is valid.
    pub(super) fn resolve_edit(&mut self, stored_key: &str) -> Option<Key> {
        let key = Key::from_stored(stored_key);
        let edit = self.edits.get(stored_key).map(serde_json::from_str::<Edit>);
        let (item, conflict) = match (&key, edit) {
            (_, None) => (None, None),
            (Some(key), Some(Ok(edit))) => self.apply_edit(key, edit),
            _ => (None, Some(self.create_error(stored_key, "it is unreadable"))),
        };
        match conflict {
            Some(conflict) => self.conflicts.insert(stored_key.to_owned(), conflict),
            None => _ = self.conflicts.remove(stored_key),
        }
        let key = key?;
        match item {
            Some(item) => self.edited_items.insert(key.clone(), item.into()),
            None => _ = self.edited_items.remove(&key),
        }
        Some(key)
    }

    /// Returns the edited item, or `None` if the file's item stays as it is, and any conflict.
    fn apply_edit(&self, key: &Key, edit: Edit) -> (Option<Item>, Option<Arc<EditConflict>>) {
        let expires = edit.expires.map(Millis);
        let file_item = self.document().get(key);
        if expires.is_some_and(|expiry| expiry <= self.now) {
            return (None, None);
        }
        let Some(value) = &edit.value else {
            let Some(file_item) = file_item else { return (None, None) };
            let item = Item { origin: Origin::Deleted, ..file_item.clone() };
            return (Some(item), self.detect_drift(key, &edit));
        };
        let item = Item {
            rank: file_item.is_none().then(|| edit.pack_rank()),
            ..Item::new(
                key.clone(),
                value.clone(),
                file_item.map_or(Position(0), |item| item.position),
            )
        };
        match self.parse_value(key, value) {
            Ok(parsed) => {
                let conflict = self.detect_drift(key, &edit);
                let origin = if file_item.is_some() { Origin::Replaced } else { Origin::Added };
                let item = Item { origin, expires, note: edit.note, parsed: Some(parsed), ..item };
                (Some(item), conflict)
            }
            Err(cause) => {
                let item = file_item.is_none().then(|| Item { origin: Origin::Unfit, ..item });
                (item, Some(self.create_error(to_display_key(key, &edit), &cause)))
            }
        }
    }

    fn parse_value(&self, key: &Key, value: &Value) -> Result<ParsedItem, String> {
        let node = self.document().variables.expand(key, to_node(value));
        match node.and_then(|node| key.parse_node(&node)) {
            Ok(ParsedItem::Rule(rule)) if rule.name() != key.name => {
                Err("its name has changed".to_owned())
            }
            result => result.map_err(|error| error.message().to_owned()),
        }
    }

    /// Returns a conflict if the file's item has changed since `edit` was made, and differs from it.
    fn detect_drift(&self, key: &Key, edit: &Edit) -> Option<Arc<EditConflict>> {
        if self.base.source.is_none() || key.kind.is_entry() {
            return None;
        }
        let file_fingerprint = self.document().compute_fingerprint(key);
        let edit_fingerprint =
            edit.value.as_ref().map(|value| compute_fingerprint(key.kind, value));
        if file_fingerprint == edit.base
            || file_fingerprint == edit_fingerprint
            || self.document().compute_unordered_fingerprint(key) == edit.base
        {
            return None;
        }
        let message = self.base.name_redactor.redact(format_args!(
            "{} has changed in the rules file since it was changed through the admin API; the \
             stored change stays active, so repeat it to confirm it, or revert it",
            to_display_key(key, edit)
        ));
        Some(EditConflict { message, error: None }.into())
    }

    /// Creates the conflict of an edit to `item` that has no effect.
    pub(super) fn create_error(&self, item: impl Display, cause: &str) -> Arc<EditConflict> {
        let redactor = &self.base.name_redactor;
        Arc::new(EditConflict {
            message: redactor
                .redact(format_args!("the stored change to {item} is inactive: {cause}")),
            error: Some(redactor.redact(format_args!("{item}: {cause}"))),
        })
    }
}

/// Returns `key` with a rule's unexpanded name. The expanded one may come from a variable that the
/// file no longer uses, and that is therefore not redacted.
fn to_display_key(key: &Key, edit: &Edit) -> Key {
    let name = edit.value.as_ref().and_then(|value| value["name"].as_str());
    key.kind.key(name.filter(|_| key.kind == Kind::Rule).unwrap_or(&key.name))
}
