//! Fetches the rules over HTTP.

use std::io::Read;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use reqwest::blocking::Client;
use reqwest::header::HeaderMap;
use reqwest::redirect::{Attempt, Policy};
use reqwest::{StatusCode, Url};
use serde_json::Value;
use tidegate::config::MAX_FILE_BYTES;

/// The timeout for the entire response.
const TIMEOUT: Duration = Duration::from_secs(10);
const MAX_REDIRECTS: usize = 5;

pub struct RemoteDocument {
    url: Url,
    headers: HeaderMap,
    pointer: Option<String>,
    client: Client,
}

impl RemoteDocument {
    pub fn new(url: Url, headers: HeaderMap, pointer: Option<String>) -> Result<Self> {
        let origin = url.origin();
        let follow_same_origin = move |attempt: Attempt<'_>| {
            let is_safe =
                attempt.url().origin() == origin && attempt.previous().len() <= MAX_REDIRECTS;
            if is_safe { attempt.follow() } else { attempt.stop() }
        };
        let mut client = Client::builder()
            .user_agent(concat!("tidegate/", env!("CARGO_PKG_VERSION")))
            .redirect(Policy::custom(follow_same_origin))
            .referer(false);
        if tidegate::internal::is_loopback(&url) {
            client = client.no_proxy();
        }
        if url.scheme() == "http" {
            // Plain HTTP must work on a system that has no certificates.
            client = client.tls_certs_only([]);
        }
        Ok(Self { client: client.build().context("cannot set up HTTPS")?, url, headers, pointer })
    }

    /// Returns everything that selects the rules. A header can do so, as a namespace or a token.
    pub fn identity(&self) -> Vec<u8> {
        let pointer = self.pointer.as_deref().unwrap_or_default();
        let mut identity = format!("{}\n{pointer:?}\n", self.url).into_bytes();
        for (name, value) in &self.headers {
            identity.extend([name.as_str().as_bytes(), b":", value.as_bytes(), b"\n"].concat());
        }
        identity
    }

    pub fn fetch(&self) -> Result<String> {
        let request = self.client.get(self.url.clone()).headers(self.headers.clone());
        let response =
            request.timeout(TIMEOUT).send().map_err(|error| to_fetch_error(error.into()))?;
        match response.status() {
            StatusCode::OK => {}
            status if status.is_redirection() => bail!(
                "the response status is {status}; only {MAX_REDIRECTS} redirects are followed, and none to \
                 another scheme, host or port"
            ),
            status => bail!("the response status is {status}"),
        }
        let is_consul = response.headers().contains_key("x-consul-index");
        let too_large = "the response may be at most 16 MiB";
        let mut body = Vec::new();
        ensure!(response.content_length() <= Some(MAX_FILE_BYTES), too_large);
        let read = response.take(MAX_FILE_BYTES + 1).read_to_end(&mut body);
        let byte_count = read.map_err(|error| to_fetch_error(error.into()))?;
        ensure!(byte_count as u64 <= MAX_FILE_BYTES, too_large);
        let text = String::from_utf8(body).map_err(|_| anyhow!("the response is not UTF-8"))?;
        match &self.pointer {
            Some(pointer) => extract_rules(&text, pointer),
            None if is_consul && text.starts_with('[') => {
                bail!("Consul sent a list of entries; add `?raw` to the URL to get the value alone")
            }
            None => Ok(text),
        }
    }
}

/// Reports only the root cause, because the outer errors contain the URL.
fn to_fetch_error(error: anyhow::Error) -> anyhow::Error {
    let cause = error.root_cause();
    match cause.downcast_ref::<reqwest::Error>() {
        Some(_) => anyhow!("cannot fetch the rules"),
        None => anyhow!("cannot fetch the rules: {cause}"),
    }
}

fn extract_rules(document: &str, pointer: &str) -> Result<String> {
    let mut document: Value = serde_json::from_str(document.trim_start_matches('\u{feff}'))
        .context("--config-pointer needs a JSON response")?;
    match document.pointer_mut(pointer).map(Value::take) {
        Some(Value::String(text)) => Ok(text),
        Some(rules @ Value::Object(_)) => Ok(format!("{rules:#}")),
        _ => bail!("the response has no text or object at `{pointer}`"),
    }
}
