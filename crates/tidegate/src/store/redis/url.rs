//! The address and credentials of Redis. No message here contains a password, or a URL that may
//! have one.

use std::fmt;
use std::str::FromStr;

use percent_encoding::percent_decode_str;
use redis::aio::MultiplexedConnection;
use redis::io::tcp::TcpSettings;
use redis::{
    AsyncConnectionConfig, Client, ClientTlsConfig, ConnectionAddr, IntoConnectionInfo,
    RedisConnectionInfo, RedisResult, TlsCertificates,
};

use crate::error::Invalid;
use crate::redact::Redactor;

const OPTIONS: [&str; 5] = ["ca", "cert", "key", "sentinel_username", "sentinel_password"];

/// The URL of a Redis deployment.
///
/// ```text
/// redis://[[user]:password@]host[:port][/database]
/// redis+sentinel://[[user]:password@]host[:port][,host[:port]…]/primary[/database]
/// redis+cluster://[[user]:password@]host[:port][,host[:port]…]
/// ```
///
/// The scheme `rediss` instead of `redis` enables TLS. The query may specify PEM files as `ca`,
/// `cert` and `key`, and the credentials `sentinel_username` and `sentinel_password`.
#[derive(Clone, PartialEq, Eq)]
pub struct RedisUrl {
    pub(super) deployment: Deployment,
    pub(super) seeds: Vec<Address>,
    database: u32,
    credentials: Credentials,
    sentinel_credentials: Credentials,
    tls: Option<Tls>,
    redactor: Redactor,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Deployment {
    Standalone,
    Sentinel { primary: String },
    Cluster,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Address {
    pub host: String,
    pub port: u16,
}

#[derive(Clone, Default, PartialEq, Eq)]
struct Credentials {
    username: Option<String>,
    password: Option<String>,
}

#[derive(Clone, PartialEq, Eq)]
struct Tls {
    ca: Option<String>,
    cert_and_key: Option<(String, String)>,
}

impl Address {
    fn parse(text: &str, default_port: u16) -> Option<Self> {
        let (host, port) = match text.rsplit_once(':').filter(|_| !text.ends_with(']')) {
            Some((host, port)) => (host, port.parse().ok()?),
            None => (text, default_port),
        };
        let bracketed = host.strip_circumfix('[', ']');
        let is_valid = bracketed.map_or_else(
            || {
                !host.is_empty()
                    && host
                        .bytes()
                        .all(|byte| byte.is_ascii_alphanumeric() || b"-._".contains(&byte))
            },
            |host| host.parse::<std::net::Ipv6Addr>().is_ok(),
        );
        is_valid.then(|| Self { host: bracketed.unwrap_or(host).to_owned(), port })
    }

    /// Parses the address in a redirect from this server. An empty host means this server's host.
    pub fn parse_redirect(&self, text: &str) -> Option<Self> {
        let (host, port) = text.rsplit_once(':')?;
        Some(Self {
            host: if host.is_empty() { &self.host } else { host }.to_owned(),
            port: port.parse().ok()?,
        })
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { host, port } = self;
        if host.contains(':') { write!(f, "[{host}]:{port}") } else { write!(f, "{host}:{port}") }
    }
}

fn decode(text: &str) -> Option<String> {
    (!text.is_empty()).then(|| percent_decode_str(text).decode_utf8_lossy().into_owned())
}

impl FromStr for RedisUrl {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        parse(text.trim()).map_err(|cause| Invalid::new(format!("the store's URL {cause}")))
    }
}

/// A URL library cannot parse this: there may be several hosts, and passwords are often not
/// escaped.
fn parse(text: &str) -> Result<RedisUrl, String> {
    let scheme_error =
        "must begin with redis://, redis+sentinel:// or redis+cluster:// (rediss for TLS)";
    let (scheme, rest) = text.split_once("://").ok_or(scheme_error)?;
    let scheme = scheme.to_ascii_lowercase();
    let (protocol, deployment) = scheme.split_once('+').unwrap_or((&scheme, ""));
    let query_start = OPTIONS.iter().filter_map(|name| rest.rfind(&format!("?{name}="))).min();
    let (rest, query) =
        query_start.map_or((rest, ""), |index| (&rest[..index], &rest[index + 1..]));
    let (credentials, rest) = rest.rsplit_once('@').unwrap_or(("", rest));
    let option_error = || {
        format!("supports only the options {}; encode `&` in a value as %26", OPTIONS.join(", "))
    };
    if credentials.contains('?') && credentials.contains('=') && credentials.contains('&')
        || rest.contains(['?', '#'])
    {
        return Err(option_error());
    }
    let (username, password) = credentials.split_once(':').unwrap_or(("", credentials));
    let (hosts, path) = rest.split_once('/').unwrap_or((rest, ""));
    let path = path.trim_end_matches('/');

    let mut options = [const { None }; OPTIONS.len()];
    for option in query.split_terminator('&') {
        let (name, value) = option.split_once('=').ok_or_else(option_error)?;
        options[OPTIONS.iter().position(|known| *known == name).ok_or_else(option_error)?] =
            decode(value);
    }
    let [ca, cert, key, sentinel_username, sentinel_password] = options;
    for (option, path) in OPTIONS.iter().zip([&ca, &cert, &key]).filter(|_| protocol == "rediss") {
        if let Some(Err(cause)) = path.as_ref().map(std::fs::File::open) {
            return Err(format!("has a `{option}` file that cannot be read: {cause}"));
        }
    }
    let tls = match protocol {
        "redis" if ca.is_some() || cert.is_some() => {
            return Err("specifies a certificate, so it must begin with rediss".into());
        }
        "redis" => None,
        "rediss" if cert.is_some() != key.is_some() => {
            return Err("must specify both `cert` and `key`, or neither".into());
        }
        "rediss" => Some(Tls { ca, cert_and_key: cert.zip(key) }),
        _ => return Err(scheme_error.into()),
    };
    let (deployment, database, default_port) =
        match deployment {
            "" if hosts.contains(',') => return Err(
                "has several hosts, so it must begin with redis+sentinel:// or redis+cluster://"
                    .into(),
            ),
            "" => (Deployment::Standalone, path, 6379),
            "cluster" if ["", "0"].contains(&path) => (Deployment::Cluster, path, 6379),
            "cluster" => {
                return Err("specifies a database, but a cluster supports only database 0".into());
            }
            "sentinel" => {
                let (primary, database) = path.split_once('/').unwrap_or((path, ""));
                let primary = decode(primary)
                    .ok_or("must name the primary, as in redis+sentinel://host:26379/mymaster")?;
                (Deployment::Sentinel { primary }, database, 26379)
            }
            _ => return Err(scheme_error.into()),
        };
    let seeds = hosts
        .split(',')
        .map(|host| Address::parse(host.trim(), default_port))
        .collect::<Option<_>>();
    Ok(RedisUrl {
        deployment,
        seeds: seeds.ok_or("must name each server as host or host:port")?,
        database: if database.is_empty() {
            0
        } else {
            database.parse().map_err(|_| "must specify the database as an integer")?
        },
        credentials: Credentials { username: decode(username), password: decode(password) },
        sentinel_credentials: Credentials {
            username: sentinel_username,
            password: sentinel_password,
        },
        tls,
        redactor: Redactor::default(),
    })
}

impl RedisUrl {
    pub(crate) fn with_redactor(self, redactor: Redactor) -> Self {
        Self { redactor, ..self }
    }

    /// Returns the name of the server at `address`, for logs and errors.
    pub(super) fn name(&self, address: &Address) -> String {
        self.redactor.redact(format_args!("Redis at {address}"))
    }

    pub(super) fn is_cluster(&self) -> bool {
        self.deployment == Deployment::Cluster
    }

    /// Returns the message for a connection attempt that timed out.
    pub(super) fn connect_timeout_message(&self) -> &'static str {
        if self.tls.is_some() {
            "connecting timed out; check that the server accepts TLS on this port"
        } else {
            "connecting timed out"
        }
    }

    /// Formats a server's error, with any password or variable value that it echoes redacted.
    pub(super) fn describe(
        &self,
        address: &Address,
        cause: &(impl fmt::Display + ?Sized),
    ) -> String {
        let passwords = [&self.credentials, &self.sentinel_credentials]
            .into_iter()
            .filter_map(|credentials| credentials.password.as_deref());
        let cause =
            passwords.fold(cause.to_string(), |text, password| text.replace(password, "***"));
        format!("{}: {}", self.name(address), self.redactor.redact(cause))
    }

    pub(super) async fn connect(&self, address: &Address) -> RedisResult<MultiplexedConnection> {
        self.open(address, &self.credentials, self.database).await
    }

    /// Connects to a Sentinel or a Cluster seed, to discover the primaries.
    pub(super) async fn connect_to_seed(
        &self,
        address: &Address,
    ) -> RedisResult<MultiplexedConnection> {
        self.open(
            address,
            if self.is_cluster() { &self.credentials } else { &self.sentinel_credentials },
            0,
        )
        .await
    }

    async fn open(
        &self,
        address: &Address,
        credentials: &Credentials,
        database: u32,
    ) -> RedisResult<MultiplexedConnection> {
        let mut settings =
            RedisConnectionInfo::default().set_db(database.into()).set_skip_set_lib_name();
        settings = credentials.username.iter().fold(settings, RedisConnectionInfo::set_username);
        settings = credentials.password.iter().fold(settings, RedisConnectionInfo::set_password);
        let Address { host, port } = address.clone();
        let target = match self.tls {
            None => ConnectionAddr::Tcp(host, port),
            Some(_) => ConnectionAddr::TcpTls { host, port, insecure: false, tls_params: None },
        };
        let info = target
            .into_connection_info()?
            .set_redis_settings(settings)
            .set_tcp_settings(TcpSettings::default().set_nodelay(true));
        let client = match &self.tls {
            None => Client::open(info)?,
            Some(tls) => Client::build_with_tls(info, tls.read_certificates()?)?,
        };
        // Callers set their own deadlines.
        let config =
            AsyncConnectionConfig::new().set_connection_timeout(None).set_response_timeout(None);
        client.get_multiplexed_async_connection_with_config(&config).await
    }
}

impl Tls {
    /// Reads the files. It is called for each connection, so that renewed certificates take effect.
    fn read_certificates(&self) -> std::io::Result<TlsCertificates> {
        // With two providers linked, rustls has no default. An error means that one is already
        // installed.
        let _ = rustls::crypto::aws_lc_rs::default_provider().install_default();
        let read = |path: &String| {
            std::fs::read(path).map_err(|error| std::io::Error::other(format!("{path}: {error}")))
        };
        let client = |(cert, key): &(String, String)| {
            std::io::Result::Ok(ClientTlsConfig {
                client_cert: read(cert)?,
                client_key: read(key)?,
            })
        };
        Ok(TlsCertificates {
            root_cert: self.ca.as_ref().map(read).transpose()?,
            client_tls: self.cert_and_key.as_ref().map(client).transpose()?,
        })
    }
}

impl fmt::Debug for RedisUrl {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RedisUrl")
            .field("deployment", &self.deployment)
            .field("seeds", &self.seeds)
            .finish_non_exhaustive()
    }
}
