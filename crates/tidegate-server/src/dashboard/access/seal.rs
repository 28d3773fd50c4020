//! Authenticated encryption of the values that browsers hold in cookies and URLs.

use base64::Engine;
use base64::prelude::{BASE64_STANDARD, BASE64_URL_SAFE_NO_PAD};
use cookie::{Cookie, CookieJar, Key};
use serde::Serialize;
use serde::de::DeserializeOwned;

pub struct Sealer(Key);

pub trait Sealed: Serialize + DeserializeOwned {
    /// The type's name and format version. It is authenticated, so a value opens only as this type.
    const KIND: &str;
}

impl Sealer {
    pub fn new(encryption_key: [u8; 32]) -> Self {
        // The first half of a `Key` is the signing key, which a private jar does not use.
        Self(Key::from(&[[0; 32], encryption_key].concat()))
    }

    /// Encrypts `value`, and encodes it as URL-safe Base64.
    pub fn seal<T: Sealed>(&self, value: &T) -> String {
        let json = serde_json::to_string(value).expect("the value serializes to JSON");
        let mut jar = CookieJar::new();
        jar.private_mut(&self.0).add((T::KIND, json));
        let sealed =
            jar.get(T::KIND).and_then(|cookie| BASE64_STANDARD.decode(cookie.value()).ok());
        BASE64_URL_SAFE_NO_PAD.encode(sealed.expect("the jar holds the cookie as Base64"))
    }

    /// Returns `None` unless `text` was sealed as a `T` with the same key.
    pub fn open<T: Sealed>(&self, text: &str) -> Option<T> {
        let sealed = BASE64_STANDARD.encode(BASE64_URL_SAFE_NO_PAD.decode(text).ok()?);
        let cookie = CookieJar::new().private(&self.0).decrypt(Cookie::new(T::KIND, sealed))?;
        serde_json::from_str(cookie.value()).ok()
    }
}
