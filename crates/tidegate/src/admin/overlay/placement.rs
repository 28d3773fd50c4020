//! The order of rules, which decides within a group.
//!
//! In the default order, the file's rules come first and added rules follow. A *placement* moves one
//! rule directly before another, its target, so the other rules still follow edits to the file.

use std::collections::{BTreeMap, HashMap, HashSet};

use super::{Conflicts, Overlay};
use crate::admin::item::{Item, Key, Kind, Origin, ParsedItem};
use crate::policy::Position;

/// The target of each moved rule.
type Targets<'a> = BTreeMap<&'a str, &'a str>;

/// The result of all placements. It depends only on the rules that they name.
#[derive(Default)]
pub struct Placement {
    named_rules: HashSet<String>,
    positions: HashMap<String, Position>,
    /// The placements whose target is inactive.
    pub conflicts: Conflicts,
    /// Whether some placement has no effect, other than that of an unfit rule.
    has_stale: bool,
}

impl Placement {
    pub(super) fn new(overlay: &Overlay) -> Self {
        let mut placement = Self::default();
        let mut targets = Targets::new();
        for Item { key, parsed, .. } in overlay.iter_edited_items(Kind::Placement) {
            placement.named_rules.insert(key.name.clone());
            if let Some(ParsedItem::Before(target)) = parsed {
                placement.named_rules.insert(target.to_string());
                targets.insert(&key.name, target);
            }
        }
        let find_rule = |name: &str| overlay.active_item(&Kind::Rule.key(name));
        let mut rules =
            Vec::from_iter(placement.named_rules.iter().filter_map(|name| find_rule(name)));
        rules.sort_unstable_by_key(|rule| rule.position);

        let is_unmoved = |rule: &&Item| !targets.contains_key(&*rule.key.name);
        let reachable = compute_positions(&rules, &targets, is_unmoved);
        let is_orphaned = |rule: &&Item| !reachable.contains_key(&rule.key.name);
        for rule in rules.iter().copied().filter(is_orphaned) {
            let key = Kind::Placement.key(&rule.key.name);
            let cause = format!("it is before `{}`, which no longer exists", targets[&*key.name]);
            placement.conflicts.insert(key.to_stored(), overlay.create_error(&key, &cause));
        }
        // An orphaned rule stays at its default position.
        placement.positions =
            compute_positions(&rules, &targets, |rule| is_unmoved(rule) || is_orphaned(rule));
        placement.has_stale = placement.conflicts.len() > 0
            || (overlay.list_moved_rules())
                .any(|name| find_rule(name).is_none() || !targets.contains_key(name));
        placement
    }

    /// Returns whether the change of `key` from `old` to `new` can change the placement.
    pub(super) fn is_affected(old: &Overlay, new: &Overlay, key: &Key) -> bool {
        let get_state = |overlay: &Overlay| {
            let Item { position, origin, .. } = overlay.item(key)?;
            Some((*position, origin.is_active(), *origin == Origin::Unfit))
        };
        match key.kind {
            Kind::Placement => true,
            Kind::Rule => {
                old.placement.named_rules.contains(&key.name) && get_state(old) != get_state(new)
            }
            _ => false,
        }
    }

    /// Returns the position of `item` in the policy.
    pub(super) fn position(&self, item: &Item) -> Position {
        let moved = self.positions.get(&item.key.name).filter(|_| item.key.kind == Kind::Rule);
        moved.copied().unwrap_or(item.position)
    }

    /// Returns the rules whose positions may differ in `other`.
    pub(super) fn list_moved_rules<'a>(&'a self, other: &'a Self) -> impl Iterator<Item = Key> {
        let names = self.positions.keys().chain(other.positions.keys());
        let moved = names.filter(|name| self.positions.get(*name) != other.positions.get(*name));
        moved.map(|name| Kind::Rule.key(name))
    }
}

impl Overlay {
    /// Returns the rules that have a placement, except unfit ones, which retain theirs until they fit.
    pub fn list_moved_rules(&self) -> impl Iterator<Item = &str> {
        let is_unfit = |name: &str| {
            self.item(&Kind::Rule.key(name)).is_some_and(|rule| rule.origin == Origin::Unfit)
        };
        let names = self.iter_edited_items(Kind::Placement).map(|item| &*item.key.name);
        names.filter(move |name| !is_unfit(name))
    }

    /// Returns whether the placement of one of [`list_moved_rules`](Self::list_moved_rules) has no effect.
    pub fn has_stale_placement(&self) -> bool {
        self.placement.has_stale
    }
}

/// Returns the position of each rule that is a root, or whose chain of targets leads to one. A root has
/// its default position, and its descendants have those directly below. `rules` must be sorted.
fn compute_positions(
    rules: &[&Item],
    targets: &Targets<'_>,
    is_root: impl Fn(&&Item) -> bool,
) -> HashMap<String, Position> {
    let mut children = HashMap::<&str, Vec<&str>>::new();
    for rule in rules.iter().filter(|rule| !is_root(rule)) {
        children.entry(targets[&*rule.key.name]).or_default().push(&rule.key.name);
    }
    let mut positions = HashMap::new();
    for root in rules.iter().filter(|rule| is_root(rule)) {
        // This does not recurse, as a chain may be as long as the file.
        let mut stack = vec![&*root.key.name];
        let mut position = root.position;
        while let Some(name) = stack.pop() {
            positions.insert(name.to_owned(), position);
            position.0 -= 1;
            stack.extend(children.get(name).into_iter().flatten());
        }
    }
    positions
}

/// Returns the placements that turn `default_order` into `requested_order`.
pub fn compute_placements<'a>(
    default_order: &[&str],
    requested_order: &'a [String],
) -> Targets<'a> {
    let default_indices: HashMap<&str, usize> = default_order.iter().copied().zip(0..).collect();
    let mut targets = Targets::new();
    let mut last_unmoved_index = usize::MAX;
    for (index, name) in requested_order.iter().enumerate().rev() {
        match default_indices.get(&**name) {
            Some(&default_index) if default_index < last_unmoved_index => {
                last_unmoved_index = default_index;
            }
            _ => targets.extend(requested_order.get(index + 1).map(|next| (&**name, &**next))),
        }
    }
    targets
}
