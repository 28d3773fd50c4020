//! The `tidegate` command: a rate-limit server, and tools for its rules.
#![forbid(unsafe_code)]

mod admin;
mod api;
mod app;
mod base;
mod cli;
mod dashboard;
mod envoy;
mod replay;
mod rule_tests;
mod rules;
mod web;

use std::io::{self, Write};
use std::process::ExitCode;

use clap::Parser;

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() -> ExitCode {
    let is_closed_pipe = |error: &anyhow::Error| {
        error
            .downcast_ref()
            .is_some_and(|error: &io::Error| error.kind() == io::ErrorKind::BrokenPipe)
    };
    let command = cli::Command::parse();
    // mimalloc disables transparent huge pages for the process, but the counter table needs them.
    #[cfg(target_os = "linux")]
    let _ = rustix::thread::disable_transparent_huge_pages(false);
    match command.run() {
        Ok(code) => code,
        // The consumer closed standard output early, as `head` does.
        Err(error) if is_closed_pipe(&error) => ExitCode::SUCCESS,
        Err(error) => {
            let _ = writeln!(io::stderr(), "error: {}", base::format::format_error(&error));
            ExitCode::from(cli::ERROR_EXIT_CODE)
        }
    }
}
