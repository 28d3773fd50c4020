//! Applies reloaded rules to a running server.

use std::sync::Arc;

use tidegate::config::{Config, ConfigError};

use crate::envoy::Envoy;
use crate::rules;
use crate::web::{Clients, ServerState};

/// Returns the reload callback. `cli_clients` come from the command line, and `initial_config` is
/// the configuration at start-up.
pub fn create_reload_callback(
    state: Arc<ServerState>,
    envoy: Arc<Envoy>,
    cli_clients: Clients,
    initial_config: Config,
) -> impl FnMut(Result<Config, ConfigError>) {
    move |reloaded| {
        let error = reloaded.as_ref().err().map(ToString::to_string);
        if let Ok(config) = reloaded {
            if requires_restart(&initial_config, &config) {
                tracing::warn!(
                    "changes to `store`, `database`, `audit`, `telemetry`, `server.listen` and `server.envoy` require a restart"
                );
            }
            rules::find_likely_typos(&config.policy).for_each(|typo| tracing::warn!("{typo}"));
            state.clients.store(Arc::new(cli_clients.or(&config.server)));
            envoy.apply_config(&config);
            state.gate.set_policy(config.policy);
        }
        state.health.set_rules_error(error);
    }
}

fn requires_restart(old: &Config, new: &Config) -> bool {
    old.store != new.store
        || old.database != new.database
        || old.audit != new.audit
        || old.telemetry != new.telemetry
        || old.server.listen != new.server.listen
        || old.server.envoy_listen != new.server.envoy_listen
        || old.server.envoy_configs != new.server.envoy_configs
}
