//! The proxy settings, for a caller that must know whether it has enough data to find a client.

use std::net::IpAddr;

use super::Identification;

#[doc(hidden)]
impl Identification {
    /// Returns whether `peer` is in `identity.trusted_proxies`.
    #[inline]
    pub fn trusts_proxy(&self, peer: IpAddr) -> bool {
        self.trusted_proxies.contains(peer)
    }

    /// Returns the lowercase name of the header in which trusted proxies forward the client's address.
    #[inline]
    pub fn forwarding_header(&self) -> &str {
        self.ip_header.as_deref().unwrap_or("x-forwarded-for")
    }
}
