//! Reads and writes the dashboard's `HttpOnly` cookies.

use std::time::Duration;

use axum::http::header::{COOKIE, ORIGIN};
use axum::http::{HeaderMap, HeaderValue};

/// Returns every value of the cookie `name`, so that a cookie from a sibling site cannot shadow
/// ours.
pub fn find_values<'a>(request: &'a HeaderMap, name: &'a str) -> impl Iterator<Item = &'a str> {
    let lines = request.get_all(COOKIE).iter();
    let cookies = lines.flat_map(|line| line.as_bytes().split(|&byte| byte == b';'));
    cookies.filter_map(move |cookie| {
        str::from_utf8(cookie).ok()?.trim().strip_prefix(name)?.strip_prefix('=')
    })
}

/// Builds a `Set-Cookie` value for the browser that sent `request`.
pub fn build_set_cookie(
    request: &HeaderMap,
    name: &str,
    value: &str,
    lifetime: Duration,
) -> HeaderValue {
    // Tidegate serves plain HTTP, so only the browser or a proxy can indicate TLS.
    let is_https = [ORIGIN.as_str(), "x-forwarded-proto"].into_iter().any(|header| {
        let prefix = request.get(header).and_then(|line| line.as_bytes().get(..5));
        prefix.is_some_and(|prefix| prefix.eq_ignore_ascii_case(b"https"))
    });
    let secure = if is_https { "; Secure" } else { "" };
    let seconds = lifetime.as_secs();
    format!("{name}={value}; Path=/dashboard; Max-Age={seconds}; HttpOnly; SameSite=Lax{secure}")
        .try_into()
        .expect("the name is a constant and the value is Base64")
}

pub fn build_removal(request: &HeaderMap, name: &str) -> HeaderValue {
    build_set_cookie(request, name, "", Duration::ZERO)
}
