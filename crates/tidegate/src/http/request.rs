//! A framework-independent view of a request.

use std::borrow::Cow;
use std::net::IpAddr;

use percent_encoding::percent_decode_str;

/// The caller's identity, from the application's own authentication. Insert it as a request
/// extension before the rate limit runs. It takes precedence over any header or claim.
#[derive(Clone, Default)]
#[must_use]
pub struct Identity(Vec<(Cow<'static, str>, String)>);

impl Identity {
    /// Creates an identity whose `user` attribute is `user`.
    pub fn user(user: impl Into<String>) -> Self {
        Self::default().with("user", user)
    }

    /// Sets `attribute`, such as `tenant` or `plan`, to `value`.
    pub fn with(
        mut self,
        attribute: impl Into<Cow<'static, str>>,
        value: impl Into<String>,
    ) -> Self {
        self.0.push((attribute.into(), value.into()));
        self
    }

    /// Returns the value of `attribute`, whose name is case-insensitive.
    pub fn get(&self, attribute: &str) -> Option<&str> {
        self.0
            .iter()
            .rfind(|(name, _)| name.eq_ignore_ascii_case(attribute))
            .map(|(_, value)| &**value)
    }
}

/// Omits the values, which may be secrets.
impl std::fmt::Debug for Identity {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_set().entries(self.0.iter().map(|(name, _)| name)).finish()
    }
}

/// The parts of an HTTP request that rules can read.
pub trait HttpRequest {
    /// Returns the method.
    fn method(&self) -> &str;
    /// Returns the path and query, without decoding.
    fn target(&self) -> &str;
    /// Returns the URL's host, if the request has an absolute URL, as in HTTP/2.
    fn authority(&self) -> Option<&str>;
    /// Returns the template of the matched route, if the framework has already routed the request.
    fn route(&self) -> Option<&str>;
    /// Returns the value at `index`, from 0, of the header `name`, which must be lowercase.
    fn header_line(&self, name: &str, index: usize) -> Option<&[u8]>;
    /// Returns the IP address of the connection's peer.
    fn peer(&self) -> Option<IpAddr>;
    /// Returns the [`Identity`] that the application attached to the request.
    fn identity(&self) -> Option<&Identity>;

    /// Returns the first value of the header `name`, which must be lowercase.
    fn header(&self, name: &str) -> Option<Cow<'_, str>> {
        self.header_line(name, 0).map(String::from_utf8_lossy)
    }

    /// Returns the percent-decoded value of the first cookie called `name`.
    fn cookie(&self, name: &str) -> Option<Cow<'_, str>> {
        let cookies = (0..)
            .map_while(|index| self.header_line("cookie", index))
            .flat_map(|value| value.split(|&byte| byte == b';'));
        let mut pairs = cookies.filter_map(|cookie| str::from_utf8(cookie).ok()?.split_once('='));
        let (_, value) = pairs.find(|(candidate, _)| candidate.trim() == name)?;
        Some(percent_decode_str(value.trim().trim_matches('"')).decode_utf8_lossy())
    }

    /// Returns the decoded value of the first query parameter called `name`.
    fn query(&self, name: &str) -> Option<Cow<'_, str>> {
        let mut parameters = form_urlencoded::parse(self.target().split_once('?')?.1.as_bytes());
        parameters.find(|(candidate, _)| candidate == name).map(|(_, value)| value)
    }
}
