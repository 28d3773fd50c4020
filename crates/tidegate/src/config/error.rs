//! The error of a rules file, with its position.

use std::error::Error;
use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

/// The error of a rules file that cannot be used. It is formatted as `file:line:column: context:
/// cause`. Neither it nor its source quotes a token, a password or a line of the file.
#[derive(Clone)]
pub struct ConfigError {
    kind: ConfigErrorKind,
    file: Option<PathBuf>,
    position: Option<(u64, u64)>,
    message: String,
    source: Option<Arc<dyn Error + Send + Sync>>,
}

/// The category of a [`ConfigError`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ConfigErrorKind {
    /// The text is not a valid rules file, or the gate cannot run its rules.
    Invalid,
    /// The file or source could not be read.
    Read,
    /// The store, the database, the telemetry exporter or the watcher could not be set up.
    Setup,
}

impl ConfigError {
    pub(crate) fn new(message: impl fmt::Display) -> Self {
        let message = message.to_string();
        Self { kind: ConfigErrorKind::Invalid, file: None, position: None, message, source: None }
    }

    /// Wraps `source`, which must contain no secret.
    pub(super) fn from_source(
        kind: ConfigErrorKind,
        source: impl Error + Send + Sync + 'static,
    ) -> Self {
        let error = Self::new(&source);
        Self { kind, source: Some(Arc::new(source)), ..error }
    }

    pub(crate) fn from_setup(source: impl Error + Send + Sync + 'static) -> Self {
        Self::from_source(ConfigErrorKind::Setup, source)
    }

    pub(super) fn with_kind(self, kind: ConfigErrorKind) -> Self {
        Self { kind, ..self }
    }

    pub(super) fn at(self, position: (u64, u64)) -> Self {
        Self { position: Some(position), ..self }
    }

    pub(crate) fn with_context(self, context: impl fmt::Display) -> Self {
        Self { message: format!("{context}: {}", self.message), ..self }
    }

    pub(super) fn with_note(self, note: impl fmt::Display) -> Self {
        Self { message: format!("{}; {note}", self.message), ..self }
    }

    pub(super) fn in_file(self, path: &Path) -> Self {
        Self { file: Some(path.to_owned()), ..self }
    }

    /// Returns the category of the error.
    pub fn kind(&self) -> ConfigErrorKind {
        self.kind
    }

    /// Returns the message, without the file and the position.
    pub fn message(&self) -> &str {
        &self.message
    }

    /// Returns the line and column, counted from 1.
    pub fn position(&self) -> Option<(u64, u64)> {
        self.position
    }
}

impl PartialEq for ConfigError {
    fn eq(&self, other: &Self) -> bool {
        self.kind == other.kind
            && self.file == other.file
            && self.position == other.position
            && self.message == other.message
    }
}

impl Eq for ConfigError {}

impl fmt::Display for ConfigError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (&self.file, self.position) {
            (Some(file), Some((line, column))) => {
                write!(f, "{}:{line}:{column}: ", file.display())?
            }
            (Some(file), None) => write!(f, "{}: ", file.display())?,
            (None, Some((line, column))) => write!(f, "line {line}, column {column}: ")?,
            (None, None) => {}
        }
        f.write_str(&self.message)
    }
}

/// Delegates to [`Display`](fmt::Display), so that `?` in `main` prints the message.
impl fmt::Debug for ConfigError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl Error for ConfigError {
    fn source(&self) -> Option<&(dyn Error + 'static)> {
        Some(self.source.as_deref()?)
    }
}
