//! A cache of a provider's published keys. It is refreshed as they rotate, at a rate that forged
//! tokens cannot increase.

use std::error::Error;
use std::sync::Arc;
use std::time::Duration;

use arc_swap::{ArcSwap, ArcSwapOption};
use reqwest::{Client, Url};
use serde_json::Value;
use tokio::sync::Mutex;
use tokio::time::Instant;

use super::key::Key;
use crate::error::Invalid;
use crate::loopback::is_loopback;
use crate::policy::{FallbackCause, FallbackLog};

/// The age at which cached keys are refreshed, and so how long a revoked key can still be accepted.
const CACHE_TTL: Duration = Duration::from_secs(300);
const MIN_FETCH_INTERVAL: Duration = Duration::from_secs(10);
const FETCH_TIMEOUT: Duration = Duration::from_secs(3);
const MAX_BYTES: usize = 1 << 20;
/// AWS WAF's core rule set blocks a request that has no User-Agent.
const USER_AGENT: &str = concat!("tidegate/", env!("CARGO_PKG_VERSION"));

pub struct Jwks(pub Arc<Source>);

pub struct Source {
    url: Url,
    pub redactor: ArcSwap<crate::redact::Redactor>,
    client: Client,
    cached: ArcSwap<CachedKeys>,
    /// Why the last fetch failed, if it did.
    error: ArcSwapOption<String>,
    /// When the last fetch started. The lock is held while a fetch is in flight.
    last_fetch: Arc<Mutex<Option<Instant>>>,
}

#[derive(Default)]
struct CachedKeys {
    keys: Arc<Vec<Key>>,
    expires_at: Option<Instant>,
}

impl Jwks {
    pub fn new(url: &str) -> Result<Self, Invalid> {
        let url = Url::parse(url)
            .ok()
            .filter(|url| url.scheme() == "https" || (url.scheme() == "http" && is_loopback(url)));
        let url = url.ok_or_else(|| {
            Invalid::new(
                "the JWKS URL must use https://, or an attacker on the network could inject a key",
            )
        })?;
        let client = Client::builder()
            .user_agent(USER_AGENT)
            .timeout(FETCH_TIMEOUT)
            .https_only(url.scheme() == "https");
        let client = if is_loopback(&url) { client.no_proxy() } else { client };
        let client = client.build().map_err(|error| Invalid::new(error.to_string()))?;
        Ok(Self(Arc::new(Source {
            url,
            redactor: ArcSwap::default(),
            client,
            cached: ArcSwap::default(),
            error: ArcSwapOption::empty(),
            last_fetch: Arc::default(),
        })))
    }

    pub fn get_error(&self) -> Option<String> {
        self.0.error.load().as_deref().cloned()
    }

    /// Returns the cached keys. It waits for a fetch only if no key matches `id`.
    pub async fn get_keys(&self, id: Option<&str>, log: &Arc<FallbackLog>) -> Arc<Vec<Key>> {
        let cached = self.0.cached.load_full();
        if !cached.keys.iter().any(|key| key.matches_id(id)) {
            // The fetch is spawned, so that a cancelled caller does not waste the fetch interval.
            let last_fetch = self.0.last_fetch.clone().lock_owned().await;
            let _ = tokio::spawn(self.0.clone().refresh(last_fetch, log.clone())).await;
            return self.0.cached.load().keys.clone();
        }
        if cached.expires_at < Some(Instant::now())
            && let Ok(last_fetch) = self.0.last_fetch.clone().try_lock_owned()
            && is_due(*last_fetch)
        {
            tokio::spawn(self.0.clone().refresh(last_fetch, log.clone()));
        }
        cached.keys.clone()
    }
}

fn is_due(last_fetch: Option<Instant>) -> bool {
    last_fetch.is_none_or(|last| last.elapsed() >= MIN_FETCH_INTERVAL)
}

impl Source {
    /// Fetches the keys if a fetch is due. On failure, the cached keys stay in use.
    async fn refresh(
        self: Arc<Self>,
        mut last_fetch: tokio::sync::OwnedMutexGuard<Option<Instant>>,
        log: Arc<FallbackLog>,
    ) {
        if !is_due(*last_fetch) {
            return;
        }
        *last_fetch = Some(Instant::now());
        let result = self.fetch().await.map(|jwks| parse_keys(&jwks, &log));
        let cause = match result {
            Ok(keys) => {
                let is_empty = keys.is_empty();
                let expires_at = Some(Instant::now() + CACHE_TTL);
                self.cached.store(Arc::new(CachedKeys { keys: keys.into(), expires_at }));
                is_empty.then(|| "the key set has no usable signing key".to_owned())
            }
            Err(error) => Some(describe_error(&*error)),
        };
        let message = cause.map(|cause| {
            let cause = format!("{}: {cause}", self.url.origin().ascii_serialization());
            format!("cannot fetch token keys from {}", self.redactor.load().redact(cause))
        });
        match &message {
            Some(message) => log.record(FallbackCause::JwksUnavailable, message),
            None if self.error.load().is_some() => tracing::info!("can fetch token keys again"),
            None => {}
        }
        self.error.store(message.map(Arc::new));
    }

    /// Returns the members of the key set.
    async fn fetch(&self) -> Result<Vec<Value>, Box<dyn Error + Send + Sync>> {
        let response = self
            .client
            .get(self.url.clone())
            .send()
            .await
            .and_then(reqwest::Response::error_for_status);
        let (mut response, mut body) = (response.map_err(reqwest::Error::without_url)?, Vec::new());
        while let Some(chunk) = response.chunk().await.map_err(reqwest::Error::without_url)? {
            body.extend_from_slice(&chunk);
            if body.len() > MAX_BYTES {
                return Err("the key set exceeds 1 MiB".into());
            }
        }
        let set: Value = serde_json::from_slice(&body)
            .map_err(|error| format!("the response is not JSON: {error}"))?;
        match set["keys"].as_array() {
            Some(jwks) => Ok(jwks.clone()),
            None if set["jwks_uri"].is_string() => {
                Err("the response is a discovery document; set `jwks_url` to its `jwks_uri`".into())
            }
            None => Err("the response has no `keys` array".into()),
        }
    }
}

/// Parses the members of a key set. An unusable key is skipped, so that the others stay usable.
fn parse_keys(jwks: &[Value], log: &FallbackLog) -> Vec<Key> {
    let parse_key = |jwk: &Value| {
        Key::from_jwk(jwk).unwrap_or_else(|rejection| {
            rejection.record(log, format_args!("the published key with the `kid` {}", jwk["kid"]));
            None
        })
    };
    jwks.iter().filter_map(parse_key).collect()
}

/// Formats `error` with its sources, as the HTTP client's own message does not name the cause.
fn describe_error(error: &(dyn Error + 'static)) -> String {
    let errors = std::iter::successors(Some(error), |&error| error.source());
    Vec::from_iter(errors.map(ToString::to_string)).join(": ")
}
