//! Saving and restoring what a node needs during a store outage.

use std::io::{self, Write};

use super::{Gate, GateBuilder};
use crate::store::OutageState;

impl GateBuilder {
    /// Restores what [`Gate::save_outage_state`] wrote. It has no effect without a shared store.
    pub fn outage_state(mut self, state: OutageState) -> Self {
        self.outage_state = Some(state);
        self
    }
}

impl Gate {
    /// Writes the node count, running bans, allowances, and charges that the store has not received.
    /// Call it whenever [`outage_state_revision`](Self::outage_state_revision) has changed, and after
    /// [`shutdown`](Self::shutdown). Keep the file private: with it a guess at a key can be checked.
    ///
    /// # Errors
    ///
    /// Fails if `writer` does, or if the gate has no shared store.
    pub fn save_outage_state(&self, writer: impl Write) -> io::Result<()> {
        let store = self.fallback_store();
        store.ok_or_else(|| io::Error::other("the gate has no shared store"))?.save(writer)
    }

    /// Returns a number that changes when [`save_outage_state`](Self::save_outage_state) has
    /// something new to write.
    pub fn outage_state_revision(&self) -> u64 {
        self.fallback_store().map_or(0, |store| store.get_revision())
    }
}
