//! The command line.

mod admin;
mod check;
mod check_request;
mod health;
mod http_client;
mod log;
mod rules_file;
mod serve;

use std::io::{self, Write};
use std::process::ExitCode;

use anyhow::Result;
use clap::{CommandFactory, Parser};
use tokio::runtime;

use crate::web::write_batching;
use crate::{replay, rule_tests};

pub const ERROR_EXIT_CODE: u8 = 2;

/// An exact, fast rate limiter.
#[derive(Parser)]
#[command(name = "tidegate", version, max_term_width = 100)]
pub enum Command {
    /// Run the server
    Serve(serve::Args),
    /// Write the built-in rules to a file
    Init(rules_file::Init),
    /// Validate a rules file and any Envoy configuration that it references
    Validate(rules_file::Validate),
    /// Request a decision from a running server; exits 0 if allowed and 1 if refused
    Check(check::Args),
    /// Explain why a running server would allow or refuse a check; charges nothing
    Explain(admin::Args),
    /// Reset a client's usage on a running server, and lift its bans
    Reset(admin::Args),
    /// Print a running server's health; exits 0 if it responds and 1 if not
    Health(health::Args),
    /// Replay recorded traffic against the rules, using the log's timestamps
    Replay(replay::Args),
    /// Test the rules against requests and expected decisions; exits 0 if all pass and 1 if not
    Test(rule_tests::Args),
    /// Print the rules file's JSON Schema, for an editor
    Schema,
    /// Print a completion script for a shell
    Completions {
        /// The shell
        shell: clap_complete::Shell,
    },
}

fn build_server_runtime() -> io::Result<runtime::Runtime> {
    let mut builder = match std::thread::available_parallelism()?.get() {
        // On a single core, work stealing is pure overhead.
        1 => runtime::Builder::new_current_thread(),
        _ => runtime::Builder::new_multi_thread(),
    };
    builder.on_thread_unpark(write_batching::reset_on_unpark).enable_all().build()
}

impl Command {
    pub fn run(self) -> Result<ExitCode> {
        let build_runtime = || runtime::Builder::new_current_thread().enable_all().build();
        match self {
            Self::Serve(args) => return build_server_runtime()?.block_on(args.run()),
            Self::Init(args) => args.run()?,
            Self::Validate(args) => args.run()?,
            Self::Check(args) => return build_runtime()?.block_on(args.run()),
            Self::Explain(args) => return build_runtime()?.block_on(args.explain()),
            Self::Reset(args) => build_runtime()?.block_on(args.reset())?,
            Self::Health(args) => return build_runtime()?.block_on(args.run()),
            Self::Replay(args) => return build_runtime()?.block_on(args.run()),
            Self::Test(args) => return build_runtime()?.block_on(args.run()),
            Self::Schema => io::stdout().write_all(tidegate::config::SCHEMA.as_bytes())?,
            Self::Completions { shell } => {
                let mut script = Vec::new();
                clap_complete::generate(shell, &mut Self::command(), "tidegate", &mut script);
                io::stdout().write_all(&script)?;
            }
        }
        Ok(ExitCode::SUCCESS)
    }
}
