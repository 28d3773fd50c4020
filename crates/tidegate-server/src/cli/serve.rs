//! `tidegate serve`.

use std::process::ExitCode;

use anyhow::Result;

use super::{ERROR_EXIT_CODE, log};
use crate::app::ServerOptions;
use crate::base::format::format_error;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    server: ServerOptions,
    #[command(flatten)]
    log: log::Args,
}

impl Args {
    pub async fn run(self) -> Result<ExitCode> {
        self.log.init_logging();
        match self.server.run_server().await {
            Err(error) if self.log.is_json() => {
                tracing::error!("{}", format_error(&error));
                Ok(ExitCode::from(ERROR_EXIT_CODE))
            }
            result => result.map(|()| ExitCode::SUCCESS),
        }
    }
}
