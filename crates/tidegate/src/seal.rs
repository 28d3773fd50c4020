//! Authenticated encryption with AES-GCM, under keys that are derived from a store's secret.

use aes_gcm::aead::Aead;
use aes_gcm::{Aes128Gcm, KeyInit};

use crate::digest;
use tidegate_core::store::Secret;

/// Derives a separate key for each `label`, because a GCM nonce is too short to be chosen at random
/// for so many messages.
fn derive_cipher(secret: &Secret, label: &[u8]) -> Aes128Gcm {
    Aes128Gcm::new(&digest(&[secret, label].concat()).to_le_bytes().into())
}

/// Encrypts `plaintext`. A `label` must never be used for two different plaintexts.
pub fn seal(secret: &Secret, label: &[u8], plaintext: &[u8]) -> Vec<u8> {
    derive_cipher(secret, label)
        .encrypt(&Default::default(), plaintext)
        .expect("the plaintext is within GCM's size limit")
}

/// Decrypts `sealed`. Returns `None` if it was modified, or sealed with another secret or label.
pub fn open(secret: &Secret, label: &[u8], sealed: &[u8]) -> Option<Vec<u8>> {
    derive_cipher(secret, label).decrypt(&Default::default(), sealed).ok()
}
