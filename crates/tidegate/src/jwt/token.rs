//! Parses a token, and verifies its signature.
//!
//! `jsonwebtoken::decode` cannot be used: it rejects the algorithm name `Ed25519`, and requires `aud`
//! where a provider sends only `client_id`.

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use jsonwebtoken::Algorithm;
use serde::Deserialize;
use serde::de::DeserializeOwned;

use super::claims::Claims;
use super::key::{Key, parse_algorithm};
use super::rejection::Rejection;
use crate::policy::FallbackCause;

#[derive(Deserialize)]
struct Header {
    alg: String,
    kid: Option<String>,
    /// The extensions that a verifier must understand. None is supported.
    #[serde(default)]
    crit: Vec<String>,
}

/// A token whose signature is not yet verified.
pub struct Token<'a> {
    header: Header,
    /// The header and the payload, which the signature covers.
    message: &'a str,
    payload: &'a str,
    signature: &'a str,
}

fn create_format_error() -> Rejection {
    Rejection::new(FallbackCause::TokenMalformed, "it is not a signed JSON Web Token")
}

fn decode_part<T: DeserializeOwned>(part: &str) -> Result<T, Rejection> {
    let json = URL_SAFE_NO_PAD.decode(part).map_err(|_| create_format_error())?;
    serde_json::from_slice(&json).map_err(|_| create_format_error())
}

impl<'a> Token<'a> {
    pub fn parse(text: &'a str) -> Result<Self, Rejection> {
        let (message, signature) = text.rsplit_once('.').ok_or_else(create_format_error)?;
        let (header, payload) = message.split_once('.').ok_or_else(create_format_error)?;
        let header: Header = decode_part(header)?;
        if !header.crit.is_empty() {
            let reason = "its `crit` header requires an unsupported extension";
            return Err(Rejection::new(FallbackCause::TokenMalformed, reason));
        }
        Ok(Self { header, message, payload, signature })
    }

    pub fn key_id(&self) -> Option<&str> {
        self.header.kid.as_deref()
    }

    /// Returns the claims if one of `keys` made the signature. The algorithm is `configured_algorithm`,
    /// or else the key's, and the token's header must name it.
    pub fn verify_signature(
        &self,
        keys: &[Key],
        configured_algorithm: Option<Algorithm>,
    ) -> Result<Claims, Rejection> {
        let token_algorithm = parse_algorithm(&self.header.alg);
        let mut rejection = None;
        for key in keys.iter().filter(|key| key.matches_id(self.key_id())) {
            let algorithm = configured_algorithm.unwrap_or(key.algorithm);
            if token_algorithm != Some(algorithm) || algorithm.family() != key.material.family() {
                rejection.get_or_insert_with(|| {
                    let reason = format!(
                        "it is not signed with {algorithm:?} and a key of that type; set \
                         identity.jwt.algorithm to the algorithm that the issuer uses"
                    );
                    Rejection::new(FallbackCause::TokenAlgorithm, reason)
                });
                continue;
            }
            let message = self.message.as_bytes();
            match jsonwebtoken::crypto::verify(self.signature, message, &key.material, algorithm) {
                Ok(true) => return decode_part(self.payload),
                Ok(false) | Err(_) => {
                    let reason = "its signature does not match the key in identity.jwt";
                    rejection = Some(Rejection::new(FallbackCause::TokenSignature, reason));
                }
            }
        }
        let reason = "the key set from identity.jwt.jwks_url has no usable key with its `kid`";
        Err(rejection.unwrap_or_else(|| Rejection::new(FallbackCause::TokenKeyUnknown, reason)))
    }
}
