//! Derives the attributes of a logged request, as middleware would under the same rules.

use std::borrow::Cow;
use std::cell::{Cell, RefCell};
use std::net::IpAddr;
use std::sync::Arc;

use tidegate::http::HttpRequest;
use tidegate::internal::{AttributeExtractor, AttributeSource, parse_address};
use tidegate::policy::Policy;
use tidegate::{Check, Identity};

use super::format::format_percentage;
use super::formats::{Client, LoggedRequest};

/// Health checks and spoofed headers make a few requests look misconfigured in any log.
const MIN_PERCENT_TO_WARN: u64 = 10;

pub struct AttributeReader {
    policy: Arc<Policy>,
    reads_address: bool,
    /// The source of `key`, if the rules read it.
    key_source: Option<AttributeSource>,
    /// The attributes that a log may have as fields of their own.
    named_attributes: Vec<String>,
    statistics: Statistics,
}

#[derive(Default)]
struct Statistics {
    request_count: Cell<u64>,
    /// Requests with a forwarding header from an untrusted peer, and the last such peer.
    untrusted_count: Cell<u64>,
    untrusted_peer: Cell<Option<IpAddr>>,
    /// Requests whose client is itself a trusted proxy.
    proxy_count: Cell<u64>,
    has_replaced_key: Cell<bool>,
    unseen_attributes: RefCell<Vec<String>>,
}

/// A logged request whose peer is the client behind any trusted proxies.
pub struct ResolvedRequest<'a> {
    logged: &'a LoggedRequest,
    target: Cow<'a, str>,
    pub client: Option<IpAddr>,
    /// Supplies `ip` as text if there is no address.
    identity: Option<Identity>,
}

/// Returns whether `policy` may read a header other than the forwarding header.
pub fn reads_headers(policy: &Policy) -> bool {
    use AttributeSource::{Address, Application, Claim, Host, Method, Path, Query, Route};
    let mut sources = policy.extractions().iter().map(|extraction| &extraction.source);
    !sources.all(|source| {
        matches!(source, Address | Application | Claim(_) | Host | Method | Path | Query(_) | Route)
    })
}

impl AttributeReader {
    pub fn new(policy: Arc<Policy>) -> Self {
        let list_attributes = |excluded: &[&str]| {
            let names = policy.attributes().iter().filter(|name| !name.starts_with("param."));
            Vec::from_iter(names.filter(|name| !excluded.contains(&name.as_str())).cloned())
        };
        let key = policy.extractions().iter().find(|extraction| &*extraction.name == "key");
        let unseen_attributes = list_attributes(&["ip", "route", "renews"]).into();
        Self {
            reads_address: policy.attributes().iter().any(|name| name == "ip" || name == "device"),
            key_source: key.map(|extraction| extraction.source.clone()),
            named_attributes: list_attributes(&["ip", "method", "path", "host"]),
            statistics: Statistics { unseen_attributes, ..Statistics::default() },
            policy,
        }
    }

    /// Returns whether `key` is the address and the path, which lets the built-in rules apply to a
    /// log. The common format cannot have a configured key, unless that is in the query.
    fn derives_key(&self, logged: &LoggedRequest) -> bool {
        match self.key_source {
            None | Some(AttributeSource::Query(_)) => false,
            Some(AttributeSource::Application) => logged.iter_values("", "key").next().is_none(),
            Some(_) => logged.is_common_format,
        }
    }

    /// Fails if the rules need the client's address, and the line does not determine it.
    pub fn resolve<'a>(&self, logged: &'a LoggedRequest) -> Result<ResolvedRequest<'a>, String> {
        let client = match self.find_client(logged) {
            Err(cause) if self.reads_address || self.derives_key(logged) => return Err(cause),
            result => result.unwrap_or_default(),
        };
        let identity = client.is_none().then(|| Identity::default().with("ip", get_name(logged)));
        let target = match logged.target() {
            target if logged.is_escaped && target.contains('\\') => unescape(target).into(),
            target => target.into(),
        };
        Ok(ResolvedRequest { logged, target, client, identity })
    }

    fn find_client(&self, logged: &LoggedRequest) -> Result<Option<IpAddr>, String> {
        let identification = self.policy.identification();
        let peer = match logged.client {
            Client::Absent | Client::Name(_) => return Ok(None),
            Client::Peer(peer) if !identification.trusts_proxy(peer) => return Ok(Some(peer)),
            Client::Peer(peer) => peer,
            // Whichever field is the peer, the client is the one that is not a trusted proxy.
            Client::Either([first, second]) => {
                return match [first, second].map(|address| identification.trusts_proxy(address)) {
                    [true, false] => Ok(Some(second)),
                    [false, true] => Ok(Some(first)),
                    _ if first == second => Ok(Some(first)),
                    _ => Err("the line has two addresses, and identity.trusted_proxies does not \
                              show which is the client; name the fields with --format"
                        .into()),
                };
            }
        };
        let header = identification.forwarding_header();
        let mut lines = logged.iter_values("header.", header).map(Cow::from);
        let hops = lines.next().map(|first| lines.fold(first, |hops, line| hops + "," + line));
        if hops.is_none() && !logged.has_all_headers {
            return Err(format!(
                "the address is a trusted proxy, and the line has no {header} field to name the \
                 client; log that header, and name its field with --format"
            ));
        }
        Ok(Some(self.policy.client_address(peer, hops.as_deref().map(|hops| (header, hops)))))
    }

    pub fn create_extractor<'a>(
        &'a self,
        request: &'a ResolvedRequest<'a>,
    ) -> AttributeExtractor<'a, ResolvedRequest<'a>> {
        AttributeExtractor::new(&self.policy, None, request)
    }

    pub fn fill_check<'c>(
        &'c self,
        check: &mut Check<'c>,
        extractor: &'c AttributeExtractor<'_, ResolvedRequest<'_>>,
        request: &'c ResolvedRequest<'_>,
    ) {
        // It fails only after setting every attribute, for lack of a token, which a log never has.
        let _ = extractor.extract_attributes(check, []);
        let logged = request.logged;
        if let Some(cost) = logged.cost {
            *check = std::mem::take(check).cost(cost);
        }
        for name in &self.named_attributes {
            if check.get(name).is_some() {
                continue;
            }
            let value = match logged.iter_values("", name).next() {
                Some(value) => value.into(),
                None if name == "user" => logged.user().into(),
                None if name == "key" && self.derives_key(logged) => request.derive_key(),
                None => continue,
            };
            check.set(name.as_str(), value);
        }
    }

    /// Records what the [warnings](Self::list_warnings) need to know about one request.
    pub fn record(&self, request: &ResolvedRequest<'_>, check: &Check<'_>) {
        let Self { statistics, policy, .. } = self;
        let increment = |count: &Cell<u64>| count.update(|count| count + 1);
        increment(&statistics.request_count);
        let is_unseen = |name: &String| check.get(name).is_none_or(str::is_empty);
        statistics.unseen_attributes.borrow_mut().retain(is_unseen);
        let derives_key = self.derives_key(request.logged);
        if derives_key && self.key_source != Some(AttributeSource::Application) {
            statistics.has_replaced_key.set(true);
        }
        let Some(client) = request.client.filter(|_| self.reads_address || derives_key) else {
            return;
        };
        let identification = policy.identification();
        if identification.trusts_proxy(client) {
            increment(&statistics.proxy_count);
        } else if matches!(request.logged.client, Client::Peer(peer) if peer == client)
            && let Some(hops) = request.find_header(identification.forwarding_header(), 0)
            && parse_address(hops) != Some(client)
        {
            increment(&statistics.untrusted_count);
            statistics.untrusted_peer.set(Some(client));
        }
    }

    /// Lists the reasons why the results may differ from a server's, or from what the user expects.
    pub fn list_warnings(&self) -> Vec<String> {
        let statistics = &self.statistics;
        let total = statistics.request_count.get();
        if total == 0 {
            return Vec::new();
        }
        let format_share = |count: &Cell<u64>| {
            let is_significant = count.get() * 100 >= total * MIN_PERCENT_TO_WARN;
            is_significant.then(|| format_percentage(count.get(), total))
        };
        let header = self.policy.identification().forwarding_header();
        let mut warnings = Vec::new();
        if let Some(share) = format_share(&statistics.untrusted_count)
            && let Some(peer) = statistics.untrusted_peer.get()
        {
            warnings.push(format!(
                "ignoring {header} in {share} of the requests, so all clients behind one address \
                 count as one; if {} is your proxy, add it to identity.trusted_proxies",
                self.policy.show("ip", peer.to_string().as_bytes())
            ));
        }
        if let Some(share) = format_share(&statistics.proxy_count) {
            warnings.push(format!(
                "in {share} of the requests the client is a trusted proxy, because {header} names \
                 no other address"
            ));
        }
        if statistics.has_replaced_key.get() {
            warnings.push(
                "the log's format lacks the source in identity.key, so `key` is the address and \
                 the path; log that source, and name its field with --format"
                    .into(),
            );
        }
        let unseen = statistics.unseen_attributes.borrow();
        if !unseen.is_empty() {
            let names = unseen.join("`, `");
            warnings.push(format!("the rules read `{names}`, which no logged request has"));
        }
        warnings
    }
}

/// Returns the client's host name, or empty text.
fn get_name(logged: &LoggedRequest) -> &str {
    match logged.client {
        Client::Name(name) => logged.get_text(name),
        _ => "",
    }
}

/// Servers write a byte that is not printable ASCII as `\xHH`, and Apache also writes `\"` and `\\`.
fn unescape(target: &str) -> String {
    let parts = target.split(r"\\").map(|part| part.replace(r"\x", "%").replace(r#"\""#, "\""));
    Vec::from_iter(parts).join(r"\")
}

impl ResolvedRequest<'_> {
    fn find_header(&self, name: &str, index: usize) -> Option<&str> {
        self.logged.iter_values("header.", name).filter(|value| !value.is_empty()).nth(index)
    }

    /// Returns the client followed by the path, or empty text if the client is unknown.
    fn derive_key(&self) -> Cow<'_, str> {
        let path = self.logged.target().split('?').next().unwrap_or_default();
        match (self.client, get_name(self.logged)) {
            (Some(address), _) => format!("{address}{path}").into(),
            (None, "") => "".into(),
            (None, name) => [name, path].concat().into(),
        }
    }
}

impl HttpRequest for ResolvedRequest<'_> {
    fn method(&self) -> &str {
        self.logged.method()
    }

    fn target(&self) -> &str {
        &self.target
    }

    fn authority(&self) -> Option<&str> {
        Some(self.logged.host()).filter(|host| !host.is_empty())
    }

    fn route(&self) -> Option<&str> {
        None
    }

    fn header_line(&self, name: &str, index: usize) -> Option<&[u8]> {
        let get_host = || self.authority().filter(|_| name == "host" && index == 0);
        self.find_header(name, index).or_else(get_host).map(str::as_bytes)
    }

    fn peer(&self) -> Option<IpAddr> {
        self.client
    }

    fn identity(&self) -> Option<&Identity> {
        self.identity.as_ref()
    }
}
