//! The types that every layer shares: time, checks, decisions, keys, addresses and errors.

pub mod address;
#[doc(hidden)]
pub mod arena;
pub mod attribute_slot;
pub mod check;
pub mod clock;
pub mod decision;
pub mod error;
pub mod key;
pub mod redact;
pub mod rule_name;
pub mod verdict;

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{LazyLock, Mutex, MutexGuard, PoisonError};

use sha2::{Digest, Sha256};

/// Locks `mutex` and ignores poisoning, so that one panic does not fail every later decision.
#[inline]
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Returns the first 128 bits of the SHA-256 of `bytes`.
pub fn digest(bytes: &[u8]) -> u128 {
    let hash = Sha256::digest(bytes);
    u128::from_be_bytes(std::array::from_fn(|index| hash[index]))
}

/// Returns a value that is unique and unpredictable, without a system call.
pub fn generate_nonce() -> u128 {
    static SEED: LazyLock<u128> = LazyLock::new(random_u128);
    static COUNT: AtomicU64 = AtomicU64::new(0);
    digest(&SEED.wrapping_add(COUNT.fetch_add(1, Relaxed).into()).to_le_bytes())
}

/// Returns 128 bits from the operating system's random number generator.
pub fn random_u128() -> u128 {
    let mut bytes = [0; 16];
    getrandom::fill(&mut bytes).expect("the system has a source of randomness");
    u128::from_le_bytes(bytes)
}
