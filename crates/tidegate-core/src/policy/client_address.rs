//! Finds the client's address behind trusted proxies.

use std::fmt;
use std::net::IpAddr;

use super::{FallbackCause, FallbackLog, Policy};
use crate::base::address::{Networks, parse_address};

const DEFAULT_IP_HEADER: &str = "x-forwarded-for";
/// CloudFront always appends the port to this header's value, and puts no brackets around IPv6.
const CLOUDFRONT_HEADER: &str = "cloudfront-viewer-address";
/// The headers in which Cloudflare, CloudFront, Fastly and Akamai send the client's address.
const CDN_HEADERS: [&str; 4] =
    ["cf-connecting-ip", CLOUDFRONT_HEADER, "fastly-client-ip", "true-client-ip"];

/// Returns the line of a header at an index.
type GetHeaderLine<'f, 'h> = &'f dyn Fn(&str, usize) -> Option<&'h [u8]>;

/// What an entry point changes about the search for the client's address.
#[doc(hidden)]
#[derive(Clone, Copy, Default)]
pub struct AddressOptions<'a> {
    /// Whether the peer is a proxy that describes a request, and so is trusted.
    pub is_for_proxy: bool,
    /// Replaces `identity.trusted_proxies`.
    pub trusted_proxies: Option<&'a Networks>,
    /// Receives the cause if the result may be a proxy's address.
    pub fallback_log: Option<&'a FallbackLog>,
}

impl Policy {
    /// Returns the address of the client that sent `headers`, such as an `&http::HeaderMap`, through
    /// `peer`. Only `identity.trusted_proxies` are trusted to forward it.
    pub fn client_address<'h, N: AsRef<str>, V: AsRef<[u8]> + ?Sized + 'h>(
        &self,
        peer: IpAddr,
        headers: impl IntoIterator<Item = (N, &'h V)> + Copy,
    ) -> IpAddr {
        let get_header_line = |name: &str, index| {
            let mut lines =
                headers.into_iter().filter(|(other, _)| other.as_ref().eq_ignore_ascii_case(name));
            lines.nth(index).map(|(_, value)| value.as_ref())
        };
        let fallback_log = Some(&**self.identification().fallback_log());
        let options = AddressOptions { fallback_log, ..AddressOptions::default() };
        self.find_client_address(get_header_line, peer, options)
    }

    /// Follows the forwarding header from `peer` leftwards, for as long as each hop is a trusted proxy.
    /// The client may have written anything further left.
    #[doc(hidden)]
    #[inline(always)]
    pub fn find_client_address<'h>(
        &self,
        get_header_line: impl Fn(&str, usize) -> Option<&'h [u8]>,
        peer: IpAddr,
        options: AddressOptions<'_>,
    ) -> IpAddr {
        let identification = self.identification();
        let header = identification.ip_header.as_deref().unwrap_or(DEFAULT_IP_HEADER);
        let trusted_proxies = options.trusted_proxies.unwrap_or(&identification.trusted_proxies);
        let peer = peer.to_canonical();
        let (client, cause) = if options.is_for_proxy || trusted_proxies.contains(peer) {
            follow_forwarding_header(header, &get_header_line, peer, trusted_proxies)
        } else {
            (peer, get_header_line(header, 0).map(|_| FallbackCause::ProxyUntrusted))
        };
        if let Some(log) = options.fallback_log {
            match cause {
                Some(cause) => self.record_address_fallback(log, cause, header, client),
                None if options.is_for_proxy && identification.ip_header.is_none() => {
                    self.detect_untrusted_cdn(log, &get_header_line, client);
                }
                None => {}
            }
        }
        client
    }

    #[cold]
    fn record_address_fallback(
        &self,
        log: &FallbackLog,
        cause: FallbackCause,
        header: &str,
        proxy: IpAddr,
    ) {
        let message = fmt::from_fn(|f| {
            let proxy = proxy.to_string();
            let proxy = self.show("ip", proxy.as_bytes());
            match cause {
                FallbackCause::ProxyUntrusted => write!(
                    f,
                    "ignoring {header} from {proxy}, so all clients behind it count as one; if that \
                     is your proxy or CDN, add it to identity.trusted_proxies or \
                     RateLimit::trusted_proxies"
                ),
                _ => write!(
                    f,
                    "the proxy {proxy} sent no valid address in {header}, so all clients behind it \
                     count as one; configure it to send that header, or set identity.ip_header to \
                     the one that it sends"
                ),
            }
        });
        log.record(cause, message);
    }

    /// Caddy and Traefik replace the forwarding header of a peer that they do not trust, so only the CDN's
    /// own header shows that `client` is the CDN.
    fn detect_untrusted_cdn(
        &self,
        log: &FallbackLog,
        get_header_line: GetHeaderLine<'_, '_>,
        client: IpAddr,
    ) {
        let names_other_client = |header: &&str| {
            let address = get_header_line(header, 0).and_then(|line| parse_hop(header, line));
            address.is_some_and(|address| address != client)
        };
        if let Some(header) = CDN_HEADERS.into_iter().find(names_other_client) {
            let client = client.to_string();
            let message = format_args!(
                "{header} and {DEFAULT_IP_HEADER} name different clients; if {} is your CDN, all \
                 clients behind it count as one, so add its ranges to identity.trusted_proxies and \
                 to the trusted addresses of the proxy",
                self.show("ip", client.as_bytes())
            );
            log.record(FallbackCause::ProxyUntrusted, message);
        }
    }
}

/// Returns the client's address, and the cause if that may be the address of a proxy.
fn follow_forwarding_header(
    header: &str,
    get_header_line: GetHeaderLine<'_, '_>,
    peer: IpAddr,
    trusted_proxies: &Networks,
) -> (IpAddr, Option<FallbackCause>) {
    let lines: smallvec::SmallVec<_, 2> =
        (0..).map_while(|index| get_header_line(header, index)).collect();
    let mut hops = lines.iter().rev().flat_map(|line| line.rsplit(|&byte| byte == b','));
    let mut client = peer;
    while let Some(hop) = hops.next() {
        let Some(address) = parse_hop(header, hop) else {
            return (client, Some(FallbackCause::IpHeaderInvalid));
        };
        client = address;
        if !trusted_proxies.contains(client) {
            return (client, hops.next().map(|_| FallbackCause::ProxyUntrusted));
        }
    }
    (client, lines.is_empty().then_some(FallbackCause::IpHeaderMissing))
}

fn parse_hop(header: &str, hop: &[u8]) -> Option<IpAddr> {
    let hop = str::from_utf8(hop).ok()?;
    match header {
        "forwarded" => parse_address(get_forwarded_for(hop)?),
        CLOUDFRONT_HEADER => parse_address(hop.rsplit_once(':')?.0),
        _ => parse_address(hop),
    }
}

/// Returns the client of one hop in RFC 7239's format: `for="[2001:db8::7]:443";proto=https`.
fn get_forwarded_for(hop: &str) -> Option<&str> {
    let mut pairs = hop.split(';').filter_map(|pair| pair.split_once('='));
    let (_, value) = pairs.find(|(name, _)| name.trim().eq_ignore_ascii_case("for"))?;
    Some(value.trim().trim_matches('"'))
}
