//! The errors of configuration and of decisions.

use std::error::Error;
use std::fmt;
use std::sync::Arc;

pub use tidegate_limit::Invalid;

/// The error of a check that cannot be decided, such as one that lacks an attribute that a rule counts
/// by. Nothing was charged.
#[derive(Clone, Debug)]
pub struct CheckError(Box<Details>);

#[derive(Clone, Debug)]
struct Details {
    index: usize,
    message: String,
    store_error: Option<Arc<dyn Error + Send + Sync>>,
}

/// The category of a [`CheckError`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum CheckErrorKind {
    /// The check, hold id or settlement is invalid, so a retry would fail too.
    InvalidInput,
    /// The store failed. [`Error::source`] returns its `StoreError`.
    Store,
}

impl CheckError {
    #[doc(hidden)]
    #[cold]
    pub fn new(message: impl fmt::Display) -> Self {
        Self(Box::new(Details { index: 0, message: message.to_string(), store_error: None }))
    }

    #[doc(hidden)]
    pub fn from_store(error: impl Error + Send + Sync + 'static) -> Self {
        let message = error.to_string();
        Self(Box::new(Details { index: 0, message, store_error: Some(Arc::new(error)) }))
    }

    #[doc(hidden)]
    #[must_use]
    pub fn with_index(mut self, index: usize) -> Self {
        self.0.index = index;
        self
    }

    /// Returns the category of the error.
    pub fn kind(&self) -> CheckErrorKind {
        if self.is_transient() { CheckErrorKind::Store } else { CheckErrorKind::InvalidInput }
    }

    /// Returns whether the input was valid and the store failed. Only resetting, settling and renewing
    /// fail that way: a decision follows its rules' `on_failure`.
    pub fn is_transient(&self) -> bool {
        self.0.store_error.is_some()
    }

    /// Returns the index of the invalid check, when several were passed at once.
    pub fn index(&self) -> usize {
        self.0.index
    }
}

impl PartialEq for CheckError {
    fn eq(&self, other: &Self) -> bool {
        self.kind() == other.kind()
            && self.index() == other.index()
            && self.0.message == other.0.message
    }
}

impl Eq for CheckError {}

impl fmt::Display for CheckError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.message)
    }
}

impl Error for CheckError {
    fn source(&self) -> Option<&(dyn Error + 'static)> {
        Some(self.0.store_error.as_deref()?)
    }
}
