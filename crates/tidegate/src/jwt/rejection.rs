//! Why a token or a published key is not used.

use crate::policy::{FallbackCause, FallbackLog};

pub struct Rejection {
    pub cause: FallbackCause,
    /// A clause that contains no credential.
    pub reason: String,
}

impl Rejection {
    pub fn new(cause: FallbackCause, reason: impl Into<String>) -> Self {
        Self { cause, reason: reason.into() }
    }

    /// Records that `subject`, such as "a bearer token", was rejected.
    pub fn record(&self, log: &FallbackLog, subject: impl std::fmt::Display) {
        log.record(self.cause, format_args!("ignoring {subject}, because {}", self.reason));
    }
}
