//! The form in which operations are sent to a shared store: with a digest instead of the key.

use smallvec::SmallVec;

use super::{Action, Operation, Verdict};
use crate::digest;
use tidegate_limit::Quota;

/// An owned operation.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct HashedOperation {
    /// The first 128 bits of the key's SHA-256, XORed with the meter's id. It contains no user
    /// input.
    pub counter: u128,
    pub quota: Quota,
    pub action: Action,
    /// A prefix of the key's digest, which is the same for all of the key's limits.
    pub key_tag: [u8; 3],
}

/// The operations of one transaction.
pub type HashedOperations = SmallVec<HashedOperation, 1>;

impl HashedOperation {
    pub fn new(&Operation { meter, key, action }: &Operation<'_>) -> Self {
        let key_digest = match key.try_into() {
            Ok(key_digest) if meter.has_hashed_key => u128::from_be_bytes(key_digest),
            _ => digest(key),
        };
        let [a, b, c, ..] = key_digest.to_be_bytes();
        Self { counter: key_digest ^ meter.id, quota: meter.quota, action, key_tag: [a, b, c] }
    }

    #[inline]
    pub fn from_operations(operations: &[Operation<'_>]) -> HashedOperations {
        match operations {
            [operation] => HashedOperations::inline([Self::new(operation)]),
            _ => operations.iter().map(Self::new).collect(),
        }
    }

    pub fn undo(self, verdict: &Verdict) -> Self {
        Self { action: self.action.undo(verdict), ..self }
    }
}
