//! Settings from the command line and the environment.

use std::net::SocketAddr;

/// An API with accounts and three plans, limited by Tidegate.
#[derive(clap::Parser)]
pub struct Settings {
    /// The address to listen on.
    #[arg(long, env, default_value = "127.0.0.1:3000")]
    pub listen: SocketAddr,

    /// The database of accounts: `sqlite://FILE` or `mysql://user:password@host:3306/name`.
    #[arg(long, env, hide_env_values = true, default_value = "sqlite://plans-api.db")]
    pub database_url: String,

    /// The counter store, such as `redis://host:6379`. By default, counters are in memory.
    #[arg(long, env, hide_env_values = true)]
    pub redis_url: Option<String>,

    /// The token signing key, of at least 32 bytes. The default is a random key in the database.
    #[arg(long, env, hide_env_values = true)]
    pub jwt_secret: Option<String>,

    /// Addresses and ranges of proxies whose `X-Forwarded-For` is trusted.
    #[arg(long, env, value_delimiter = ',')]
    pub trusted_proxies: Vec<String>,
}
