//! `tidegate init` and `tidegate validate`.

use std::fs::File;
use std::io::{self, ErrorKind, Write};
use std::path::PathBuf;

use anyhow::{Context, Result, bail, ensure};

use tidegate::config::Config;
use tidegate::policy::Engine;

use crate::base::format::format_quantity;
use crate::envoy;
use crate::rules::{self, remote};

#[derive(clap::Args)]
pub struct Init {
    /// The file to create
    #[arg(default_value = rules::DEFAULT_FILE)]
    file: PathBuf,
}

impl Init {
    pub fn run(self) -> Result<()> {
        let name = self.file.display();
        ensure!(
            self.file.extension().is_none_or(|extension| extension != "json"),
            "the rules are written as YAML; specify a .yaml file"
        );
        match File::create_new(&self.file)
            .and_then(|mut file| file.write_all(rules::BUILT_IN.as_bytes()))
        {
            Err(error) if error.kind() == ErrorKind::AlreadyExists => {
                bail!("{name} already exists; remove it or specify another file")
            }
            result => result.with_context(|| format!("cannot write {name}"))?,
        }
        Ok(writeln!(
            io::stdout(),
            "Wrote {name}. Edit it, then run: tidegate serve --config {name}"
        )?)
    }
}

#[derive(clap::Args)]
pub struct Validate {
    /// The rules file or its URL, or a file or directory of envoyproxy/ratelimit configuration
    #[arg(default_value = rules::DEFAULT_FILE, env = "TIDEGATE_CONFIG", hide_env_values = true)]
    file: PathBuf,
    #[command(flatten)]
    remote: remote::Args,
    #[command(flatten)]
    envoy: envoy::FileArgs,
}

impl Validate {
    pub fn run(self) -> Result<()> {
        let path = Some(&*self.file).filter(|location| !remote::is_url(location));
        self.remote.check_use(&[&self.file])?;
        if path.is_some_and(envoy::is_envoy_config) {
            return self.envoy.validate(self.file);
        }
        let (Config { policy, has_own_rules, server, .. }, watching) =
            rules::load_rules(&self.file, &self.remote, None)?;
        for typo in rules::find_likely_typos(&policy) {
            writeln!(io::stderr(), "warning: {typo}")?;
        }
        let mut out = io::stdout().lock();
        let state = if policy.is_enabled() { "" } else { ", disabled by `enabled: false`" };
        let rules = format_quantity(policy.rules().len() as u64, "rule");
        let source = if has_own_rules { "" } else { ", built in because it has no `rules` key" };
        writeln!(out, "{} is valid: {rules}{source}{state}", watching.name())?;
        let width =
            policy.rules().iter().map(|rule| rule.name().chars().count()).max().unwrap_or(0);
        for rule in policy.rules() {
            let algorithm =
                rule.limit().quotas().first().map_or("", |quota| quota.algorithm().name());
            let algorithm =
                algorithm.replace("interval-bucket", "token-bucket, refilled each period");
            let algorithm = algorithm.replace("concurrent", "");
            let shadow = if rule.is_shadow() { " (shadow)" } else { "" };
            let engine = match rule.runs_on() {
                Engine::Shared => String::new(),
                engine => format!(" (engine: {})", engine.as_str()),
            };
            writeln!(
                out,
                "  {:width$}  {} {algorithm}{engine}{shadow}",
                rule.name(),
                rule.limit()
            )?;
            for (plan, limit) in rule.plans() {
                writeln!(out, "  {:width$}    plan {plan}: {limit}", "")?;
            }
        }
        let files = self.envoy.path(&server, path);
        rules::redact_error(&server, files.map_or(Ok(()), |path| self.envoy.validate(path)))
    }
}
