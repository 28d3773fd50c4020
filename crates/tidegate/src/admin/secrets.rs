//! Redacts the values of secret attributes before they are stored or displayed.
//!
//! An exact value becomes its digest, which matches the same requests. A pattern with `*` has no
//! such digest, so it is displayed as a token that only rules with that pattern can resolve.

use std::collections::HashMap;

use serde_json::Value;

use super::compute_short_digest;
use super::item::{Item, Kind};
use crate::config::rules::HIDDEN_PREFIX;
use crate::policy::{Attribute, Policy, is_credential, parse_digest, redact_secret};

/// These headers carry no credential, so their patterns are not redacted.
const PUBLIC_HEADERS: [&str; 5] = [
    "header.accept",
    "header.content-type",
    "header.origin",
    "header.upgrade",
    "header.user-agent",
];

/// Calls `visit` for each pattern of an item.
fn visit_patterns(kind: Kind, value: &mut Value, visit: &mut impl FnMut(&Attribute, &mut String)) {
    fn as_items(value: &mut Value) -> &mut [Value] {
        match value {
            Value::Array(items) => items,
            single => std::slice::from_mut(single),
        }
    }
    for (key, value) in value.as_object_mut().into_iter().flatten() {
        if kind == Kind::Rule && ["match", "except"].contains(&&**key) {
            as_items(value).iter_mut().for_each(|entry| visit_patterns(Kind::Deny, entry, visit));
        } else if let (true, Ok(attribute)) = (kind.is_entry(), key.parse()) {
            for pattern in as_items(value) {
                if let Value::String(pattern) = pattern {
                    visit(&attribute, pattern);
                }
            }
        }
    }
}

fn is_secret(policy: &Policy, Attribute { name, .. }: &Attribute, pattern: &str) -> bool {
    policy.is_declared_secret(name)
        || is_credential(name, pattern.as_bytes())
        || (policy.is_secret(name) && !PUBLIC_HEADERS.contains(&&**name))
}

/// Replaces an exact `pattern` with its digest, and returns whether it is now a digest.
fn digest_if_exact(attribute: &Attribute, pattern: &mut String) -> bool {
    let is_exact = attribute.accepts_digests() && !pattern.contains('*') && !pattern.contains("${");
    if is_exact && parse_digest(pattern, "sha256").is_none() {
        *pattern = redact_secret(attribute.normalize(pattern).as_bytes());
    }
    is_exact
}

fn to_token(pattern: &str) -> String {
    format!("{HIDDEN_PREFIX}:{}", compute_short_digest(pattern))
}

/// Returns a digest of an item that does not depend on which of its values are written as digests.
pub fn compute_fingerprint(kind: Kind, value: &Value) -> String {
    let mut value = value.clone();
    visit_patterns(kind, &mut value, &mut |attribute, pattern| {
        _ = digest_if_exact(attribute, pattern)
    });
    compute_short_digest(&value.to_string())
}

pub fn redact_for_storage(policy: &Policy, kind: Kind, mut value: Value) -> Value {
    visit_patterns(kind, &mut value, &mut |attribute, pattern| {
        if is_secret(policy, attribute, pattern) {
            digest_if_exact(attribute, pattern);
        }
    });
    value
}

pub fn redact_for_display(policy: &Policy, kind: Kind, mut value: Value) -> Value {
    visit_patterns(kind, &mut value, &mut |attribute, pattern| {
        let variable = pattern.strip_circumfix("${", '}');
        let reveals_nothing =
            pattern == "*" || variable.is_some_and(|name| !name.contains([':', '}']));
        if is_secret(policy, attribute, pattern)
            && !reveals_nothing
            && !digest_if_exact(attribute, pattern)
        {
            *pattern = to_token(pattern);
        }
    });
    value
}

/// Returns each pattern of an item that is displayed redacted, with its redacted form.
pub fn list_redactions(policy: &Policy, kind: Kind, value: Value) -> Vec<(String, String)> {
    let list_patterns = |mut value| {
        let mut patterns = Vec::new();
        visit_patterns(kind, &mut value, &mut |_, pattern| patterns.push(std::mem::take(pattern)));
        patterns
    };
    let redacted = list_patterns(redact_for_display(policy, kind, value.clone()));
    let pairs = list_patterns(value).into_iter().zip(redacted);
    pairs.filter(|(old, new)| old != new && parse_digest(old, HIDDEN_PREFIX).is_none()).collect()
}

/// The pattern of each attribute and `hidden:` token.
pub struct HiddenPatterns(HashMap<(Box<str>, String), String>);

impl HiddenPatterns {
    pub fn new<'a>(items: impl IntoIterator<Item = &'a Item>) -> Self {
        let mut patterns = HashMap::new();
        for item in items {
            visit_patterns(item.key.kind, &mut item.value.clone(), &mut |attribute, pattern| {
                patterns.insert((attribute.name.clone(), to_token(pattern)), pattern.clone());
            });
        }
        Self(patterns)
    }

    /// Resolves `token` only under its own `attribute`, as the pattern could be displayed under
    /// another.
    pub fn get(&self, attribute: &str, token: &str) -> Option<&str> {
        let Attribute { name, .. } = attribute.parse().ok()?;
        self.0.get(&(name, token.to_owned())).map(String::as_str)
    }
}
