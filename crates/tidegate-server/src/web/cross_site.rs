//! Detects requests that a web page on another site makes through a user's browser.

use std::net::IpAddr;

use axum::http::header::{HOST, ORIGIN};
use axum::http::uri::Authority;
use axum::http::{HeaderMap, HeaderName, Method};

static FETCH_SITE: HeaderName = HeaderName::from_static("sec-fetch-site");
static FETCH_MODE: HeaderName = HeaderName::from_static("sec-fetch-mode");

/// Returns whether `Host` is an IP address or localhost, which DNS rebinding cannot produce.
pub fn has_literal_host(headers: &HeaderMap) -> bool {
    let host = headers.get(HOST).and_then(|host| Authority::try_from(host.as_bytes()).ok());
    host.is_some_and(|authority| {
        authority.host().eq_ignore_ascii_case("localhost")
            || authority.host().trim_matches(['[', ']']).parse::<IpAddr>().is_ok()
    })
}

/// Returns whether a page of another origin may have sent the request. Following a link is not counted,
/// as the page cannot read the response.
pub fn is_cross_site(method: &Method, headers: &HeaderMap) -> bool {
    // Browsers send `Sec-Fetch-Site` only over HTTPS and to loopback, and `Origin` with every POST.
    if let Some(site) = headers.get(&FETCH_SITE) {
        let is_link = method == Method::GET
            && headers.get(&FETCH_MODE).is_some_and(|mode| mode == "navigate");
        return site != "same-origin" && site != "none" && !is_link;
    }
    let Some(origin) = headers.get(ORIGIN) else { return false };
    let Some((scheme, authority)) = origin.to_str().ok().and_then(|text| text.split_once("://"))
    else {
        return true;
    };
    let is_same_host = headers
        .get(HOST)
        .is_some_and(|host| host.as_bytes().eq_ignore_ascii_case(authority.as_bytes()));
    // Without TLS, another site's name can be made to resolve to this server.
    !(is_same_host && (scheme == "https" || has_literal_host(headers)))
}
