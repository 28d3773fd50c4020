//! The error of a database call.

use std::error::Error;
use std::fmt;
use std::sync::Arc;

use crate::redact::Redactor;

/// The error of a database call. Neither its message nor its source shows a password.
#[derive(Clone)]
pub struct DatabaseError {
    kind: DatabaseErrorKind,
    message: String,
    source: Option<Arc<dyn Error + Send + Sync>>,
}

/// The category of a [`DatabaseError`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum DatabaseErrorKind {
    /// The database failed or timed out, so a retry may succeed.
    Unavailable,
    /// The input or the configuration is invalid, so a retry would fail too.
    Invalid,
}

impl DatabaseError {
    pub(crate) fn transient(message: impl fmt::Display) -> Self {
        Self { kind: DatabaseErrorKind::Unavailable, message: message.to_string(), source: None }
    }

    pub(crate) fn permanent(message: impl fmt::Display) -> Self {
        Self { kind: DatabaseErrorKind::Invalid, ..Self::transient(message) }
    }

    pub(crate) fn with_source(self, source: impl Error + Send + Sync + 'static) -> Self {
        Self { source: Some(Arc::new(source)), ..self }
    }

    pub(crate) fn with_context(self, context: impl fmt::Display) -> Self {
        Self { message: format!("{context}: {}", self.message), ..self }
    }

    /// Redacts the message. The source cannot be redacted, so it is dropped if there is a variable.
    pub(crate) fn redact(self, redactor: &Redactor) -> Self {
        let source = self.source.filter(|_| redactor.variables().is_none());
        Self { message: redactor.redact(&self.message), source, ..self }
    }

    /// Returns the category of the error.
    pub fn kind(&self) -> DatabaseErrorKind {
        self.kind
    }

    /// Returns whether the same call may succeed later.
    pub fn is_transient(&self) -> bool {
        self.kind == DatabaseErrorKind::Unavailable
    }
}

impl From<sqlx::Error> for DatabaseError {
    fn from(error: sqlx::Error) -> Self {
        let converted = match &error {
            sqlx::Error::PoolTimedOut => {
                Self::transient("timed out waiting for a database connection")
            }
            sqlx::Error::Database(cause) => Self::transient(cause.message()),
            other => Self::transient(other),
        };
        converted.with_source(error)
    }
}

impl PartialEq for DatabaseError {
    fn eq(&self, other: &Self) -> bool {
        self.kind == other.kind && self.message == other.message
    }
}

impl Eq for DatabaseError {}

impl fmt::Display for DatabaseError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

/// Delegates to [`Display`](fmt::Display), so that `?` in `main` prints the message.
impl fmt::Debug for DatabaseError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl Error for DatabaseError {
    fn source(&self) -> Option<&(dyn Error + 'static)> {
        Some(self.source.as_deref()?)
    }
}
