//! Builds a policy.

use std::collections::BTreeMap;

use foldhash::HashSet;

use super::{
    Identification, Match, OnFailure, Policy, PolicyChanges, Position, Response, Rule, Settings,
};
use crate::base::address::DEFAULT_IPV6_PREFIX;
use crate::base::error::Invalid;

/// Builds a [`Policy`]. Each method corresponds to the rules file's key of the same name.
#[derive(Debug)]
#[must_use]
pub struct PolicyBuilder {
    settings: Settings,
    contents: PolicyChanges,
    rule_names: HashSet<&'static str>,
}

impl Default for PolicyBuilder {
    fn default() -> Self {
        let settings = Settings {
            is_enabled: true,
            on_failure: OnFailure::default(),
            ipv6_prefix: DEFAULT_IPV6_PREFIX,
            identification: Identification::default(),
            response: Response::default(),
            secrets: Vec::new(),
        };
        Self { settings, contents: PolicyChanges::default(), rule_names: HashSet::default() }
    }
}

fn append_item<T>(list: &mut BTreeMap<Position, Option<T>>, item: T) {
    list.insert(Position::from_index(list.len()), Some(item));
}

impl PolicyBuilder {
    /// With `false`, every check is allowed without being counted.
    pub fn enabled(mut self, is_enabled: bool) -> Self {
        self.settings.is_enabled = is_enabled;
        self
    }

    /// Sets what rules do while the store is slow or down, unless they have their own setting.
    pub fn on_failure(mut self, on_failure: OnFailure) -> Self {
        self.settings.on_failure = on_failure;
        self
    }

    /// Appends `rule`.
    ///
    /// # Errors
    ///
    /// Fails if another rule has the same name, or if the rule's engine cannot run its limits.
    pub fn rule(mut self, rule: Rule) -> Result<Self, Invalid> {
        let name = rule.name();
        rule.check_engine().map_err(|cause| Invalid::new(format!("rule `{name}`: {cause}")))?;
        if !self.rule_names.insert(name) {
            return Err(Invalid::new(format!("two rules are called `{name}`; rename one")));
        }
        append_item(&mut self.contents.rules, rule);
        Ok(self)
    }

    /// Allows requests that match `entry` without counting them.
    pub fn exempt(mut self, entry: Match) -> Self {
        append_item(&mut self.contents.exempt, entry);
        self
    }

    /// Refuses requests that match `entry`, even if they are exempt.
    pub fn deny(mut self, entry: Match) -> Self {
        append_item(&mut self.contents.deny, entry);
        self
    }

    /// Sets how many leading bits of an IPv6 address identify one client. The default is 56.
    ///
    /// # Errors
    ///
    /// Fails unless `bits` is from 1 to 128.
    pub fn ipv6_prefix(mut self, bits: u64) -> Result<Self, Invalid> {
        if !(1..=128).contains(&bits) {
            return Err(Invalid::new(format!("ipv6_prefix must be from 1 to 128, not {bits}")));
        }
        self.settings.ipv6_prefix = bits as u8;
        Ok(self)
    }

    /// Shows the values of `attribute` only as digests, like those of headers, cookies and queries.
    ///
    /// # Errors
    ///
    /// Fails if `attribute` is not a valid attribute name.
    pub fn secret(mut self, attribute: &str) -> Result<Self, Invalid> {
        self.settings.secrets.push(attribute.parse()?);
        Ok(self)
    }

    /// Sets how middleware identifies the caller.
    pub fn identification(mut self, identification: Identification) -> Self {
        self.settings.identification = identification;
        self
    }

    /// Sets how middleware responds, unless a rule has its own setting.
    pub fn response(mut self, response: Response) -> Self {
        self.settings.response = response;
        self
    }

    /// Marks the rules so far as standing in for a file without a `rules` key.
    #[doc(hidden)]
    pub fn mark_as_fallback(mut self) -> Self {
        self.contents.rules.values_mut().flatten().for_each(|rule| rule.is_fallback = true);
        self
    }

    /// Indexes the rules, and returns the policy.
    pub fn build(self) -> Policy {
        let empty = Policy {
            rules: Default::default(),
            exempt: Default::default(),
            deny: Default::default(),
            settings: self.settings,
            summary: Default::default(),
            name_redactor: Default::default(),
            source: None,
        };
        empty.with_changes(self.contents)
    }
}

impl Policy {
    /// Creates a builder with this policy's settings, and none of its rules or entries.
    #[doc(hidden)]
    pub fn to_empty_builder(&self) -> PolicyBuilder {
        PolicyBuilder { settings: self.settings.clone(), ..PolicyBuilder::default() }
    }
}
