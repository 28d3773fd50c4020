//! Limits on the size of live changes, checked before the work that grows with that size.

use super::item::Kind;
use super::overlay::Overlay;
use super::serialize::to_node;
use super::{AdminError, Result};
use crate::config::ConfigError;
use crate::config::node::Node;
use crate::config::size::DocumentSize;
use crate::config::yaml;

const MAX_EDIT_COUNT: usize = 20_000;
const MAX_EDIT_BYTES: usize = 1 << 20;
/// No larger item can be stored, as a node takes at least three bytes of JSON.
const MAX_ITEM_SIZE: DocumentSize =
    DocumentSize { node_count: MAX_EDIT_BYTES / 3, text_bytes: MAX_EDIT_BYTES };
/// How much larger than the active rules an import may be: 50 nodes for each possible edit.
const MAX_IMPORT_GROWTH: DocumentSize =
    DocumentSize { node_count: 50 * MAX_EDIT_COUNT, text_bytes: 32 << 20 };

/// Parses one rule or entry.
pub fn parse_item(text: &str) -> Result<Node, ConfigError> {
    yaml::parse_with_limit(text, None, MAX_ITEM_SIZE)
}

/// Parses a rules file that is to replace the active rules of `overlay`.
pub fn parse_import(text: &str, overlay: &Overlay) -> Result<Node, ConfigError> {
    let items = [Kind::Rule, Kind::Exempt, Kind::Deny].map(|kind| overlay.list_items(kind));
    let current_size =
        items.into_iter().flatten().map(|item| DocumentSize::measure_node(&to_node(&item.value)));
    let limit = MAX_IMPORT_GROWTH + current_size.sum();
    let root = yaml::parse_with_limit(text, None, limit)?;
    limit.check_rules_file(&root)?;
    Ok(root)
}

/// Fails if `edit_count` exceeds the maximum, unless the database already has as many.
pub fn check_edit_count(edit_count: usize, stored_count: usize) -> Result<()> {
    (edit_count <= MAX_EDIT_COUNT.max(stored_count)).ok_or_else(|| {
        AdminError::invalid(
            "the database stores at most 20,000 rules and entries; move some to the file",
        )
    })
}

/// Fails if `edit`, the stored form of the item called `name`, is too long.
pub fn check_edit_length(name: impl std::fmt::Display, edit: &str) -> Result<()> {
    (edit.len() <= MAX_EDIT_BYTES)
        .ok_or_else(|| AdminError::invalid(format_args!("{name} may take at most 1 MiB")))
}
