//! The settings of a shared store.

use std::time::Duration;

use crate::error::Invalid;

const MAX_DURATION: Duration = Duration::from_secs(3_600);

/// The settings of a shared store. Each method corresponds to the rules file's key of the same
/// name.
#[derive(Clone, Debug, PartialEq, Eq)]
#[must_use]
pub struct StoreOptions {
    pub(crate) prefix: String,
    pub(crate) timeout: Duration,
    pub(crate) breaker_failures: u64,
    pub(crate) breaker_recovery: Duration,
}

impl Default for StoreOptions {
    fn default() -> Self {
        Self {
            prefix: "tidegate".to_owned(),
            timeout: Duration::from_millis(500),
            breaker_failures: 5,
            breaker_recovery: Duration::from_secs(5),
        }
    }
}

impl StoreOptions {
    /// Sets the namespace of the counters; nodes with the same prefix share them. The default is
    /// `tidegate`.
    ///
    /// # Errors
    ///
    /// Fails unless `prefix` is 1 to 128 printable ASCII characters, with no space or brace.
    pub fn prefix(self, prefix: &str) -> Result<Self, Invalid> {
        // Redis Cluster would use the text between braces as the hash tag of every key.
        let is_valid = |byte: u8| byte.is_ascii_graphic() && !b"{}".contains(&byte);
        if !(1..=128).contains(&prefix.len()) || !prefix.bytes().all(is_valid) {
            return Err(Invalid::new(
                "a prefix must be 1 to 128 ASCII characters, with no space or brace",
            ));
        }
        Ok(Self { prefix: prefix.to_owned(), ..self })
    }

    /// Sets how long a decision waits for the store. The default is 500 ms.
    ///
    /// # Errors
    ///
    /// Fails unless `timeout` is between 1 ms and 1 hour.
    pub fn timeout(self, timeout: Duration) -> Result<Self, Invalid> {
        Ok(Self { timeout: validate_duration(timeout)?, ..self })
    }

    /// Sets how many consecutive failed calls open a server's circuit breaker. The default is 5.
    ///
    /// # Errors
    ///
    /// Fails if `failures` is 0.
    pub fn breaker_failures(self, failures: u64) -> Result<Self, Invalid> {
        if failures == 0 {
            return Err(Invalid::new("the breaker's failure threshold must be at least 1"));
        }
        Ok(Self { breaker_failures: failures, ..self })
    }

    /// Sets how long an open circuit breaker waits before it sends a trial call. The default is 5
    /// s.
    ///
    /// # Errors
    ///
    /// Fails unless `recovery` is between 1 ms and 1 hour.
    pub fn breaker_recovery(self, recovery: Duration) -> Result<Self, Invalid> {
        Ok(Self { breaker_recovery: validate_duration(recovery)?, ..self })
    }
}

fn validate_duration(duration: Duration) -> Result<Duration, Invalid> {
    let is_valid = (Duration::from_millis(1)..=MAX_DURATION).contains(&duration);
    is_valid.then_some(duration).ok_or_else(|| Invalid::new("the duration must be from 1ms to 1h"))
}
