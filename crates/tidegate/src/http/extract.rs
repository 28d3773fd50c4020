//! Extracts a check's attributes from an HTTP request. All identity is derived here.

use std::borrow::Cow;
use std::fmt;
use std::net::IpAddr;
use std::sync::Arc;

use super::middleware::MiddlewareOptions;
use super::{HttpRequest, Identity, RateLimited};
use crate::address::client_network;
use crate::check::Check;
use crate::policy::{
    AddressOptions, AttributeSource, Claims, Extraction, FallbackCause, FallbackLog, Policy,
    normalize_authorization, parse_bearer_token,
};

const PREFLIGHT_ATTRIBUTES: [&str; 3] =
    ["method", "header.origin", "header.access-control-request-method"];

pub struct AttributeExtractor<'a, R> {
    policy: &'a Policy,
    options: Option<&'a MiddlewareOptions>,
    request: &'a R,
    identity: Option<&'a Identity>,
    claims: Option<Arc<dyn Claims>>,
    /// Whether an earlier extraction has recorded this request's fallbacks.
    pub is_repeated: bool,
}

impl<'a, R: HttpRequest> AttributeExtractor<'a, R> {
    #[inline(always)]
    pub fn new(policy: &'a Policy, options: Option<&'a MiddlewareOptions>, request: &'a R) -> Self {
        let identity = request.identity();
        Self { policy, options, request, identity, claims: None, is_repeated: false }
    }

    #[inline(always)]
    fn get_fallback_log(&self) -> Option<&'a FallbackLog> {
        (!self.is_repeated).then(|| &**self.policy.identification().fallback_log())
    }

    /// Makes the claims of the request's bearer token available, if that is valid.
    pub async fn verify_token(&mut self) {
        let identification = self.policy.identification();
        if let Some(verifier) = identification.token_verifier()
            && let Some(authorization) = self.request.header("authorization")
            && let Some(token) = parse_bearer_token(&authorization)
        {
            self.claims = verifier.verify_token(token, identification.fallback_log()).await;
        }
    }

    /// Sets the attributes that the policy reads in `check`, and those in `extra_names`.
    #[inline(always)]
    pub fn extract_attributes<'c>(
        &'c self,
        check: &mut Check<'c>,
        extra_names: impl IntoIterator<Item = &'c str>,
    ) -> Result<(), RateLimited> {
        for extraction in self.policy.extractions() {
            self.extract_attribute(check, &extraction.name, extraction)?;
        }
        for name in extra_names {
            self.extract_extra_attribute(check, name)?;
        }
        if self.request.method() == "OPTIONS" {
            for name in PREFLIGHT_ATTRIBUTES {
                self.extract_extra_attribute(check, name)?;
            }
        }
        let verifier = self.policy.identification().token_verifier();
        if self.claims.is_none()
            && verifier.is_some_and(|verifier| verifier.is_required())
            && !self.policy.exempts_check(check)
        {
            return Err(RateLimited::unauthorized());
        }
        Ok(())
    }

    #[inline(never)]
    fn extract_extra_attribute<'c>(
        &'c self,
        check: &mut Check<'c>,
        name: &'c str,
    ) -> Result<(), RateLimited> {
        if check.get(name).is_some() {
            return Ok(());
        }
        self.extract_attribute(check, name, &self.policy.identification().to_extraction(name))
    }

    #[inline(always)]
    fn extract_attribute<'c>(
        &'c self,
        check: &mut Check<'c>,
        name: &'c str,
        extraction: &Extraction,
    ) -> Result<(), RateLimited> {
        let value = match self.get_application_attribute(name) {
            None if matches!(extraction.source, AttributeSource::Address) => {
                check.set_address(self.find_client_address()?);
                return Ok(());
            }
            None => self.read_source(&extraction.source),
            value => value,
        };
        match value {
            Some(value) => _ = check.set_in_slot(extraction.slot, name.into(), value),
            None if self.claims.is_some() || extraction.is_expected => {
                self.handle_missing_value(check, name, extraction);
            }
            None => {}
        }
        Ok(())
    }

    /// Sets the attribute to a list if its source is an array, and records that it cannot be a key.
    #[inline(never)]
    fn handle_missing_value<'c>(
        &self,
        check: &mut Check<'c>,
        name: &'c str,
        extraction: &Extraction,
    ) {
        if let Some(members) = self.read_list(&extraction.source) {
            check.set_list(name, members.into_iter().map(Cow::into_owned).collect());
        }
        if let Some(log) = self.get_fallback_log().filter(|_| extraction.is_expected) {
            let message = fmt::from_fn(|f| {
                let sources = self.policy.identification().list_sources(name);
                let sources = Vec::from_iter(sources.map(|source| &*source.name)).join(" or ");
                write!(
                    f,
                    "a request has no single value in {sources}, so the rules that count by `{name}` \
                     apply their `missing` setting; if that is unexpected, correct identity.{name}"
                )
            });
            log.record(FallbackCause::AttributeMissing, message);
        }
    }

    fn read_list(&self, source: &AttributeSource) -> Option<Vec<Cow<'_, str>>> {
        match source {
            AttributeSource::Claim(name) => self.claims.as_ref()?.list_members(name),
            AttributeSource::FirstOf(sources) => {
                sources.iter().find_map(|source| self.read_list(source))
            }
            _ => None,
        }
    }

    #[inline(always)]
    fn find_client_address(&self) -> Result<IpAddr, RateLimited> {
        let peer = self.request.peer().ok_or_else(|| {
            RateLimited::misconfigured(
                "the rate limit needs the caller's address; with axum serve the router by \
                 `into_make_service_with_connect_info::<SocketAddr>()`, and otherwise insert the \
                 peer's `SocketAddr` as a request extension",
            )
        })?;
        Ok(self.policy.find_client_address(
            |name, index| self.request.header_line(name, index),
            peer,
            AddressOptions {
                is_for_proxy: self.options.is_some_and(|options| options.is_for_proxy),
                trusted_proxies: self.options.and_then(|options| options.trusted_proxies.as_ref()),
                fallback_log: self.get_fallback_log(),
            },
        ))
    }

    /// Returns the value from the request's [`Identity`], or else from the application's callback.
    #[inline(always)]
    fn get_application_attribute(&self, name: &str) -> Option<Cow<'a, str>> {
        if let Some(value) = self.identity.and_then(|identity| identity.get(name)) {
            return Some(value.into());
        }
        let mut callbacks = self.options?.attributes.iter();
        let (_, compute) = callbacks.find(|(other, _)| other.eq_ignore_ascii_case(name))?;
        compute(self.request).map(Cow::from)
    }

    fn read_source(&self, source: &AttributeSource) -> Option<Cow<'_, str>> {
        let request = self.request;
        match source {
            AttributeSource::Method => Some(request.method().into()),
            AttributeSource::Path => Some(request.target().into()),
            AttributeSource::Host => {
                request.authority().map(Cow::from).or_else(|| request.header("host"))
            }
            AttributeSource::Route => request.route().map(Cow::from),
            AttributeSource::Device => self.identify_device(),
            AttributeSource::Bearer => match request.header("authorization")? {
                Cow::Borrowed(value) => parse_bearer_token(value).map(Cow::from),
                Cow::Owned(value) => {
                    parse_bearer_token(&value).map(|token| token.to_owned().into())
                }
            },
            AttributeSource::Authorization => Some(match request.header("authorization")? {
                Cow::Borrowed(value) => normalize_authorization(value),
                Cow::Owned(value) => normalize_authorization(&value).into_owned().into(),
            }),
            AttributeSource::FirstOf(sources) => {
                let mut values = sources.iter().filter_map(|source| self.read_source(source));
                values.find(|value| !value.trim().is_empty())
            }
            AttributeSource::Header(name) => request.header(name),
            AttributeSource::Cookie(name) => request.cookie(name),
            AttributeSource::Query(name) => request.query(name),
            AttributeSource::Claim(name) => self.claims.as_ref()?.get_claim(name),
            AttributeSource::Address | AttributeSource::Application => None,
        }
    }

    fn identify_device(&self) -> Option<Cow<'_, str>> {
        if let Some(id) = self.request.header("x-device-id").filter(|id| !id.trim().is_empty()) {
            return Some(id);
        }
        let network = client_network(self.find_client_address().ok()?, self.policy.ipv6_prefix());
        let user_agent = self.request.header("user-agent").unwrap_or_default();
        Some(format!("{network} {user_agent}").into())
    }
}
