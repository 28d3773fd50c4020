//! Limits on the size of a document after its aliases, variables and `defaults` are expanded.

use std::iter::Sum;
use std::ops::Add;

use super::ConfigError;
use super::node::{Node, Result, Value};

/// The size of a parsed document, or a limit on it.
#[derive(Clone, Copy, Default)]
pub struct DocumentSize {
    /// Keys, scalars, lists and maps.
    pub node_count: usize,
    /// The total length of the keys and scalars.
    pub text_bytes: usize,
}

impl DocumentSize {
    /// The limit for a rules file. Only expansion can take a file of 16 MiB beyond it.
    pub const MAX_FILE: Self = Self { node_count: 8 << 20, text_bytes: 64 << 20 };

    pub fn measure_node(node: &Node) -> Self {
        let own = Self { node_count: 1, text_bytes: 0 };
        match &node.value {
            Value::Empty => own,
            Value::Text(text) => Self { text_bytes: text.len(), ..own },
            Value::List(items) => own + items.iter().map(Self::measure_node).sum(),
            Value::Map(entries) => own + entries.iter().map(Self::measure_entry).sum(),
        }
    }

    fn measure_entry((key, value): &(Node, Node)) -> Self {
        Self::measure_node(key) + Self::measure_node(value)
    }

    /// Fails if the rules file `root` exceeds this limit once each rule has a copy of `defaults`.
    pub fn check_rules_file(self, root: &Node) -> Result<()> {
        let file = root.fields(super::KEYS)?;
        let defaults = super::rules::read_defaults(file.get("defaults"))?.entries;
        let mut size = Self::measure_node(root);
        for default in defaults {
            let name = default.0.text()?;
            let inherits_default = |rule: &&Node| {
                rule.entries().into_iter().flatten().all(|(key, _)| key.text().ok() != Some(name))
            };
            let rules = file.get("rules").into_iter().flat_map(Node::items);
            let default_size = Self::measure_entry(default);
            size = size + rules.filter(inherits_default).map(|_| default_size).sum();
        }
        let fits = size.node_count <= self.node_count && size.text_bytes <= self.text_bytes;
        fits.ok_or_else(|| self.create_error())
    }

    /// Returns the error for a document that exceeds this limit.
    pub fn create_error(self) -> ConfigError {
        ConfigError::new(format_args!(
            "the document is too large: with aliases, variables and `defaults` expanded, it may \
             have at most {} keys and values, and {} MiB of text",
            self.node_count,
            self.text_bytes >> 20
        ))
    }
}

impl Add for DocumentSize {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self {
            node_count: self.node_count.saturating_add(other.node_count),
            text_bytes: self.text_bytes.saturating_add(other.text_bytes),
        }
    }
}

impl Sum for DocumentSize {
    fn sum<I: Iterator<Item = Self>>(sizes: I) -> Self {
        sizes.fold(Self::default(), Add::add)
    }
}
