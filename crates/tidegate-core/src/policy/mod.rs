//! Rules, and the evaluation of a check against them: which limits apply, and under which keys.

#[doc(hidden)]
mod attribute;
mod audit;
mod authorization;
mod ban;
mod builder;
#[doc(hidden)]
mod changes;
#[cfg(test)]
mod changes_tests;
mod client_address;
mod derivation;
mod engine;
#[doc(hidden)]
mod evaluate;
#[doc(hidden)]
mod evaluation;
#[doc(hidden)]
mod explain;
#[doc(hidden)]
mod fallback_log;
#[doc(hidden)]
mod features;
mod glob;
mod identity;
mod index;
#[doc(hidden)]
mod indexed_list;
mod key_builder;
#[doc(hidden)]
mod key_display;
#[doc(hidden)]
mod limits;
mod matcher;
mod normalized_check;
mod path;
mod path_pattern;
mod path_trie;
mod proxy_trust;
mod response;
mod rule;
mod secrets;
mod statuses;
mod summary;
mod time_zone;

use std::any::Any;
use std::sync::Arc;

pub use attribute::{Attribute, fold};
pub use audit::Audit;
pub use authorization::{normalize_authorization, parse_bearer_token};
pub use ban::{Ban, BanMeters};
pub use builder::PolicyBuilder;
pub use changes::PolicyChanges;
pub use client_address::AddressOptions;
pub use engine::{Engine, OnFailure};
pub use evaluate::{DEFAULT_HOLD_MS, validate_hold_duration};
pub use evaluation::{Evaluation, EvaluationArena, MatchedRule, RuleView};
pub use explain::{ShortCircuit, SkippedRule};
pub use fallback_log::{FallbackCause, FallbackLog};
pub use features::Features;
pub use glob::Glob;
pub use identity::{AttributeSource, Claims, Extraction, Identification, TokenVerifier};
use indexed_list::IndexedList;
pub use indexed_list::Position;
pub use key_builder::{By, Missing};
pub use key_display::{
    compute_short_digest, is_digest, parse_digest, redact_secret, strip_ipv6_prefix,
};
pub use limits::{LimitEntry, Scope};
pub use matcher::Match;
pub use response::{HeaderSet, Response, ResponseText};
pub use rule::{Cost, CostSource, Rule, Tier, TierId};
pub use secrets::is_credential;
pub use statuses::Statuses;
use summary::{Property, Summary};

use crate::base::error::Invalid;
use crate::base::redact::Redactor;

/// A set of rules, with the requests that are exempt from them and those that are always denied.
#[derive(Debug)]
pub struct Policy {
    rules: IndexedList<Rule>,
    exempt: IndexedList<Match>,
    deny: IndexedList<Match>,
    settings: Settings,
    summary: Summary,
    /// Redacts the parts of rule names that came from environment variables.
    #[doc(hidden)]
    pub name_redactor: Redactor,
    /// The rules file that the policy was parsed from, if there is one.
    #[doc(hidden)]
    pub source: Option<Arc<dyn Any + Send + Sync>>,
}

/// Everything in a policy besides its rules and lists.
#[derive(Clone, Debug)]
struct Settings {
    is_enabled: bool,
    on_failure: OnFailure,
    ipv6_prefix: u8,
    identification: Identification,
    response: Response,
    secrets: Vec<Attribute>,
}

impl Policy {
    /// Creates a builder of a policy that limits nothing.
    pub fn builder() -> PolicyBuilder {
        PolicyBuilder::default()
    }

    /// Returns the rules, in order.
    pub fn rules(&self) -> &[Rule] {
        self.rules.as_slice()
    }

    /// Returns the rule named `name`.
    #[inline]
    pub fn rule(&self, name: &str) -> Option<&Rule> {
        Some(self.rules.find_by_name(name)?.1)
    }

    /// Returns the sorted names of the attributes that some rule or entry reads. A check needs no others.
    pub fn attributes(&self) -> &[String] {
        &self.summary.attribute_names
    }

    /// Returns whether some rule has `charge_on` or a `concurrent` limit, so that a check can open a hold
    /// without requesting one.
    pub fn opens_holds(&self) -> bool {
        self.summary.has(Property::OpensHolds)
    }

    /// Returns `false` if every check is allowed without being counted.
    #[inline]
    pub fn is_enabled(&self) -> bool {
        self.settings.is_enabled
    }
}

#[doc(hidden)]
impl Policy {
    /// Returns the rules in no particular order. Unlike [`rules`](Self::rules), it never copies them.
    pub fn iter_rules(&self) -> impl Iterator<Item = &Rule> {
        self.rules.iter().map(|(_, rule)| rule)
    }

    pub fn rule_count(&self) -> usize {
        self.rules.len()
    }

    pub fn rule_position(&self, name: &str) -> Option<Position> {
        Some(self.rules.find_by_name(name)?.0)
    }

    /// Like [`rule`](Self::rule), for a name from a user: the error suggests the closest one.
    #[inline]
    pub fn require_rule(&self, name: &str) -> Result<&Rule, Invalid> {
        let names = || self.iter_rules().map(Rule::name);
        self.rule(name).ok_or_else(|| Invalid::unknown("rule", name, names()))
    }

    /// Returns the entries of `exempt`, then those of `deny`.
    pub fn lists(&self) -> [&[Match]; 2] {
        [self.exempt.as_slice(), self.deny.as_slice()]
    }

    #[inline]
    pub fn on_failure(&self, rule: &Rule) -> OnFailure {
        rule.on_failure.unwrap_or(self.settings.on_failure)
    }

    #[inline]
    pub fn ipv6_prefix(&self) -> u8 {
        self.settings.ipv6_prefix
    }

    #[inline]
    pub fn identification(&self) -> &Identification {
        &self.settings.identification
    }

    /// Returns where middleware finds each of [`attributes`](Self::attributes).
    #[inline]
    pub fn extractions(&self) -> &[Extraction] {
        &self.summary.extractions
    }

    /// Returns whether some rule has `audit: all`.
    #[inline]
    pub fn audits_all(&self) -> bool {
        self.summary.has(Property::AuditsAll)
    }

    pub fn has_bans(&self) -> bool {
        self.summary.has(Property::HasBan)
    }

    /// Returns whether some rule has an engine other than `local`.
    pub fn has_shared_rules(&self) -> bool {
        self.summary.has(Property::IsShared)
    }
}

impl Default for Policy {
    fn default() -> Self {
        Self::builder().build()
    }
}
