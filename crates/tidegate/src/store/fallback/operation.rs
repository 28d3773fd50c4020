//! An operation that outlives its caller's borrow, so that it can be decided locally or retried.

use smallvec::SmallVec;

use crate::key::KeyBytes;
use crate::policy::OnFailure;
use crate::store::{Action, Meter, Operation};
use tidegate_limit::Algorithm;

/// A keyed hash of a counter key.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct KeyId(pub u64);

/// A keyed hash of a counter key and a meter.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct CounterId(pub u64);

impl CounterId {
    #[inline]
    pub fn new(key_id: KeyId, meter: &Meter) -> Self {
        Self(key_id.0 ^ meter.id as u64 ^ (meter.id >> 64) as u64)
    }
}

#[derive(Clone)]
pub struct OwnedOperation {
    pub meter: Meter,
    pub key: KeyBytes,
    pub key_id: KeyId,
    pub action: Action,
    pub on_failure: OnFailure,
}

pub type OwnedOperations = SmallVec<OwnedOperation, 1>;

impl OwnedOperation {
    #[inline]
    pub fn counter_id(&self) -> CounterId {
        CounterId::new(self.key_id, &self.meter)
    }

    #[inline]
    pub fn algorithm(&self) -> Algorithm {
        self.meter.quota.algorithm()
    }

    pub fn as_operation(&self) -> Operation<'_> {
        Operation { meter: &self.meter, key: &self.key, action: self.action }
    }

    pub fn with_action(&self, action: Action) -> Self {
        Self { action, ..self.clone() }
    }
}
