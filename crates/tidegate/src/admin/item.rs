//! The items that a live change can modify, and the stored form of an edit.

use std::fmt;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::clock::Millis;
use crate::config::identity::read_response;
use crate::config::node::{Fields, Node, Result};
use crate::config::rules::{read_entry, read_rule};
use crate::policy::{Match, Position, Response, Rule};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Kind {
    Rule,
    /// The name of the rule that a rule is moved before.
    Placement,
    Exempt,
    Deny,
    /// One of [`SETTINGS`].
    Setting,
}

pub const SETTINGS: [&str; 2] = ["enabled", "response"];

impl Kind {
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Rule => "rule",
            Self::Placement => "place",
            Self::Exempt => "exempt",
            Self::Deny => "deny",
            Self::Setting => "setting",
        }
    }

    pub fn is_entry(self) -> bool {
        matches!(self, Self::Exempt | Self::Deny)
    }

    pub fn key(self, name: impl Into<String>) -> Key {
        Key { kind: self, name: name.into() }
    }
}

/// Identifies an item. An entry's name is a digest of its patterns.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Key {
    pub kind: Kind,
    pub name: String,
}

impl Key {
    /// Returns the key's text in the database.
    pub fn to_stored(&self) -> String {
        format!("{}:{}", self.kind.as_str(), self.name)
    }

    pub fn from_stored(text: &str) -> Option<Self> {
        let (kind, name) = text.split_once(':')?;
        let kinds = [Kind::Rule, Kind::Placement, Kind::Exempt, Kind::Deny, Kind::Setting];
        Some(kinds.into_iter().find(|other| other.as_str() == kind)?.key(name))
    }

    /// Parses the item from `node`, whose variables are already expanded.
    pub fn parse_node(&self, node: &Node) -> Result<ParsedItem> {
        Ok(match self.kind {
            Kind::Rule => {
                let rule = read_rule(node, Fields::default())?;
                rule.check_engine().map_err(|cause| node.error(node.redactor().redact(cause)))?;
                ParsedItem::Rule(rule.into())
            }
            Kind::Placement => ParsedItem::Before(node.text()?.into()),
            Kind::Exempt | Kind::Deny => ParsedItem::Entry(read_entry(node)?.into()),
            Kind::Setting if self.name == "enabled" => ParsedItem::Enabled(node.flag()?),
            Kind::Setting => ParsedItem::Response(read_response(node)?.into()),
        })
    }
}

impl fmt::Display for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let name = &self.name;
        match self.kind {
            Kind::Rule => write!(f, "rule `{name}`"),
            Kind::Placement => write!(f, "the position of rule `{name}`"),
            Kind::Exempt | Kind::Deny => write!(f, "{} entry {name}", self.kind.as_str()),
            Kind::Setting => write!(f, "`{name}`"),
        }
    }
}

#[derive(Clone)]
pub enum ParsedItem {
    Rule(Box<Rule>),
    Before(Box<str>),
    Entry(Box<Match>),
    Enabled(bool),
    Response(Box<Response>),
}

/// The column `edit`, in JSON.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Edit {
    /// `None` deletes the file's item.
    pub value: Option<Value>,
    /// The fingerprint of the file's item when the edit was made.
    pub base: Option<String>,
    /// The order of added items, which follow the file's: the change's id, and an index within it.
    pub rank: (u64, usize),
    pub expires: Option<u64>,
    pub note: Option<String>,
}

impl Edit {
    /// Packs `rank` into 63 bits, in the same order.
    pub fn pack_rank(&self) -> u64 {
        let (change_id, index) = self.rank;
        change_id.min((1 << 39) - 1) << 24 | index.min((1 << 24) - 1) as u64
    }
}

/// Where a rule or an entry comes from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Origin {
    /// The rules file defines it.
    File,
    /// The database defines it, and the file does not.
    Added,
    /// The database's version replaces the file's.
    Replaced,
    /// The file defines it, but it was deleted and is inactive.
    Deleted,
    /// The database defines it, but it [conflicts](crate::Gate::conflicts) with the file and is
    /// inactive.
    Unfit,
}

impl Origin {
    /// Returns the origin's name in the HTTP API.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::File => "file",
            Self::Added => "added",
            Self::Replaced => "replaced",
            Self::Deleted => "deleted",
            Self::Unfit => "unfit",
        }
    }

    /// Returns whether the item applies to decisions.
    pub fn is_active(self) -> bool {
        !matches!(self, Self::Deleted | Self::Unfit)
    }
}

/// An item, with its secrets unredacted.
#[derive(Clone)]
pub struct Item {
    pub key: Key,
    pub value: Value,
    pub origin: Origin,
    pub expires: Option<Millis>,
    pub note: Option<String>,
    /// Its position before any placement.
    pub position: Position,
    /// The packed rank of its edit, if the file lacks the item.
    pub rank: Option<u64>,
    /// It is `None` unless the item is from an active edit.
    pub parsed: Option<ParsedItem>,
}

impl Item {
    /// Creates an item of the file.
    pub fn new(key: Key, value: Value, position: Position) -> Self {
        let origin = Origin::File;
        Self { key, value, origin, expires: None, note: None, position, rank: None, parsed: None }
    }
}
