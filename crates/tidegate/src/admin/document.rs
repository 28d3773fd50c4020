//! A rules file, split into items.

use std::collections::HashMap;

use serde_json::Value;

use super::item::{Item, Key, Kind, SETTINGS};
use super::secrets::compute_fingerprint;
use super::serialize::{PLAN_ORDER_KEY, to_node, to_value};
use super::variables::Variables;
use crate::Algorithm;
use crate::config::node::{Fields, Node, Result, Value as Tree};
use crate::config::rules::read_defaults;
use crate::config::{KEYS, SourceText, yaml};
use crate::policy::{Policy, Position};

/// The items of a base policy. Those of a policy that was built in code have null values.
#[derive(Default)]
pub struct Document {
    /// The items of each kind are in the policy's order.
    pub items: Vec<Item>,
    indices: HashMap<Key, usize>,
    /// The further positions of each entry that the file lists more than once.
    pub duplicate_positions: HashMap<Key, Vec<Position>>,
    /// The fields of `defaults`.
    pub defaults: Vec<(Node, Node)>,
    /// The keys that belong to one node, such as `store`.
    pub node_settings: HashMap<String, Value>,
    pub variables: Variables,
}

/// Returns `rule` with `defaults` copied into it, so that it means the same on every node.
pub fn apply_defaults(rule: &Node, defaults: &[(Node, Node)]) -> Result<Node> {
    let mut entries = rule.entries()?.to_vec();
    let find_value = |entries: &[(Node, Node)], name: &str| {
        entries.iter().find(|(key, _)| key.text() == Ok(name)).map(|(_, value)| value.clone())
    };
    let algorithm = find_value(&entries, "algorithm").or_else(|| find_value(defaults, "algorithm"));
    let algorithm = algorithm.and_then(|node| node.parse().ok()).unwrap_or_default();
    let is_token_bucket = matches!(algorithm, Algorithm::TokenBucket);
    for (key, value) in defaults {
        let name = key.text()?;
        // A default `refill` applies only to token buckets.
        if find_value(&entries, name).is_none() && (is_token_bucket || name != "refill") {
            entries.push((key.clone(), value.clone()));
        }
    }
    let is_empty = |(key, value): &(Node, Node)| match key.text() {
        Ok("match") => value.entries().is_ok_and(<[_]>::is_empty),
        _ => value.is_empty(),
    };
    entries.retain(|entry| !is_empty(entry));
    Ok(Node::new(Tree::Map(entries), rule.position))
}

/// Returns the keys of `file` that no live change can modify.
pub fn list_node_settings<'a>(file: &Fields<'a>) -> impl Iterator<Item = &'a (Node, Node)> {
    let is_editable = |key: &str| {
        SETTINGS.contains(&key) || ["exempt", "deny", "defaults", "rules", "$schema"].contains(&key)
    };
    file.entries.iter().filter(move |(key, _)| !key.text().is_ok_and(is_editable))
}

impl Document {
    pub fn from_policy(policy: &Policy) -> Self {
        let source = SourceText::from_policy(policy);
        let parsed = source.and_then(|source| Self::parse(policy, source).ok());
        parsed.unwrap_or_else(|| Self::from_code(policy))
    }

    fn from_code(policy: &Policy) -> Self {
        let mut document = Self::default();
        for (index, rule) in policy.rules().iter().enumerate() {
            document.add_item(Kind::Rule.key(rule.name()), Value::Null, index);
        }
        for (kind, list) in [Kind::Exempt, Kind::Deny].into_iter().zip(policy.lists()) {
            for index in 0..list.len() {
                document.add_item(kind.key(index.to_string()), Value::Null, index);
            }
        }
        document
    }

    fn parse(policy: &Policy, SourceText { text, reader }: &SourceText) -> Result<Self> {
        let root = yaml::parse(text, None)?;
        let file = root.fields(KEYS)?;
        let fallback = yaml::parse(reader.fallback_rules, None)?;
        let fallback = fallback.fields(KEYS)?.get("rules").filter(|_| file.get("rules").is_none());
        let mut document = Self::default();
        if fallback.is_none() {
            // Their lines and columns would be wrong in the text of a rule that inherits them.
            let entries = read_defaults(file.get("defaults"))?.entries.to_vec();
            let defaults = to_value(&Node::new(Tree::Map(entries), root.position))?;
            document.defaults = to_node(&defaults).entries()?.to_vec();
        }
        let rules = file.get("rules").or(fallback).map_or(&[][..], Node::items);
        for (index, (rule, node)) in policy.rules().iter().zip(rules).enumerate() {
            let value = to_value(&apply_defaults(node, &document.defaults)?)?;
            document.add_item(Kind::Rule.key(rule.name()), value, index);
        }
        for kind in [Kind::Exempt, Kind::Deny] {
            let nodes = file.get(kind.as_str()).into_iter().flat_map(Node::items);
            for (index, node) in nodes.enumerate() {
                let value = to_value(node)?;
                document.add_item(kind.key(compute_fingerprint(kind, &value)), value, index);
            }
        }
        for (index, name) in SETTINGS.into_iter().enumerate() {
            if let Some(node) = file.get(name) {
                document.add_item(Kind::Setting.key(name), to_value(node)?, index);
            }
        }
        for (key, value) in list_node_settings(&file) {
            document.node_settings.insert(key.text()?.into(), to_value(value)?);
        }
        for item in &document.items {
            document.variables.record_uses(&item.key, to_node(&item.value), reader)?;
        }
        let defaults = Node::new(Tree::Map(document.defaults.clone()), root.position);
        document.variables.record_uses(&Kind::Rule.key(""), defaults, reader)?;
        Ok(document)
    }

    /// Adds the item that is at `index` among those of its kind.
    fn add_item(&mut self, key: Key, value: Value, index: usize) {
        let position = Position::from_index(index);
        if self.indices.contains_key(&key) {
            self.duplicate_positions.entry(key).or_default().push(position);
        } else {
            self.indices.insert(key.clone(), self.items.len());
            self.items.push(Item::new(key, value, position));
        }
    }

    pub fn get(&self, key: &Key) -> Option<&Item> {
        self.indices.get(key).map(|&index| &self.items[index])
    }

    /// Returns the fingerprint that an edit from a release that ignored the order of plans has as its base.
    pub fn compute_unordered_fingerprint(&self, key: &Key) -> Option<String> {
        let mut value = self.get(key)?.value.clone();
        if let Some(Value::Object(plans)) = value.get_mut("plans") {
            plans.remove(PLAN_ORDER_KEY);
        }
        Some(compute_fingerprint(key.kind, &value))
    }

    pub fn compute_fingerprint(&self, key: &Key) -> Option<String> {
        self.get(key).map(|item| compute_fingerprint(key.kind, &item.value))
    }
}
