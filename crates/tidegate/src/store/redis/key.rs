//! The names of Redis keys. In format 1, a counter is `PREFIX:1:{TAG}DIGEST`.
//!
//! The tag depends only on the key, so that all of one key's limits share a Cluster slot.

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;

use crate::store::Action;
use crate::store::hashed_operation::HashedOperation;

const FORMAT: &str = "1";
pub const SLOTS: u16 = 16_384;

impl HashedOperation {
    /// Returns whether the script can apply the operation repeatedly in one step.
    pub fn can_repeat(&self) -> bool {
        matches!(self.action, Action::Charge(_) | Action::Look(_) | Action::Expect(_))
    }

    fn tag(&self) -> [u8; 3] {
        let [a, b, c, _] = base64::<4>(&self.key_tag);
        [a, b, c]
    }

    pub fn slot(&self) -> u16 {
        get_slot(&self.tag())
    }

    pub fn write_name(&self, prefix: &str, name: &mut Vec<u8>) {
        let digest = base64::<22>(&self.counter.to_be_bytes());
        for part in [prefix.as_bytes(), b":", FORMAT.as_bytes(), b":{", &self.tag(), b"}", &digest]
        {
            name.extend_from_slice(part);
        }
    }
}

fn base64<const LEN: usize>(bytes: &[u8]) -> [u8; LEN] {
    let mut text = [0; LEN];
    URL_SAFE_NO_PAD.encode_slice(bytes, &mut text).expect("`LEN` is the encoded length");
    text
}

/// Returns the Cluster slot of a hash tag, or of a key name that has no tag.
pub fn get_slot(tag: &[u8]) -> u16 {
    crc16::State::<crc16::XMODEM>::calculate(tag) % SLOTS
}

pub fn secret_name(prefix: &str) -> String {
    format!("{prefix}:{FORMAT}:secret")
}

/// Returns the name of the sorted set of nodes that use the store.
pub fn nodes_name(prefix: &str) -> String {
    format!("{prefix}:{FORMAT}:nodes")
}
