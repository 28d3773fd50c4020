//! Parses the YAML of an Envoy configuration file.

use std::collections::BTreeMap;
use std::fmt::Display;

use serde::Deserialize;
use serde::de::{DeserializeOwned, IgnoredAny};
use serde_saphyr::{Error, Location, MessageFormatter, Spanned, UserMessageFormatter};
use tidegate::Invalid;

/// A mapping at any level. envoyproxy/ratelimit has one set of keys for all levels, and ignores a
/// known key at the wrong level.
#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Fields {
    pub domain: Option<String>,
    pub descriptors: Option<Vec<Mapping>>,
    pub key: Option<String>,
    pub value: Option<String>,
    pub rate_limit: Option<Box<Mapping>>,
    pub shadow_mode: Option<bool>,
    pub quota_mode: Option<bool>,
    pub share_threshold: Option<bool>,
    pub metadata: Option<serde_json::Map<String, serde_json::Value>>,
    pub unit: Option<String>,
    pub requests_per_unit: Option<u32>,
    pub unlimited: Option<bool>,
    pub name: Option<String>,
    pub replaces: Option<Vec<Mapping>>,
    // Tidegate's metrics never hold a descriptor's value.
    #[serde(rename = "detailed_metric")]
    _detailed_metric: Option<bool>,
    #[serde(rename = "value_to_metric")]
    _value_to_metric: Option<bool>,
}

pub type Mapping = Spanned<Fields>;

/// A message with a position in a file. It never quotes a descriptor's value, which may be a
/// secret.
pub struct Diagnostic {
    pub location: Option<Location>,
    pub text: String,
}

impl Diagnostic {
    pub fn new(location: Location, text: impl Display) -> Self {
        Self { location: Some(location), text: text.to_string() }
    }
}

impl Fields {
    /// Returns the keys that remain after the loader has taken those that apply.
    pub fn unused_keys(&self) -> impl Iterator<Item = &'static str> {
        let keys = [
            ("domain", self.domain.is_some()),
            ("descriptors", self.descriptors.is_some()),
            ("key", self.key.is_some()),
            ("value", self.value.is_some()),
            ("rate_limit", self.rate_limit.is_some()),
            ("shadow_mode", self.shadow_mode.is_some()),
            ("quota_mode", self.quota_mode.is_some()),
            ("share_threshold", self.share_threshold.is_some()),
            ("metadata", self.metadata.is_some()),
            ("unit", self.unit.is_some()),
            ("requests_per_unit", self.requests_per_unit.is_some()),
            ("unlimited", self.unlimited.is_some()),
            ("name", self.name.is_some()),
            ("replaces", self.replaces.is_some()),
        ];
        keys.into_iter().filter_map(|(key, is_present)| is_present.then_some(key))
    }
}

/// Parses the only non-empty document in `text`.
pub fn parse<T: DeserializeOwned>(text: &str) -> Result<T, Diagnostic> {
    let options = serde_saphyr::options! {
        with_snippet: false,
        // The node count should be bounded only by the file size; these limits stop alias
        // expansion. Any number of descriptors may share one anchored limit.
        budget: serde_saphyr::budget! {
            max_events: 16 << 20, max_nodes: 8 << 20, enforce_alias_anchor_ratio: false,
        },
    };
    let text = text.trim_start_matches('\u{feff}');
    let mut documents = serde_saphyr::from_multiple_with_options(text, options)
        .map_err(|error| Diagnostic { location: error.location(), text: describe_error(&error) })?;
    let message = match documents.pop() {
        Some(document) if documents.is_empty() => return Ok(document),
        Some(_) => "the file has several YAML documents; give each its own file",
        None => "the file is empty",
    };
    Err(Diagnostic { location: None, text: message.into() })
}

fn describe_error(error: &Error) -> String {
    match error {
        Error::SerdeUnknownField { field, expected, .. } => {
            Invalid::unknown("key", field, expected.iter().copied()).to_string()
        }
        Error::Unexpected { expected: "mapping start", .. } => "expected keys and values".into(),
        Error::Unexpected { expected: "sequence start", .. } => "expected a list".into(),
        Error::InvalidScalar { ty: "u32", .. } => {
            format!("expected an integer from 0 to {}", u32::MAX)
        }
        _ => UserMessageFormatter.format_message(error).into(),
    }
}

/// Returns true if `text` has a top-level key that only Envoy's files have.
pub fn has_envoy_keys(text: &str) -> bool {
    parse::<BTreeMap<String, IgnoredAny>>(text)
        .is_ok_and(|keys| keys.contains_key("domain") || keys.contains_key("descriptors"))
}
