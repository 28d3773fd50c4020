//! The entries of `exempt` and `deny`.

use std::net::IpAddr;

use serde_json::json;

use super::change_set::{ChangeSet, EntryOptions};
use super::item::{Item, Kind, Origin};
use super::overlay::Overlay;
use super::serialize::{Format, to_yaml_line};
use super::size_limits::parse_item;
use super::{Admin, AdminError, Change, Result};
use crate::clock::Millis;
use crate::config::ConfigError;
use crate::config::node::Node;

const MAX_NOTE_BYTES: usize = 1_024;

/// One of the two lists of a policy.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum List {
    /// The requests that are allowed without being counted.
    Exempt,
    /// The requests that are always refused.
    Deny,
}

impl List {
    /// Returns the list's key in the rules file.
    pub fn as_str(self) -> &'static str {
        self.kind().as_str()
    }

    pub(super) fn kind(self) -> Kind {
        if self == Self::Exempt { Kind::Exempt } else { Kind::Deny }
    }
}

/// An entry of a list, with its secrets redacted.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Entry {
    /// The entry's id, which is a digest of its patterns.
    pub id: String,
    /// The patterns, as one line of YAML.
    pub text: String,
    /// The patterns, in JSON.
    pub json: String,
    /// When the entry expires.
    pub expires: Option<Millis>,
    /// Why the entry was added.
    pub note: Option<String>,
    /// Where the entry comes from.
    pub origin: Origin,
}

impl Overlay {
    pub(super) fn to_entry(&self, item: &Item) -> Entry {
        let value = self.redact_item(item);
        Entry {
            id: item.key.name.clone(),
            text: to_yaml_line(&value),
            json: Format::Json.serialize(&value),
            expires: item.expires,
            note: item.note.clone(),
            origin: item.origin,
        }
    }
}

impl EntryOptions {
    pub fn check_note(note: Option<&str>) -> Result<Option<String>, &'static str> {
        match note.map(str::trim).filter(|note| !note.is_empty()) {
            Some(note) if note.len() > MAX_NOTE_BYTES => Err("`note` may be at most 1,024 bytes"),
            note => Ok(note.map(String::from)),
        }
    }

    /// Parses an entry that is written as `{ match, expires, note }`, or as its patterns alone.
    pub fn parse(entry: &Node) -> Result<(&Node, Self), ConfigError> {
        let is_match_field =
            |(key, value): &(Node, Node)| key.text() == Ok("match") && value.entries().is_ok();
        let Some((_, matching)) =
            entry.entries().into_iter().flatten().find(|field| is_match_field(field))
        else {
            let is_option_field =
                |(key, _): &&(Node, Node)| matches!(key.text(), Ok("expires" | "note"));
            return match entry.entries().into_iter().flatten().find(is_option_field) {
                Some((key, _)) => Err(key.error("write `{ match: { … }, expires: …, note: … }`")),
                None => Ok((entry, Self::default())),
            };
        };
        let fields = entry.fields(&["match", "expires", "note"])?;
        let note =
            fields.get("note").map(|node| node.with_position(Self::check_note(Some(node.text()?))));
        let expires = fields.read("expires", Node::parse)?;
        Ok((matching, Self { expires, note: note.transpose()?.flatten() }))
    }
}

/// Rejects a bare address or path, which is a likely error, with the corrected entry as a hint.
fn check_has_attribute(text: &str) -> Result<()> {
    let text = text.trim();
    let is_address =
        text.split('/').next().is_some_and(|address| address.parse::<IpAddr>().is_ok());
    let attribute = match text {
        _ if text.contains(char::is_whitespace) => return Ok(()),
        _ if is_address => "ip",
        _ if text.starts_with('/') => "path",
        _ => return Ok(()),
    };
    let entry = to_yaml_line(&json!({ attribute: text }));
    Err(AdminError::invalid(format_args!("an entry names its attribute; write `{entry}`")))
}

impl ChangeSet<'_> {
    fn add_entry(&mut self, kind: Kind, node: &Node, options: EntryOptions) -> Result<Entry> {
        if options.expires.is_some_and(|at| at <= self.old.now) {
            return Err(AdminError::invalid("`expires` is in the past"));
        }
        let (key, value) = self.validate_item(kind.key(""), node.clone())?;
        match self.old.active_item(&key) {
            Some(listed) if listed.expires != options.expires => {
                return Err(AdminError::conflict(format_args!(
                    "{key} has the same patterns and another expiry; remove it first"
                )));
            }
            Some(_) => {}
            None => self.set_item(&key, Some(value), options),
        }
        let new = self.preview();
        Ok(new.to_entry(new.item(&key).expect("the entry was just added")))
    }
}

impl Admin {
    /// Returns the active entries of `list`, and then the inactive ones.
    ///
    /// # Errors
    ///
    /// Fails if the gate's rules were built in code.
    pub async fn entries(&self, list: List) -> Result<Vec<Entry>, AdminError> {
        self.read_overlay(move |overlay| {
            Ok(overlay.list_items(list.kind()).map(|item| overlay.to_entry(item)).collect())
        })
        .await
    }

    /// Adds an entry to `list`. `text` is YAML or JSON, either an entry as in the rules file or `{
    /// match, expires, note }`.
    ///
    /// # Errors
    ///
    /// Fails if `text` is invalid, if `expires` is in the past, if `note` exceeds 1,024 bytes, or
    /// if the list has the same entry with another expiry.
    pub async fn add_entry(
        &self,
        list: List,
        text: &str,
        expires: Option<Millis>,
        note: Option<&str>,
    ) -> Result<(Entry, Option<Change>), AdminError> {
        check_has_attribute(text)?;
        let text = text.to_owned();
        let note = EntryOptions::check_note(note).map_err(AdminError::invalid)?;
        let modify = move |change_set: &mut ChangeSet<'_>| {
            let node = parse_item(&text)?;
            let (matching, inline) = EntryOptions::parse(&node)?;
            let options =
                EntryOptions { expires: expires.or(inline.expires), note: note.or(inline.note) };
            let entry = change_set.add_entry(list.kind(), matching, options)?;
            Ok((format!("Added {} to `{}`", entry.text, list.as_str()), entry))
        };
        self.commit_edits(None, modify).await
    }

    /// Deactivates the entry `id` of `list`, even if the file defines it.
    ///
    /// # Errors
    ///
    /// Fails if there is no such entry.
    pub async fn remove_entry(&self, list: List, id: &str) -> Result<Option<Change>, AdminError> {
        let key = list.kind().key(id);
        let modify = move |change_set: &mut ChangeSet<'_>| {
            let create_error = || AdminError::not_found("the list has no such entry");
            let entry =
                change_set.old.to_entry(change_set.old.item(&key).ok_or_else(create_error)?);
            change_set.set_item(&key, None, EntryOptions::default());
            Ok((format!("Removed {} from `{}`", entry.text, list.as_str()), ()))
        };
        Ok(self.commit_edits(None, modify).await?.1)
    }
}
