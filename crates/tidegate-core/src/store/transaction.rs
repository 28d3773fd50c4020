//! All-or-nothing evaluation of a transaction whose counters are already locked.

use crate::algorithm::{Action, CounterAccess, Fit, OwnedCounter, Verdict, apply_action};
use crate::base::clock::Millis;
use smallvec::SmallVec;
use tidegate_limit::Quota;

/// One operation's counter, and the transaction's total cost on it.
#[derive(Debug)]
pub struct TransactionEntry<C> {
    /// The index of the first operation on the same counter, whose entry has the counter and the
    /// cost.
    pub owner: usize,
    /// `None` for a key with no counter.
    pub counter: Option<C>,
    /// The sum of the transaction's charges to the counter.
    total_cost: u64,
    is_charged: bool,
}

impl<C> TransactionEntry<C> {
    #[inline]
    pub fn new(index: usize, action: Action) -> Self {
        Self {
            owner: index,
            counter: None,
            total_cost: action.charge_cost().unwrap_or(0),
            is_charged: false,
        }
    }

    /// Records that the operation at `index` uses the counter of the earlier operation at `owner`.
    pub fn merge(entries: &mut [Self], owner: usize, index: usize) {
        entries[owner].total_cost =
            entries[owner].total_cost.saturating_add(entries[index].total_cost);
        entries[index].owner = owner;
    }
}

/// Applies every operation if every charge and expectation fits, and returns whether they did.
/// Appends one verdict per operation to `verdicts`.
#[inline(always)]
pub fn apply_all_or_nothing<'q, const N: usize>(
    entries: &mut [TransactionEntry<impl CounterAccess>],
    get_operation: impl Fn(usize) -> (&'q Quota, Action),
    now: Millis,
    verdicts: &mut SmallVec<Verdict, N>,
) -> bool {
    let mut all_fit = true;
    for index in 0..entries.len() {
        let (quota, action) = get_operation(index);
        let TransactionEntry { counter, total_cost, is_charged, .. } =
            &mut entries[entries[index].owner];
        *is_charged = false;
        all_fit &= match (action, counter) {
            // The call is inlined, so the verdict's other fields are never computed.
            (Action::Charge(_) | Action::Hold { .. }, Some(counter)) => {
                apply_action(quota, counter, now, Action::Look(*total_cost)).fit == Fit::Now
            }
            (Action::Charge(_) | Action::Hold { .. }, None) => {
                apply_to_initial_state(quota, now, Action::Look(*total_cost)).fit == Fit::Now
            }
            (Action::Expect(_), Some(counter)) => {
                apply_action(quota, counter, now, action).fit == Fit::Now
            }
            (Action::Expect(_), None) => apply_to_initial_state(quota, now, action).fit == Fit::Now,
            _ => true,
        };
    }
    for index in 0..entries.len() {
        let (quota, action) = get_operation(index);
        let TransactionEntry { counter, total_cost, is_charged, .. } =
            &mut entries[entries[index].owner];
        let action = match action.charge_cost() {
            Some(_) if !all_fit => Action::Look(*total_cost),
            Some(_) if !std::mem::replace(is_charged, true) => action.with_cost(*total_cost),
            Some(_) => Action::Look(0),
            None if all_fit => action,
            None => action.dry_run(),
        };
        match counter {
            Some(counter) => verdicts.push(apply_action(quota, counter, now, action)),
            None => verdicts.push(apply_to_initial_state(quota, now, action)),
        }
    }
    all_fit
}

/// Returns the verdict of `action` for a key that has no counter.
#[cold]
pub fn apply_to_initial_state(quota: &Quota, now: Millis, action: Action) -> Verdict {
    apply_action(quota, &mut OwnedCounter::default(), now, action)
}
