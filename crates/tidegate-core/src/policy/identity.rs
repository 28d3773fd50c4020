//! The settings by which middleware identifies the caller.

use std::borrow::Cow;
use std::fmt::Debug;
use std::pin::Pin;
use std::sync::Arc;

use super::FallbackLog;
use super::attribute::Attribute;
use crate::base::address::Networks;
use crate::base::attribute_slot::Slot;
use crate::base::error::Invalid;

/// The rules file's `identity` keys that concern an HTTP request. By default no header is trusted.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Identification {
    pub(super) trusted_proxies: Networks,
    pub(super) ip_header: Option<String>,
    fallback_log: Arc<FallbackLog>,
    /// An attribute's sources are in order of precedence.
    sources: Vec<(&'static str, Attribute)>,
    token_verifier: Option<Arc<dyn TokenVerifier>>,
}

/// Verifies bearer tokens. `tidegate::jwt::Jwt` implements it.
#[doc(hidden)]
pub trait TokenVerifier: Debug + Send + Sync + 'static {
    /// Returns whether a request that is not exempt must have a valid token.
    fn is_required(&self) -> bool;

    /// Returns why the keys could not be loaded, until they are.
    fn get_error(&self) -> Option<String>;

    /// Returns the claims of `token` if it is valid, and otherwise records the cause in `log`.
    #[expect(clippy::type_complexity, reason = "an async method of a trait object")]
    fn verify_token<'a>(
        &'a self,
        token: &'a str,
        log: &'a Arc<FallbackLog>,
    ) -> Pin<Box<dyn Future<Output = Option<Arc<dyn Claims>>> + Send + 'a>>;
}

/// The claims of a verified token.
#[doc(hidden)]
pub trait Claims: Send + Sync {
    /// Returns the claim `name`, if it is a string, a number or a boolean.
    fn get_claim(&self, name: &str) -> Option<Cow<'_, str>>;

    /// Returns the members of the claim `name`, if it is an array.
    fn list_members(&self, name: &str) -> Option<Vec<Cow<'_, str>>>;
}

/// The part of an HTTP request that has an attribute's value.
#[doc(hidden)]
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum AttributeSource {
    Address,
    Method,
    Path,
    Host,
    Route,
    Device,
    /// The token in `Authorization: Bearer`.
    Bearer,
    /// The `Authorization` header in its normalized form.
    Authorization,
    Header(Box<str>),
    Cookie(Box<str>),
    Query(Box<str>),
    Claim(Box<str>),
    /// The first of several sources that has a value.
    FirstOf(Box<[Self]>),
    /// Only the application can supply it.
    Application,
}

impl AttributeSource {
    /// Returns the source of the attribute `name`, unless another is configured.
    fn from_name(name: &str) -> Self {
        match name.split_once('.').unwrap_or((name, "")) {
            ("ip", "") => Self::Address,
            ("method", "") => Self::Method,
            ("path", "") => Self::Path,
            ("host", "") => Self::Host,
            ("route", "") => Self::Route,
            ("device", "") => Self::Device,
            ("bearer", "") => Self::Bearer,
            ("user", "") => Self::Claim("sub".into()),
            ("tenant" | "plan", "") => Self::Claim(name.into()),
            ("header", "authorization") => Self::Authorization,
            ("header", header) => Self::Header(header.into()),
            ("cookie", cookie) => Self::Cookie(cookie.into()),
            ("query", parameter) => Self::Query(parameter.into()),
            ("claim", claim) => Self::Claim(claim.into()),
            _ => Self::Application,
        }
    }
}

/// An attribute, with its slot and source resolved when the policy is built.
#[doc(hidden)]
#[derive(Clone, Debug)]
pub struct Extraction {
    pub name: Box<str>,
    pub slot: Slot,
    pub source: AttributeSource,
    /// Whether the attribute identifies the client and has a configured source, so that its absence is
    /// recorded.
    pub is_expected: bool,
}

impl Identification {
    /// The attributes that can be given a [`source`](Self::source).
    #[doc(hidden)]
    pub const CONFIGURABLE_ATTRIBUTES: [&str; 5] = ["user", "tenant", "plan", "device", "key"];

    /// Sets the proxies whose forwarding header is trusted for the client's address.
    pub fn trusted_proxies(self, trusted_proxies: Networks) -> Self {
        Self { trusted_proxies, ..self }
    }

    /// Sets the header that those proxies write. The default is `X-Forwarded-For`.
    ///
    /// # Errors
    ///
    /// Fails if `name` is not a header name.
    pub fn ip_header(self, name: &str) -> Result<Self, Invalid> {
        let is_name_byte = |byte: u8| byte.is_ascii_alphanumeric() || b"-_".contains(&byte);
        if name.is_empty() || !name.bytes().all(is_name_byte) {
            return Err(Invalid::new("write a header's name, such as `x-real-ip`"));
        }
        Ok(Self { ip_header: Some(name.to_ascii_lowercase()), ..self })
    }

    /// Takes `attribute` from `source`, such as `header.x-tenant-id`. If an attribute is given several
    /// sources, the first that has a value is used.
    ///
    /// # Errors
    ///
    /// Fails unless `attribute` is `user`, `tenant`, `plan`, `device` or `key`, and `source` is `bearer`,
    /// a header, a cookie, a query parameter or a claim.
    pub fn source(mut self, attribute: &str, source: &str) -> Result<Self, Invalid> {
        let names = Self::CONFIGURABLE_ATTRIBUTES;
        let name = names.into_iter().find(|name| *name == attribute);
        let name = name.ok_or_else(|| Invalid::unknown("attribute", attribute, names))?;
        let source: Attribute = source.parse()?;
        let families = ["header.", "cookie.", "query.", "claim."];
        if &*source.name != "bearer"
            && !families.iter().any(|family| source.name.starts_with(family))
        {
            return Err(Invalid::new(
                "write `bearer`, `header.NAME`, `cookie.NAME`, `query.NAME` or `claim.NAME`",
            ));
        }
        self.sources.push((name, source));
        Ok(self)
    }

    /// Verifies bearer tokens with `jwt`, a `tidegate::jwt::Jwt`, and trusts their claims.
    pub fn jwt(self, jwt: impl TokenVerifier) -> Self {
        Self { token_verifier: Some(Arc::new(jwt)), ..self }
    }

    #[doc(hidden)]
    #[inline]
    pub fn token_verifier(&self) -> Option<&dyn TokenVerifier> {
        self.token_verifier.as_deref()
    }

    #[doc(hidden)]
    #[inline]
    pub fn fallback_log(&self) -> &Arc<FallbackLog> {
        &self.fallback_log
    }

    /// Returns the configured sources of `attribute`, in order of precedence.
    #[doc(hidden)]
    pub fn list_sources(&self, attribute: &str) -> impl Iterator<Item = &Attribute> {
        self.sources.iter().filter(move |(name, _)| *name == attribute).map(|(_, source)| source)
    }

    /// Resolves where middleware finds the attribute `name`.
    #[doc(hidden)]
    pub fn to_extraction(&self, name: &str) -> Extraction {
        let list_sources =
            || self.list_sources(name).map(|source| AttributeSource::from_name(&source.name));
        let mut sources = list_sources();
        let first_source = sources.next();
        let is_expected = first_source.is_some() && name != "plan";
        let source = match sources.next() {
            Some(_) => AttributeSource::FirstOf(list_sources().collect()),
            None => first_source.unwrap_or_else(|| AttributeSource::from_name(name)),
        };
        Extraction { name: name.into(), slot: Slot::from_name(name), source, is_expected }
    }
}
