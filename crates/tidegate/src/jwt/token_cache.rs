//! A cache of verified tokens. A client sends the same token many times, and verifying its
//! signature costs as much as a hundred decisions.

use std::sync::Arc;

use quick_cache::Weighter;
use quick_cache::sync::Cache;

use super::claims::Claims;
use super::key::Key;
use crate::digest;

/// The maximum total length of the cached tokens, to which the size of their claims is
/// proportional. It fits about 25,000 typical tokens.
const MAX_BYTES: u64 = 16 << 20;

pub struct CachedToken {
    pub claims: Arc<Claims>,
    /// The id of the signing key, and the key set that contained it.
    pub key_source: Option<(Option<String>, Arc<Vec<Key>>)>,
    bytes: u64,
    /// The expiry, in seconds since the Unix epoch.
    expires: u64,
}

#[derive(Clone)]
struct LengthWeighter;

impl Weighter<u128, Arc<CachedToken>> for LengthWeighter {
    fn weight(&self, _: &u128, token: &Arc<CachedToken>) -> u64 {
        token.bytes
    }
}

/// The cache key is a digest, so that no token is stored.
pub struct TokenCache(Cache<u128, Arc<CachedToken>, LengthWeighter, foldhash::fast::RandomState>);

impl Default for TokenCache {
    fn default() -> Self {
        Self(Cache::with(25_000, MAX_BYTES, LengthWeighter, Default::default(), Default::default()))
    }
}

impl TokenCache {
    pub fn get(&self, text: &str) -> Option<Arc<CachedToken>> {
        let token = self.0.get(&digest(text.as_bytes()))?;
        (jsonwebtoken::get_current_timestamp() < token.expires).then_some(token)
    }

    pub fn insert(
        &self,
        text: &str,
        claims: Claims,
        key_source: Option<(Option<String>, Arc<Vec<Key>>)>,
    ) -> Arc<Claims> {
        let expires = claims.get_time("exp").unwrap_or(0);
        let (claims, bytes) = (Arc::new(claims), text.len() as u64);
        let token = CachedToken { claims: claims.clone(), key_source, bytes, expires };
        self.0.insert(digest(text.as_bytes()), token.into());
        claims
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_an_identical_unexpired_token_is_found() {
        let (cache, now) = (TokenCache::default(), jsonwebtoken::get_current_timestamp());
        for (text, expires) in [("live", now + 3_600), ("expired", now)] {
            cache.insert(
                text,
                Claims(FromIterator::from_iter([("exp".into(), expires.into())])),
                None,
            );
        }
        assert_eq!(
            ["live", "expired", "livE"].map(|text| cache.get(text).is_some()),
            [true, false, false]
        );
    }
}
