//! Parses the sections `store` and `server`.

use std::fmt;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::str::FromStr;

use super::Redactor;
use super::identity::read_networks;
use super::node::{Fields, Node, Result};
use crate::error::Invalid;
use crate::policy::Networks;
use crate::store::{MemoryStore, StoreOptions};

/// The `store` section.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct StoreSettings {
    /// The location of the store.
    pub url: StoreUrl,
    /// The options of a shared store.
    pub options: StoreOptions,
    /// The maximum number of counters in memory.
    pub max_keys: u64,
}

/// The location of a store: `memory`, or the URL of a shared one.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum StoreUrl {
    /// This process's memory.
    #[default]
    Memory,
    /// Redis or Valkey.
    #[cfg(feature = "redis")]
    Redis(Box<crate::store::RedisUrl>),
    /// PostgreSQL, MySQL or SQLite.
    #[cfg(feature = "database")]
    Sql(crate::database::DatabaseUrl),
}

impl FromStr for StoreUrl {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        let lowered = text.trim().to_ascii_lowercase();
        match lowered.split_once(':').map(|(scheme, _)| scheme) {
            None if lowered == "memory" => Ok(Self::Memory),
            Some(scheme) if scheme.starts_with("redis") => {
                #[cfg(feature = "redis")]
                return Ok(Self::Redis(Box::new(text.parse()?)));
                #[cfg(not(feature = "redis"))]
                Err(Invalid::new("this store needs tidegate's `redis` feature"))
            }
            Some("sqlite" | "postgres" | "postgresql" | "mysql" | "mariadb") => {
                #[cfg(feature = "database")]
                return Ok(Self::Sql(text.parse()?));
                #[cfg(not(feature = "database"))]
                Err(Invalid::new(
                    "this store needs tidegate's `sqlite`, `postgres` or `mysql` feature",
                ))
            }
            _ => Err(Invalid::new(
                "the store's URL must be `memory`, or begin with redis://, redis+sentinel://, \
                 redis+cluster://, postgres://, mysql:// or sqlite://",
            )),
        }
    }
}

impl StoreUrl {
    #[allow(clippy::needless_match, reason = "without features, memory is the only store")]
    fn read(node: &Node) -> Result<Self> {
        Ok(match node.with_position_unredacted(node.text()?.parse())? {
            Self::Memory => Self::Memory,
            #[cfg(feature = "redis")]
            Self::Redis(url) => Self::Redis(url.with_redactor(node.redactor()).into()),
            #[cfg(feature = "database")]
            Self::Sql(url) => Self::Sql(url.with_redactor(node.redactor())),
        })
    }
}

impl StoreSettings {
    pub(super) const KEYS: &[&str] =
        &["url", "prefix", "timeout", "on_failure", "breaker", "max_keys"];

    pub(super) fn read(store: &Fields<'_>) -> Result<Self> {
        let breaker = store.section("breaker", &["failures", "recovery"])?;
        let mut options = StoreOptions::default();
        options = store.update("prefix", options, |options, node| {
            node.with_position(options.prefix(node.text()?))
        })?;
        options = store.update("timeout", options, |options, node| {
            node.with_position(options.timeout(node.duration()?))
        })?;
        options = breaker.update("failures", options, |options, node| {
            node.with_position(options.breaker_failures(node.integer()?))
        })?;
        options = breaker.update("recovery", options, |options, node| {
            node.with_position(options.breaker_recovery(node.duration()?))
        })?;
        let max_keys = store
            .get("max_keys")
            .map(|node| node.with_position(MemoryStore::check_max_keys(node.integer()?)));
        Ok(Self {
            url: store.read("url", StoreUrl::read)?.unwrap_or_default(),
            options,
            max_keys: max_keys.transpose()?.unwrap_or(MemoryStore::DEFAULT_MAX_KEYS),
        })
    }
}

/// What happens to a descriptor's own cost when Envoy's request is refused and has no `quota_mode`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum RefusedCosts {
    /// A cost above 1 is charged as debt, because it may report finished work.
    #[default]
    Charge,
    /// Nothing is charged.
    Drop,
}

impl RefusedCosts {
    fn read(node: &Node) -> Result<Self> {
        node.choice(&[("charge", Self::Charge), ("drop", Self::Drop)])
    }
}

/// The `server` section.
#[derive(Clone, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct ServerSettings {
    /// The address to listen on.
    pub listen: Option<SocketAddr>,
    /// The bearer tokens of authorized clients.
    pub client_tokens: Vec<String>,
    /// The addresses of authorized clients, besides loopback.
    pub client_networks: Networks,
    /// The address on which to serve Envoy's rate-limit service.
    pub envoy_listen: Option<SocketAddr>,
    /// A directory of envoyproxy/ratelimit's configuration files, or one such file.
    pub envoy_configs: Option<PathBuf>,
    /// Whether the costs of a request that Envoy's service refuses are charged.
    pub envoy_refused_costs: RefusedCosts,
    /// Redacts the parts of the addresses and the path that came from the environment.
    #[doc(hidden)]
    pub redactor: Redactor,
}

impl ServerSettings {
    pub(super) const KEYS: &[&str] = &["listen", "clients", "envoy"];
    const CLIENT_KEYS: &[&str] = &["tokens", "networks"];

    pub(super) fn read(server: &Fields<'_>) -> Result<Self> {
        let clients = server.section("clients", Self::CLIENT_KEYS)?;
        let envoy = server.section("envoy", &["listen", "configs", "refused_costs"])?;
        let parse_address =
            |node: &Node| node.with_position_unredacted(Self::parse_listen(node.text()?));
        let parse_tokens = |node: &Node| {
            node.items()
                .iter()
                .map(|item| item.with_position_unredacted(Self::parse_token(item.text()?)))
                .collect()
        };
        Ok(Self {
            redactor: ["listen", "envoy"]
                .iter()
                .filter_map(|key| server.get(key))
                .map(Node::redactor)
                .collect(),
            listen: server.read("listen", parse_address)?,
            envoy_listen: envoy.read("listen", parse_address)?,
            envoy_configs: envoy.read("configs", Node::parse)?,
            envoy_refused_costs: envoy
                .read("refused_costs", RefusedCosts::read)?
                .unwrap_or_default(),
            client_tokens: clients.read("tokens", parse_tokens)?.unwrap_or_default(),
            client_networks: clients.read("networks", read_networks)?.unwrap_or_default(),
        })
    }

    /// Parses an address to listen on.
    #[doc(hidden)]
    pub fn parse_listen(text: &str) -> Result<SocketAddr, &'static str> {
        let address = text.trim().replacen("localhost:", "127.0.0.1:", 1).parse();
        address
            .map_err(|_| "write an IP address and a port, such as `127.0.0.1:8080` or `[::]:8080`")
    }

    /// Parses a token, which must be valid in a header and not empty.
    #[doc(hidden)]
    pub fn parse_token(text: &str) -> Result<String, &'static str> {
        let token = text.trim();
        let is_usable = !token.is_empty() && token.bytes().all(|byte| byte.is_ascii_graphic());
        is_usable
            .then(|| token.to_owned())
            .ok_or("a token must be printable ASCII with no spaces, and not empty")
    }
}

impl fmt::Debug for ServerSettings {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ServerSettings")
            .field("listen", &self.listen)
            .field("client_networks", &self.client_networks)
            .finish_non_exhaustive()
    }
}
