//! Builds a rule's counter key from a check's attributes.

use std::net::IpAddr;
use std::str::FromStr;

use tidegate_limit::{Invalid, choose};

use super::attribute::{Attribute, Kind};
use super::normalized_check::{NormalizedCheck, Template};
use super::{Policy, Rule};
use crate::base::address::{format_ipv4, write_address};
use crate::base::arena::Allocator;
use crate::base::attribute_slot::Slot;
use crate::base::key::{KeyBytes, SEPARATOR};

/// Begins the key of a request that lacks an attribute. The byte never occurs in UTF-8, so no value can
/// pass for such a key.
pub(super) const UNIDENTIFIED: u8 = 0xfe;

/// Where a rule finds its key, resolved when it is built.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum KeySource {
    /// The key is one attribute's value, exactly as it is in the check.
    Verbatim(Slot),
    Address,
    Composite,
}

/// The attributes that make a rule's key.
#[derive(Clone, Debug)]
pub struct By(pub(super) Vec<Attribute>);

/// What a rule does with a request in which an attribute of the key is missing or blank.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Missing {
    /// Fail the check with an error that names the attribute.
    #[default]
    Reject,
    /// Count the request by its address.
    Ip,
    /// Skip the rule.
    Skip,
    /// Count all such requests together.
    Shared,
}

impl FromStr for Missing {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        let choices = [
            ("reject", Self::Reject),
            ("ip", Self::Ip),
            ("skip", Self::Skip),
            ("shared", Self::Shared),
        ];
        choose("choice", text, &choices)
    }
}

impl By {
    /// One counter for all requests.
    pub const GLOBAL: Self = Self(Vec::new());

    /// Counts by `attributes`, such as `ip`, `header.x-api-key` or `lower(user)`, or by `global` alone.
    ///
    /// # Errors
    ///
    /// Fails if `attributes` is empty, has an invalid name, or has `global` beside others.
    pub fn new<A: AsRef<str>>(attributes: impl IntoIterator<Item = A>) -> Result<Self, Invalid> {
        let attributes = attributes.into_iter().map(|name| name.as_ref().parse());
        let attributes: Vec<Attribute> = attributes.collect::<Result<_, _>>()?;
        match (attributes.len(), attributes.iter().any(|attribute| &*attribute.name == "global")) {
            (1, true) => Ok(Self::GLOBAL),
            (0, _) | (_, true) => {
                Err(Invalid::new("count by one or more attributes, or by `global` alone"))
            }
            _ => Ok(Self(attributes)),
        }
    }

    pub(super) fn to_key_source(&self) -> KeySource {
        match &*self.0 {
            [attribute] if attribute.is_verbatim() => KeySource::Verbatim(attribute.slot),
            [attribute] if attribute.kind == Kind::Ip => KeySource::Address,
            _ => KeySource::Composite,
        }
    }
}

impl Rule {
    /// Returns the key of `check`, which it copies to `allocator` unless it can be borrowed. The error is
    /// the attribute that is missing.
    #[inline(always)]
    pub(super) fn build_key<'a>(
        &self,
        policy: &Policy,
        check: &NormalizedCheck<'a>,
        template: Template<'_>,
        allocator: &mut Allocator<'a, u8>,
    ) -> Result<&'a [u8], &Attribute> {
        match (self.key_source, check.address) {
            (KeySource::Verbatim(slot), _)
                if let Some(value) = check.original.get_non_blank(slot, &self.by.0[0].name) =>
            {
                Ok(value.as_bytes())
            }
            (KeySource::Address, _) if let Some(text) = check.address_key => Ok(text.as_bytes()),
            (KeySource::Address, Some(IpAddr::V4(address))) => {
                let (text, length) = format_ipv4(address);
                Ok(&allocator.copy_slice(&text)[..length])
            }
            _ => self.write_key(policy, check, template, allocator),
        }
    }

    #[inline(never)]
    fn write_key<'a>(
        &self,
        policy: &Policy,
        check: &NormalizedCheck<'_>,
        template: Template<'_>,
        allocator: &mut Allocator<'a, u8>,
    ) -> Result<&'a [u8], &Attribute> {
        let buffer = &mut KeyBytes::new();
        if let Err(attribute) = self.write_values(policy, check, template, buffer) {
            buffer.clear();
            match (self.missing, check.address) {
                (Missing::Shared, _) => buffer.push(UNIDENTIFIED),
                (Missing::Ip, Some(address)) => {
                    buffer.push(UNIDENTIFIED);
                    write_address(address, policy.ipv6_prefix(), buffer);
                }
                _ => return Err(attribute),
            }
        }
        Ok(allocator.copy_slice(buffer))
    }

    #[inline(always)]
    fn write_values(
        &self,
        policy: &Policy,
        check: &NormalizedCheck<'_>,
        template: Template<'_>,
        buffer: &mut KeyBytes,
    ) -> Result<(), &Attribute> {
        for (index, attribute) in self.by.0.iter().enumerate() {
            if index > 0 {
                buffer.push(SEPARATOR);
            }
            if attribute.kind == Kind::Ip {
                write_address(check.address.ok_or(attribute)?, policy.ipv6_prefix(), buffer);
                continue;
            }
            let value = check.get_value(attribute, template).ok_or(attribute)?;
            let is_head = attribute.kind == Kind::Method && value == "HEAD";
            buffer.extend_from_slice_copy(if is_head { b"GET" } else { value.as_bytes() });
        }
        Ok(())
    }
}
