//! The store calls that no decision waits for: renewing leases, and returning their unused quota.
//!
//! A failed call is not retried, as it may have been applied. That can strand quota, but never creates any.

use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::{Arc, Weak};
use std::time::Duration;

use super::state::{ChargedWindow, Lease};
use super::{LeasedStore, Shared};
use crate::clock::Millis;
use crate::lock;
use crate::runtime::{Runtime, sleep};
use crate::store::{Action, Fit, Meter, Store};

const SWEEP_INTERVAL: Duration = Duration::from_millis(50);

impl Shared {
    #[inline]
    pub(super) fn renew_if_low(self: &Arc<Self>, lease: &mut Lease, key: &[u8], now: Millis) {
        if lease.needs_renewal(now) {
            self.renew_lease(lease, key, now);
        }
    }

    fn renew_lease(self: &Arc<Self>, lease: &mut Lease, key: &[u8], requested_at: Millis) {
        let Some(size) = lease.compute_renewal_size(requested_at, self.inner.nodes()) else {
            return;
        };
        // Without a runtime, nothing would receive the reply.
        if self.is_closed.load(SeqCst) || Runtime::current().is_none() {
            return;
        }
        lease.is_renewing = true;
        let key = lease.key.get_or_insert_with(|| key.into()).clone();
        let meter = lease.meter;
        let reply = self.apply_unless_paused(&meter, &key, Action::Charge(size));
        let shared = Arc::downgrade(self);
        self.tasks.spawn(async move {
            let verdicts = reply.await.ok().filter(|verdicts| verdicts[0].fit == Fit::Now);
            let verdict = verdicts.map(|verdicts| verdicts[1]);
            let Some(shared) = shared.upgrade() else { return };
            let handled = shared.update_lease(&meter, &key, |lease| {
                lease
                    .is_renewing
                    .then(|| lease.handle_renewal(size, verdict.as_ref(), requested_at))
            });
            // If the limit has changed in the meantime, there is no lease for the quota.
            if let (None, Some(verdict)) = (handled, verdict)
                && verdict.fit == Fit::Now
            {
                shared.send_refund(
                    &meter,
                    &key,
                    ChargedWindow::new(&meter, &verdict).to_refund(size),
                );
            }
        });
    }

    #[inline]
    pub(super) fn return_unused_quota(&self, lease: &mut Lease, now: Millis) {
        if let (Some(refund), Some(key)) = (lease.poll_refund(now), &lease.key) {
            self.send_refund(&lease.meter, key, refund);
        }
    }

    fn send_refund(&self, meter: &Meter, key: &[u8], refund: Action) {
        let reply = self.apply_unless_paused(meter, key, refund);
        self.tasks.spawn(async { drop(reply.await) });
    }

    /// The sweeper runs only while there are leases, so a gate with no leased rule has no task.
    #[inline]
    pub(super) fn ensure_sweeper(self: &Arc<Self>) {
        if !self.is_sweeping.load(Relaxed)
            && let Some(runtime) = Runtime::current()
            && !self.is_sweeping.swap(true, SeqCst)
        {
            runtime.spawn(Sweeper(Arc::downgrade(self)).run());
        }
    }

    /// Refunds the leases that have ended, evicts idle keys, and returns whether any key remains.
    fn sweep_leases(&self) -> bool {
        let now = self.read_time();
        let mut has_leases = false;
        for shard in &self.shards {
            let mut leases = lock(&shard.0);
            leases.retain(|_, lease| {
                self.return_unused_quota(lease, now);
                !lease.is_idle(now)
            });
            has_leases |= !leases.is_empty();
        }
        has_leases
    }
}

impl LeasedStore {
    /// Ends every lease. Each is refunded at its key's next use, or by the next sweep.
    pub fn end_leases(&self) {
        for shard in &self.0.shards {
            lock(&shard.0).values_mut().for_each(Lease::end);
        }
    }

    /// Refunds every lease, including those whose renewal is in flight, and closes the inner store.
    pub async fn close(&self) {
        self.0.is_closed.store(true, SeqCst);
        loop {
            self.end_leases();
            self.0.sweep_leases();
            if !self.0.tasks.join_all().await {
                return self.0.inner.close().await;
            }
        }
    }
}

struct Sweeper(Weak<Shared>);

impl Sweeper {
    async fn run(self) {
        loop {
            sleep(SWEEP_INTERVAL).await;
            if !self.0.upgrade().is_some_and(|shared| shared.sweep_leases()) {
                return;
            }
        }
    }
}

/// This also runs when the runtime shuts down. A key that was inserted just before has no lease until its
/// next debit.
impl Drop for Sweeper {
    fn drop(&mut self) {
        if let Some(shared) = self.0.upgrade() {
            shared.is_sweeping.store(false, SeqCst);
        }
    }
}
