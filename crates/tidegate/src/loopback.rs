//! Detects URLs that refer to this machine.

use std::net::IpAddr;

use reqwest::Url;

/// Returns whether a request to `url` stays on this machine, so that it needs neither TLS nor a
/// proxy.
pub fn is_loopback(url: &Url) -> bool {
    let host = url.host_str().unwrap_or_default().trim_matches(['[', ']']);
    host == "localhost"
        || host.parse().is_ok_and(|address: IpAddr| address.to_canonical().is_loopback())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_localhost_and_loopback_addresses_are_loopback() {
        let is_local = |host| is_loopback(&format!("http://{host}/").parse().unwrap());
        for host in ["LocalHost:80", "127.0.0.1", "127.0.0.2", "[::1]:80", "[::ffff:127.0.0.1]"] {
            assert!(is_local(host), "{host}");
        }
        for host in ["localhost.example", "127.0.0.1.example", "localhost@a.example", "192.0.2.1"] {
            assert!(!is_local(host), "{host}");
        }
    }
}
