//! Tracks each key's usage of an overflow counter, so that a key which later gets its own counter
//! starts from its own usage and not from that of other keys.
//!
//! Each overflow counter has a Misra-Gries summary of its heaviest keys. The summary never
//! overstates a key's usage, and understates it by at most 1/129 of the cost that it has recorded.

use std::collections::BTreeMap;

use super::fingerprint::Fingerprint;
use super::table::Counter;
use crate::algorithm::{Action, ExtendedState, Record, Reservation, Reservations, State, Verdict};
use crate::base::clock::Millis;

/// With 1,024 overflow counters, the summaries of one limit take at most 3 MiB.
const MAX_KEYS_PER_SUMMARY: usize = 128;

#[derive(Clone, Copy)]
struct KeyUsage {
    key: Fingerprint,
    cost: u64,
    /// When the overflow counter will have released the key's last charge.
    expires: Millis,
}

/// The summaries of one shard, by [`Fingerprint::to_summary`] of their overflow counters.
#[derive(Default)]
pub struct OverflowUsage(BTreeMap<Fingerprint, Vec<KeyUsage>>);

impl OverflowUsage {
    /// Records that `action` of `key` was applied to the counter `overflow`, and gave `verdict`.
    pub fn record_action(
        &mut self,
        overflow: Fingerprint,
        key: Fingerprint,
        action: Action,
        verdict: &Verdict,
    ) {
        let (added, refunded) = match action {
            Action::Charge(cost @ 1..) | Action::Hold { cost: cost @ 1.., .. } => (cost, 0),
            Action::Adjust { charged, owed, .. } => (owed, charged),
            Action::Renew { .. } => (0, 0),
            Action::Reset => (0, u64::MAX),
            _ => return,
        };
        let previous_cost = self.take_cost(overflow, key, verdict.at);
        let cost = match added.checked_sub(refunded) {
            Some(increase) => previous_cost.saturating_add(increase),
            None => previous_cost.saturating_sub(refunded - added),
        };
        if cost > 0 {
            let expires = (verdict.at + verdict.reset_ms).min(Millis::LATEST);
            let summary = self.0.entry(overflow.to_summary()).or_default();
            insert_usage(summary, KeyUsage { key, cost, expires });
        }
    }

    /// Removes and returns the cost of `key` that still counts in the counter `overflow`.
    pub fn take_cost(&mut self, overflow: Fingerprint, key: Fingerprint, now: Millis) -> u64 {
        let Some(summary) = self.0.get_mut(&overflow.to_summary()) else { return 0 };
        summary.retain(|usage| usage.expires > now);
        let index = summary.iter().position(|usage| usage.key == key);
        index.map_or(0, |index| summary.swap_remove(index).cost)
    }

    /// Frees the summaries in which nothing counts at `now`.
    pub fn remove_expired(&mut self, now: Millis) {
        self.0.retain(|_, summary| summary.iter().any(|usage| usage.expires > now));
    }

    /// Encodes each live summary for the counter file, as a counter with one reservation per key. A
    /// reader that does not support summaries sees a counter that no key maps to.
    pub fn encode_summaries(&self, now: Millis) -> Vec<Counter> {
        let encode_summary = |(&fingerprint, summary): (&Fingerprint, &Vec<KeyUsage>)| {
            let expires = summary.iter().map(|usage| usage.expires).max()?;
            let reservations = (summary.iter()).map(|usage| Reservation {
                id: usage.key.0,
                at: usage.expires,
                level: usage.cost,
            });
            let extended = ExtendedState {
                reservations: Some(Reservations(reservations.collect()).into()),
                ..ExtendedState::default()
            };
            let record = Record { state: State { at: now, ..State::default() }, expires };
            (expires > now).then(|| Counter {
                fingerprint,
                record,
                extended: Some(extended.into()),
            })
        };
        self.0.iter().filter_map(encode_summary).collect()
    }

    /// Restores one result of [`encode_summaries`](Self::encode_summaries).
    pub fn restore_summary(&mut self, encoded: Counter) {
        let reservations =
            encoded.extended.and_then(|extended| extended.reservations).unwrap_or_default();
        let summary = self.0.entry(encoded.fingerprint).or_default();
        for Reservation { id, at, level } in reservations.0 {
            insert_usage(summary, KeyUsage { key: Fingerprint(id), cost: level, expires: at });
        }
    }
}

/// Adds `new_usage` to `summary`. If that is full, the smallest cost is first subtracted from all.
fn insert_usage(summary: &mut Vec<KeyUsage>, mut new_usage: KeyUsage) {
    if summary.len() == MAX_KEYS_PER_SUMMARY {
        let min_cost = summary.iter().map(|usage| usage.cost).fold(new_usage.cost, u64::min);
        new_usage.cost -= min_cost;
        summary.retain_mut(|usage| {
            usage.cost -= min_cost;
            usage.cost > 0
        });
    }
    if new_usage.cost > 0 {
        summary.push(new_usage);
    }
}
