//! Pausing leases for a reset. A lease that outlived the reset would be used, or refunded, on top of the
//! replenished limit. So a timer in the store stops every node's renewals, and the reset waits for their
//! leases to expire.

use std::time::Duration;

use tidegate_limit::Quota;

use super::state::LEASE_MS;
use super::{LeasedStore, Shared};
use crate::runtime::sleep;
use crate::store::{Action, Applying, Meter, Operation, Phase, Store, StoreError};

/// It outlasts the reset, so that a late refund is dropped.
const PAUSE_MS: u64 = 3 * LEASE_MS;

fn create_pause_timer(meter: &Meter) -> Meter {
    Meter::from_id(meter.id ^ u128::from_be_bytes(*b"leases are ended"), Quota::timer(LEASE_MS))
}

impl Shared {
    /// Sends `action` on condition that the counter's leases are not paused. Its verdict comes last.
    pub(super) fn apply_unless_paused(
        &self,
        meter: &Meter,
        key: &[u8],
        action: Action,
    ) -> Applying {
        let timer = &create_pause_timer(meter);
        let condition = Operation { meter: timer, key, action: Action::Expect(Phase::Stopped) };
        self.inner.apply(&[condition, Operation { meter, key, action }])
    }
}

impl LeasedStore {
    /// Returns once no node has a lease on any of `counters`.
    pub async fn pause_leases(&self, counters: Vec<(&Meter, &[u8])>) -> Result<(), StoreError> {
        if counters.is_empty() {
            return Ok(());
        }
        let timers =
            Vec::from_iter(counters.iter().map(|&(meter, key)| (create_pause_timer(meter), key)));
        let action = Action::Start(PAUSE_MS);
        let starts =
            Vec::from_iter(timers.iter().map(|(meter, key)| Operation { meter, key, action }));
        self.0.inner.apply(&starts).await?;
        sleep(Duration::from_millis(LEASE_MS)).await;
        Ok(())
    }
}
