//! Makes one HTTP request to a running server.

use std::time::Duration;

use anyhow::{Context, Result};
use reqwest::{Method, RequestBuilder, StatusCode, Url};
use serde_json::Value;

const TIMEOUT: Duration = Duration::from_secs(10);

#[derive(clap::Args)]
pub struct HttpClient {
    /// The server's URL
    #[arg(
        long,
        env = "TIDEGATE_SERVER",
        default_value = "http://127.0.0.1:8080",
        value_name = "URL"
    )]
    server: String,
}

pub struct HttpResponse {
    /// The server's origin, without credentials.
    pub origin: String,
    pub status: StatusCode,
    pub text: String,
    /// The parsed body, or null if it is not JSON.
    pub json: Value,
}

impl HttpClient {
    pub fn url(&self, path: &str) -> Result<Url> {
        let scheme = if self.server.contains("://") { "" } else { "http://" };
        let url = format!("{scheme}{}{path}", self.server.trim_end_matches('/'));
        Url::parse(&url).context("--server must be a URL such as http://127.0.0.1:8080")
    }

    pub async fn send_request(
        &self,
        method: Method,
        path: &str,
        configure: impl FnOnce(RequestBuilder) -> RequestBuilder,
    ) -> Result<HttpResponse> {
        let url = self.url(path)?;
        let origin = url.origin().ascii_serialization();
        // Proxies and redirects are disabled, so that tokens reach only the specified server.
        let builder =
            reqwest::Client::builder().no_proxy().redirect(reqwest::redirect::Policy::none());
        let builder = configure(builder.timeout(TIMEOUT).build()?.request(method, url));
        let unreachable = || format!("cannot reach {origin}; is `tidegate serve` running there?");
        let response =
            builder.send().await.map_err(reqwest::Error::without_url).with_context(unreachable)?;
        let status = response.status();
        let text = response.text().await?;
        let json = serde_json::from_str(&text).unwrap_or_default();
        Ok(HttpResponse { origin, status, text, json })
    }
}
