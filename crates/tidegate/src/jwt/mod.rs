//! Verifies bearer tokens, so that rules can count by their claims.

mod claims;
mod jwks;
mod key;
mod rejection;
mod token;
mod token_cache;

use std::fmt;
use std::sync::Arc;

use claims::Claims;
use jsonwebtoken::{Algorithm, AlgorithmFamily, DecodingKey};
use jwks::Jwks;
use key::Key;
use rejection::Rejection;
use token::Token;
use token_cache::{CachedToken, TokenCache};

use crate::error::Invalid;
use crate::policy::{self, FallbackLog, TokenVerifier};
use crate::runtime::BoxFuture;

/// RFC 7518 requires a secret that is at least as long as the hash.
const MIN_SECRET_LENGTH: usize = 32;

impl TokenVerifier for Jwt {
    fn is_required(&self) -> bool {
        self.is_required
    }

    fn get_error(&self) -> Option<String> {
        match &self.keys {
            Keys::Static(_) => None,
            Keys::Jwks(jwks) => jwks.get_error(),
        }
    }

    fn verify_token<'a>(
        &'a self,
        token: &'a str,
        log: &'a Arc<FallbackLog>,
    ) -> BoxFuture<'a, Option<Arc<dyn policy::Claims>>> {
        Box::pin(async {
            let result = self.verify(token, log).await;
            Some(result.inspect_err(|rejection| rejection.record(log, "a bearer token")).ok()? as _)
        })
    }
}

/// The settings of the rules file's `identity.jwt` section. A token must have an expiry, and must
/// be signed with the algorithm that is configured for its key, whatever its `alg` header says.
#[must_use]
pub struct Jwt {
    keys: Keys,
    algorithm: Option<Algorithm>,
    issuers: Vec<String>,
    audiences: Vec<String>,
    is_required: bool,
    token_cache: TokenCache,
}

enum Keys {
    Static(Key),
    Jwks(Jwks),
}

impl Jwt {
    fn new(keys: Keys) -> Self {
        let token_cache = TokenCache::default();
        Self {
            keys,
            algorithm: None,
            issuers: Vec::new(),
            audiences: Vec::new(),
            is_required: false,
            token_cache,
        }
    }

    /// Verifies tokens with a shared `secret`. The default algorithm is HS256.
    ///
    /// # Errors
    ///
    /// Fails if `secret` is shorter than 32 bytes.
    pub fn secret(secret: &str) -> Result<Self, Invalid> {
        let key = DecodingKey::from_secret(secret.as_bytes())
            .ok()
            .filter(|_| secret.len() >= MIN_SECRET_LENGTH);
        let build_error = || {
            Invalid::new(format!(
                "a secret must be {MIN_SECRET_LENGTH} bytes or more, to resist brute force"
            ))
        };
        key.map(|key| Self::new(Keys::Static(key.into()))).ok_or_else(build_error)
    }

    /// Verifies tokens with the public key in `pem`. The default algorithm is RS256, ES256,
    /// ES384 or EdDSA, depending on the key.
    ///
    /// # Errors
    ///
    /// Fails unless `pem` is an RSA, EC or Ed25519 public key in PEM format.
    pub fn public_key(pem: &str) -> Result<Self, Invalid> {
        let parsers =
            [DecodingKey::from_rsa_pem, DecodingKey::from_ec_pem, DecodingKey::from_ed_pem];
        let key = parsers
            .iter()
            .find_map(|parse| parse(pem.trim().as_bytes()).ok())
            .filter(|_| !pem.contains("PRIVATE"));
        let build_error = || {
            Invalid::new(
                "expected an RSA, EC or Ed25519 key that starts with `-----BEGIN PUBLIC KEY-----`",
            )
        };
        key.map(|key| Self::new(Keys::Static(key.into()))).ok_or_else(build_error)
    }

    /// Verifies tokens with the key set that is published at `url`. `issuer` and `audience` are
    /// required, because a provider signs tokens for many applications.
    ///
    /// # Errors
    ///
    /// Fails unless `url` is an HTTPS URL or an HTTP URL on loopback, or if the HTTP client cannot
    /// be created.
    pub fn jwks(url: &str, issuer: &str, audience: &str) -> Result<Self, Invalid> {
        Ok(Self::new(Keys::Jwks(Jwks::new(url)?)).issuer(issuer).audience(audience))
    }

    pub(crate) fn with_redactor(self, redactor: crate::redact::Redactor) -> Self {
        if let Keys::Jwks(jwks) = &self.keys {
            jwks.0.redactor.store(redactor.into());
        }
        self
    }

    /// Accepts only the algorithm `name`, such as `PS256`.
    ///
    /// # Errors
    ///
    /// Fails if the key's type does not support that algorithm.
    pub fn algorithm(self, name: &str) -> Result<Self, Invalid> {
        let supported: Vec<Algorithm> = match &self.keys {
            Keys::Static(key) => key.material.family().algorithms().into(),
            Keys::Jwks(_) => [AlgorithmFamily::Rsa, AlgorithmFamily::Ec, AlgorithmFamily::Ed]
                .iter()
                .flat_map(|family| family.algorithms().to_vec())
                .collect(),
        };
        let names: Vec<_> = supported.iter().map(|algorithm| format!("{algorithm:?}")).collect();
        let name = if name.eq_ignore_ascii_case("Ed25519") { "EdDSA" } else { name };
        let index = names.iter().position(|candidate| candidate.eq_ignore_ascii_case(name));
        let build_error =
            || Invalid::new(format!("this key type supports only {}", names.join(", ")));
        Ok(Self { algorithm: Some(supported[index.ok_or_else(build_error)?]), ..self })
    }

    /// Requires the `iss` claim to equal `issuer`, or the issuer of another call.
    pub fn issuer(mut self, issuer: &str) -> Self {
        self.issuers.push(issuer.to_owned());
        self
    }

    /// Requires the `aud` claim to contain `audience`, or the audience of another call. In a token
    /// with no `aud`, `client_id` or `azp` must equal it. If no audience is set, tokens with an `aud` are
    /// rejected.
    pub fn audience(mut self, audience: &str) -> Self {
        self.audiences.push(audience.to_owned());
        self
    }

    /// If `is_required` is true, a request without a valid token gets 401 unless it is exempt.
    pub fn required(self, is_required: bool) -> Self {
        Self { is_required, ..self }
    }

    /// Returns the claims of the token `text` if it is valid.
    async fn verify(&self, text: &str, log: &Arc<FallbackLog>) -> Result<Arc<Claims>, Rejection> {
        let cached = self.token_cache.get(text);
        match (&self.keys, cached.as_deref()) {
            (Keys::Static(_), Some(cached)) => Ok(cached.claims.clone()),
            (Keys::Static(key), None) => {
                let claims = self.verify_with(&Token::parse(text)?, std::slice::from_ref(key))?;
                Ok(self.token_cache.insert(text, claims, None))
            }
            (Keys::Jwks(jwks), cached) => {
                // Each fetch invalidates the cached tokens, because a key may have been revoked.
                if let Some(CachedToken { claims, key_source: Some((id, keys)), .. }) = cached
                    && Arc::ptr_eq(keys, &jwks.get_keys(id.as_deref(), log).await)
                {
                    return Ok(claims.clone());
                }
                let token = Token::parse(text)?;
                let keys = jwks.get_keys(token.key_id(), log).await;
                let claims = self.verify_with(&token, &keys)?;
                let key_source = (token.key_id().map(String::from), keys);
                Ok(self.token_cache.insert(text, claims, Some(key_source)))
            }
        }
    }

    fn verify_with(&self, token: &Token<'_>, keys: &[Key]) -> Result<Claims, Rejection> {
        let claims = token.verify_signature(keys, self.algorithm)?;
        claims.validate_times(jsonwebtoken::get_current_timestamp())?;
        claims.validate_issuer(&self.issuers)?;
        claims.validate_audience(&self.audiences)?;
        Ok(claims)
    }
}

impl fmt::Debug for Jwt {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Jwt")
            .field("issuers", &self.issuers)
            .field("audiences", &self.audiences)
            .finish_non_exhaustive()
    }
}
