//! Loads a command's rules: from the given file or URL, the working directory or the built-in ones.

pub mod remote;

use std::panic::resume_unwind;
use std::path::{Path, PathBuf};

use anyhow::{Result, anyhow};
use tidegate::config::{Config, Reader, ServerSettings, Watching};
use tidegate::internal::find_decomposed_line;
use tidegate::policy::Policy;

use self::remote::CacheConfig;
use crate::base::format::format_error;

pub const BUILT_IN: &str = include_str!("../built_in.yaml");
pub const DEFAULT_FILE: &str = "tidegate.yaml";

/// The rules and their watcher, which is `None` for the built-in rules.
type LoadedRules = (Config, Option<Watching>);

#[derive(clap::Args)]
pub struct RulesFile {
    /// The rules file, or its URL [default: tidegate.yaml if there is one, else built-in rules]
    #[arg(short, long, env = "TIDEGATE_CONFIG", hide_env_values = true, value_name = "FILE")]
    config: Option<PathBuf>,
    #[command(flatten)]
    remote: remote::Args,
}

pub fn create_reader() -> Reader {
    Reader::default().fallback_rules(BUILT_IN)
}

/// Loads the rules at `location`. With `cache`, rules from a URL have a last known good copy.
pub fn load_rules(
    location: &Path,
    remote: &remote::Args,
    cache: Option<CacheConfig>,
) -> Result<(Config, Watching)> {
    if !remote::is_url(location) {
        return Ok(create_reader().watch(location)?);
    }
    let reader = remote.restrict_variables(create_reader());
    // The HTTP client blocks, so it must not run on a runtime thread.
    let fetch = || Ok(reader.watch_source(remote.create_source(location.as_os_str(), cache)?)?);
    std::thread::scope(|scope| scope.spawn(fetch).join())
        .unwrap_or_else(|panic| resume_unwind(panic))
}

/// Redacts from an error the values that the `server` section read from the environment.
pub fn redact_error<T>(settings: &ServerSettings, result: Result<T>) -> Result<T> {
    result.map_err(|error| {
        let message = format_error(&error);
        let redacted = settings.redactor.redact(&message);
        if redacted == message { error } else { anyhow!(redacted) }
    })
}

impl RulesFile {
    fn location(&self) -> Option<&Path> {
        // A dangling symlink counts as an unreadable file, not as a missing one.
        let mut default_paths =
            [DEFAULT_FILE, "tidegate.yml", "tidegate.json"].map(Path::new).into_iter();
        self.config
            .as_deref()
            .or_else(|| default_paths.find(|path| path.symlink_metadata().is_ok()))
    }

    /// Returns the path of the rules file, or `None` for a URL and for the built-in rules.
    pub fn path(&self) -> Option<&Path> {
        self.location().filter(|location| !remote::is_url(location))
    }

    /// Loads these rules, and the file or URL `other` with the same options.
    pub fn load_with(
        &self,
        other: Option<&Path>,
    ) -> Result<(LoadedRules, Option<(Config, Watching)>)> {
        self.remote.check_use(&Vec::from_iter(self.location().into_iter().chain(other)))?;
        Ok((
            self.load(None)?,
            other.map(|location| load_rules(location, &self.remote, None)).transpose()?,
        ))
    }

    pub fn load_with_cache(&self, cache: CacheConfig) -> Result<LoadedRules> {
        self.remote.check_use(self.location().as_slice())?;
        self.load(Some(cache))
    }

    fn load(&self, cache: Option<CacheConfig>) -> Result<LoadedRules> {
        let Some(location) = self.location() else { return Ok((create_reader().yaml("")?, None)) };
        load_rules(location, &self.remote, cache).map(|(config, watching)| (config, Some(watching)))
    }
}

/// Returns a warning for each part of `policy` that is valid, but probably not what was meant.
pub fn find_likely_typos(policy: &Policy) -> impl Iterator<Item = String> {
    let decomposed_text = find_decomposed_line(policy).map(|line| {
        format!(
            "line {line} has a decomposed letter (NFD), which does not match the composed letter \
             that most clients send; retype it, or match `lower(NAME)`"
        )
    });
    let full_width_names = policy.attributes().iter().filter(|name| name.contains(is_full_width));
    let full_width_names = full_width_names
        .map(|name| format!("the attribute `{name}` has full-width letters; retype it in ASCII"));
    (find_misspelled_attributes(policy).chain(full_width_names))
        .chain(find_ignored_time_zones(policy))
        .chain(decomposed_text)
}

fn is_full_width(character: char) -> bool {
    matches!(character, '\u{ff01}'..='\u{ff5e}')
}

/// A subject's override may be a calendar quota, so an unused time zone cannot be an error.
fn find_ignored_time_zones(policy: &Policy) -> impl Iterator<Item = String> {
    policy.iter_rules().filter(|rule| rule.ignores_time_zone()).map(|rule| {
        policy.name_redactor.redact(format!(
            "rule `{}`: `timezone` has no effect on a fixed length such as `/1d` or `/30d`; to reset \
             at midnight, write `/day`, `/week` or `/month`, with no number",
            rule.name()
        ))
    })
}

/// Finds each attribute that is one edit from a standard one. Any name is valid, so a probable typo
/// cannot be an error.
fn find_misspelled_attributes(policy: &Policy) -> impl Iterator<Item = String> {
    const STANDARD: [&str; 9] =
        ["method", "host", "path", "user", "tenant", "device", "plan", "route", "global"];
    let custom_names = policy.attributes().iter().filter(|name| !STANDARD.contains(&name.as_str()));
    custom_names.filter(|name| !["cost", "post"].contains(&name.as_str())).filter_map(|name| {
        let suggestion =
            STANDARD.iter().find(|standard| strsim::osa_distance(name, standard) == 1)?;
        Some(format!("the rules read an attribute called `{name}`; did you mean `{suggestion}`?"))
    })
}
