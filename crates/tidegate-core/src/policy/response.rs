//! The settings by which middleware reports a decision to the caller.

use std::str::FromStr;
use std::sync::Arc;

use tidegate_limit::{Invalid, choose};

use super::Policy;
use super::summary::Property;

/// A family of response headers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum HeaderSet {
    /// `X-RateLimit-Limit`, `-Remaining`, and `-Reset` in epoch seconds.
    XRateLimit,
    /// `RateLimit` and `RateLimit-Policy`, as in draft 10 of the IETF's specification.
    Ietf,
    /// `X-Rate-Limit-Remaining` and `X-Rate-Limit-Retry-After-Seconds`.
    Bucket4j,
}

impl FromStr for HeaderSet {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        let choices =
            [("x-ratelimit", Self::XRateLimit), ("ietf", Self::Ietf), ("bucket4j", Self::Bucket4j)];
        choose("header set", text, &choices)
    }
}

/// The rules file's `response` keys. What a rule leaves unset comes from the policy.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Response {
    headers: Option<Vec<HeaderSet>>,
    text: Option<ResponseText>,
}

#[doc(hidden)]
#[derive(Clone, Debug)]
pub enum ResponseText {
    Message(Arc<str>),
    Body(Arc<str>),
}

impl Response {
    /// Sets the header sets to send. The default is `x-ratelimit`.
    pub fn headers(self, sets: impl IntoIterator<Item = HeaderSet>) -> Self {
        Self { headers: Some(sets.into_iter().collect()), ..self }
    }

    /// Sets the text of `{"error": …}` when a limit refuses.
    pub fn message(self, message: &str) -> Self {
        Self { text: Some(ResponseText::Message(message.into())), ..self }
    }

    /// Sets the entire body when a limit refuses. Its first character decides whether it is sent as
    /// JSON, HTML or plain text.
    pub fn body(self, body: &str) -> Self {
        Self { text: Some(ResponseText::Body(body.into())), ..self }
    }

    pub(super) fn has_ietf_headers(&self) -> bool {
        self.headers.as_ref().is_some_and(|sets| sets.contains(&HeaderSet::Ietf))
    }
}

#[doc(hidden)]
impl Policy {
    /// Returns a setting of the `response` of the rule named `rule`, or else of the policy's.
    #[inline(always)]
    fn get_response_setting<'a, T>(
        &'a self,
        rule: Option<&str>,
        get_setting: impl Fn(&'a Response) -> Option<T>,
    ) -> Option<T> {
        if self.summary.has(Property::HasResponse)
            && let Some(response) = rule.and_then(|name| self.rule(name)?.response.as_ref())
            && let Some(setting) = get_setting(response)
        {
            return Some(setting);
        }
        get_setting(&self.settings.response)
    }

    #[inline(always)]
    pub fn get_header_sets(&self, rule: Option<&str>) -> &[HeaderSet] {
        self.get_response_setting(rule, |response| response.headers.as_deref())
            .unwrap_or(&[HeaderSet::XRateLimit])
    }

    pub fn get_refusal_text(&self, rule: Option<&str>) -> Option<&ResponseText> {
        self.get_response_setting(rule, |response| response.text.as_ref())
    }

    /// Returns whether `response.headers` is set.
    pub fn has_explicit_header_sets(&self) -> bool {
        self.settings.response.headers.is_some()
    }

    /// Returns whether some response has the IETF headers, which need the outcome of every limit.
    #[inline]
    pub fn sends_ietf_headers(&self) -> bool {
        self.summary.sends_ietf_headers
    }
}
