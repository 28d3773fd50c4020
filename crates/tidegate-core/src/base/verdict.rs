//! The result of one operation on one counter.

use super::clock::Millis;

/// Whether a cost fits a limit. The variants are ordered from best to worst.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Fit {
    /// The cost fits now.
    Now,
    /// The cost will fit after [`Verdict::wait_ms`].
    Later,
    /// The cost exceeds the capacity.
    Never,
}

/// The result of one operation on one counter.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Verdict {
    /// Whether the cost fits.
    pub fit: Fit,
    /// The remaining units, rounded down, after the charge if there was one.
    pub remaining: u64,
    /// With [`Fit::Later`], the minimum wait until the cost fits. With [`Fit::Now`], a leaky bucket's
    /// delay.
    pub wait_ms: u64,
    /// The time until the counter is fully replenished.
    pub reset_ms: u64,
    /// The counter's time at the operation.
    pub at: Millis,
    /// Whether the verdict came from something other than the key's own counter in the configured
    /// store.
    pub degraded: bool,
}

/// Returns whether every cost in `verdicts` fits now.
#[inline]
pub fn all_fit<'a>(verdicts: impl IntoIterator<Item = &'a Verdict>) -> bool {
    verdicts.into_iter().all(|verdict| verdict.fit == Fit::Now)
}
