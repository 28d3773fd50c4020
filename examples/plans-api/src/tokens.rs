//! Access tokens are JWTs that identify an account. They omit the plan, so they stay valid when it
//! changes.

use anyhow::ensure;
use jsonwebtoken::{Algorithm, DecodingKey, EncodingKey, Header, Validation};
use serde::{Deserialize, Serialize};
use tidegate::Millis;

/// HS256 needs a key as long as its hash (RFC 7518).
pub const KEY_BYTES: usize = 32;
const LIFETIME_SECONDS: u64 = 24 * 60 * 60;

#[derive(Serialize, Deserialize)]
struct Claims {
    sub: String,
    exp: u64,
}

pub struct Tokens {
    signing: EncodingKey,
    verifying: DecodingKey,
    validation: Validation,
}

impl Tokens {
    pub fn new(key: &[u8]) -> anyhow::Result<Self> {
        ensure!(
            key.len() >= KEY_BYTES,
            "the key has {} bytes; at least {KEY_BYTES} are required",
            key.len()
        );
        let mut validation = Validation::new(Algorithm::HS256);
        // The library would use the system clock. `verify` checks the expiry against `now` instead.
        validation.validate_exp = false;
        Ok(Self {
            signing: EncodingKey::from_secret(key)?,
            verifying: DecodingKey::from_secret(key)?,
            validation,
        })
    }

    pub fn issue(&self, account_id: String, now: Millis) -> anyhow::Result<String> {
        let claims = Claims { sub: account_id, exp: now.0 / 1000 + LIFETIME_SECONDS };
        Ok(jsonwebtoken::encode(&Header::new(Algorithm::HS256), &claims, &self.signing)?)
    }

    /// Returns the account id of `token`, or `None` if it is invalid or expired.
    pub fn verify(&self, token: &str, now: Millis) -> Option<String> {
        let claims: Claims =
            jsonwebtoken::decode(token, &self.verifying, &self.validation).ok()?.claims;
        (now.0 / 1000 < claims.exp).then_some(claims.sub)
    }
}
