//! `tidegate health`: a probe for an image that has no other HTTP client.

use std::io::{self, Write};
use std::process::ExitCode;

use anyhow::{Result, ensure};
use reqwest::Method;

use super::http_client::HttpClient;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    server: HttpClient,
}

impl Args {
    pub async fn run(self) -> Result<ExitCode> {
        match self.fetch_report().await {
            Ok(report) => writeln!(io::stdout(), "{report}")?,
            // Other errors exit with 2, which Docker reserves.
            Err(error) => {
                writeln!(io::stderr(), "error: {error:#}")?;
                return Ok(ExitCode::FAILURE);
            }
        }
        Ok(ExitCode::SUCCESS)
    }

    async fn fetch_report(&self) -> Result<String> {
        let response = self.server.send_request(Method::GET, "/health", |request| request).await?;
        ensure!(
            response.status.is_success() && response.json["rules"].is_number(),
            "{} returned {} with no report; is it a Tidegate server?",
            response.origin,
            response.status
        );
        Ok(response.text)
    }
}
