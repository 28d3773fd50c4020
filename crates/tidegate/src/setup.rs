//! Assembles a gate from a rules file, with its store, database and telemetry.

use std::path::Path;
use std::sync::{Arc, OnceLock};

use crate::config::{Config, ConfigError, Reader, StoreUrl, Watcher, Watching, check_store};
use crate::gate::{BackgroundTask, Gate, GateBuilder};
use crate::policy::Audit;
use crate::runtime::BoxFuture;
use crate::store::MemoryStore;

impl Config {
    /// Creates a builder with this file's rules, store and database. Their servers need not be up yet.
    ///
    /// # Errors
    ///
    /// Fails if an SQLite file or the telemetry exporter cannot be set up, if the tables are from a newer
    /// release, or if a rule needs a database or an algorithm that the store lacks.
    pub async fn builder(&self) -> Result<GateBuilder, ConfigError> {
        let memory = MemoryStore::with_max_keys(self.store.max_keys).map_err(ConfigError::new)?;
        let builder = Gate::builder().policy(self.policy.clone()).memory(memory);
        #[cfg(feature = "otel")]
        let builder = builder.telemetry(
            crate::telemetry::Telemetry::otlp(&self.telemetry).map_err(ConfigError::from_setup)?,
        );
        #[cfg(feature = "database")]
        let builder = match self.database.clone() {
            Some(url) => {
                let database = crate::database::Database::connect(url, self.audit.clone()).await;
                builder.database(database.map_err(ConfigError::from_setup)?)
            }
            None => builder,
        };
        self.check_audit(builder.extensions.audit_sink.is_some())?;
        let builder = match &self.store.url {
            StoreUrl::Memory => builder,
            #[cfg(feature = "redis")]
            StoreUrl::Redis(url) => {
                let options = self.store.options.clone();
                builder.store(crate::store::RedisStore::connect((**url).clone(), options).await)
            }
            #[cfg(feature = "database")]
            StoreUrl::Sql(url) => {
                let store =
                    crate::store::SqlStore::connect(url.clone(), self.store.options.clone());
                builder.store(store.await.map_err(ConfigError::from_setup)?)
            }
        };
        check_store(&self.policy, self.policy.iter_rules(), builder.store.as_deref())?;
        Ok(builder)
    }

    /// Checks for what would make [`builder`](Self::builder) fail on this machine, without connecting to
    /// any server. It creates an SQLite file if necessary.
    #[cfg(feature = "database")]
    #[doc(hidden)]
    pub async fn validate_startup(&self) -> Result<(), ConfigError> {
        #[cfg(feature = "otel")]
        self.telemetry.validate().map_err(ConfigError::from_setup)?;
        if let StoreUrl::Sql(url) = &self.store.url {
            crate::store::SqlStore::check_file(url.clone())
                .await
                .map_err(ConfigError::from_setup)?;
        }
        if let Some(url) = &self.database {
            crate::database::Database::check_file(url.clone())
                .await
                .map_err(ConfigError::from_setup)?;
        }
        Ok(())
    }

    fn check_audit(&self, has_database: bool) -> Result<(), ConfigError> {
        match self.policy.iter_rules().find(|rule| rule.audit == Audit::All && !has_database) {
            Some(rule) => Err(ConfigError::new(format_args!(
                "rule `{}` has `audit: all`, which needs a `database` from the start",
                self.policy.name_redactor.redact(rule.name())
            ))),
            None => Ok(()),
        }
    }
}

/// Owns a gate's watcher, which can start only once the gate exists.
#[derive(Default)]
struct WatcherTask(OnceLock<Watcher>);

impl BackgroundTask for WatcherTask {
    fn stop<'a>(&'a self, _gate: &'a Gate) -> BoxFuture<'a, ()> {
        Box::pin(async { self.0.get().into_iter().for_each(Watcher::stop) })
    }
}

impl GateBuilder {
    /// Returns a gate that reloads its rules whenever `watching` finds a change.
    ///
    /// # Errors
    ///
    /// Fails if a rule needs an algorithm that the store lacks, or if the watcher's thread cannot start.
    pub fn build_watching(mut self, watching: Watching) -> Result<Gate, ConfigError> {
        let task = Arc::<WatcherTask>::default();
        self.extensions.set_task(task.clone());
        let gate = self.build();
        let policy = gate.policy();
        check_store(&policy, policy.iter_rules(), gate.store())?;

        let weak_gate = gate.downgrade();
        let validate = move |config: &Config| {
            let Some(gate) = weak_gate.upgrade() else { return Ok(()) };
            config.check_audit(gate.extensions().audit_sink.is_some())?;
            check_store(&config.policy, config.policy.iter_rules(), gate.store())
        };
        let weak_gate = gate.downgrade();
        let watcher = watching.start_with_validator(validate, move |result| {
            if let (Ok(config), Some(gate)) = (result, weak_gate.upgrade()) {
                gate.set_policy(config.policy);
            }
        })?;
        task.0.get_or_init(|| watcher);
        Ok(gate)
    }
}

impl Gate {
    /// Creates a gate from the rules file at `path`. It reloads the file within a second of each change,
    /// and keeps every counter. After an invalid edit it logs the error and keeps the previous rules.
    ///
    /// # Errors
    ///
    /// Fails if the file cannot be read or is invalid, or as [`Config::builder`] does.
    pub async fn from_file(path: impl AsRef<Path>) -> Result<Self, ConfigError> {
        let (config, watching) = Reader::default().watch(path)?;
        config.builder().await?.build_watching(watching)
    }

    /// Creates a gate from the `text` of a rules file.
    ///
    /// # Errors
    ///
    /// Fails if `text` is invalid, or as [`Config::builder`] does.
    pub async fn from_yaml(text: &str) -> Result<Self, ConfigError> {
        Ok(Reader::default().yaml(text)?.builder().await?.build())
    }
}
