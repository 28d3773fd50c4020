//! Waiting for a limiter's capacity.

use std::convert::Infallible;
use std::time::Duration;

use super::Limiter;
use crate::clock::Millis;
use crate::decision::Decision;
use crate::digest;
use crate::key::Key;
use crate::store::{Action, ClockMode};

/// Refunds a charge whose caller gave up during its delay.
struct RefundGuard<'a> {
    limiter: &'a Limiter,
    key: &'a [u8],
    cost: u64,
    charged_at: Millis,
}

impl Drop for RefundGuard<'_> {
    fn drop(&mut self) {
        // At the time of the charge, it is last in a bucket's queue, and none of it has drained.
        let refund = Action::refund(self.cost, self.charged_at);
        let _ = self.limiter.apply_action(self.key, refund, ClockMode::At(self.charged_at));
    }
}

impl Limiter {
    /// Waits until one unit can be charged to `key`, and then for any delay. It returns the refusal as
    /// soon as that is impossible within `timeout`.
    ///
    /// The callers for one key are served in order of arrival. One that is refused or dropped is not
    /// charged.
    pub async fn wait(&self, key: impl Key, timeout: Duration) -> Decision {
        self.wait_n(key, 1, timeout).await
    }

    /// Like [`wait`](Self::wait), for `cost` units.
    pub async fn wait_n(&self, key: impl Key, cost: u64, timeout: Duration) -> Decision {
        let key = &*key.key_bytes().as_ref().to_vec();
        let attempt = || {
            let charged_at = self.store.time.now();
            let decision = self.apply_action(key, Action::Charge(cost), ClockMode::At(charged_at));
            let guard =
                decision.is_allowed().then(|| RefundGuard { limiter: self, key, cost, charged_at });
            std::future::ready(Ok::<_, Infallible>((decision, guard)))
        };
        let Ok((decision, guard)) = self.wait_queues.wait(digest(key), timeout, attempt).await;
        std::mem::forget(guard);
        decision
    }
}
