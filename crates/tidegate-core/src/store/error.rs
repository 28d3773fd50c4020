//! The error of a transaction that got no reply.

use std::fmt;
use std::sync::{Arc, Mutex};

use super::Applying;
use crate::base::lock;

/// The category of a [`StoreError`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum StoreErrorKind {
    /// The error came from [`StoreError::not_run`].
    NotRun,
    /// The error came from [`StoreError::unanswered`], or has a late reply.
    Unanswered,
    /// The error came from [`StoreError::overloaded`].
    Overloaded,
}

/// The error of a transaction that got no reply.
#[derive(Clone)]
pub struct StoreError {
    message: Arc<str>,
    may_have_run: bool,
    is_overloaded: bool,
    late_reply: Option<Arc<Mutex<Option<Applying>>>>,
}

impl StoreError {
    /// Creates the error of a store that failed before the transaction changed anything.
    pub fn not_run(cause: impl fmt::Display) -> Self {
        let message = cause.to_string().into();
        Self { message, may_have_run: false, is_overloaded: false, late_reply: None }
    }

    /// Creates the error of a transaction that may have been applied, and so must not be sent again.
    pub fn unanswered(cause: impl fmt::Display) -> Self {
        Self { may_have_run: true, ..Self::not_run(cause) }
    }

    /// Creates the error of a healthy store whose queue was too long to send the transaction in time.
    /// A gate then refuses the request as unavailable instead of deciding it locally.
    pub fn overloaded(cause: impl fmt::Display) -> Self {
        Self { is_overloaded: true, ..Self::not_run(cause) }
    }

    /// Attaches the eventual result of a transaction that timed out after it was sent. A gate uses
    /// it to refund a request that it refused meanwhile, or to charge one that it admitted.
    #[must_use]
    pub fn with_late_reply(self, reply: Applying) -> Self {
        Self { may_have_run: true, late_reply: Some(Arc::new(Mutex::new(Some(reply)))), ..self }
    }

    /// Returns the category of the error.
    pub fn kind(&self) -> StoreErrorKind {
        if self.is_overloaded {
            StoreErrorKind::Overloaded
        } else if self.may_have_run {
            StoreErrorKind::Unanswered
        } else {
            StoreErrorKind::NotRun
        }
    }

    /// Returns whether the store may have applied the transaction.
    pub fn may_have_run(&self) -> bool {
        self.may_have_run
    }

    /// Returns whether the error came from [`overloaded`](Self::overloaded).
    pub fn is_overloaded(&self) -> bool {
        self.is_overloaded
    }

    /// Returns the transaction's final result: its late reply, or else this error.
    #[doc(hidden)]
    pub async fn resolve(mut self) -> Result<super::Verdicts, Self> {
        while let Some(reply) = self.late_reply.take().and_then(|reply| lock(&reply).take()) {
            match reply.await {
                Ok(verdicts) => return Ok(verdicts),
                Err(error) => self = error,
            }
        }
        Err(self)
    }

    #[doc(hidden)]
    pub fn has_late_reply(&self) -> bool {
        self.late_reply.is_some()
    }

    /// The same error without its late reply, which only one consumer can await.
    #[doc(hidden)]
    pub fn without_late_reply(&self) -> Self {
        Self { late_reply: None, ..self.clone() }
    }
}

impl fmt::Debug for StoreError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("StoreError")
            .field("message", &self.message)
            .field("may_have_run", &self.may_have_run)
            .field("is_overloaded", &self.is_overloaded)
            .finish_non_exhaustive()
    }
}

impl fmt::Display for StoreError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl std::error::Error for StoreError {}
