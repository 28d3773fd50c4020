//! Options and start-up of the Envoy service: its listener and its configuration files.

use std::io::{self, Write};
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result};
use tidegate::UsageLossKind;
use tidegate::config::{ServerSettings, Watcher};
use tidegate::internal::Redactor;
use tokio::net::TcpListener;

use super::Envoy;
use super::config::{ConfigDirectory, Domains};
use super::grpc::Grpc;
use crate::base::format::format_quantity;
use crate::web::Clients;

const DEFAULT_LISTEN: SocketAddr = SocketAddr::new(IpAddr::V4(Ipv4Addr::LOCALHOST), 8081);

#[derive(Clone, clap::Args)]
#[group(skip)]
pub struct Args {
    /// The address for Envoy's rate-limit service [default: 127.0.0.1:8081 with --envoy-configs, otherwise disabled]
    #[arg(long, env = "TIDEGATE_ENVOY_LISTEN", value_name = "ADDR", value_parser = ServerSettings::parse_listen)]
    envoy_listen: Option<SocketAddr>,
    #[command(flatten)]
    files: FileArgs,
}

#[derive(Clone, clap::Args)]
pub struct FileArgs {
    /// A directory of envoyproxy/ratelimit configuration files, or one such file
    #[arg(long, env = "TIDEGATE_ENVOY_CONFIGS", value_name = "PATH")]
    envoy_configs: Option<PathBuf>,
    /// Allow several Envoy files to define the same domain
    #[arg(long, env = "TIDEGATE_ENVOY_MERGE_DOMAINS")]
    envoy_merge_domains: bool,
}

/// The service after its files are loaded and its port is bound.
pub struct PreparedService {
    listener: Option<TcpListener>,
    files: Option<(ConfigDirectory, Domains)>,
    redactor: Redactor,
}

pub struct RunningService {
    grpc: Option<(Arc<Grpc>, TcpListener)>,
    _watcher: Option<Watcher>,
}

impl FileArgs {
    /// Returns the path of Envoy's files. A path in the rules file is relative to that file.
    pub fn path(&self, settings: &ServerSettings, rules_file: Option<&Path>) -> Option<PathBuf> {
        let base_directory = rules_file.and_then(Path::parent).unwrap_or(Path::new(""));
        self.envoy_configs
            .clone()
            .or_else(|| Some(base_directory.join(settings.envoy_configs.as_ref()?)))
    }

    /// Loads the files at `path`, and prints a summary.
    pub fn validate(&self, path: PathBuf) -> Result<()> {
        let (directory, domains) = ConfigDirectory::open(path, self.envoy_merge_domains)?;
        for warning in &domains.warnings {
            writeln!(io::stderr(), "warning: {warning}")?;
        }
        let mut out = io::stdout().lock();
        writeln!(out, "{} is valid: {}", directory.path.display(), format_summary(&domains))?;
        for (domain, &limits) in &domains.limit_counts {
            writeln!(out, "  {domain}  {}", format_quantity(limits, "limit"))?;
        }
        Ok(())
    }
}

fn format_summary(domains: &Domains) -> String {
    format_quantity(domains.limit_counts.len() as u64, "Envoy domain")
}

impl Args {
    /// Returns the listen address, or `None` if the service is disabled.
    pub fn address(&self, settings: &ServerSettings) -> Option<SocketAddr> {
        let default_address = self.files.path(settings, None).map(|_| DEFAULT_LISTEN);
        self.envoy_listen.or(settings.envoy_listen).or(default_address)
    }

    /// Checks that the Envoy files referenced by remote rules would load.
    pub fn check_files(&self, settings: &ServerSettings) -> Result<()> {
        let path = self.files.path(settings, None).filter(|_| self.files.envoy_configs.is_none());
        path.map_or(Ok(()), |path| ConfigDirectory::check(&path, self.files.envoy_merge_domains))
    }

    pub async fn prepare(
        &self,
        settings: &ServerSettings,
        rules_file: Option<&Path>,
        clients: &Clients,
    ) -> Result<PreparedService> {
        let path = self.files.path(settings, rules_file);
        let files = path
            .map(|path| ConfigDirectory::open(path, self.files.envoy_merge_domains))
            .transpose()?;
        let redactor = settings.redactor.clone();
        let Some(address) = self.address(settings) else {
            return Ok(PreparedService { listener: None, files, redactor });
        };
        clients.check_listen(address)?;
        let listener = TcpListener::bind(address).await.with_context(|| {
            format!("cannot listen on {address}; choose another address with --envoy-listen")
        })?;
        Ok(PreparedService { listener: Some(listener), files, redactor })
    }
}

impl PreparedService {
    /// Activates the files, and starts watching them.
    pub async fn start(self, envoy: &Arc<Envoy>) -> Result<RunningService> {
        let watcher = self.files.map(|(directory, domains)| {
            let mut on_reload =
                create_reload_callback(envoy.clone(), directory.path.clone(), self.redactor);
            on_reload(Ok(domains));
            directory.watch(on_reload)
        });
        let mut started = RunningService { grpc: None, _watcher: watcher.transpose()? };
        if let Some(listener) = self.listener {
            tracing::info!("serving Envoy's rate-limit service on {}", listener.local_addr()?);
            started.grpc = Some((Grpc::new(envoy.clone()).await?, listener));
        }
        Ok(started)
    }
}

fn create_reload_callback(
    envoy: Arc<Envoy>,
    path: PathBuf,
    redactor: Redactor,
) -> impl FnMut(Result<Domains>) + use<> {
    move |loaded| match loaded {
        Ok(domains) => {
            let domains = Arc::new(domains);
            envoy.state.metrics.set_envoy_rules(domains.rules.clone());
            let previous = envoy.domains.swap(domains.clone());
            let restarted = Vec::from_iter(domains.find_restarted_rules(&previous));
            if !restarted.is_empty() {
                let message = format!(
                    "the counters of `{}` restarted from zero, because `name`, `unit` or \
                     `shadow_mode` changed in the Envoy configuration",
                    restarted.join("`, `")
                );
                envoy.state.gate.report_usage_loss(UsageLossKind::RuleChanged, message);
            }
            envoy.state.health.set_envoy_error(None);
            domains.warnings.iter().for_each(|warning| tracing::warn!("{warning}"));
            tracing::info!("loaded {} from {}", format_summary(&domains), path.display());
        }
        Err(error) => {
            let error = redactor.redact(format_args!("{error:#}"));
            envoy.state.health.set_envoy_error(Some(error.clone()));
            tracing::error!("keeping the previous Envoy configuration: {error}");
        }
    }
}

impl RunningService {
    /// Serves until `stop` resolves, and then waits for calls in flight.
    pub async fn serve(mut self, stop: impl Future<Output = ()>) {
        if let Some((grpc, listener)) = self.grpc.take() {
            grpc.serve(listener, stop).await;
        }
    }
}
