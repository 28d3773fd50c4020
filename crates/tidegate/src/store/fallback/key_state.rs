//! One key's allowances and pending writes.

use std::collections::VecDeque;

use smallvec::SmallVec;

use super::allowance::{Allowance, Conditions};
use super::pending::{Delivery, Edits, NextStep, PendingCharge, PendingTransaction};
use crate::clock::Millis;
use crate::key::KeyBytes;
use crate::store::{Action, Meter};
use tidegate_limit::Algorithm;

/// A key counts towards the table's capacity once for each started multiple of this length.
const KEY_BYTES_PER_ENTRY: usize = 512;

#[derive(Default)]
pub struct KeyState {
    pub key: KeyBytes,
    /// Whether `key` is a digest, because the state was restored from a snapshot.
    pub is_key_hashed: bool,
    pub allowances: SmallVec<Allowance, 1>,
    pub charges: SmallVec<PendingCharge, 1>,
    pub transactions: VecDeque<PendingTransaction>,
}

/// The writes that [`KeyState::start_writes`] took.
#[derive(Default)]
pub struct StartedWrites {
    /// Each write's nonce and operations.
    pub writes: Vec<(u64, Edits)>,
    pub abandoned_count: usize,
}

/// How an attempt to deliver a write ended.
#[derive(Clone, Copy)]
pub enum WriteResult {
    Applied,
    NotRun,
    Unanswered { sent_at: Millis },
}

impl KeyState {
    /// Returns how many of the table's entries this key counts as, or 0 if it has no state.
    pub fn count_entries(&self) -> usize {
        if self.allowances.is_empty() && !self.has_pending_writes() {
            return 0;
        }
        1 + self.key.len() / KEY_BYTES_PER_ENTRY + self.transactions.len()
    }

    pub fn has_pending_writes(&self) -> bool {
        !self.charges.is_empty() || !self.transactions.is_empty()
    }

    /// Removes and returns the allowance of `meter`, unless it has expired.
    pub fn take_allowance(&mut self, meter: &Meter, conditions: Conditions) -> Option<Allowance> {
        let index = self.allowances.iter().position(|allowance| allowance.meter.id == meter.id)?;
        let mut allowance = self.allowances.swap_remove(index);
        // A plan or the rules may have changed the quota.
        allowance.meter = *meter;
        (!allowance.is_expired(conditions)).then_some(allowance)
    }

    /// Returns the units of `meter` that still count and that the store has not confirmed.
    pub fn count_pending_units(&mut self, meter: &Meter, now: Millis) -> u64 {
        let charges = self.charges.iter_mut().filter(|charge| charge.meter.id == meter.id);
        charges.map(|charge| charge.count_units(now)).fold(0, u64::saturating_add)
    }

    /// Returns how much of a `cost` that no allowance limited is to be charged. On anything but a fixed
    /// window, debt of more than one capacity would lock the key out long after the outage.
    pub fn cap_unlimited_cost(&mut self, meter: &Meter, cost: u64, now: Millis) -> u64 {
        if meter.quota.algorithm() == Algorithm::FixedWindow {
            return cost;
        }
        cost.min(meter.quota.capacity().saturating_sub(self.count_pending_units(meter, now)))
    }

    /// Adds a charge or an overrun to the pending charge of `meter`.
    pub fn add_charge(&mut self, meter: &Meter, action: Action, now: Millis) {
        let index = self.find_open_charge(meter).unwrap_or_else(|| {
            self.charges.push(PendingCharge::new(*meter));
            self.charges.len() - 1
        });
        self.charges[index].meter = *meter;
        self.charges[index].apply(action, now);
    }

    fn find_open_charge(&self, meter: &Meter) -> Option<usize> {
        self.charges.iter().position(|charge| charge.meter.id == meter.id && charge.is_open())
    }

    /// Settles a hold whose estimate has not been sent, and returns whether `adjustment` was for one.
    pub fn adjust_unsent_hold(&mut self, meter: &Meter, adjustment: Action, now: Millis) -> bool {
        let Action::Adjust { ticket, .. } = adjustment else { return false };
        let charge = self.charges.iter_mut().find(|charge| {
            charge.meter.id == meter.id && charge.is_open() && charge.tickets.contains(&ticket)
        });
        charge.map(|charge| charge.apply(adjustment, now)).is_some()
    }

    /// Marks up to `max_count` idle writes as in flight, and removes expired state. Charges go
    /// first, as a transaction may refund one.
    pub fn start_writes(&mut self, max_count: usize, conditions: Conditions) -> StartedWrites {
        let now = conditions.now;
        let mut started = StartedWrites::default();
        self.allowances.retain_mut(|allowance| !allowance.is_expired(conditions));
        self.charges.retain_mut(|charge| {
            charge.delivery.is_in_flight
                || started.take_step(charge.get_next_step(now), &mut charge.delivery, max_count)
        });
        let mut index = 0;
        while let Some(transaction) = self.transactions.get_mut(index) {
            let is_retained = transaction.delivery.is_in_flight
                || started.take_step(
                    transaction.get_next_step(now),
                    &mut transaction.delivery,
                    max_count,
                );
            if !is_retained {
                self.transactions.remove(index);
            } else if started.writes.len() == max_count {
                break;
            } else {
                index += 1;
            }
        }
        started
    }

    /// Records the `result` of the write that was started with `nonce`.
    pub fn finish_write(&mut self, nonce: u64, result: WriteResult, now: Millis) {
        if let Some(index) = self.charges.iter().position(|charge| charge.delivery.nonce == nonce) {
            let mut charge = self.charges.remove(index);
            if !charge.delivery.handle_result(result) {
                return;
            }
            // Requests admitted while it was in flight started a second charge.
            match self.find_open_charge(&charge.meter) {
                Some(other) if charge.is_open() && !self.charges[other].is_saved => {
                    charge.absorb(self.charges.remove(other), now);
                    self.charges.push(charge);
                }
                Some(other) if charge.is_open() && !charge.is_saved => {
                    self.charges[other].absorb(charge, now);
                }
                _ => self.charges.push(charge),
            }
        } else if let Some(index) =
            self.transactions.iter().position(|transaction| transaction.delivery.nonce == nonce)
            && !self.transactions[index].delivery.handle_result(result)
        {
            self.transactions.remove(index);
        }
    }
}

impl StartedWrites {
    /// Returns whether the write must be retained.
    fn take_step(&mut self, step: NextStep, delivery: &mut Delivery, max_count: usize) -> bool {
        match step {
            NextStep::Send(edits) => {
                if self.writes.len() < max_count {
                    delivery.is_in_flight = true;
                    self.writes.push((delivery.nonce, edits));
                }
                true
            }
            NextStep::Expire => false,
            NextStep::Abandon => {
                self.abandoned_count += 1;
                false
            }
        }
    }
}

impl Delivery {
    /// Returns whether the write must be retried.
    fn handle_result(&mut self, result: WriteResult) -> bool {
        self.is_in_flight = false;
        if let WriteResult::Unanswered { sent_at } = result {
            self.unanswered_since.get_or_insert(sent_at);
        }
        !matches!(result, WriteResult::Applied)
    }
}
