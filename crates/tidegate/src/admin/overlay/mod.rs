//! A gate's base policy with the database's edits applied.
//!
//! An overlay is immutable. [`Overlay::update`] derives the next one by resolving only the edits that
//! changed or expired, and shares everything else.

mod placement;
mod resolve;

use std::collections::BTreeSet;
use std::sync::{Arc, OnceLock};

use placement::Placement;
pub use placement::compute_placements;
use resolve::EditConflict;
use serde_json::Value;

use super::document::Document;
use super::item::{Item, Key, Kind, Origin, ParsedItem};
use super::secrets::redact_for_display;
use super::{AdminError, Result};
use crate::clock::{MAX_SKEW_MS, Millis};
use crate::database::changes::{Edits, PersistentMap};
use crate::policy::{Policy, PolicyChanges, Position};

/// The conflicts, by the stored keys of their edits.
type Conflicts = PersistentMap<String, Arc<EditConflict>>;

#[derive(Clone)]
pub(super) struct Overlay {
    pub base: Arc<Policy>,
    /// It is parsed on first use, as most gates never need it.
    document: Arc<OnceLock<Document>>,
    /// The stored edits, including any that have expired.
    pub edits: Arc<Edits>,
    pub now: Millis,
    pub policy: Arc<Policy>,
    /// The items that differ from the file's.
    edited_items: PersistentMap<Key, Arc<Item>>,
    /// The items that the file lacks, by rank.
    added_keys: PersistentMap<(u64, Key), ()>,
    placement: Arc<Placement>,
    conflicts: Conflicts,
}

impl Overlay {
    /// Creates an overlay with no edits.
    pub fn new(base: Arc<Policy>) -> Self {
        let base = base.with_default_positions();
        Self {
            policy: base.clone(),
            base,
            document: Arc::default(),
            edits: Arc::default(),
            now: Millis(0),
            edited_items: PersistentMap::default(),
            added_keys: PersistentMap::default(),
            placement: Arc::default(),
            conflicts: Conflicts::default(),
        }
    }

    /// Returns whether [`update`](Self::update) could return a different overlay.
    pub fn is_outdated(&self, edits: &Arc<Edits>, now: Millis) -> bool {
        !Arc::ptr_eq(edits, &self.edits)
            || now + MAX_SKEW_MS < self.now
            || edits.list_expiring(self.now + 1, now).next().is_some()
    }

    /// Returns the overlay of `edits` at `now` on the same base policy.
    pub fn update(&self, edits: Arc<Edits>, now: Millis) -> Self {
        let mut stored_keys = self.edits.list_changed(&edits);
        // The clock may have moved in either direction.
        stored_keys.extend(edits.list_expiring(self.now.min(now) + 1, self.now.max(now)));
        let mut new = Self { edits: edits.clone(), now, ..self.clone() };
        let mut changed_keys = BTreeSet::new();
        for stored_key in stored_keys {
            changed_keys.extend(new.resolve_edit(stored_key));
        }
        if changed_keys.is_empty() {
            return new;
        }
        new.assign_added_positions(self, &mut changed_keys);
        if changed_keys.iter().any(|key| Placement::is_affected(self, &new, key)) {
            new.placement = Placement::new(&new).into();
            changed_keys.extend(new.placement.list_moved_rules(&self.placement));
        }
        new.policy = match new.edited_items.len() {
            0 => new.base.clone(),
            _ => self.policy.with_changes(new.list_policy_changes(self, &changed_keys)).into(),
        };
        new
    }

    /// Positions the added items among `changed_keys`. Items of equal rank are ordered by key, so one
    /// can shift others, which are then added to `changed_keys`.
    fn assign_added_positions(&mut self, old: &Self, changed_keys: &mut BTreeSet<Key>) {
        let get_rank = |overlay: &Self, key| overlay.edited_items.get(key)?.rank;
        let mut changed_ranks = BTreeSet::new();
        for key in &*changed_keys {
            if let Some(rank) = get_rank(old, key) {
                self.added_keys.remove(&(rank, key.clone()));
                changed_ranks.insert(rank);
            }
            if let Some(rank) = get_rank(self, key) {
                self.added_keys.insert((rank, key.clone()), ());
                changed_ranks.insert(rank);
            }
        }
        for rank in changed_ranks {
            let entries = self.added_keys.iter_from(&(rank, Kind::Rule.key("")));
            let tied = entries.take_while(|((other_rank, _), ())| *other_rank == rank);
            for (((_, key), ()), ordinal) in tied.zip(1u128..) {
                let item = self.edited_items.get_mut(key).expect("each added key has an item");
                // Added items follow the file's. The low 32 bits are for the rules moved before one.
                let position = Position(1 << 127 | u128::from(rank) << 64 | ordinal << 32);
                Arc::make_mut(item).position = position;
                changed_keys.insert(key.clone());
            }
        }
    }

    /// Returns the changes that turn the policy of `old` into this overlay's.
    fn list_policy_changes(&self, old: &Self, changed_keys: &BTreeSet<Key>) -> PolicyChanges {
        let mut changes = PolicyChanges::default();
        for item in changed_keys.iter().filter_map(|key| old.active_item(key)) {
            for position in old.list_positions(item) {
                match item.key.kind {
                    Kind::Rule => _ = changes.rules.insert(position, None),
                    Kind::Exempt => _ = changes.exempt.insert(position, None),
                    Kind::Deny => _ = changes.deny.insert(position, None),
                    Kind::Placement | Kind::Setting => {}
                }
            }
        }
        for key in changed_keys {
            let positions = self.item(key).into_iter().flat_map(|item| self.list_positions(item));
            match self.find_parsed_item(key) {
                Some(ParsedItem::Rule(rule)) => {
                    changes.rules.extend(positions.take(1).zip([Some(*rule)]));
                }
                Some(ParsedItem::Entry(entry)) => {
                    let is_exempt = key.kind == Kind::Exempt;
                    let list = if is_exempt { &mut changes.exempt } else { &mut changes.deny };
                    list.extend(positions.map(|position| (position, Some((*entry).clone()))));
                }
                Some(ParsedItem::Enabled(is_enabled)) => changes.is_enabled = Some(is_enabled),
                Some(ParsedItem::Response(response)) => changes.response = Some(*response),
                Some(ParsedItem::Before(_)) | None => {}
            }
        }
        changes
    }

    /// Returns what the item at `key` contributes to the policy.
    fn find_parsed_item(&self, key: &Key) -> Option<ParsedItem> {
        let item = self.item(key);
        if let Some(parsed) = item.and_then(|item| item.parsed.clone()) {
            return Some(parsed);
        }
        let is_deleted = item.is_some_and(|item| item.origin == Origin::Deleted);
        let index = self.active_item(key).map(|item| item.position.to_index());
        let [exempt, deny] = self.base.lists();
        Some(match key.kind {
            Kind::Rule => ParsedItem::Rule(self.base.rules()[index?].clone().into()),
            Kind::Exempt => ParsedItem::Entry(exempt[index?].clone().into()),
            Kind::Deny => ParsedItem::Entry(deny[index?].clone().into()),
            Kind::Placement => return None,
            Kind::Setting if key.name == "enabled" => {
                ParsedItem::Enabled(is_deleted || self.base.is_enabled())
            }
            Kind::Setting if is_deleted => ParsedItem::Response(Box::default()),
            Kind::Setting => ParsedItem::Response(self.base.default_response().clone().into()),
        })
    }

    /// Returns the position of `item` in the policy, and that of each duplicate in the file.
    fn list_positions(&self, item: &Item) -> impl Iterator<Item = Position> {
        let duplicates = self.document().duplicate_positions.get(&item.key);
        [self.placement.position(item)].into_iter().chain(duplicates.into_iter().flatten().copied())
    }
}

impl Overlay {
    pub fn document(&self) -> &Document {
        self.document.get_or_init(|| Document::from_policy(&self.base))
    }

    /// Fails unless the base policy was parsed from a rules file.
    pub fn require_source(&self) -> Result<()> {
        let message = "this gate's rules were built in code; use one that has a rules file";
        self.base.source.is_some().ok_or_else(|| AdminError::conflict(message))
    }

    pub fn item(&self, key: &Key) -> Option<&Item> {
        self.edited_items.get(key).map(|item| &**item).or_else(|| self.document().get(key))
    }

    pub fn active_item(&self, key: &Key) -> Option<&Item> {
        self.item(key).filter(|item| item.origin.is_active())
    }

    fn iter_edited_items(&self, kind: Kind) -> impl Iterator<Item = &Item> {
        let entries = self.edited_items.iter_from(&kind.key(""));
        entries.take_while(move |(key, _)| key.kind == kind).map(|(_, item)| &**item)
    }

    /// Returns the active items of `kind` in the policy's order, and then the inactive ones.
    pub fn list_items(&self, kind: Kind) -> impl Iterator<Item = &Item> {
        let is_unedited =
            |item: &&Item| item.key.kind == kind && self.edited_items.get(&item.key).is_none();
        let unedited = self.document().items.iter().filter(is_unedited);
        let mut items = Vec::from_iter(unedited.chain(self.iter_edited_items(kind)));
        items.sort_by_cached_key(|item| (!item.origin.is_active(), self.placement.position(item)));
        items.into_iter()
    }

    pub fn list_active_items(&self, kind: Kind) -> impl Iterator<Item = &Item> {
        self.list_items(kind).filter(|item| item.origin.is_active())
    }

    /// Returns the value of `item` with its secrets redacted.
    pub fn redact_item(&self, item: &Item) -> Value {
        redact_for_display(&self.base, item.key.kind, item.value.clone())
    }

    /// Returns the message of each conflict.
    pub fn list_conflicts(&self) -> impl Iterator<Item = &str> {
        let entries = self.conflicts.iter().chain(self.placement.conflicts.iter());
        entries.map(|(_, conflict)| &*conflict.message)
    }

    /// Returns the conflicts that `old` does not have, each with the stored key of its edit.
    pub fn list_new_conflicts<'a>(
        &'a self,
        old: &'a Self,
    ) -> impl Iterator<Item = &'a (String, Arc<EditConflict>)> {
        let placement_conflicts = self.placement.conflicts.difference(&old.placement.conflicts);
        self.conflicts.difference(&old.conflicts).chain(placement_conflicts)
    }

    /// Returns whether the edit at `stored_key` has no effect because of an error.
    pub fn has_error(&self, stored_key: &str) -> bool {
        let conflict =
            self.conflicts.get(stored_key).or_else(|| self.placement.conflicts.get(stored_key));
        conflict.is_some_and(|conflict| conflict.error.is_some())
    }
}
