//! `tidegate check`: a client of a running server.

use std::io::{self, Write};
use std::process::ExitCode;

use anyhow::Result;

use super::check_request::CheckRequest;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    request: CheckRequest,
    /// Show each limit's outcome
    #[arg(long)]
    detail: bool,
}

impl Args {
    pub async fn run(self) -> Result<ExitCode> {
        let response = self.request.send("/check", self.detail, None).await?;
        writeln!(io::stdout(), "{}", response.text)?;
        Ok(ExitCode::from(u8::from(!response.is_allowed)))
    }
}
