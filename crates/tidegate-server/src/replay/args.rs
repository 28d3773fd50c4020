//! The options of `tidegate replay`, and the files that they name.

use std::io::{self, IsTerminal, Write};
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use tidegate::config::Config;

use super::comparison::ComparisonReport;
use super::format::format_percentage;
use super::source::Source;
use super::suggest::{Percentile, STARTER_RULES};
use super::threshold::Threshold;
use super::traffic::Traffic;
use crate::base::format::format_quantity;
use crate::rules::{self, RulesFile};

/// A real access log has a few lines that are not requests.
const DEFAULT_MAX_UNTESTED: Threshold = Threshold::Percent(5.0);

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    rules: RulesFile,
    /// Access logs (common or combined) or JSON Lines, plain or gzipped; `-` is standard input
    #[arg(required = true, value_name = "LOG")]
    logs: Vec<PathBuf>,
    /// List the keys that are newly refused or allowed, compared with this rules file or URL
    #[arg(long, value_name = "OLD")]
    against: Option<PathBuf>,
    /// Exit with 3 if more requests than this are newly refused: a number, or a percentage such as 0.5%
    #[arg(long, value_name = "MAX", requires = "against")]
    max_newly_refused: Option<Threshold>,
    /// Exit with 3 if more requests than this are newly allowed
    #[arg(long, value_name = "MAX", requires = "against")]
    max_newly_allowed: Option<Threshold>,
    /// Exit with 3 if more than this is unreadable, or invalid under both rules [default: 5% with a threshold]
    #[arg(long, value_name = "MAX", requires = "against")]
    max_untested: Option<Threshold>,
    /// Print the rules with limits that cover this percentage of keys [default: 99]
    #[arg(long, value_name = "PERCENTILE")]
    #[arg(num_args = 0..=1, require_equals = true, default_missing_value = "99")]
    pub(super) suggest: Option<Percentile>,
    /// Also write a report with charts, as one self-contained page
    #[arg(long, value_name = "FILE")]
    pub(super) html: Option<PathBuf>,
    /// The number of keys in each list
    #[arg(long, value_name = "N", default_value_t = 5)]
    pub(super) top: usize,
    /// Print the summary as JSON
    #[arg(long)]
    pub(super) json: bool,
    /// Print one /check response per line instead of the summary
    #[arg(long, conflicts_with_all = ["json", "against", "suggest", "html", "top"])]
    pub(super) decisions: bool,
}

pub struct Configs {
    pub new: Config,
    /// The baseline rules and the name of their file.
    pub old: Option<(String, Config)>,
    /// The rules to suggest limits for.
    pub to_measure: Config,
}

impl Args {
    pub(super) fn open_traffic(&self) -> Result<Traffic> {
        let first = self.logs.iter().find(|log| !log.exists()).and_then(|log| log.to_str());
        if let Some(text) =
            first.filter(|name| self.suggest.is_some() && name.parse::<Percentile>().is_ok())
        {
            bail!("there is no log called {text}; for a percentile, write --suggest={text}");
        }
        // In `--html *.log`, the first log would become the report's path.
        if let Some(path) = self.html.as_ref().filter(|path| path.is_file()) {
            let is_html = |extension| {
                path.extension().is_some_and(|actual| actual.eq_ignore_ascii_case(extension))
            };
            ensure!(
                is_html("html") || is_html("htm") || path.metadata()?.len() == 0,
                "--html would overwrite {}; give it a name that ends in .html",
                path.display()
            );
        }
        Ok(Traffic {
            sources: self.logs.iter().map(|path| Source::open(path)).collect::<Result<_>>()?,
            clock: Default::default(),
            shows_progress: !(self.decisions && io::stdout().is_terminal()),
        })
    }

    pub(super) fn load_configs(&self) -> Result<Configs> {
        let ((mut new, file), mut old) = self.rules.load_with(self.against.as_deref())?;
        for typo in rules::find_likely_typos(&new.policy) {
            writeln!(io::stderr(), "warning: {typo}")?;
        }
        if let Some((old, old_file)) = &mut old {
            let file = file.as_ref().context(
                "there is no tidegate.yaml here to compare; specify the new rules with --config",
            )?;
            for (config, name) in [(&new, file.name()), (old, old_file.name())] {
                if !config.has_own_rules {
                    let message = format!("{name} has no `rules`, so it uses the built-in rules");
                    ensure!(
                        self.max_untested().is_none(),
                        "{message}; `tidegate init` writes them to a file"
                    );
                    writeln!(io::stderr(), "warning: {message}")?;
                }
            }
            share_secrets([&mut new, old]);
        }
        let old = old.map(|(config, file)| (file.name().to_string(), config));
        let to_measure = match file {
            Some(_) => new.clone(),
            None => rules::create_reader().yaml(STARTER_RULES)?,
        };
        Ok(Configs { new, old, to_measure })
    }

    /// Returns the threshold for untested requests, or `None` if no threshold is set.
    fn max_untested(&self) -> Option<Threshold> {
        let other = self.max_newly_refused.or(self.max_newly_allowed);
        self.max_untested.or(other.and(Some(DEFAULT_MAX_UNTESTED)))
    }

    /// Returns a message for each exceeded threshold.
    pub(super) fn find_violations(&self, against: &ComparisonReport) -> Vec<String> {
        let thresholds = [
            ("refused", self.max_newly_refused, against.newly_refused.requests),
            ("allowed", self.max_newly_allowed, against.newly_allowed.requests),
        ];
        let violation = |(direction, threshold, changed): (_, Option<Threshold>, _)| {
            let threshold =
                threshold.filter(|threshold| threshold.is_exceeded(changed, against.requests))?;
            let (count, percentage) =
                (format_quantity(changed, "request"), format_percentage(changed, against.requests));
            Some(format!(
                "{count} newly {direction} ({percentage}), and --max-newly-{direction} is {threshold}"
            ))
        };
        let (untested, total) = (against.untested, against.untested + against.requests);
        let untested_violation = self
            .max_untested()
            .filter(|threshold| threshold.is_exceeded(untested, total))
            .map(|threshold| {
                let (count, percentage) =
                    (format_quantity(untested, "request"), format_percentage(untested, total));
                format!(
                    "{count} could not be tested ({percentage}), and --max-untested is {threshold}"
                )
            });
        thresholds.into_iter().filter_map(violation).chain(untested_violation).collect()
    }
}

/// Makes each policy redact the other's secrets, because one report lists the keys of both.
fn share_secrets(configs: [&mut Config; 2]) {
    let [new_policy, old_policy] = configs
        .map(|config| Arc::get_mut(&mut config.policy).expect("the policy is not shared yet"));
    new_policy.add_secrets_of(old_policy);
    old_policy.add_secrets_of(new_policy);
}
