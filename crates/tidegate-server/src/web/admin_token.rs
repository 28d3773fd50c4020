//! The token that the admin API and the dashboard require.

use std::io::{self, ErrorKind, Write};
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use axum::http::header::{AUTHORIZATION, WWW_AUTHENTICATE};
use axum::http::{HeaderMap, StatusCode};
use axum::response::{IntoResponse, Response};
use sha2::{Digest, Sha256};
use subtle::ConstantTimeEq;
use tidegate::config::ServerSettings;
use tidegate::internal::is_disk_full;

use super::ApiError;
use crate::base::data_directory::DataDirectory;

pub const TOKEN_VARIABLE: &str = "TIDEGATE_ADMIN_TOKEN";
pub const TOKEN_FILE: &str = "admin-token";
const WRITE_RETRY_INTERVAL: Duration = Duration::from_secs(1);

#[derive(Clone)]
pub struct AdminToken(String);

impl AdminToken {
    /// Reads the token from the environment or the data directory, and generates it if neither has
    /// one.
    pub fn load_or_create(directory: &DataDirectory) -> Result<Self> {
        let path = directory.path(TOKEN_FILE);
        let (source, text) =
            match std::env::var(TOKEN_VARIABLE).ok().filter(|token| !token.is_empty()) {
                Some(token) => (TOKEN_VARIABLE.to_owned(), Ok(token)),
                None => (path.display().to_string(), std::fs::read_to_string(&path)),
            };
        let text = match text {
            Err(error) if error.kind() == ErrorKind::NotFound => {
                let token = format!("{:016x}{:016x}", getrandom::u64()?, getrandom::u64()?);
                match write_token(directory, &token) {
                    Err(error) if is_disk_full(&error) => {
                        tracing::error!("cannot write {source} until there is space: {error}");
                        retry_write_token(directory.clone(), token.clone());
                    }
                    result => result.with_context(|| format!("cannot write {source}"))?,
                }
                token
            }
            text => text.with_context(|| format!("cannot read {source}"))?,
        };
        let token = ServerSettings::parse_token(text.trim_start_matches('\u{feff}'));
        token.map(Self).map_err(|cause| anyhow!("{source}: {cause}"))
    }

    pub fn is_bearer_in(&self, headers: &HeaderMap) -> bool {
        let credentials =
            headers.get(AUTHORIZATION).and_then(|value| value.to_str().ok()?.split_once(' '));
        credentials.is_some_and(|(scheme, token)| {
            scheme.eq_ignore_ascii_case("bearer") && self.matches(token)
        })
    }

    pub fn matches(&self, credentials: &str) -> bool {
        credentials.trim().as_bytes().ct_eq(self.0.as_bytes()).into()
    }

    /// Derives a key that is specific to `purpose` and equal on all nodes that have this token.
    pub fn derive_key(&self, purpose: &str) -> [u8; 32] {
        Sha256::digest(format!("{purpose}\n{}", self.0)).into()
    }

    #[cfg(test)]
    pub fn for_test(token: &str) -> Self {
        Self(token.to_owned())
    }

    pub fn build_unauthorized_response() -> Response {
        let hint = format!(
            "send the admin token as `Authorization: Bearer …`; it is {TOKEN_VARIABLE}, or else in the \
             file `{TOKEN_FILE}` of the data directory"
        );
        ([(WWW_AUTHENTICATE, "Bearer")], ApiError::new(StatusCode::UNAUTHORIZED, hint))
            .into_response()
    }
}

fn write_token(directory: &DataDirectory, token: &str) -> io::Result<()> {
    directory.replace_file(TOKEN_FILE, |mut file| writeln!(file, "{token}"))?;
    tracing::info!(
        "generated an admin token and saved it in {}",
        directory.path(TOKEN_FILE).display()
    );
    Ok(())
}

/// Writes `token` in the background, as soon as the disk has space.
fn retry_write_token(directory: DataDirectory, token: String) {
    std::thread::spawn(move || {
        while write_token(&directory, &token).is_err() {
            std::thread::sleep(WRITE_RETRY_INTERVAL);
        }
    });
}
