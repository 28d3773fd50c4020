//! The definitions of a policy's rules and list entries, for comparing two rules files.

use std::collections::HashMap;

use serde_json::Value;

use super::document::Document;
use super::item::Kind;
use crate::policy::Policy;

/// What a rules file says about each rule and list entry, with `defaults` applied.
#[doc(hidden)]
#[derive(Debug, Default)]
pub struct Definitions {
    /// Each rule's keys, by its name.
    pub rules: HashMap<String, Value>,
    /// The fingerprint of each entry of `exempt`, then of `deny`, in the order of [`Policy::lists`].
    pub lists: [Vec<String>; 2],
}

impl Definitions {
    pub fn from_policy(policy: &Policy) -> Self {
        let document = Document::from_policy(policy);
        let mut definitions = Self::default();
        let mut lists = [Vec::new(), Vec::new()];
        for item in document.items {
            let list = match item.key.kind {
                Kind::Exempt => &mut lists[0],
                Kind::Deny => &mut lists[1],
                Kind::Rule => {
                    definitions.rules.insert(item.key.name, item.value);
                    continue;
                }
                Kind::Placement | Kind::Setting => continue,
            };
            let duplicates = document.duplicate_positions.get(&item.key).into_iter().flatten();
            let positions = duplicates.copied().chain([item.position]);
            list.extend(positions.map(|position| (position, item.key.name.clone())));
        }
        definitions.lists = lists.map(|mut list| {
            list.sort_unstable();
            list.into_iter().map(|(_, fingerprint)| fingerprint).collect()
        });
        definitions
    }
}
