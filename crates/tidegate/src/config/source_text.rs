//! The unparsed rules file, from which the admin API shows its rules.

use super::Reader;
use crate::policy::Policy;

pub(crate) struct SourceText {
    pub text: Box<str>,
    pub reader: Reader,
}

impl SourceText {
    /// Returns `None` for a policy that was built in code.
    pub fn from_policy(policy: &Policy) -> Option<&Self> {
        policy.source.as_ref()?.downcast_ref()
    }
}
