//! The attributes that identify a customer, and the customer page's URL, which never shows a
//! secret.

use maud::{Html, html};
use serde::{Deserialize, Serialize};
use tidegate::Check;
use tidegate::policy::{Policy, Rule};

use crate::dashboard::access::Sealed;
use crate::dashboard::{PageError, RequestContext, urls, view};

/// The prefix of an additional attribute's name in a query or a form.
pub const ATTRIBUTE_PREFIX: &str = "with.";
const MAX_ATTRIBUTES: usize = 16;
const MAX_VALUE_BYTES: usize = 8 << 10;
/// It precedes the digest at the end of a value that is too long for the log.
const TRUNCATION_MARK: &str = "…sha256:";

/// Attribute names and values. The first identifies the customer, and the others complete the keys
/// of other rules.
#[derive(Clone, Serialize, Deserialize)]
pub struct Customer(Vec<(String, String)>);

impl Sealed for Customer {
    const KIND: &str = "customer 1";
}

impl Customer {
    pub fn from_request(context: &RequestContext) -> Result<Self, PageError> {
        let fields = &context.fields;
        if let Some(sealed) = fields.find("sealed") {
            let outdated =
                || PageError::invalid("This link was created with a different admin token.");
            return context.dashboard.sessions.sealer.open(sealed).ok_or_else(outdated);
        }
        let (attribute, value) = (fields.get("attribute"), fields.get("value"));
        if attribute.is_empty() || value.trim().is_empty() {
            return Err(PageError::invalid("Enter an attribute and a value to search for."));
        }
        Self(vec![(attribute.to_owned(), value.to_owned())]).with_fields(context)
    }

    /// Adds the request's additional attributes. A blank value removes its attribute.
    pub fn with_fields(mut self, context: &RequestContext) -> Result<Self, PageError> {
        let submitted = context
            .fields
            .all()
            .filter_map(|(name, value)| Some((name.strip_prefix(ATTRIBUTE_PREFIX)?, value)));
        // The form's fields come first and take precedence over the query's, so they are applied
        // last.
        for (name, value) in Vec::from_iter(submitted.take(4 * MAX_ATTRIBUTES)).into_iter().rev() {
            self = self.with(name, value);
        }
        if self.0.len() > MAX_ATTRIBUTES
            || self.0.iter().any(|(_, value)| value.len() > MAX_VALUE_BYTES)
        {
            return Err(PageError::invalid(
                "Specify at most 16 attributes, of at most 8 KiB each.",
            ));
        }
        Ok(self)
    }

    pub fn with(mut self, name: &str, value: &str) -> Self {
        if name != self.attribute() {
            self.0.retain(|(known, _)| known != name);
            self.0.extend((!value.trim().is_empty()).then(|| (name.to_owned(), value.to_owned())));
        }
        self
    }

    /// Normalizes the value if all rules agree on its form. Under `lower(user)`, no subject is
    /// named `Alice`.
    pub fn normalize(mut self, policy: &Policy) -> Self {
        let (attribute, value) = (self.attribute(), self.value().trim());
        let mut normalized_forms =
            policy.rules().iter().filter_map(|rule| rule.normalize_value(attribute, value));
        let common_form =
            normalized_forms.next().filter(|first| normalized_forms.all(|form| form == *first));
        self.0[0].1 = common_form.as_deref().unwrap_or(value).to_owned();
        self
    }

    pub fn attribute(&self) -> &str {
        &self.0[0].0
    }

    pub fn value(&self) -> &str {
        &self.0[0].1
    }

    pub fn attributes(&self) -> impl Iterator<Item = (&str, &str)> {
        self.0.iter().map(|(name, value)| (name.as_str(), value.as_str()))
    }

    pub fn get(&self, name: &str) -> Option<&str> {
        self.attributes().find(|(known, _)| *known == name).map(|(_, value)| value)
    }

    /// Returns true if every attribute of the key of `rule` is known.
    pub fn has_key_of(&self, rule: &Rule) -> bool {
        rule.counts_by().all(|name| self.get(name).is_some())
    }

    /// Returns the attribute and value whose overrides apply to `rule`.
    pub fn find_subject(&self, rule: &Rule) -> Option<(&str, String)> {
        self.attributes()
            .find_map(|(name, value)| Some((name, rule.normalize_value(name, value)?.into())))
    }

    pub fn build_check<'a>(&'a self, rules: impl IntoIterator<Item = &'a Rule>) -> Check<'a> {
        let check =
            self.attributes().fold(Check::new(), |check, (name, value)| check.with(name, value));
        rules.into_iter().fold(check, |check, rule| check.rule(rule.name()))
    }

    pub fn url(&self, context: &RequestContext) -> String {
        let policy = context.dashboard.gate.policy();
        if self.attributes().any(|(name, value)| policy.show_input(name, value) != value) {
            let sealed = context.dashboard.sessions.sealer.seal(self);
            return urls::with_query(urls::CUSTOMER, [("sealed", &*sealed)]);
        }
        let additional = Vec::from_iter(
            self.attributes()
                .skip(1)
                .map(|(name, value)| (format!("{ATTRIBUTE_PREFIX}{name}"), value)),
        );
        let first = [("attribute", self.attribute()), ("value", self.value())];
        let additional = additional.iter().map(|(name, value)| (&**name, *value));
        urls::with_query(urls::CUSTOMER, first.into_iter().chain(additional))
    }
}

/// Renders a logged key as a link to its customer. If an attribute is unknown, the
/// link leads to the key's refusals.
pub fn render_link(
    context: &RequestContext,
    rule: &str,
    client: &str,
    value_of: impl Fn(&str) -> Option<String>,
) -> Html {
    let policy = context.dashboard.gate.policy();
    let known = |name: &str| {
        Some((name.to_owned(), value_of(name).filter(|value| !value.contains(TRUNCATION_MARK))?))
    };
    let attributes =
        policy.rule(rule).and_then(|rule| rule.counts_by().map(known).collect::<Option<Vec<_>>>());
    let url = match attributes.filter(|attributes| !attributes.is_empty()) {
        Some(attributes) => Customer(attributes).url(context),
        None => urls::with_query(urls::CUSTOMERS, [("client", client)]),
    };
    html! { a href=(url) { (view::render_name(client)) } }
}

/// Like [`render_link`], but from the key alone. A single-attribute key is that attribute's value.
pub fn render_key_link(context: &RequestContext, rule: &str, client: &str) -> Html {
    let policy = context.dashboard.gate.policy();
    let is_value = policy.rule(rule).is_some_and(|rule| rule.counts_by().len() == 1)
        && !client.starts_with("(unidentified)")
        && !client.ends_with('…');
    render_link(context, rule, client, |name| {
        // An IPv6 key is written as its network.
        let value = if name == "ip" { client.split('/').next()? } else { client };
        is_value.then(|| value.to_owned())
    })
}
