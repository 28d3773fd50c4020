//! Attribute names, and the normalized form of their values.

use std::borrow::Cow;
use std::fmt;
use std::str::FromStr;

use unicode_normalization::UnicodeNormalization;

use super::authorization::normalize_authorization;
use crate::base::attribute_slot::Slot;
use crate::base::error::Invalid;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Kind {
    Ip,
    Path,
    Method,
    Host,
    Route,
    Param,
    Authorization,
    Text,
}

/// An attribute's name, such as `user`, `header.x-api-key` or `lower(user)`.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Attribute {
    pub name: Box<str>,
    pub slot: Slot,
    pub(super) kind: Kind,
    is_folded: bool,
}

impl Attribute {
    /// Returns the normalized form of `value`, which may also be a pattern.
    pub fn normalize<'a>(&self, value: &'a str) -> Cow<'a, str> {
        match self.kind {
            _ if self.is_normalized(value) => value.into(),
            Kind::Method => value.trim().to_ascii_uppercase().into(),
            Kind::Host => fold(strip_port(value.trim()).trim_end_matches('.')),
            Kind::Authorization if self.is_folded => {
                fold(&normalize_authorization(value)).into_owned().into()
            }
            Kind::Authorization => normalize_authorization(value),
            _ if self.is_folded => fold_and_compose(value.trim()),
            _ => value.into(),
        }
    }

    /// Returns whether the attribute's values are neither derived nor normalized.
    #[inline(always)]
    pub(super) fn is_verbatim(&self) -> bool {
        self.kind == Kind::Text && !self.is_folded
    }

    /// Returns `true` only if the raw `value` is also the attribute's normalized value.
    #[inline(always)]
    pub(super) fn is_normalized(&self, value: &str) -> bool {
        self.is_verbatim()
            || (self.kind == Kind::Method && value.bytes().all(|byte| byte.is_ascii_uppercase()))
    }

    /// Returns whether a pattern for the attribute may be the digest of a value.
    pub fn accepts_digests(&self) -> bool {
        ![Kind::Ip, Kind::Path, Kind::Method].contains(&self.kind)
    }

    /// Returns the part of the name after the first dot, such as the `id` of `param.id`.
    pub(super) fn member(&self) -> &str {
        self.name.split_once('.').map_or("", |(_, member)| member)
    }
}

fn strip_port(host: &str) -> &str {
    match host.rsplit_once(':') {
        Some((name, port)) if port.bytes().all(|byte| byte.is_ascii_digit()) => name,
        _ => host,
    }
}

/// Converts `text` to lower case, one character for one, so that character offsets are preserved.
#[inline]
pub fn fold(text: &str) -> Cow<'_, str> {
    if !text.is_ascii() {
        text.chars().map(|c| c.to_lowercase().next().unwrap_or(c)).collect()
    } else if text.bytes().fold(false, |any, byte| any | byte.is_ascii_uppercase()) {
        text.to_ascii_lowercase().into()
    } else {
        text.into()
    }
}

/// Converts `text` to lower case in Unicode's composed form (NFC), so that `ü` has one encoding.
#[inline]
fn fold_and_compose(text: &str) -> Cow<'_, str> {
    if text.is_ascii() {
        return fold(text);
    }
    // Some letters have a composed form only in upper case, and others only in lower case.
    fold(&String::from_iter(text.nfc())).nfc().collect()
}

impl FromStr for Attribute {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        let text = text.trim();
        let (name, is_folded) = match text.strip_suffix(')').and_then(|call| call.split_once('(')) {
            Some((function, name)) if function.trim().eq_ignore_ascii_case("lower") => {
                (name.trim(), true)
            }
            Some((function, _)) => return Err(Invalid::unknown("function", function, ["lower"])),
            None => (text, false),
        };
        tidegate_limit::check_attribute_name(name)?;
        let lower = name.to_ascii_lowercase();
        let (family, member) = name.split_once('.').unwrap_or((name, ""));
        let family = family.to_ascii_lowercase();
        let kind = match lower.as_str() {
            "ip" => Kind::Ip,
            "path" => Kind::Path,
            "method" => Kind::Method,
            "host" => Kind::Host,
            "route" => Kind::Route,
            "header.authorization" => Kind::Authorization,
            _ if lower.starts_with("param.") => Kind::Param,
            _ => Kind::Text,
        };
        // Crawlers vary the letter case of their names.
        let is_folded = is_folded || lower == "header.user-agent";
        // Cookies, queries and claims are looked up by their exact names.
        let name =
            if ["cookie", "query", "claim", "param"].contains(&&*family) && !member.is_empty() {
                format!("{family}.{member}")
            } else {
                lower
            };
        Ok(Self { slot: Slot::from_name(&name), name: name.into(), kind, is_folded })
    }
}

impl fmt::Display for Attribute {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.name)
    }
}
