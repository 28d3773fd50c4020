//! `tidegate test`: runs files of requests and expected decisions against the rules, on a manual
//! clock.

mod expectation;
mod file;
mod runner;

use std::collections::BTreeSet;
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Result, ensure};
use file::Test;
use tidegate::config::Config;
use tidegate::internal::read_yaml_file;
use tidegate::policy::Policy;

use crate::base::format::format_quantity;
use crate::rules::{self, RulesFile};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    rules: RulesFile,
    /// YAML files of requests, times and expected decisions
    #[arg(required = true, value_name = "FILE")]
    files: Vec<PathBuf>,
}

impl Args {
    pub async fn run(self) -> Result<ExitCode> {
        let config = self.load_config()?;
        let mut files = Vec::new();
        for path in &self.files {
            let tests = read_yaml_file(path, file::read_tests)?;
            warn_of_unread_attributes(path, &tests, &config.policy)?;
            files.push((path, tests));
        }
        let mut report = String::new();
        let mut test_count = 0;
        let mut failure_count = 0;
        for (path, tests) in &files {
            for test in tests {
                test_count += 1;
                let name = test.name.clone().unwrap_or_else(|| path.display().to_string());
                match runner::run_test(test, &config).await? {
                    None => report += &format!("ok    {name}\n"),
                    Some(failure) => {
                        failure_count += 1;
                        report += &format!("FAIL  {name}\n      {}:{failure}\n", path.display());
                    }
                }
            }
        }
        let total = format_quantity(test_count, "test");
        let passed_count = test_count - failure_count;
        let printed = writeln!(
            io::stdout(),
            "{report}\n{total}: {passed_count} passed, {failure_count} failed"
        );
        // A closed pipe normally means success, but must not hide a failure.
        if failure_count > 0 {
            return Ok(ExitCode::FAILURE);
        }
        printed?;
        Ok(ExitCode::SUCCESS)
    }

    fn load_config(&self) -> Result<Config> {
        let ((config, _), _) = self.rules.load_with(None)?;
        ensure!(
            config.has_own_rules,
            "there are no rules to test; specify a file that has a `rules` key with --config"
        );
        for typo in rules::find_likely_typos(&config.policy) {
            writeln!(io::stderr(), "warning: {typo}")?;
        }
        Ok(config)
    }
}

/// With a misspelled attribute, a step that expects `allowed` may pass without testing any rule.
fn warn_of_unread_attributes(path: &Path, tests: &[Test], policy: &Policy) -> io::Result<()> {
    // A rule by `route` reads the method, and a CORS preflight request is recognized by the others.
    const IMPLICIT: [&str; 3] = ["method", "header.origin", "header.access-control-request-method"];
    let steps = tests.iter().flat_map(|test| &test.steps);
    let names = steps.flat_map(|step| step.check.attributes()).map(|(name, _)| name);
    let read_names = policy.attributes().iter().map(String::as_str).chain(IMPLICIT);
    for name in BTreeSet::from_iter(names) {
        if !read_names.clone().any(|other| other.eq_ignore_ascii_case(name)) {
            let name = name.escape_debug();
            writeln!(io::stderr(), "warning: {}: no rule reads `{name}`", path.display())?;
        }
    }
    Ok(())
}
