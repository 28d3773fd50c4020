//! Facts about a whole policy. They are reference-counted, so that a change need not scan every rule.

use std::collections::BTreeMap;

use super::derivation::Derivation;
use super::{Audit, Engine, Extraction, Identification, Response, Rule};
use crate::base::attribute_slot::SlotSet;

/// Something that is true of some rules.
#[derive(Clone, Copy)]
pub enum Property {
    AuditsAll,
    HasBan,
    HasResponse,
    IsShared,
    OpensHolds,
    SendsIetfHeaders,
}

#[derive(Clone, Debug, Default)]
pub struct Summary {
    /// For each [`Property`], how many rules have it.
    rule_counts: [isize; 6],
    /// For each attribute, how many times rules and entries read it.
    read_counts: BTreeMap<Box<str>, isize>,
    pub attribute_names: Vec<String>,
    pub attribute_slots: SlotSet,
    pub reads_renews: bool,
    pub extractions: Vec<Extraction>,
    pub derivations: Vec<Derivation>,
    /// Whether some response has the IETF headers, which list every limit.
    pub sends_ietf_headers: bool,
}

impl Summary {
    #[inline]
    pub fn has(&self, property: Property) -> bool {
        self.rule_counts[property as usize] > 0
    }

    /// Counts `rule` as added if `delta` is 1, and as removed if it is -1.
    pub fn count_rule(&mut self, rule: &Rule, delta: isize) {
        let sends_ietf_headers = rule.response.as_ref().is_some_and(Response::has_ietf_headers);
        for (property, applies) in [
            (Property::AuditsAll, rule.audit == Audit::All),
            (Property::HasBan, rule.ban.is_some()),
            (Property::HasResponse, rule.response.is_some()),
            (Property::IsShared, rule.engine != Engine::Local),
            (Property::OpensHolds, rule.opens_holds()),
            (Property::SendsIetfHeaders, sends_ietf_headers),
        ] {
            self.rule_counts[property as usize] += delta * isize::from(applies);
        }
        self.count_attributes(rule.attributes(), delta);
    }

    pub fn count_attributes<'a>(&mut self, names: impl Iterator<Item = &'a str>, delta: isize) {
        for name in names {
            match self.read_counts.get_mut(name) {
                Some(count) => *count += delta,
                None => _ = self.read_counts.insert(name.into(), delta),
            }
        }
    }

    /// Recomputes the public fields from the counts.
    pub fn update(&mut self, identification: &Identification, response: &Response) {
        self.read_counts.retain(|_, count| *count > 0);
        let mut names = Vec::from_iter(self.read_counts.keys().map(|name| name.to_string()));
        // A route's value begins with the method.
        if self.read_counts.contains_key("route") && !self.read_counts.contains_key("method") {
            names.push("method".to_owned());
            names.sort_unstable();
        }
        self.attribute_slots = names.iter().map(String::as_str).collect();
        self.reads_renews = self.read_counts.contains_key("renews");
        self.extractions = names.iter().map(|name| identification.to_extraction(name)).collect();
        self.derivations = Derivation::list_all(identification, &names);
        self.attribute_names = names;
        self.sends_ietf_headers =
            self.has(Property::SendsIetfHeaders) || response.has_ietf_headers();
    }
}
