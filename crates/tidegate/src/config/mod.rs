//! Parses and watches the rules file.
//!
//! [`Gate::from_file`](crate::Gate::from_file) does both. Use a [`Reader`] to assemble a gate
//! yourself.

mod ambient_credentials;
mod audit;
mod error;
mod hints;
pub(crate) mod identity;
#[doc(hidden)]
pub(crate) mod node;
mod poller;
pub(crate) mod rules;
mod settings;
pub(crate) mod size;
mod source_text;
mod telemetry;
pub(crate) mod variables;
mod watch;
pub(crate) mod yaml;

use std::fs::File;
use std::io::Read as _;
use std::path::Path;
use std::sync::Arc;

pub use error::{ConfigError, ConfigErrorKind};
#[doc(hidden)]
pub use hints::find_decomposed_line;
#[doc(hidden)]
pub use poller::Debouncer;
pub use poller::Watcher;
pub use settings::{RefusedCosts, ServerSettings, StoreSettings, StoreUrl};
pub(crate) use source_text::SourceText;
pub use watch::{Source, Watching};

use crate::policy::{Engine, Policy, Rule};
use crate::redact::Redactor;
use crate::store::Store;

/// A JSON Schema of the rules file, for editors.
pub const SCHEMA: &str = include_str!("schema.json");

/// The maximum size of a rules file.
pub const MAX_FILE_BYTES: u64 = 16 << 20;
pub(crate) const KEYS: &[&str] = &[
    "enabled",
    "store",
    "database",
    "audit",
    "identity",
    "response",
    "exempt",
    "deny",
    "defaults",
    "rules",
    "server",
    "telemetry",
    "$schema",
];

/// A rules file that has been parsed and validated.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Config {
    /// The rules, with the `exempt` and `deny` lists.
    pub policy: Arc<Policy>,
    /// False if the file has no `rules` key, so that the policy has the fallback rules or none.
    pub has_own_rules: bool,
    /// The `store` section.
    pub store: StoreSettings,
    /// The database of the audit log, subjects and live changes.
    #[cfg(feature = "database")]
    pub database: Option<crate::database::DatabaseUrl>,
    /// The `audit` section.
    #[cfg(feature = "database")]
    pub audit: crate::database::AuditOptions,
    /// The `server` section.
    pub server: ServerSettings,
    /// The `telemetry` section.
    #[cfg(feature = "otel")]
    pub telemetry: crate::telemetry::TelemetrySettings,
}

/// A parser of rules files, with its options.
#[derive(Clone, Debug)]
#[must_use]
pub struct Reader {
    variable: fn(&str) -> Option<String>,
    /// The only variables that may be read, and the hint in the error for any other.
    permitted: Option<(Arc<[String]>, &'static str)>,
    pub(crate) fallback_rules: &'static str,
}

impl Default for Reader {
    fn default() -> Self {
        Self { variable: |name| std::env::var(name).ok(), permitted: None, fallback_rules: "" }
    }
}

impl Reader {
    /// Reads each `${NAME}` from `variable` instead of the environment.
    pub fn variables(self, variable: fn(&str) -> Option<String>) -> Self {
        Self { variable, ..self }
    }

    /// Restricts the variables to `names`, for rules from a less trusted source. Any other
    /// `${NAME}` is an error that ends in `hint`, even if it is unset or has a default. So is a
    /// server that would be sent another variable: `PGPASSWORD`, or a collector's headers.
    pub fn only_variables(
        self,
        names: impl IntoIterator<Item = impl Into<String>>,
        hint: &'static str,
    ) -> Self {
        Self { permitted: Some((names.into_iter().map(Into::into).collect(), hint)), ..self }
    }

    pub(crate) fn read_variable(&self, name: &str) -> variables::Lookup {
        match &self.permitted {
            Some((names, hint)) if !names.iter().any(|permitted_name| permitted_name == name) => {
                Err(format!("these rules may not read the variable {name}; {hint}"))
            }
            _ => Ok((self.variable)(name)),
        }
    }

    /// Uses the rules in `yaml` for a file that has no `rules` key.
    pub fn fallback_rules(self, yaml: &'static str) -> Self {
        Self { fallback_rules: yaml, ..self }
    }

    /// Reads and parses the file at `path`.
    ///
    /// # Errors
    ///
    /// Fails if the file cannot be read or is invalid.
    pub fn file(&self, path: impl AsRef<Path>) -> Result<Config, ConfigError> {
        let path = path.as_ref();
        read_text(path).and_then(|text| self.yaml(&text)).map_err(|error| error.in_file(path))
    }

    /// Parses the `text` of a rules file, in YAML or JSON.
    ///
    /// # Errors
    ///
    /// Fails if `text` is invalid, or uses a variable that is unset or not permitted.
    pub fn yaml(&self, text: &str) -> Result<Config, ConfigError> {
        self.parse_config(text).map_err(|error| hints::note_invisible_character(error, text))
    }

    fn parse_config(&self, text: &str) -> Result<Config, ConfigError> {
        let root = yaml::parse(text, Some(self))?;
        hints::reject_kubernetes_manifest(&root)?;
        size::DocumentSize::MAX_FILE.check_rules_file(&root)?;
        let file = root.fields(KEYS)?;
        let mut policy =
            rules::read_lists(&file, identity::read_identity(&file, Policy::builder())?)?;
        policy = policy.enabled(file.flag("enabled")?.unwrap_or(true));
        policy =
            policy.response(file.read("response", identity::read_response)?.unwrap_or_default());
        let store = file.section("store", StoreSettings::KEYS)?;
        policy =
            policy.on_failure(store.read("on_failure", node::Node::parse)?.unwrap_or_default());
        policy = match file.get_even_if_empty("rules") {
            Some(rules) => rules::read_rules(rules, file.get("defaults"), policy)?,
            None => {
                rules::read_defaults(file.get("defaults"))?;
                let fallback = yaml::parse(self.fallback_rules, Some(self))?;
                match fallback.fields(KEYS)?.get("rules") {
                    Some(rules) => rules::read_rules(rules, None, policy)?,
                    None => policy,
                }
            }
        };
        #[cfg(not(feature = "database"))]
        audit::reject_keys(&file)?;
        #[cfg(not(feature = "otel"))]
        telemetry::reject_key(&file)?;
        if file.get_even_if_empty("rules").is_none() {
            policy = policy.mark_as_fallback();
        }
        let mut policy = policy.build();
        policy.name_redactor = rules::create_name_redactor(&file);
        policy.source = Some(Arc::new(SourceText { text: text.into(), reader: self.clone() }));
        let config = Config {
            #[cfg(feature = "otel")]
            telemetry: telemetry::read(&file)?,
            #[cfg(feature = "database")]
            database: audit::read_database(&file)?,
            #[cfg(feature = "database")]
            audit: audit::read_options(&file)?,
            policy: Arc::new(policy),
            has_own_rules: file.get_even_if_empty("rules").is_some(),
            store: StoreSettings::read(&store)?,
            server: ServerSettings::read(&file.section("server", ServerSettings::KEYS)?)?,
        };
        self.check_ambient_credentials(&file, &config)?;
        Ok(config)
    }
}

/// Fails if one of `rules`, which are from `policy`, needs an algorithm that `store` cannot run.
pub(crate) fn check_store<'a>(
    policy: &Policy,
    rules: impl Iterator<Item = &'a Rule>,
    store: Option<&dyn Store>,
) -> Result<(), ConfigError> {
    let Some(store) = store else { return Ok(()) };
    // A rules file gives a rule one algorithm, for its plans and overrides too.
    let check_rule = |rule: &Rule| {
        store.check_algorithm(rule.algorithm).map_err(|cause| {
            ConfigError::new(
                policy.name_redactor.redact(format!("rule `{}`: {cause}", rule.name())),
            )
        })
    };
    rules.filter(|rule| rule.engine != Engine::Local).try_for_each(check_rule)
}

/// Parses the YAML file at `path`, without expanding variables, and converts it with `read`.
///
/// # Errors
///
/// Fails if the file cannot be read or parsed, or if `read` fails.
#[doc(hidden)]
pub fn read_yaml_file<T>(
    path: &Path,
    read: impl FnOnce(&node::Node) -> Result<T, ConfigError>,
) -> Result<T, ConfigError> {
    let text = read_text(path).map_err(|error| error.in_file(path))?;
    let result = yaml::parse(&text, None).and_then(|root| read(&root));
    result.map_err(|error| hints::note_invisible_character(error, &text).in_file(path))
}

fn read_text(path: &Path) -> Result<String, ConfigError> {
    let mut bytes = Vec::new();
    let read =
        File::open(path).and_then(|file| file.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes));
    yaml::check_size(
        read.map_err(|error| ConfigError::from_source(ConfigErrorKind::Read, error))?,
    )?;
    String::from_utf8(bytes).map_err(|_| ConfigError::new("the file is not valid UTF-8"))
}
