//! Errors of background tasks, and the health report that lists them.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use arc_swap::ArcSwapOption;
use serde::Serialize;
use tidegate::database::Database;
use tidegate::store::StoreStatus;
use tidegate::{Gate, UsageLoss, UsageLossKind};
use utoipa::ToSchema;

use crate::base::format::format_timestamp;
use crate::base::mutex::lock;

const MAX_REPORTED_CONFLICTS: usize = 5;

/// The unresolved errors of background tasks.
#[derive(Debug, Default)]
pub struct Health {
    rules_error: ArcSwapOption<String>,
    envoy_error: ArcSwapOption<String>,
    /// The error of each state file that cannot be saved.
    save_errors: Mutex<BTreeMap<&'static str, String>>,
}

/// The server's health.
#[derive(Serialize, ToSchema)]
#[serde(rename_all = "camelCase")]
#[schema(as = Health)]
pub struct HealthReport {
    /// `ok`, or `degraded` if there is an error below. Checks are answered either way.
    status: &'static str,
    /// The number of active rules.
    rules: usize,
    /// The shared store, if there is one.
    #[serde(skip_serializing_if = "Option::is_none")]
    store: Option<StoreReport>,
    /// The database, while it has an error.
    #[serde(skip_serializing_if = "Option::is_none")]
    database: Option<DatabaseReport>,
    /// Why the last reload of the rules failed.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub rules_error: Option<String>,
    /// The changes from the admin API that conflict with the rules file.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub changes_error: Option<String>,
    /// Why the last reload of Envoy's configuration failed.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub envoy_error: Option<String>,
    /// Why the counters, or other state in the data directory, could not be saved.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub counters_error: Option<String>,
    /// Present if the memory table was full for a new key in the last minute.
    #[serde(skip_serializing_if = "Option::is_none")]
    memory_error: Option<String>,
    /// Why the last fetch of `identity.jwt.jwks_url` failed.
    #[serde(skip_serializing_if = "Option::is_none")]
    jwks_error: Option<String>,
    /// How many tokens, signing keys, forwarding headers and attributes were not used, by cause. Any
    /// client can cause one, so they do not affect `status`.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    identity_fallbacks: BTreeMap<&'static str, u64>,
    /// Losses of usage detected in the last hour: the most recent one of each kind.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    usage_lost: Vec<UsageLossReport>,
}

/// An event after which some counters are lower than they should be.
#[derive(Serialize, ToSchema)]
#[schema(as = UsageLoss)]
struct UsageLossReport {
    /// `store-data-lost`, `charges-dropped`, `snapshot-damaged`, `rule-changed` or
    /// `counters-not-shared`.
    kind: &'static str,
    /// When it was last detected, in RFC 3339.
    at: String,
    /// What was lost.
    message: String,
}

impl From<UsageLoss> for UsageLossReport {
    fn from(loss: UsageLoss) -> Self {
        Self { kind: loss.kind.as_str(), at: format_timestamp(loss.at), message: loss.message }
    }
}

/// The shared store's health.
#[derive(Serialize, ToSchema)]
#[schema(as = StoreHealth)]
struct StoreReport {
    /// `closed`, `open` or `half-open`: the worst of its servers' breakers.
    breaker: &'static str,
    /// The number of nodes that were last seen using the store.
    nodes: u64,
    /// Why its last call failed, until one succeeds.
    #[serde(skip_serializing_if = "Option::is_none")]
    error: Option<String>,
    /// A setting of the store that can lose counters.
    #[serde(skip_serializing_if = "Option::is_none")]
    warning: Option<String>,
}

/// The database's error state.
#[derive(Serialize, ToSchema)]
#[serde(rename_all = "camelCase")]
#[schema(as = DatabaseHealth)]
struct DatabaseReport {
    /// The last error of the database or the spool.
    error: String,
    /// The number of bytes in the spool.
    spooled_bytes: u64,
}

impl HealthReport {
    /// Returns a title and a message for each error and warning.
    pub fn current_errors(&self) -> impl Iterator<Item = (&'static str, &String)> {
        let store = self.store.as_ref();
        let all = [
            ("The last reload of the rules failed", self.rules_error.as_ref()),
            ("A stored change is not active", self.changes_error.as_ref()),
            ("The last reload of Envoy’s configuration failed", self.envoy_error.as_ref()),
            ("The counters cannot be saved", self.counters_error.as_ref()),
            ("New keys have no counter", self.memory_error.as_ref()),
            ("Token keys cannot be fetched", self.jwks_error.as_ref()),
            ("The store is failing", store.and_then(|store| store.error.as_ref())),
            ("The store can lose counters", store.and_then(|store| store.warning.as_ref())),
            ("The database is failing", self.database.as_ref().map(|database| &database.error)),
        ];
        let losses = self.usage_lost.iter().map(|loss| ("Usage was lost", &loss.message));
        all.into_iter().filter_map(|(title, message)| Some((title, message?))).chain(losses)
    }
}

impl Health {
    pub fn set_rules_error(&self, error: Option<String>) {
        self.rules_error.store(error.map(Arc::new));
    }

    pub fn set_envoy_error(&self, error: Option<String>) {
        self.envoy_error.store(error.map(Arc::new));
    }

    /// Records the result of saving the state file `name`, and logs the first of consecutive
    /// errors.
    pub fn set_save_error(&self, name: &'static str, error: Option<String>) {
        let mut errors = lock(&self.save_errors);
        let Some(error) = error else { return drop(errors.remove(name)) };
        if errors.insert(name, error.clone()).is_none() {
            tracing::error!("{error}");
        }
    }

    pub fn build_report(&self, gate: &Gate) -> HealthReport {
        let rules_error = self.rules_error.load().as_deref().cloned();
        let envoy_error = self.envoy_error.load().as_deref().cloned();
        let counters_error = lock(&self.save_errors).values().next().cloned();
        let store = gate.store().map(|store| {
            let StoreStatus { breaker, error, warning, .. } = store.status();
            StoreReport { breaker: breaker.as_str(), nodes: store.nodes(), error, warning }
        });
        let store_error = store.as_ref().and_then(|store| store.error.as_ref());
        let database = gate.database().map(Database::status).and_then(|status| {
            Some(DatabaseReport { error: status.error?, spooled_bytes: status.spooled_bytes })
        });
        let conflicts = gate
            .conflicts()
            .into_iter()
            .take(MAX_REPORTED_CONFLICTS)
            .map(|conflict| conflict.message);
        let changes_error = conflicts.reduce(|all, next| format!("{all}. Also, {next}"));
        let memory_error = gate.memory().get_capacity_error().map(String::from);
        let policy = gate.policy();
        let identification = policy.identification();
        let jwks_error = identification.token_verifier().and_then(|verifier| verifier.get_error());
        let fallbacks = identification.fallback_log().list_totals();
        let losses = gate.usage_losses();
        // An operator changed the rule deliberately, so that loss is not a fault.
        let has_unintended_loss = losses.iter().any(|loss| loss.kind != UsageLossKind::RuleChanged);
        let has_error = [
            &rules_error,
            &envoy_error,
            &counters_error,
            &changes_error,
            &memory_error,
            &jwks_error,
        ]
        .into_iter()
        .any(Option::is_some)
            || has_unintended_loss
            || database.is_some()
            || store_error.is_some();
        let status = if has_error { "degraded" } else { "ok" };
        HealthReport {
            status,
            rules: policy.rule_count(),
            store,
            database,
            rules_error,
            changes_error,
            envoy_error,
            counters_error,
            memory_error,
            jwks_error,
            identity_fallbacks: fallbacks.filter(|&(_, total)| total > 0).collect(),
            usage_lost: losses.into_iter().map(UsageLossReport::from).collect(),
        }
    }
}
