//! Describes the changes to rules that restart usage from zero.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use super::RETENTION_MS;
use super::counter_layout::{LayoutDiff, RuleLayout};
use crate::clock::Millis;

const MAX_RULES_NAMED: usize = 5;
const MAX_REMEMBERED_RULES: usize = 16;

/// The rules that were added or removed on their own within the last hour. The admin API renames a
/// rule in two changes, and the second is recognized by these.
#[derive(Debug, Default)]
pub(crate) struct RuleChanges(VecDeque<UnpairedRule>);

#[derive(Debug)]
struct UnpairedRule {
    rule: RuleLayout,
    is_added: bool,
    at: Millis,
}

impl RuleChanges {
    /// Returns a message that names the rules whose usage `diff` restarts, if there are any.
    pub fn describe_resets(&self, diff: &LayoutDiff<'_>, now: Millis) -> Option<String> {
        let resets = (diff.reset.iter())
            .map(|(rule, cause)| format!("rule `{}`, as {cause}", rule.display_name));
        let renames = self.find_renames(diff, now).into_iter().map(|[old, new]| {
            format!("rule `{}`, as it appears to replace `{}`", new.display_name, old.display_name)
        });
        let mut causes = Vec::from_iter(resets.chain(renames));
        causes.sort_unstable();
        if let omitted_count @ 1.. = causes.len().saturating_sub(MAX_RULES_NAMED) {
            causes.truncate(MAX_RULES_NAMED);
            causes.push(format!("and {omitted_count} more"));
        }
        (!causes.is_empty()).then(|| format!("usage restarts from zero for {}", causes.join("; ")))
    }

    /// Remembers the rule that `diff` adds or removes, if that may be the first half of a rename.
    pub fn record_diff(&mut self, diff: &LayoutDiff<'_>, now: Millis) {
        let renames = self.find_renames(diff, now);
        let changed = renames.as_flattened().iter().chain(&diff.added).chain(&diff.removed);
        let changed_names = BTreeSet::from_iter(changed.map(|rule| rule.display_name.clone()));
        let is_changed =
            |unpaired: &UnpairedRule| changed_names.contains(&unpaired.rule.display_name);
        // A change that completes a rename, or that restores a removed rule, begins no rename.
        let is_complete = !renames.is_empty()
            || self.0.iter().any(|unpaired| !unpaired.is_added && is_changed(unpaired));
        self.0.retain(|unpaired| !is_changed(unpaired));
        if is_complete {
            return;
        }
        if let ([rule], []) | ([], [rule]) = (&diff.added[..], &diff.removed[..]) {
            let is_added = diff.removed.is_empty();
            self.0.push_front(UnpairedRule { rule: (*rule).clone(), is_added, at: now });
            self.0.truncate(MAX_REMEMBERED_RULES);
        }
    }

    /// Pairs removed rules with added ones that have the same signature, as `[old, new]`.
    fn find_renames<'a>(&'a self, diff: &LayoutDiff<'a>, now: Millis) -> Vec<[&'a RuleLayout; 2]> {
        let list_recent = |is_added: bool| {
            let is_recent = move |unpaired: &&UnpairedRule| {
                unpaired.is_added == is_added && now.since(unpaired.at) < RETENTION_MS
            };
            Vec::from_iter(self.0.iter().filter(is_recent).map(|unpaired| &unpaired.rule))
        };
        match (&diff.removed[..], &diff.added[..]) {
            ([], added) => pair_rules(&list_recent(false), added),
            (removed, []) => pair_rules(removed, &list_recent(true)),
            // One removed rule and one added rule are a rename, whatever else differs.
            (&[old], &[new]) => vec![[old, new]],
            (removed, added) => pair_rules(removed, added),
        }
    }
}

fn pair_rules<'a>(
    removed: &[&'a RuleLayout],
    added: &[&'a RuleLayout],
) -> Vec<[&'a RuleLayout; 2]> {
    let mut candidates = BTreeMap::<_, Vec<_>>::new();
    for &old in removed {
        candidates.entry(old.signature()).or_default().push(old);
    }
    // Adding a rule and removing it again, or the reverse, is not a rename.
    let find_pair = |&new: &&'a RuleLayout| {
        let candidates = candidates.get_mut(&new.signature())?;
        let index = candidates.iter().rposition(|old| old.display_name != new.display_name)?;
        Some([candidates.swap_remove(index), new])
    };
    added.iter().filter_map(find_pair).collect()
}
