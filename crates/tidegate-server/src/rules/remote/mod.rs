//! Rules from a URL.
//!
//! The URL after its host, and any header, may contain a secret, so no message quotes them.

mod cache;
mod fetch;

use std::ffi::OsStr;
use std::fmt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use cache::RulesCache;
use fetch::RemoteDocument;
use reqwest::Url;
use reqwest::header::{HeaderMap, HeaderName, HeaderValue};
use tidegate::config::{Config, Reader, Source};

use crate::base::format::format_error;

const DEFAULT_INTERVAL_MS: u64 = 5_000;

#[derive(clap::Args)]
#[group(id = "remote")]
pub struct Args {
    /// A header to send to the rules URL, as `Name: value`; the variable takes one per line
    #[arg(
        long,
        env = "TIDEGATE_CONFIG_HEADERS",
        hide_env_values = true,
        value_delimiter = '\n',
        value_name = "HEADER"
    )]
    config_header: Vec<String>,
    /// A JSON pointer to the rules in that URL's response, such as /data/content
    #[arg(long, env = "TIDEGATE_CONFIG_POINTER", value_name = "POINTER")]
    config_pointer: Option<String>,
    /// The polling interval for that URL [default: 5s]
    #[arg(long, env = "TIDEGATE_CONFIG_INTERVAL", value_name = "TIME", value_parser = tidegate::parse_period)]
    config_interval: Option<u64>,
    /// The environment variables that rules from a URL may read, separated by commas [default: none]
    #[arg(long, env = "TIDEGATE_CONFIG_VARIABLES", value_delimiter = ',', value_name = "NAMES")]
    config_variables: Vec<String>,
}

pub struct RemoteSource {
    document: RemoteDocument,
    name: String,
    interval: Duration,
    cache: Option<RulesCache>,
    validator: Option<Validator>,
}

/// Returns an error if fetched rules must be neither activated nor cached.
pub type Validator = Box<dyn Fn(&Config) -> Result<()> + Send>;

/// Where a server caches its last known good rules, and the check that they must pass.
pub struct CacheConfig {
    pub directory: PathBuf,
    pub validator: Validator,
}

/// Accepts any scheme, so that a mistyped URL is not printed as the name of a missing file.
pub fn is_url(location: &Path) -> bool {
    location.to_string_lossy().contains("://")
}

impl Args {
    /// Checks that the options apply to `locations`. Environment variables may be meant for another
    /// command, so they are allowed to be unused.
    pub fn check_use(&self, locations: &[&Path]) -> Result<()> {
        let urls = Vec::from_iter(locations.iter().filter(|location| is_url(location)));
        for (flag, variable, is_set) in [
            ("header", "TIDEGATE_CONFIG_HEADERS", !self.config_header.is_empty()),
            ("pointer", "TIDEGATE_CONFIG_POINTER", self.config_pointer.is_some()),
            ("interval", "TIDEGATE_CONFIG_INTERVAL", self.config_interval.is_some()),
            ("variables", "TIDEGATE_CONFIG_VARIABLES", !self.config_variables.is_empty()),
        ] {
            let is_flag = is_set && std::env::var_os(variable).is_none();
            ensure!(!is_flag || !urls.is_empty(), "--config-{flag} is only for rules from a URL");
        }
        let get_origin = |url: &Path| Some(Url::parse(url.to_str()?).ok()?.origin());
        ensure!(
            urls.iter().all(|url| get_origin(url) == get_origin(urls[0]))
                || self.parse_headers()?.is_empty(),
            "the headers would go to two different servers; download one set of rules first"
        );
        Ok(())
    }

    /// Restricts `reader` to the allowed variables. Otherwise the author of the rules could read
    /// any variable through a refusal's message.
    pub fn restrict_variables(&self, reader: Reader) -> Reader {
        let hint = "to allow that, name it in --config-variables or TIDEGATE_CONFIG_VARIABLES";
        reader.only_variables(self.config_variables.iter().map(|name| name.trim()), hint)
    }

    pub fn create_source(
        &self,
        url: &OsStr,
        cache_config: Option<CacheConfig>,
    ) -> Result<RemoteSource> {
        let url = Url::parse(&url.to_string_lossy()).context("the rules' URL is not valid")?;
        ensure!(
            matches!(url.scheme(), "http" | "https"),
            "the rules' URL must begin with https:// or http://"
        );
        let name = format!("{}/…", url.origin().ascii_serialization());
        let document = RemoteDocument::new(url, self.parse_headers()?, self.parse_pointer()?)?;
        let cache = cache_config
            .as_ref()
            .map(|config| RulesCache::new(&config.directory, &document.identity()));
        let interval = Duration::from_millis(self.config_interval.unwrap_or(DEFAULT_INTERVAL_MS));
        let validator = cache_config.map(|config| config.validator);
        Ok(RemoteSource { document, name, interval, cache, validator })
    }

    /// Parses the headers. The argument parser would print a secret value in its error.
    fn parse_headers(&self) -> Result<HeaderMap> {
        let parse_header = |line: &str| {
            let (name, value) = line.split_once(':')?;
            let mut value = HeaderValue::from_str(value.trim()).ok()?;
            value.set_sensitive(true);
            Some((name.trim().parse::<HeaderName>().ok()?, value))
        };
        let lines = self.config_header.iter().filter(|line| !line.trim().is_empty());
        (lines.map(|line| parse_header(line)).collect::<Option<_>>())
            .ok_or_else(|| anyhow!("--config-header: expected `Name: value`"))
    }

    fn parse_pointer(&self) -> Result<Option<String>> {
        let pointer = self.config_pointer.clone().filter(|pointer| !pointer.is_empty());
        ensure!(
            pointer.as_ref().is_none_or(|pointer| pointer.starts_with('/')),
            "--config-pointer: a JSON pointer begins with `/`, as in /data/content"
        );
        Ok(pointer)
    }
}

impl Source for RemoteSource {
    fn name(&self) -> &str {
        &self.name
    }

    fn interval(&self) -> Duration {
        self.interval
    }

    fn read(&mut self) -> Result<String, String> {
        self.cache.iter_mut().for_each(RulesCache::save);
        self.document.fetch().map_err(|error| format!("{error:#}"))
    }

    fn validate(&mut self, config: &Config) -> Result<(), String> {
        let Some(validate) = &self.validator else { return Ok(()) };
        validate(config).map_err(|error| {
            format!("the server could not start with these rules: {}", format_error(&error))
        })
    }

    fn save_last_good(&mut self, text: &str) {
        self.cache.iter_mut().for_each(|cache| cache.replace(text));
    }

    fn load_last_good(&self) -> Option<String> {
        self.cache.as_ref()?.load()
    }
}

impl fmt::Debug for RemoteSource {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Remote").field(&self.name).finish()
    }
}
