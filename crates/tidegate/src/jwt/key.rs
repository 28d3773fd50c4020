//! A key that verifies signatures, parsed from PEM or from a JSON Web Key.

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use jsonwebtoken::{Algorithm, AlgorithmFamily, DecodingKey};
use serde_json::Value;

use super::rejection::Rejection;
use crate::policy::FallbackCause;

const P256_COORDINATE_BYTES: usize = 32;
const P384_COORDINATE_BYTES: usize = 48;
const ED25519_KEY_BYTES: usize = 32;
/// The first byte of an elliptic curve point in SEC 1's uncompressed form.
const UNCOMPRESSED_POINT_TAG: u8 = 4;

pub struct Key {
    id: Option<String>,
    pub material: DecodingKey,
    /// The algorithm to require, unless another is configured.
    pub algorithm: Algorithm,
}

/// Parses an `alg` value. RFC 9864 names EdDSA with that curve `Ed25519`.
pub fn parse_algorithm(name: &str) -> Option<Algorithm> {
    if name == "Ed25519" { Some(Algorithm::EdDSA) } else { name.parse().ok() }
}

impl From<DecodingKey> for Key {
    fn from(material: DecodingKey) -> Self {
        let length = material.try_get_as_bytes().map_or(0, <[u8]>::len);
        let algorithm = match material.family() {
            AlgorithmFamily::Ec if length == 1 + 2 * P384_COORDINATE_BYTES => Algorithm::ES384,
            family => family.algorithms()[0],
        };
        Self { id: None, material, algorithm }
    }
}

impl Key {
    /// Returns whether a token with the key id `id` may have been signed with this key.
    pub fn matches_id(&self, id: Option<&str>) -> bool {
        id.is_none() || self.id.is_none() || self.id.as_deref() == id
    }

    /// Parses a member of a key set. Returns `None` for an encryption key.
    pub fn from_jwk(jwk: &Value) -> Result<Option<Self>, Rejection> {
        if jwk["use"].as_str().is_some_and(|key_use| key_use != "sig") {
            return Ok(None);
        }
        let material = match (jwk["kty"].as_str(), jwk["crv"].as_str()) {
            (Some("RSA"), _) => DecodingKey::from_rsa_raw_components(
                &read_integer(jwk, "n")?,
                &read_integer(jwk, "e")?,
            ),
            (Some("EC"), Some("P-256")) => read_point(jwk, P256_COORDINATE_BYTES)?,
            (Some("EC"), Some("P-384")) => read_point(jwk, P384_COORDINATE_BYTES)?,
            (Some("OKP"), Some("Ed25519")) => match read_bytes(jwk, "x")? {
                bytes if bytes.len() == ED25519_KEY_BYTES => DecodingKey::from_ed_der(&bytes),
                _ => return Err(create_member_error("x")),
            },
            // This includes HMAC keys, because anyone could sign with a published secret.
            _ => {
                let reason = "its `kty` and `crv` are not RSA, EC P-256, EC P-384 or OKP Ed25519";
                return Err(Rejection::new(FallbackCause::JwkUnsupported, reason));
            }
        };
        let mut key = Self { id: jwk["kid"].as_str().map(String::from), ..material.into() };
        if let Some(name) = jwk["alg"].as_str() {
            let family = key.material.family();
            let algorithm = parse_algorithm(name).filter(|algorithm| algorithm.family() == family);
            let reason = "its `alg` is not a supported signature algorithm for its `kty`";
            key.algorithm =
                algorithm.ok_or_else(|| Rejection::new(FallbackCause::JwkUnsupported, reason))?;
        }
        Ok(Some(key))
    }
}

fn create_member_error(member: &str) -> Rejection {
    let reason = format!("its `{member}` is missing, is not Base64, or has the wrong length");
    Rejection::new(FallbackCause::JwkInvalid, reason)
}

/// Decodes a member. RFC 7518 requires unpadded Base64url, but some providers pad it or use the standard
/// alphabet.
fn read_bytes(jwk: &Value, member: &str) -> Result<Vec<u8>, Rejection> {
    let text = jwk[member].as_str().unwrap_or_default();
    let text = text.trim_end_matches('=').replace('+', "-").replace('/', "_");
    let bytes = URL_SAFE_NO_PAD.decode(text).ok().filter(|bytes| !bytes.is_empty());
    bytes.ok_or_else(|| create_member_error(member))
}

/// Decodes a big-endian integer without its leading zeros, such as the sign byte that Java adds.
fn read_integer(jwk: &Value, member: &str) -> Result<Vec<u8>, Rejection> {
    Ok(read_bytes(jwk, member)?.into_iter().skip_while(|&byte| byte == 0).collect())
}

fn read_point(jwk: &Value, coordinate_length: usize) -> Result<DecodingKey, Rejection> {
    let mut point = vec![UNCOMPRESSED_POINT_TAG];
    for member in ["x", "y"] {
        let coordinate = read_integer(jwk, member)?;
        let padding_length = (coordinate_length.checked_sub(coordinate.len()))
            .ok_or_else(|| create_member_error(member))?;
        point.extend(std::iter::repeat_n(0, padding_length).chain(coordinate));
    }
    Ok(DecodingKey::from_ec_der(&point))
}
