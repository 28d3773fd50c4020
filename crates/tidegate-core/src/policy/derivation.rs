//! Derives the attributes that a check lacks from their sources, such as `key` from `header.x-api-key`.
//! A caller of `/check` then gets the same counters as a request through middleware.

use std::borrow::Cow;

use super::attribute::Kind;
use super::authorization::{normalize_authorization, parse_bearer_token};
use super::{Attribute, Identification, Policy};
use crate::base::attribute_slot::Slot;
use crate::base::check::Check;

/// An attribute, and the attributes that can supply its value, in order of precedence.
#[derive(Clone, Debug)]
pub struct Derivation {
    name: &'static str,
    slot: Slot,
    sources: Vec<Attribute>,
}

/// The checks that an evaluation has derived, as a linked list, so that adding one moves no other.
pub struct DerivedCheck {
    pub check: Check<'static>,
    pub next: Option<Box<Self>>,
}

impl Derivation {
    /// Returns the derivations of a policy whose rules read `attribute_names`.
    pub fn list_all(identification: &Identification, attribute_names: &[String]) -> Vec<Self> {
        let is_read = |name: &&str| attribute_names.iter().any(|other| other == name);
        // A tenant's plan applies under every rule.
        let names = (Identification::CONFIGURABLE_ATTRIBUTES.into_iter().chain(["bearer"]))
            .filter(|name| is_read(name) || *name == "tenant");
        let to_derivation = |name| {
            let sources = match name {
                "bearer" => Vec::from_iter(name.parse::<Attribute>()),
                _ => identification.list_sources(name).cloned().collect(),
            };
            (!sources.is_empty()).then_some(Self { name, slot: Slot::from_name(name), sources })
        };
        names.filter_map(to_derivation).collect()
    }
}

fn read_source<'c>(check: &'c Check<'_>, source: &Attribute) -> Option<Cow<'c, str>> {
    match check.get_non_blank(source.slot, &source.name) {
        Some(value) if source.kind == Kind::Authorization => Some(normalize_authorization(value)),
        None if &*source.name == "bearer" => {
            parse_bearer_token(check.get("header.authorization")?).map(Cow::from)
        }
        value => value.map(Cow::from),
    }
}

#[doc(hidden)]
impl Policy {
    /// Returns a copy of `check` with the attributes that it lacks and that have a value in their sources,
    /// or `None` if there are none.
    pub fn derive_attributes(&self, check: &Check<'_>) -> Option<Check<'static>> {
        let mut derived = None;
        for Derivation { name, slot, sources } in &self.summary.derivations {
            if check.get_non_blank(*slot, name).is_some() || check.get_list(name).is_some() {
                continue;
            }
            if let Some(value) = sources.iter().find_map(|source| read_source(check, source)) {
                derived.get_or_insert_with(|| check.to_static()).set(*name, value.into_owned());
            } else if let Some(list) =
                sources.iter().find_map(|source| check.get_list(&source.name))
            {
                derived.get_or_insert_with(|| check.to_static()).set_list(*name, list.to_vec());
            }
        }
        derived
    }

    /// Returns the names of the attributes from which others are derived.
    pub fn list_source_names(&self) -> impl Iterator<Item = &str> {
        let sources = self.summary.derivations.iter().flat_map(|derivation| &derivation.sources);
        sources.map(|source| &*source.name)
    }
}
