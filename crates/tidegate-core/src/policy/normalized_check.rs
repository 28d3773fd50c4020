//! A check with its address and path parsed, and its values in their normalized form.

use std::borrow::Cow;
use std::net::IpAddr;

use super::attribute::{Attribute, Kind};
use super::path::{Form, Path};
use super::path_pattern::PathPattern;
use crate::base::address::parse_address;
use crate::base::attribute_slot::{Slot, SlotSet};
use crate::base::check::Check;
use crate::base::error::CheckError;

pub struct NormalizedCheck<'a> {
    pub original: &'a Check<'a>,
    /// Its index among the checks of one decision.
    pub index: usize,
    pub address: Option<IpAddr>,
    /// The attribute `ip`, if its text is already the address's key.
    pub address_key: Option<&'a str>,
    pub path: Option<Path<'a>>,
}

/// The path pattern that matched, which gives `route` and `param.*` their values.
pub type Template<'p> = Option<(&'p PathPattern, Form)>;

impl<'a> NormalizedCheck<'a> {
    /// Parses the address and the path, if they are among `slots`.
    #[inline(always)]
    pub fn new(original: &'a Check<'a>, index: usize, slots: SlotSet) -> Result<Self, CheckError> {
        let mut check =
            Self { original, index, address: original.address, address_key: None, path: None };
        if slots.contains(Slot::Ip)
            && let Some(text) = original.get_non_blank(Slot::Ip, "ip")
        {
            // The standard parser accepts only the canonical text of an IPv4 address.
            check.address = text.parse().ok().map(IpAddr::V4);
            if check.address.is_some() {
                check.address_key = Some(text);
            } else {
                let create_error = || CheckError::new("the attribute `ip` is not an IP address");
                check.address = Some(parse_address(text).ok_or_else(create_error)?);
            }
        }
        if slots.contains(Slot::Path) {
            check.path = original.get_non_blank(Slot::Path, "path").map(Path::new);
        }
        Ok(check)
    }

    /// Returns the attribute `name` as the caller sent it. A blank value counts as absent.
    #[inline(always)]
    pub fn get_raw_value(&self, name: &str) -> Option<&'a str> {
        self.original.get_non_blank(Slot::from_name(name), name)
    }

    /// Returns whether the caller sent the attribute `name`, as a value or as a list.
    pub fn has_attribute(&self, name: &str) -> bool {
        self.get_raw_value(name).is_some() || self.original.get_list(name).is_some()
    }

    /// Returns the normalized value of `attribute`.
    #[inline(always)]
    pub fn get_value(&self, attribute: &Attribute, template: Template<'_>) -> Option<Cow<'_, str>> {
        match self.original.get_non_blank(attribute.slot, &attribute.name) {
            Some(value) if attribute.is_normalized(value) => Some(value.into()),
            _ => self.derive_value(attribute, template),
        }
    }

    /// Returns whether `is_match` accepts the normalized value of `attribute`, or any member of its list.
    #[inline(always)]
    pub fn has_value(
        &self,
        attribute: &Attribute,
        template: Template<'_>,
        mut is_match: impl FnMut(&str) -> bool,
    ) -> bool {
        match self.get_value(attribute, template) {
            Some(value) => is_match(&value),
            None => (self.original.get_list(&attribute.name))
                .is_some_and(|members| has_member(attribute, members, &mut is_match)),
        }
    }

    /// Calls `visit` with the normalized value of `attribute`, or with each member of its list.
    #[inline(always)]
    pub fn visit_values(&self, attribute: &Attribute, mut visit: impl FnMut(&str)) {
        self.has_value(attribute, None, |value| {
            visit(value);
            false
        });
    }

    #[inline(never)]
    fn derive_value(&self, attribute: &Attribute, template: Template<'_>) -> Option<Cow<'_, str>> {
        let derived = match attribute.kind {
            Kind::Path => Some(self.path.as_ref()?.exact(Form::Normal).into()),
            Kind::Route => Some(self.format_route(template)?.into()),
            Kind::Param => {
                (template.zip(self.path.as_ref())).and_then(|((pattern, form), path)| {
                    pattern.get_param(path, form, attribute.member())
                })
            }
            _ => None,
        };
        let get_raw_value = || self.original.get_non_blank(attribute.slot, &attribute.name);
        Some(match derived.or_else(|| get_raw_value().map(Cow::from))? {
            Cow::Borrowed(value) => attribute.normalize(value),
            Cow::Owned(value) => attribute.normalize(&value).into_owned().into(),
        })
    }

    /// Joins the method and the application's route template, or else the rule's own path pattern.
    fn format_route(&self, template: Template<'_>) -> Option<String> {
        let route = self.get_raw_value("route").or(template.map(|(pattern, _)| &*pattern.text))?;
        Some(match self.get_raw_value("method").map(|method| method.trim().to_ascii_uppercase()) {
            Some(method) if method == "HEAD" => ["GET ", route].concat(),
            Some(method) => [&method, " ", route].concat(),
            None => route.to_owned(),
        })
    }

    /// Returns whether this is a browser's CORS preflight request.
    #[inline(always)]
    pub fn is_preflight(&self) -> bool {
        let method = self.original.get_in_slot(Slot::Method, "method");
        method.is_some_and(|method| method.eq_ignore_ascii_case("OPTIONS"))
            && self.get_raw_value("header.origin").is_some()
            && self.get_raw_value("header.access-control-request-method").is_some()
    }
}

#[inline(never)]
fn has_member(
    attribute: &Attribute,
    members: &[String],
    is_match: &mut dyn FnMut(&str) -> bool,
) -> bool {
    members.iter().any(|member| !member.trim().is_empty() && is_match(&attribute.normalize(member)))
}
