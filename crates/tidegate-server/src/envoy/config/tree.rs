//! A domain's descriptor tree, and the lookup of a request's limit in it.

use std::collections::BTreeSet;
use std::fmt::Write;

use foldhash::HashMap;
use prost_types::Struct;
use tidegate::internal::Glob;
use tidegate::policy::Rule;
use tidegate_rls::Entry;

/// A node is identified by its label: its key, or its key and value joined by `_`. As in
/// envoyproxy/ratelimit, `a_b`=`c` therefore matches the node of `a`=`b_c`.
#[derive(Debug, Default)]
pub struct Node {
    children: HashMap<String, Node>,
    /// The labels of the children that have a `*`, in the order of the file.
    wildcards: Vec<(Glob, String)>,
    /// Whether all values that match its wildcard share one counter.
    pub shares_threshold: bool,
    pub leaf: Option<Box<Leaf>>,
}

/// A node's `rate_limit` and its sibling settings.
#[derive(Debug)]
pub struct Leaf {
    /// `None` if it is unlimited.
    pub rule: Option<Rule>,
    /// The limit's name, which may be empty.
    pub name: String,
    pub replaces: Vec<String>,
    pub is_quota: bool,
    pub metadata: Option<Struct>,
}

impl Node {
    /// Adds a child. Returns false if a child with `label` already exists.
    pub fn insert_child(&mut self, label: String, child: Self) -> bool {
        if label.contains('*') {
            self.wildcards.push((Glob::new(&label), label.clone()));
        }
        self.children.insert(label, child).is_none()
    }

    /// Adds to `names` each rule under `previous` whose node now has a rule with other counters.
    pub fn collect_restarted_rules(&self, previous: &Self, names: &mut BTreeSet<&'static str>) {
        let get_counter_id = |node: &Self| {
            let rule = node.leaf.as_ref()?.rule.as_ref()?;
            Some((rule.name(), rule.limit().quotas().first()?.period()))
        };
        if let Some(previous_id @ (name, _)) = get_counter_id(previous)
            && get_counter_id(self).is_some_and(|id| id != previous_id)
        {
            names.insert(name);
        }
        for (label, child) in &self.children {
            if let Some(previous_child) = previous.children.get(label) {
                child.collect_restarted_rules(previous_child, names);
            }
        }
    }

    /// Returns the limit of the node that the last entry reaches, and its counter key. Each entry
    /// selects its best matching child, without backtracking.
    pub fn find(&self, domain: &str, entries: &[Entry]) -> Option<(&Leaf, String)> {
        let mut node = self;
        let mut key = start_key(domain, entries);
        for entry in entries {
            let start = key.len();
            let key_end = push_label(&mut key, entry);
            let label = &key[start..];
            let wildcard = || node.wildcards.iter().find(|(glob, _)| glob.matches(label));
            node = match node.children.get(label) {
                Some(exact) => exact,
                None if let Some((_, pattern)) = wildcard() => {
                    let child = &node.children[pattern];
                    if child.shares_threshold {
                        key.replace_range(start.., pattern);
                    }
                    child
                }
                None => node.children.get(&key[start..key_end])?,
            };
            end_part(&mut key, start);
        }
        Some((node.leaf.as_deref()?, key))
    }
}

/// Builds the counter key for exactly these entries: the domain, and then each entry's label.
pub fn build_counter_key(domain: &str, entries: &[Entry]) -> String {
    let mut key = start_key(domain, entries);
    for entry in entries {
        let start = key.len();
        push_label(&mut key, entry);
        end_part(&mut key, start);
    }
    key
}

fn start_key(domain: &str, entries: &[Entry]) -> String {
    const SEPARATOR_BYTES: usize = 8;
    let label_bytes: usize =
        entries.iter().map(|entry| entry.key.len() + entry.value.len() + SEPARATOR_BYTES).sum();
    let mut key = String::with_capacity(domain.len() + SEPARATOR_BYTES + label_bytes);
    key.push_str(domain);
    end_part(&mut key, 0);
    key
}

/// Appends the label of `entry` to `key`, and returns the offset at which the entry's key ends.
fn push_label(key: &mut String, entry: &Entry) -> usize {
    key.push_str(&String::from_utf8_lossy(&entry.key));
    let key_end = key.len();
    key.extend(["_", &String::from_utf8_lossy(&entry.value)]);
    key_end
}

/// Terminates a part with its start offset, so that one value cannot be read as two.
fn end_part(key: &mut String, start: usize) {
    let _ = write!(key, "/{start};");
}
