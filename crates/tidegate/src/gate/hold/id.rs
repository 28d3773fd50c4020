//! A hold's record as text that only the nodes of one store can read or create.
//!
//! Format 1 is `h1_`, then in URL-safe Base64 a 128-bit nonce and the record under AES-GCM.

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;

use super::record::HoldRecord;
use crate::error::CheckError;
use crate::gate::Gate;
use crate::store::Secret;
use crate::{generate_nonce, seal};

const PREFIX: &str = "h1_";

pub fn encrypt_record(record: &HoldRecord, secret: &Secret) -> String {
    let nonce = generate_nonce().to_le_bytes();
    let plaintext = postcard::to_vec(record).expect("serializing to memory cannot fail");
    let ciphertext = seal::seal(secret, &nonce, &plaintext);
    let mut id = PREFIX.to_owned();
    URL_SAFE_NO_PAD.encode_string([&nonce, &*ciphertext].concat(), &mut id);
    id
}

fn decrypt_record(bytes: &[u8], secret: &Secret) -> Option<HoldRecord> {
    let (nonce, ciphertext) = bytes.split_first_chunk::<16>()?;
    postcard::from_bytes(&seal::open(secret, nonce, ciphertext)?).ok()
}

impl Gate {
    pub(super) async fn decrypt_hold_id(&self, id: &str) -> Result<HoldRecord, CheckError> {
        let create_error = || CheckError::new("`hold` is not a valid hold id for this store");
        let encoded = id.trim().strip_prefix(PREFIX).ok_or_else(create_error)?;
        let bytes = URL_SAFE_NO_PAD.decode(encoded).map_err(|_| create_error())?;
        let from_shared_secret = match self.store() {
            Some(store) => store.secret().await.map(|secret| decrypt_record(&bytes, &secret)),
            None => Ok(None),
        };
        match from_shared_secret {
            Ok(Some(record)) => Ok(record),
            // A node that has never read the store's secret encrypts ids with its own.
            result => decrypt_record(&bytes, &self.memory().derive_secret())
                .ok_or_else(|| result.map_or_else(CheckError::from_store, |_| create_error())),
        }
    }
}
