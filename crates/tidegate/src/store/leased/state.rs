//! One key's lease on this node: its balance, and when to renew or refund it.
//!
//! The balance is already charged in the store, so debiting it needs no store call.

use tidegate_limit::Algorithm;

use super::demand::{Demand, SLICE_MS};
use super::retry_cap::RetryCap;
use crate::clock::Millis;
use crate::key::KeyBytes;
use crate::store::{Action, Fit, Meter, Verdict};

pub const LEASE_MS: u64 = 1_000;
/// The quota for this many calls always stays in the store, for whichever node needs it.
pub const RESERVED_CALLS: u64 = 128;
/// All nodes' leases together take at most the rest divided by this.
const SHARE_DIVISOR: u64 = 4;

pub struct Lease {
    pub meter: Meter,
    /// Stored only from the first renewal on, so that a flood of long keys takes no extra memory.
    pub key: Option<KeyBytes>,
    pub is_renewing: bool,
    pub retry_cap: RetryCap,
    demand: Demand,
    last_verdict: Option<LastVerdict>,
    balance: u64,
    /// The balance below which the lease is renewed.
    renewal_threshold: u64,
    /// By this node's clock.
    expires_at: Millis,
    window: ChargedWindow,
    /// Whether a renewal failed or was paused. No other is tried until the store has replied to a charge.
    is_stalled: bool,
}

#[derive(Clone, Copy)]
struct LastVerdict {
    verdict: Verdict,
    /// By this node's clock.
    requested_at: Millis,
}

/// The last millisecond, by the store's clock, of the window that a balance was charged to.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub struct ChargedWindow(Millis);

impl ChargedWindow {
    pub fn new(meter: &Meter, verdict: &Verdict) -> Self {
        Self(if is_window(meter) { verdict.at + (verdict.reset_ms - 1) } else { Millis::LATEST })
    }

    /// A bucket is refunded all `units`, drained or not: that admits no more than using them would.
    pub fn to_refund(self, units: u64) -> Action {
        Action::refund(units, self.0)
    }
}

fn is_window(meter: &Meter) -> bool {
    meter.quota.algorithm() == Algorithm::FixedWindow
}

impl Lease {
    pub fn new(meter: Meter) -> Self {
        Self {
            meter,
            key: None,
            is_renewing: false,
            retry_cap: RetryCap::default(),
            demand: Demand::default(),
            last_verdict: None,
            balance: 0,
            renewal_threshold: 1,
            expires_at: Millis(0),
            window: ChargedWindow::default(),
            is_stalled: false,
        }
    }

    #[inline]
    pub fn is_for(&self, meter: &Meter, key: &[u8]) -> bool {
        self.meter.id == meter.id
            && self.meter.quota == meter.quota
            && self.key.as_ref().is_none_or(|own_key| **own_key == *key)
    }

    #[inline]
    pub fn balance(&self, now: Millis) -> u64 {
        if now < self.expires_at { self.balance } else { 0 }
    }

    /// Takes as much of `cost` as the balance has, and returns that amount.
    #[inline]
    pub fn debit(&mut self, cost: u64, now: Millis) -> (u64, ChargedWindow) {
        self.demand.record_call(cost, now);
        let units = cost.min(self.balance(now));
        self.balance -= units;
        (units, self.window)
    }

    /// Reverses a debit, unless its window has been replaced.
    pub fn credit(&mut self, units: u64, window: ChargedWindow) {
        if window == self.window && self.key.is_some() {
            self.balance += units;
        }
    }

    /// Returns the store's last verdict, updated with the balance and the time elapsed.
    #[inline]
    pub fn create_admission(&self, now: Millis) -> Option<Verdict> {
        let LastVerdict { verdict, requested_at } = self.last_verdict?;
        let at = (verdict.at + now.since(requested_at)).min(self.window.0);
        Some(Verdict {
            fit: Fit::Now,
            remaining: (verdict.remaining + self.balance).min(self.meter.quota.capacity() - 1),
            wait_ms: 0,
            reset_ms: (verdict.at + verdict.reset_ms).since(at),
            at,
            degraded: false,
        })
    }

    /// Verdicts can arrive out of order. Within one millisecond, the latest has the least remaining.
    pub fn record_verdict(&mut self, verdict: &Verdict, requested_at: Millis) {
        self.is_stalled = false;
        let get_order = |verdict: &Verdict| (verdict.at, u64::MAX - verdict.remaining);
        // The store's clock can step back, so a much later request wins regardless of its time.
        let is_newer = |last: LastVerdict| {
            get_order(verdict) >= get_order(&last.verdict)
                || requested_at > last.requested_at + LEASE_MS
        };
        if self.last_verdict.is_none_or(is_newer) {
            self.last_verdict = Some(LastVerdict { verdict: *verdict, requested_at });
        }
    }

    #[inline]
    pub fn needs_renewal(&self, now: Millis) -> bool {
        self.balance(now) < self.renewal_threshold && !self.is_renewing && !self.is_stalled
    }

    /// Returns how many units to charge now, if that is worth a call.
    pub fn compute_renewal_size(&self, now: Millis, node_count: u64) -> Option<u64> {
        let LastVerdict { verdict, requested_at } = self.last_verdict?;
        let forecast = self.demand.forecast(now)?;
        let mut target = forecast.units;
        if is_window(&self.meter) {
            // Half of the demand for the rest of the window, so that little is unused at its end.
            let half_remaining_ms = verdict.reset_ms.saturating_sub(now.since(requested_at)) / 2;
            target = target.saturating_mul(half_remaining_ms.min(SLICE_MS)) / SLICE_MS;
        }
        let mean_cost = forecast.units.div_ceil(forecast.calls);
        let available = verdict.remaining.checked_sub(mean_cost.saturating_mul(RESERVED_CALLS))?;
        let max_balance = available / SHARE_DIVISOR / node_count.max(1);
        let size = target.min(max_balance).checked_sub(self.balance(now))?;
        (size >= 2 * mean_cost).then_some(size)
    }

    /// Records the result of a renewal of `size` units. `verdict` is `None` if it failed or was paused.
    pub fn handle_renewal(&mut self, size: u64, verdict: Option<&Verdict>, requested_at: Millis) {
        self.is_renewing = false;
        self.is_stalled = verdict.is_none();
        let Some(verdict) = verdict else { return };
        self.record_verdict(verdict, requested_at);
        if verdict.fit != Fit::Now {
            return;
        }
        let window = ChargedWindow::new(&self.meter, verdict);
        self.balance = size + if window == self.window { self.balance } else { 0 };
        self.window = window;
        // It counts from the request, less the store's rounding, so that it never outlives its window.
        let lifetime_ms = if is_window(&self.meter) { verdict.reset_ms - 1 } else { LEASE_MS };
        self.expires_at = requested_at + lifetime_ms.min(LEASE_MS);
        self.renewal_threshold = self.balance.div_ceil(2);
    }

    /// Returns whether a charge of `cost` in the store may fit only if the balance is refunded.
    pub fn may_block_charge(&self, cost: u64) -> bool {
        self.last_verdict.is_some_and(|last| cost > last.verdict.remaining / 2)
    }

    pub fn end(&mut self) {
        self.expires_at = Millis(0);
    }

    /// Returns the refund of an expired balance, and clears that.
    #[inline]
    pub fn poll_refund(&mut self, now: Millis) -> Option<Action> {
        let unused = self.balance - self.balance(now);
        self.balance -= unused;
        (unused > 0).then(|| self.window.to_refund(unused))
    }

    pub fn is_idle(&self, now: Millis) -> bool {
        self.balance == 0
            && !self.is_renewing
            && self.demand.has_expired(now)
            && self.retry_cap.has_expired(now)
    }
}
