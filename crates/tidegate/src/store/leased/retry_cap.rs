//! Caps the retry time of a refusal while quota may be leased to other nodes, and so about to be refunded.
//!
//! The store does not report what is leased. But leases expire within a second, so a counter whose
//! remaining quota has not fallen for longer than that has none.

use super::state::LEASE_MS;
use crate::clock::Millis;

/// The length of a lease, plus the time for its refund.
const MAX_WAIT_MS: u64 = LEASE_MS + 100;
/// It is twice that, as the refusal cache repeats a refusal for a second without querying the store.
const CAP_DURATION_MS: u64 = 2 * MAX_WAIT_MS;
/// Long enough for a caller to retry after the advertised time.
const RETENTION_MS: u64 = 5_000;

#[derive(Default)]
pub struct RetryCap(Option<Refusals>);

struct Refusals {
    /// Since when `remaining` has not fallen.
    stable_since: Millis,
    remaining: u64,
    last_refused_at: Millis,
}

impl RetryCap {
    /// Records a refusal, and returns the longest wait that it may advertise.
    pub fn record_refusal(&mut self, remaining: u64, now: Millis) -> u64 {
        let stable_since = match &self.0 {
            Some(earlier) if remaining >= earlier.remaining => earlier.stable_since,
            _ => now,
        };
        self.0 = Some(Refusals { stable_since, remaining, last_refused_at: now });
        if now < stable_since + CAP_DURATION_MS { MAX_WAIT_MS } else { u64::MAX }
    }

    /// After an admission, the remaining quota can be leased again.
    pub fn clear(&mut self) {
        self.0 = None;
    }

    pub fn has_expired(&self, now: Millis) -> bool {
        self.0.as_ref().is_none_or(|refusals| now >= refusals.last_refused_at + RETENTION_MS)
    }
}
