//! A counter's open holds: the slots of a `concurrent` limit, or positions in a bucket's queue.
//!
//! A bucket drains its oldest charges first, so the undrained part of a charge depends on the level
//! before it, minus later refunds of earlier charges. A charge to an empty bucket is first in the
//! queue and needs no reservation. Any charge without one is assumed to be first, which never
//! refunds too much.

use std::collections::VecDeque;

use crate::base::clock::Millis;

/// Every refund scans a bucket's reservations, so their number is capped.
const MAX_RESERVATIONS: usize = 1_024;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Reservation {
    pub id: u64,
    /// The expiry of a slot, or the time of a bucket's charge. Reservations are sorted by it.
    pub at: Millis,
    /// The bucket's level just after the charge, minus the refunds of earlier charges.
    pub level: u64,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Reservations(pub VecDeque<Reservation>);

/// A request to refund `amount` of a charge.
#[derive(Clone, Copy)]
pub(super) struct Refund {
    pub charged: u64,
    pub amount: u64,
    pub charged_at: Millis,
    pub ticket: u64,
}

impl Reservations {
    pub(super) fn add(&mut self, reservation: Reservation, drained_since: impl Fn(Millis) -> u64) {
        while self.0.pop_front_if(|first| first.level <= drained_since(first.at)).is_some() {}
        if self.0.len() < MAX_RESERVATIONS {
            self.0.push_back(reservation);
        }
    }

    /// Removes the reservation of `refund`, and returns the part of the refund that has not
    /// drained. The levels of later reservations are lowered by that amount.
    pub(super) fn apply_refund(
        &mut self,
        refund: Refund,
        drained_since: impl Fn(Millis) -> u64,
    ) -> u64 {
        let Refund { charged, amount, charged_at, ticket } = refund;
        let index = self.0.iter().position(|other| other.id == ticket);
        let first_later =
            index.unwrap_or_else(|| self.0.partition_point(|other| other.at < charged_at));
        let level = index.and_then(|index| self.0.remove(index)).map_or(0, |removed| removed.level);
        let refunded = amount.min(level.max(charged).saturating_sub(drained_since(charged_at)));
        self.0
            .range_mut(first_later..)
            .for_each(|later| later.level = later.level.saturating_sub(refunded));
        self.0.retain(|other| other.level > drained_since(other.at));
        refunded
    }
}
