//! Formats keys for operators, with a digest instead of each secret.

use std::borrow::Cow;

use super::key_builder::{KeySource, UNIDENTIFIED};
use super::{Attribute, Policy, RuleView};
use crate::base::address::{parse_address, write_address};
use crate::base::digest;
use crate::base::error::Invalid;
use crate::base::key::{KeyBytes, SEPARATOR};

/// Returns the text that is shown instead of the secret `value`.
pub fn redact_secret(value: &[u8]) -> String {
    format!("sha256:{:016x}", compute_short_digest(value))
}

/// Returns the 64 bits of the digest of `value` that [`redact_secret`] shows.
pub fn compute_short_digest(value: &[u8]) -> u64 {
    (digest(value) >> 64) as u64
}

/// Parses `text` as `prefix`, a colon and 16 hexadecimal digits.
pub fn parse_digest(text: &str, prefix: &str) -> Option<u64> {
    let digits = text.strip_prefix(prefix)?.strip_prefix(':')?;
    let is_digest = digits.len() == 16 && digits.bytes().all(|byte| byte.is_ascii_hexdigit());
    u64::from_str_radix(digits, 16).ok().filter(|_| is_digest)
}

/// Returns whether `text` has the form that [`redact_secret`] returns.
pub fn is_digest(text: &str) -> bool {
    parse_digest(text.trim(), "sha256").is_some()
}

/// Removes the prefix length from an IPv6 key, which is written as a network.
pub fn strip_ipv6_prefix(address: &str) -> &str {
    match address.split_once('/') {
        Some((network, _length)) if network.contains(':') => network,
        _ => address,
    }
}

impl Policy {
    /// Returns `value` as text, or its digest if it is a secret.
    pub fn show<'v>(&self, attribute: &str, value: &'v [u8]) -> Cow<'v, str> {
        if self.is_secret_value(attribute, value) {
            redact_secret(value).into()
        } else {
            String::from_utf8_lossy(value)
        }
    }
}

#[doc(hidden)]
impl Policy {
    /// Like [`show`](Self::show), for a `value` from an operator, which may already be a digest.
    pub fn show_input<'v>(&self, attribute: &str, value: &'v str) -> Cow<'v, str> {
        if is_digest(value) { value.into() } else { self.show(attribute, value.as_bytes()) }
    }

    /// Returns the attribute's name and `value` in the form that they have in keys.
    pub fn normalize_subject(
        &self,
        attribute: &str,
        value: &str,
    ) -> Result<(String, String), Invalid> {
        let attribute: Attribute = attribute.parse()?;
        let value = if &*attribute.name == "ip" {
            let address = parse_address(strip_ipv6_prefix(value))
                .ok_or_else(|| Invalid::new("a subject of `ip` must be an IP address"))?;
            let mut key = KeyBytes::new();
            write_address(address, self.ipv6_prefix(), &mut key);
            String::from_utf8_lossy(&key).into_owned()
        } else if value.trim().is_empty() {
            return Err(Invalid::new("a subject's value may not be blank"));
        } else {
            attribute.normalize(value).into_owned()
        };
        Ok((attribute.name.into(), value))
    }
}

impl<'e, 'a> RuleView<'e, 'a> {
    /// Returns each attribute of the key with its value. A key that `#[rate_limit]` made from a tuple has
    /// more values than attributes, and repeats the last attribute.
    #[inline(always)]
    pub fn key_values(&self) -> impl Iterator<Item = (&'a Attribute, &'a [u8])> + use<'a> {
        let key = self.key();
        let is_single_value =
            self.matched.check.is_some() && self.rule().key_source != KeySource::Composite;
        let mut attributes = &*self.rule().by.0;
        let mut unread = Some(key).filter(|key| key.first() != Some(&UNIDENTIFIED));
        std::iter::from_fn(move || {
            let (attribute, other_attributes) = attributes.split_first()?;
            let mut value = unread.take()?;
            if !is_single_value && let Some(end) = value.iter().position(|&byte| byte == SEPARATOR)
            {
                unread = Some(&value[end + 1..]);
                value = &value[..end];
            }
            if !other_attributes.is_empty() {
                attributes = other_attributes;
            }
            Some((attribute, value))
        })
    }

    /// Like [`key_values`](Self::key_values), but the key of an unidentified client gives its address.
    fn list_shown_values(&self) -> impl Iterator<Item = (&'a str, &'a [u8])> + use<'a> {
        let address = self.key().strip_prefix(&[UNIDENTIFIED]).filter(|rest| !rest.is_empty());
        let values = self.key_values().map(|(attribute, value)| (&*attribute.name, value));
        values.chain(address.map(|address| ("ip", address)))
    }

    /// Returns the values of the key that are shown as digests.
    pub fn list_secrets(&self, policy: &Policy) -> impl Iterator<Item = &'a [u8]> {
        let values = self.list_shown_values();
        values.filter_map(|(name, value)| policy.is_secret_value(name, value).then_some(value))
    }

    /// Formats the key.
    pub fn format_key(&self, policy: &Policy) -> String {
        match self.key() {
            _ if self.rule().by.0.is_empty() => "(everyone)".to_owned(),
            [UNIDENTIFIED] => "(unidentified)".to_owned(),
            [UNIDENTIFIED, address @ ..] => {
                format!("(unidentified) {}", policy.show("ip", address))
            }
            _ => {
                let values = self.key_values();
                let values = values.map(|(attribute, value)| policy.show(&attribute.name, value));
                Vec::from_iter(values).join(", ")
            }
        }
    }

    /// Returns the attributes of a check that would get the same key, cost and plan under this rule.
    pub fn list_attributes(
        &self,
        policy: &'e Policy,
    ) -> impl Iterator<Item = (&'e str, Cow<'e, str>)> + use<'a, 'e> {
        let values = self.list_shown_values();
        let format_value = |(name, value)| match (name, policy.show(name, value)) {
            ("ip", Cow::Borrowed(network)) => (name, strip_ipv6_prefix(network).into()),
            formatted => formatted,
        };
        let cost = (self.rule().cost_attribute())
            .map(|attribute| (&*attribute.name, self.matched.cost.to_string().into()));
        let plan = self.matched.tier.plan.as_deref().map(|plan| ("plan", plan.into()));
        values.map(format_value).chain(cost).chain(plan)
    }
}
