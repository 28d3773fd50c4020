//! Starts the server, runs it and shuts it down in order.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::{Arc, OnceLock};

use anyhow::{Context, Result, anyhow};
use tidegate::config::{ServerSettings, StoreUrl};
use tidegate::database::DatabaseUrl;
use tidegate::policy::Networks;
use tidegate::store::MemoryStore;
use tokio::net::TcpListener;
use tokio::sync::oneshot;

use super::DEFAULT_LISTEN;
use super::counter_layout::track_counter_layout;
use super::reload::create_reload_callback;
use super::router::App;
use super::signal::listen_for_shutdown;
use super::startup_check::StartupCheck;
use super::state_files::StateFiles;
use crate::base::data_directory::DataDirectory;
use crate::base::format::format_quantity;
use crate::dashboard::{Dashboard, ShadowObserver};
use crate::envoy::{self, Envoy};
use crate::rules::remote::CacheConfig;
use crate::rules::{self, RulesFile, redact_error};
use crate::web::connection::serve_http;
use crate::web::{AdminToken, Clients, Metrics, ServerState};

#[derive(clap::Args)]
pub struct ServerOptions {
    #[command(flatten)]
    rules: RulesFile,
    /// The address to listen on [default: 127.0.0.1:8080]
    #[arg(long, env = "TIDEGATE_LISTEN", value_name = "ADDR", value_parser = ServerSettings::parse_listen)]
    listen: Option<SocketAddr>,
    /// The counter store: `memory`, or a redis://, postgres://, mysql:// or sqlite:// URL [default:
    /// memory]
    #[arg(long, env = "TIDEGATE_STORE", hide_env_values = true, value_name = "URL")]
    store: Option<String>,
    /// The database for the audit log and subjects: a sqlite://, postgres:// or mysql:// URL
    /// [default: SQLite in the data directory]
    #[arg(long, env = "TIDEGATE_DATABASE", hide_env_values = true, value_name = "URL")]
    database: Option<String>,
    /// The directory for this node's persistent state
    #[arg(
        long,
        env = "TIDEGATE_DATA_DIR",
        default_value = "tidegate-data",
        value_name = "DIRECTORY"
    )]
    data_dir: PathBuf,
    /// Tokens that authorize a client, separated by commas
    #[arg(
        long,
        env = "TIDEGATE_CLIENT_TOKENS",
        hide_env_values = true,
        value_delimiter = ',',
        value_name = "TOKENS"
    )]
    client_tokens: Vec<String>,
    /// Addresses and ranges that need no client token, separated by commas
    #[arg(long, env = "TIDEGATE_CLIENT_NETWORKS", value_delimiter = ',', value_name = "RANGES")]
    client_networks: Vec<Networks>,
    #[command(flatten)]
    envoy: envoy::Args,
}

impl ServerOptions {
    /// Runs the server until it receives a shutdown signal.
    pub async fn run_server(&self) -> Result<()> {
        // Each connection needs a file descriptor, and the default soft limit is often 1,024.
        if let Err(error) = rlimit::increase_nofile_limit(u64::MAX) {
            tracing::warn!("cannot raise the limit on open files: {error}");
        }
        let startup_check = Arc::new(self.create_startup_check()?);
        let validator = {
            let startup_check = startup_check.clone();
            Box::new(move |config: &_| startup_check.check_config(config))
        };
        let cache = CacheConfig { directory: self.data_dir.clone(), validator };
        let (file_config, watching) = self.rules.load_with_cache(cache)?;
        startup_check.running.get_or_init(|| file_config.clone());
        let source = (watching.as_ref().filter(|_| file_config.has_own_rules))
            .map_or("built in".into(), |watching| format!("from {}", watching.name()));
        let mut config = file_config.clone();
        // The argument parser would print the URL's password in its error, so it is parsed here.
        let url = self.store.as_deref().map_or(Ok(config.store.url), str::parse);
        config.store.url = url.context("--store")?;
        let cli_database = self.database.as_deref().filter(|url| !url.is_empty());
        let cli_database = cli_database.map(str::parse).transpose().context("--database")?;
        let default_database = DatabaseUrl::sqlite(self.data_dir.join("tidegate.db"));
        config.database = cli_database.or(config.database).or(Some(default_database));
        config.audit = config.audit.or_spool(self.data_dir.join("spool"));
        let cli_clients = self.parse_clients()?;
        let clients = cli_clients.or(&config.server);
        let address = self.listen.or(config.server.listen).unwrap_or(DEFAULT_LISTEN);
        redact_error(&config.server, clients.check_listen(address))?;
        let describe_bind_error =
            || format!("cannot listen on {address}; choose another address with --listen");
        let listener = TcpListener::bind(address).await.with_context(describe_bind_error);
        let listener = redact_error(&config.server, listener)?;
        let envoy_setup = self.envoy.prepare(&config.server, self.rules.path(), &clients).await;
        let envoy_setup = redact_error(&config.server, envoy_setup)?;

        let directory = DataDirectory::open(&self.data_dir)?;
        let admin_token = AdminToken::load_or_create(&directory)?;
        let mut state_files = StateFiles::new(directory.clone());
        let empty = MemoryStore::with_max_keys(config.store.max_keys)?;
        let memory = state_files.restore_counters(empty)?;
        let builder = config.builder().await?.memory(memory);
        let mut builder =
            state_files.restore_into(builder, config.store.url != StoreUrl::Memory)?;
        let metrics = Metrics::start(builder.metrics());
        let shadow_observer = Arc::new(ShadowObserver::default());
        let gate = builder.observer(shadow_observer.clone()).build();
        track_counter_layout(&gate, directory);
        let state = ServerState::new(gate, metrics.clone(), clients);
        let mut savers = state_files.start_saving(&state.gate, metrics, &state.health)?;
        let dashboard =
            Dashboard::start(&state, admin_token.clone(), shadow_observer, listener.local_addr()?);
        let envoy = Envoy::new(state.clone());
        envoy.apply_config(&config);
        let app = App::new(state.clone(), envoy.clone(), admin_token, dashboard.into_router());
        let envoy_service = envoy_setup.start(&envoy).await?;
        let on_reload = create_reload_callback(state.clone(), envoy, cli_clients, file_config);
        let _watcher = watching.map(|watching| watching.start(on_reload)).transpose()?;

        let stop = listen_for_shutdown()?;
        rules::find_likely_typos(&config.policy).for_each(|typo| tracing::warn!("{typo}"));
        let rules = format_quantity(config.policy.rules().len() as u64, "rule");
        tracing::info!("listening on http://{} with {rules} {source}", listener.local_addr()?);
        let (stop_sender, stop_receiver) = oneshot::channel::<()>();
        let stop = async move {
            stop.await;
            drop(stop_sender);
        };
        tokio::join!(
            serve_http(listener, Arc::new(app), stop),
            envoy_service.serve(async { _ = stop_receiver.await })
        );

        state.gate.shutdown().await;
        savers.finish()?;
        tracing::info!("stopped, with the counters saved");
        Ok(())
    }

    fn create_startup_check(&self) -> Result<StartupCheck> {
        Ok(StartupCheck {
            listen: self.listen,
            clients: self.parse_clients()?,
            envoy: self.envoy.clone(),
            has_store: self.store.is_some(),
            has_database: self.database.as_ref().is_some_and(|url| !url.is_empty()),
            running: OnceLock::new(),
        })
    }

    fn parse_clients(&self) -> Result<Clients> {
        // The argument parser would print the token in its error, so it is validated here.
        let tokens = self.client_tokens.iter().map(|token| ServerSettings::parse_token(token));
        let tokens = tokens
            .collect::<Result<_, _>>()
            .map_err(|cause| anyhow!("--client-tokens: {cause}"))?;
        Ok(Clients { tokens, networks: self.client_networks.iter().cloned().collect() })
    }
}
