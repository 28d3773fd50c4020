//! Client authorization.

use std::net::{IpAddr, SocketAddr};

use anyhow::ensure;
use axum::http::{HeaderMap, Method, StatusCode};
use subtle::ConstantTimeEq;
use tidegate::config::ServerSettings;
use tidegate::policy::Networks;

use super::ApiError;
use super::cross_site::{has_literal_host, is_cross_site};

pub const TOKEN_HEADER: &str = "x-tidegate-token";

/// The request extension that holds the peer's address.
#[derive(Clone, Copy)]
pub struct Peer(pub IpAddr);

#[derive(Default)]
pub struct Clients {
    pub tokens: Vec<String>,
    pub networks: Networks,
}

impl Clients {
    /// Returns these clients, with each empty list replaced by the one in `settings`.
    pub fn or(&self, settings: &ServerSettings) -> Self {
        Self {
            tokens: if self.tokens.is_empty() { &settings.client_tokens } else { &self.tokens }
                .clone(),
            networks: if self.networks.is_empty() {
                &settings.client_networks
            } else {
                &self.networks
            }
            .clone(),
        }
    }

    /// Returns an error if `address` is not loopback and no remote client is configured.
    pub fn check_listen(&self, address: SocketAddr) -> anyhow::Result<()> {
        let has_remote = !self.tokens.is_empty() || !self.networks.is_empty();
        ensure!(
            address.ip().to_canonical().is_loopback() || has_remote,
            "listening on {address} needs --client-networks or --client-tokens (or `server.clients` \
             in the rules file) to authorize remote clients"
        );
        Ok(())
    }

    fn has_valid_token(&self, headers: &HeaderMap) -> bool {
        let is_known =
            |candidate| self.tokens.iter().any(|token| token.as_bytes().ct_eq(candidate).into());
        headers.get(TOKEN_HEADER).is_some_and(|token| is_known(token.as_bytes()))
    }

    /// Requires a token unless `Host` is an IP address or localhost. This prevents DNS rebinding
    /// from exposing the audit log to a web page.
    pub fn authorize_audit_read(&self, headers: &HeaderMap) -> Result<(), ApiError> {
        let hint = "to read the audit log, call the server by its address or as localhost, or send \
                      one of --client-tokens in X-Tidegate-Token";
        (has_literal_host(headers) || self.has_valid_token(headers))
            .ok_or_else(|| ApiError::new(StatusCode::FORBIDDEN, hint))
    }

    /// Requires a token of a cross-site request. A browser on a client's address sends requests for any
    /// page that its user opens.
    pub fn authorize_origin(&self, method: &Method, headers: &HeaderMap) -> Result<(), ApiError> {
        let hint = "a request from a web page on another site, or on a host name without HTTPS, must send \
                    one of --client-tokens in X-Tidegate-Token";
        (!is_cross_site(method, headers) || self.has_valid_token(headers))
            .ok_or_else(|| ApiError::new(StatusCode::FORBIDDEN, hint))
    }

    /// Requires a listed network or a token. Loopback is authorized only if no token is configured, because
    /// a sidecar or a local proxy makes every caller a loopback peer.
    pub fn authorize(&self, peer: IpAddr, headers: &HeaderMap) -> Result<(), ApiError> {
        if (peer.is_loopback() && self.tokens.is_empty())
            || self.networks.contains(peer)
            || self.has_valid_token(headers)
        {
            return Ok(());
        }
        let token = if headers.contains_key(TOKEN_HEADER) {
            "its token is unknown"
        } else {
            "it sent no token"
        };
        Err(ApiError::new(
            StatusCode::FORBIDDEN,
            format!(
                "{peer} is not a client of this server, and {token}; add the address to \
                 --client-networks, or send one of --client-tokens in X-Tidegate-Token"
            ),
        ))
    }
}
