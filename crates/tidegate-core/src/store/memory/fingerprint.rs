//! The 63-bit hash that identifies a key in memory.
//!
//! Untrusted clients choose keys, so the hash is universal and has a secret key: two keys of up to
//! n bytes collide with probability below n / 2^60. Colliding keys share a counter, which refuses
//! early and never admits too much.

use polymur_hash::PolymurHash;

use crate::store::Meter;

/// The number of counters per limit that new keys share while the table is full.
const OVERFLOW_COUNTERS: u64 = 1_024;
const DEDICATED_BIT: u64 = 1 << 63;
const OVERFLOW_BIT: u64 = 1 << 62;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Fingerprint(pub u64);

impl Fingerprint {
    pub const VACANT: Self = Self(0);

    /// Returns the overflow counter that this key uses while the table is full. The low bits, which
    /// select the shard, are preserved.
    pub fn overflow(self, meter: &Meter) -> Self {
        let index = self.0 % OVERFLOW_COUNTERS;
        // The bits are mixed, because similar fingerprints would cluster in one part of the table.
        let spread = (meter.id as u64 ^ index).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        Self(OVERFLOW_BIT | (spread & !DEDICATED_BIT & !(OVERFLOW_COUNTERS - 1)) | index)
    }

    pub fn is_overflow(self) -> bool {
        self.0 & DEDICATED_BIT == 0
    }

    /// Returns the fingerprint of this overflow counter's usage summary, in the same shard.
    pub fn to_summary(self) -> Self {
        Self(self.0 & !OVERFLOW_BIT)
    }

    pub fn is_summary(self) -> bool {
        self.0 & (DEDICATED_BIT | OVERFLOW_BIT) == 0
    }
}

pub struct Fingerprinter {
    pub secret: u128,
    hash: PolymurHash,
}

impl Fingerprinter {
    pub fn new(secret: u128) -> Self {
        Self { secret, hash: PolymurHash::new(secret) }
    }

    #[inline(always)]
    pub fn hash_key(&self, meter: &Meter, key: &[u8]) -> Fingerprint {
        // The hash adds two numbers below 2^63 to the tweak, unchecked.
        let tweak = (meter.id >> 67) as u64;
        let hash = if key.len() < 50 {
            self.hash.hash_with_tweak(key, tweak)
        } else {
            self.hash_long_key(key, tweak)
        };
        Fingerprint(hash | DEDICATED_BIT)
    }

    /// This is not inlined, as the loop for long keys would cause register spills on the common
    /// path.
    #[inline(never)]
    fn hash_long_key(&self, key: &[u8], tweak: u64) -> u64 {
        self.hash.hash_with_tweak(key, tweak)
    }
}
