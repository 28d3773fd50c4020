//! Counts and logs each time that a client cannot be identified as configured.

use std::fmt::Display;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

macro_rules! define_causes {
    ($($variant:ident = $label:literal),+ $(,)?) => {
        /// Why a token, a signing key, a forwarding header or an attribute was not used.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum FallbackCause {
            $($variant),+
        }

        /// The metric label of each cause, in the order of the variants.
        const LABELS: &[&str] = &[$($label),+];
    };
}

define_causes! {
    AttributeMissing = "attribute-missing",
    IpHeaderMissing = "ip-header-missing",
    IpHeaderInvalid = "ip-header-invalid",
    ProxyUntrusted = "proxy-untrusted",
    TokenMalformed = "token-malformed",
    TokenAlgorithm = "token-algorithm",
    TokenKeyUnknown = "token-key-unknown",
    TokenSignature = "token-signature",
    TokenExpired = "token-expired",
    TokenNotYetValid = "token-not-yet-valid",
    TokenIssuer = "token-issuer",
    TokenAudience = "token-audience",
    JwksUnavailable = "jwks-unavailable",
    JwkUnsupported = "jwk-unsupported",
    JwkInvalid = "jwk-invalid",
}

#[derive(Debug, Default)]
pub struct FallbackLog {
    counts: [AtomicU64; LABELS.len()],
    /// The totals of the policies that this one replaced.
    inherited_counts: [AtomicU64; LABELS.len()],
}

impl FallbackLog {
    /// Counts `cause`, and logs `message` at its 1st, 10th and 100th occurrence and so on. That bounds the
    /// log's rate without a clock. `message` must contain no secret.
    pub fn record(&self, cause: FallbackCause, message: impl Display) {
        let count = self.counts[cause as usize].fetch_add(1, Relaxed) + 1;
        if count == 10u64.pow(count.ilog10()) {
            tracing::warn!(cause = LABELS[cause as usize], count, "{message}");
        }
    }

    /// Returns the label and the total of each cause.
    pub fn list_totals(&self) -> impl Iterator<Item = (&'static str, u64)> {
        let counts = self.counts.iter().zip(&self.inherited_counts);
        let totals = counts.map(|(own, inherited)| own.load(Relaxed) + inherited.load(Relaxed));
        LABELS.iter().copied().zip(totals)
    }

    /// Continues the totals of `previous`, so that a reload resets no metric. Each cause is logged again
    /// at its next occurrence.
    pub fn inherit_totals(&self, previous: &Self) {
        if std::ptr::eq(self, previous) {
            return;
        }
        for (index, (_, total)) in previous.list_totals().enumerate() {
            self.counts[index].store(0, Relaxed);
            self.inherited_counts[index].store(total, Relaxed);
        }
    }
}
