//! Decides which values are secrets, and so are shown and stored only as digests.

use super::Policy;
use super::authorization::parse_bearer_token;

/// A client can send a credential in any attribute of these families.
const SECRET_FAMILIES: [&str; 3] = ["header.", "cookie.", "query."];
const SECRET_NAMES: [&str; 9] = [
    "api_key",
    "api-key",
    "apikey",
    "authorization",
    "bearer",
    "password",
    "secret",
    "session",
    "token",
];
/// The prefixes of the credentials of OpenAI and Anthropic, Stripe, Tidegate, GitHub and Slack, and of a
/// JSON Web Token.
const CREDENTIAL_PREFIXES: [&str; 6] = ["sk-", "sk_", "tg_", "ghp_", "xox", "eyJ"];
const MIN_CREDENTIAL_LENGTH: usize = 20;
/// The length of 128 random bits in hexadecimal.
const MIN_RANDOM_KEY_LENGTH: usize = 32;

fn has_secret_name(attribute: &str) -> bool {
    let last_part = attribute.rsplit_once('.').map_or(attribute, |(_, last_part)| last_part);
    SECRET_FAMILIES.iter().any(|family| attribute.starts_with(family))
        || SECRET_NAMES.iter().any(|name| name.eq_ignore_ascii_case(last_part))
}

/// Returns whether `value` has the form of a credential. Letter case is ignored, because a rule may count
/// by `lower(attribute)`.
pub fn is_credential(attribute: &str, value: &[u8]) -> bool {
    let value = value.trim_ascii();
    let has_prefix = |prefix: &&str| value[..prefix.len()].eq_ignore_ascii_case(prefix.as_bytes());
    let is_random_key = || {
        attribute == "key"
            && value.len() >= MIN_RANDOM_KEY_LENGTH
            && value.iter().all(u8::is_ascii_alphanumeric)
    };
    value.len() >= MIN_CREDENTIAL_LENGTH
        && (CREDENTIAL_PREFIXES.iter().any(has_prefix)
            || is_random_key()
            || str::from_utf8(value).is_ok_and(|text| parse_bearer_token(text).is_some()))
}

#[doc(hidden)]
impl Policy {
    /// Returns whether every value of `attribute` is a secret.
    pub fn is_secret(&self, attribute: &str) -> bool {
        has_secret_name(attribute) || self.is_declared_secret(attribute)
    }

    /// Returns whether this `value` of `attribute` is a secret.
    pub fn is_secret_value(&self, attribute: &str, value: &[u8]) -> bool {
        self.is_secret(attribute) || is_credential(attribute, value)
    }

    /// Returns whether the `identity` section makes `attribute` a secret.
    pub fn is_declared_secret(&self, attribute: &str) -> bool {
        let is_listed = |name: &str| {
            self.settings.secrets.iter().any(|secret| secret.name.eq_ignore_ascii_case(name))
        };
        let mut sources = self.identification().list_sources(attribute);
        attribute == "device"
            || is_listed(attribute)
            || sources.any(|source| has_secret_name(&source.name) || is_listed(&source.name))
    }

    /// Returns the sorted names of the attributes that the `identity` section makes secrets.
    pub fn list_declared_secrets(&self) -> Vec<&str> {
        let listed = self.settings.secrets.iter().map(|secret| &*secret.name);
        let mut names =
            Vec::from_iter(listed.chain(super::Identification::CONFIGURABLE_ATTRIBUTES));
        names.retain(|name| self.is_declared_secret(name));
        names.sort_unstable();
        names.dedup();
        names
    }

    /// Also redacts what `other` does, for a report that shows the keys of both policies.
    pub fn add_secrets_of(&mut self, other: &Self) {
        self.settings
            .secrets
            .extend(other.list_declared_secrets().into_iter().flat_map(str::parse));
    }
}
