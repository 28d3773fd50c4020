//! The options of the audit log.

use std::path::PathBuf;
use std::time::Duration;

use crate::clock::{Clock, TimeSource};
use crate::error::Invalid;
use crate::redact::Redactor;

/// The options of the audit log. Each method corresponds to the key of the same name in the rules
/// file's `audit` section.
#[derive(Clone, Debug)]
#[must_use]
pub struct AuditOptions {
    pub(super) retention: Option<Duration>,
    pub(super) refusal_retention: Duration,
    pub(super) max_refusals: u64,
    pub(super) spool: Option<PathBuf>,
    pub(super) spool_redactor: Redactor,
    pub(super) max_spool_bytes: u64,
    pub(super) time: TimeSource,
}

impl Default for AuditOptions {
    fn default() -> Self {
        Self {
            retention: None,
            refusal_retention: Duration::from_hours(30 * 24),
            max_refusals: 1_000_000,
            spool: None,
            spool_redactor: Redactor::default(),
            max_spool_bytes: 1 << 30,
            time: TimeSource::default(),
        }
    }
}

impl AuditOptions {
    /// Sets how long the rows of `audit: all` rules are retained. By default they are never
    /// deleted.
    pub fn retention(self, retention: Duration) -> Self {
        Self { retention: Some(retention), ..self }
    }

    /// Sets how long the rows of `audit: refusals` rules are retained. The default is 30 days.
    pub fn refusal_retention(self, refusal_retention: Duration) -> Self {
        Self { refusal_retention, ..self }
    }

    /// Sets how many rows of `audit: refusals` rules are retained. The default is the newest
    /// million.
    pub fn max_refusals(self, row_count: u64) -> Self {
        Self { max_refusals: row_count.min(i64::MAX as u64), ..self }
    }

    /// Sets the directory in which rows wait for the database. By default it is beside an SQLite
    /// file, and otherwise `tidegate-data/spool`. Processes that share the database may share it.
    pub fn spool(self, directory: impl Into<PathBuf>) -> Self {
        Self { spool: Some(directory.into()), ..self }
    }

    pub(crate) fn with_redactor(self, spool_redactor: Redactor) -> Self {
        Self { spool_redactor, ..self }
    }

    /// Like [`spool`](Self::spool), unless a directory is already set.
    pub fn or_spool(self, directory: impl Into<PathBuf>) -> Self {
        Self { spool: self.spool.or_else(|| Some(directory.into())), ..self }
    }

    /// Sets the maximum size of the spool, in MiB. The default is 1,024.
    ///
    /// # Errors
    ///
    /// Fails if `mib` is 0, or if the size in bytes overflows a `u64`.
    pub fn max_spool_mib(self, mib: u64) -> Result<Self, Invalid> {
        let bytes = mib.checked_mul(1 << 20).filter(|&bytes| bytes > 0);
        let create_error = || Invalid::new("the spool's size must be from 1 to 2^43 MiB");
        Ok(Self { max_spool_bytes: bytes.ok_or_else(create_error)?, ..self })
    }

    /// Reads time from `clock` when it applies retention. This is meant for tests.
    pub fn clock(self, clock: impl Clock) -> Self {
        Self { time: TimeSource::injected(clock), ..self }
    }
}

/// The clock is not compared.
impl PartialEq for AuditOptions {
    fn eq(&self, other: &Self) -> bool {
        let to_limits = |options: &Self| {
            (
                options.retention,
                options.refusal_retention,
                options.max_refusals,
                options.max_spool_bytes,
            )
        };
        to_limits(self) == to_limits(other) && self.spool == other.spool
    }
}
