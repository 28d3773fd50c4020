//! Checks that fetched rules would let the server start, before they replace the cached copy.
//!
//! These settings apply only at start-up, so an error in them would otherwise surface too late.

use std::net::{SocketAddr, TcpListener};
use std::sync::OnceLock;

use anyhow::{Context, Result, ensure};
use tidegate::config::{Config, StoreUrl};

use crate::envoy;
use crate::rules::redact_error;
use crate::web::Clients;

/// The server's flags, which override the fetched rules.
pub struct StartupCheck {
    pub listen: Option<SocketAddr>,
    pub clients: Clients,
    pub envoy: envoy::Args,
    pub has_store: bool,
    pub has_database: bool,
    /// The configuration that the server started with, which is known to work.
    pub running: OnceLock<Config>,
}

impl StartupCheck {
    pub fn check_config(&self, config: &Config) -> Result<()> {
        let result = self.check_addresses(config).and_then(|()| self.check_envoy_files(config));
        redact_error(&config.server, result)?;
        self.check_stores(config.clone())
    }

    fn list_addresses(&self, Config { server, .. }: &Config) -> Vec<SocketAddr> {
        let http = self.listen.or(server.listen).unwrap_or(super::DEFAULT_LISTEN);
        [http].into_iter().chain(self.envoy.address(server)).collect()
    }

    fn check_addresses(&self, config: &Config) -> Result<()> {
        let addresses = self.list_addresses(config);
        let clients = self.clients.or(&config.server);
        if let [http, envoy] = *addresses {
            let ips_overlap = http.ip() == envoy.ip()
                || addresses.iter().any(|address| address.ip().is_unspecified());
            let has_conflict = ips_overlap && http.port() == envoy.port() && http.port() != 0;
            ensure!(!has_conflict, "HTTP and Envoy's service cannot both listen on {envoy}");
        }
        let bound_addresses =
            self.running.get().map_or_default(|running| self.list_addresses(running));
        for address in addresses {
            clients.check_listen(address)?;
            // A port that this server is bound to will be free at the next start.
            let is_bound = bound_addresses.iter().any(|bound| bound.port() == address.port());
            TcpListener::bind((address.ip(), if is_bound { 0 } else { address.port() }))
                .with_context(|| format!("cannot listen on {address}"))?;
        }
        Ok(())
    }

    fn check_envoy_files(&self, Config { server, .. }: &Config) -> Result<()> {
        match self.running.get() {
            Some(running) if running.server.envoy_configs == server.envoy_configs => Ok(()),
            _ => self.envoy.check_files(server),
        }
    }

    fn check_stores(&self, mut config: Config) -> Result<()> {
        let running = self.running.get();
        if self.has_store || running.is_some_and(|running| running.store.url == config.store.url) {
            config.store.url = StoreUrl::Memory;
        }
        if self.has_database || running.is_some_and(|running| running.database == config.database) {
            config.database = None;
        }
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        Ok(runtime.block_on(config.validate_startup())?)
    }
}
