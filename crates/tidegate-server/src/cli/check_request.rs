//! The check that `check`, `explain` and `reset` send to a running server.

use std::collections::BTreeMap;

use anyhow::{Result, bail};
use reqwest::{Method, RequestBuilder};
use serde_json::{Value, json};

use super::http_client::{HttpClient, HttpResponse};
use crate::web::TOKEN_HEADER;

#[derive(clap::Args)]
pub struct CheckRequest {
    /// The `key` attribute
    key: Option<String>,
    /// Another attribute; may be repeated
    #[arg(short, long = "attribute", value_name = "NAME=VALUE", value_parser = parse_attribute)]
    attributes: Vec<(String, String)>,
    /// The check's cost; 0 only reads the counters
    #[arg(long, default_value_t = 1)]
    cost: u64,
    /// Apply only this rule, regardless of its match; may be repeated
    #[arg(short, long = "rule", value_name = "NAME")]
    rules: Vec<String>,
    #[command(flatten)]
    pub server: HttpClient,
    /// A client token, for a server that requires one
    #[arg(long, env = "TIDEGATE_TOKEN", hide_env_values = true)]
    token: Option<String>,
}

/// A response that contains a decision.
pub struct CheckResponse {
    pub text: String,
    pub json: Value,
    pub is_allowed: bool,
}

fn parse_attribute(text: &str) -> Result<(String, String), &'static str> {
    let (name, value) = text.split_once('=').ok_or("expected NAME=VALUE, as in user=alice")?;
    Ok((name.to_owned(), value.to_owned()))
}

impl CheckRequest {
    pub async fn send(
        self,
        path: &str,
        detail: bool,
        admin_token: Option<&str>,
    ) -> Result<CheckResponse> {
        let configure = |request: RequestBuilder| {
            let mut request = request.json(&json!({
                "key": self.key,
                "attributes": BTreeMap::from_iter(self.attributes),
                "cost": self.cost,
                "rule": (!self.rules.is_empty()).then_some(self.rules),
                "detail": detail,
            }));
            if let Some(token) = self.token {
                request = request.header(TOKEN_HEADER, token);
            }
            if let Some(token) = admin_token {
                request = request.bearer_auth(token);
            }
            request
        };
        let HttpResponse { origin, status, text, json } =
            self.server.send_request(Method::POST, path, configure).await?;
        match (json["allowed"].as_bool(), json["error"].as_str()) {
            (Some(is_allowed), _) => Ok(CheckResponse { text, json, is_allowed }),
            (None, Some(_)) if status == 401 => {
                bail!(
                    "{origin} rejected the admin token (401); set `TIDEGATE_ADMIN_TOKEN` or `--data-dir`"
                )
            }
            (None, Some(error)) => bail!("{error}"),
            (None, None) => {
                bail!("{origin} returned {status} with no decision; is it a Tidegate server?")
            }
        }
    }
}
