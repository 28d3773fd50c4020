//! The error of an admin operation.

use std::error::Error;
use std::fmt;
use std::sync::Arc;

use super::serialize::NO_POSITION;
use crate::config::ConfigError;
use crate::database::DatabaseError;
use crate::error::CheckError;
use crate::store::StoreError;

/// The category of an [`AdminError`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ErrorKind {
    /// The input is invalid.
    Invalid,
    /// The rule, entry, ban or change does not exist.
    NotFound,
    /// The [precondition](super::Expect) does not hold.
    Stale,
    /// The operation would overwrite a change that the caller has not read.
    NeedsVersion,
    /// The operation conflicts with the current state.
    Conflict,
    /// The database or the store is unavailable.
    Unavailable,
}

/// The error of an [`Admin`](super::Admin) method. Neither its message nor its source shows a secret.
#[derive(Clone)]
pub struct AdminError {
    kind: ErrorKind,
    message: String,
    position: Option<(u64, u64)>,
    source: Option<Arc<dyn Error + Send + Sync>>,
}

impl AdminError {
    pub(super) fn new(kind: ErrorKind, message: impl fmt::Display) -> Self {
        Self { kind, message: message.to_string(), position: None, source: None }
    }

    pub(super) fn invalid(message: impl fmt::Display) -> Self {
        Self::new(ErrorKind::Invalid, message)
    }

    pub(super) fn conflict(message: impl fmt::Display) -> Self {
        Self::new(ErrorKind::Conflict, message)
    }

    pub(super) fn not_found(message: impl fmt::Display) -> Self {
        Self::new(ErrorKind::NotFound, message)
    }

    pub(super) fn unavailable(message: impl fmt::Display) -> Self {
        Self::new(ErrorKind::Unavailable, message)
    }

    pub(super) fn invalid_cursor() -> Self {
        Self::invalid("invalid `after`: expected the `next` value of the previous page")
    }

    pub(super) fn from_store(error: StoreError) -> Self {
        Self::from_source(true, error)
    }

    fn from_source(is_transient: bool, source: impl Error + Send + Sync + 'static) -> Self {
        let kind = if is_transient { ErrorKind::Unavailable } else { ErrorKind::Invalid };
        Self::new(kind, &source).with_source(source)
    }

    pub(super) fn with_source(self, source: impl Error + Send + Sync + 'static) -> Self {
        Self { source: Some(Arc::new(source)), ..self }
    }

    /// Returns the category of the error.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    /// Returns the message, without the position.
    pub fn message(&self) -> &str {
        &self.message
    }

    /// Returns the line and column of an error in the submitted text, counted from 1.
    pub fn position(&self) -> Option<(u64, u64)> {
        self.position
    }
}

/// Converts an error that occurred before a change's commit.
pub(super) fn to_unsaved_error(error: impl Into<AdminError>) -> AdminError {
    let mut error = error.into();
    if error.kind == ErrorKind::Unavailable {
        error.message.insert_str(0, "nothing was saved, as the database failed: ");
    }
    error
}

impl From<ConfigError> for AdminError {
    fn from(error: ConfigError) -> Self {
        let position = error.position().filter(|&position| position != NO_POSITION);
        Self { position, ..Self::invalid(error.message()) }.with_source(error)
    }
}

impl From<DatabaseError> for AdminError {
    fn from(error: DatabaseError) -> Self {
        Self::from_source(error.is_transient(), error)
    }
}

impl From<CheckError> for AdminError {
    fn from(error: CheckError) -> Self {
        Self::from_source(error.is_transient(), error)
    }
}

impl PartialEq for AdminError {
    fn eq(&self, other: &Self) -> bool {
        self.kind == other.kind && self.message == other.message && self.position == other.position
    }
}

impl Eq for AdminError {}

impl fmt::Display for AdminError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some((line, column)) = self.position {
            write!(f, "line {line}, column {column}: ")?;
        }
        f.write_str(&self.message)
    }
}

/// Delegates to [`Display`](fmt::Display), so that `?` in `main` prints the message.
impl fmt::Debug for AdminError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl Error for AdminError {
    fn source(&self) -> Option<&(dyn Error + 'static)> {
        Some(self.source.as_deref()?)
    }
}
