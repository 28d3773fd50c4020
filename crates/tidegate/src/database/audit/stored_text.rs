//! Redacts values and keys that were stored before they became secrets.

use super::record::split_truncated;
use crate::policy::{Policy, is_digest, redact_secret};

/// Returns the digest of the stored `value` of `attribute`, if that is a secret in plain text.
pub fn redact_stored_value(policy: &Policy, attribute: &str, value: &str) -> Option<String> {
    let truncated = split_truncated(value);
    let prefix = truncated.map_or(value, |(prefix, _)| prefix);
    if is_digest(value) || !policy.is_secret_value(attribute, prefix.as_bytes()) {
        return None;
    }
    Some(match truncated {
        Some((_, digest)) => format!("sha256:{:016x}", digest >> 64),
        None => redact_secret(value.as_bytes()),
    })
}

/// Returns the formatted `key` with `digest` instead of its part `value`.
pub fn replace_key_part(key: &str, value: &str, digest: &str) -> String {
    if key.strip_prefix("(unidentified) ") == Some(value) {
        return format!("(unidentified) {digest}");
    }
    let delimited =
        format!(", {key}, ").replacen(&format!(", {value}, "), &format!(", {digest}, "), 1);
    delimited[2..delimited.len() - 2].to_owned()
}
