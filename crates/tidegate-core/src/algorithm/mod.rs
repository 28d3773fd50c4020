//! The rate-limiting algorithms: each maps a state, a time and an action to a verdict and the next
//! state.
//!
//! They use no clock, lock or socket, and their integer arithmetic is exact.

mod action;
mod bucket;
mod concurrency;
pub mod custom;
mod fixed_window;
mod interval_bucket;
mod rebase;
#[doc(hidden)]
mod reservations;
mod sliding_counter;
mod sliding_log;
mod timer;

pub use action::{Action, Phase};
use bucket::Bucket;
use fixed_window::FixedWindow;
use interval_bucket::IntervalBucket;
use reservations::Refund;
pub use reservations::{Reservation, Reservations};
use sliding_counter::SlidingCounter;
pub use sliding_log::Log;
use sliding_log::SlidingLog;

use crate::base::clock::Millis;
pub use crate::base::verdict::{Fit, Verdict};
use tidegate_limit::{Algorithm, MAX_EXACT, Quota};

/// A key's usage. The initial state is all zeros, and no field exceeds 2^53.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[doc(hidden)]
pub struct State {
    /// The time of the last write. An earlier time is clamped to this one, or causes a [`rebase`].
    pub at: Millis,
    pub used: u64,
    /// A second number, whose meaning depends on the algorithm.
    pub extra: u64,
}

/// A state to store, and the time at which it becomes equivalent to the initial state.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[doc(hidden)]
pub struct Record {
    pub state: State,
    pub expires: Millis,
}

/// A key's usage at one time, under one algorithm. No `cost` argument exceeds the capacity.
trait Usage {
    fn fits(&self, cost: u64) -> bool;
    fn remaining(&self) -> u64;
    /// Returns the milliseconds until `cost` fits. It must not fit now.
    fn get_wait_ms(&self, cost: u64) -> u64;
    fn reset_after(&self) -> u64;
    fn charge(&mut self, cost: u64);
    /// Returns the largest debt that keeps the usage within `max_usage` and the arithmetic exact.
    fn get_max_debt(&self, max_usage: u64) -> u64;
    fn refund(&mut self, refund: Refund, reservations: &mut Reservations);
    /// Records the last charge, if its position in the bucket affects its refund.
    fn add_reservation(&self, _ticket: u64, _cost: u64, _reservations: &mut Reservations) {}
    fn state(&self) -> State;

    /// Returns the milliseconds by which an admitted request must be delayed.
    #[inline]
    fn delay(&self) -> u64 {
        0
    }
}

/// Read and write access to one key's counter in a store.
#[doc(hidden)]
pub trait CounterAccess {
    fn state(&self) -> State;
    /// Returns the counter's extended state, which is allocated if necessary.
    fn extended(&mut self) -> &mut ExtendedState;
    fn has_extended(&self) -> bool;
    fn reservations(&mut self) -> &mut Reservations {
        self.extended().reservations.get_or_insert_default()
    }
    /// Prepares a [`write`](Self::write). It is called as early as possible, so that locking
    /// overlaps the arithmetic. Returns false if the state has changed since it was read.
    #[inline]
    fn prepare_write(&mut self) -> bool {
        true
    }
    fn write(&mut self, record: Record);
    /// Returns whether this is an overflow counter, which several keys share.
    #[inline]
    fn is_overflow(&self) -> bool {
        false
    }
}

/// The state that does not fit in a [`State`], which only some counters have.
#[derive(Clone, Debug, Default)]
#[repr(C)]
#[doc(hidden)]
pub struct ExtendedState {
    pub log: Log,
    pub reservations: Option<Box<Reservations>>,
}

/// A counter's state, by value.
#[derive(Clone, Debug, Default)]
#[doc(hidden)]
pub struct OwnedCounter {
    pub state: State,
    pub extended: ExtendedState,
}

impl CounterAccess for OwnedCounter {
    fn state(&self) -> State {
        self.state
    }

    fn extended(&mut self) -> &mut ExtendedState {
        &mut self.extended
    }

    fn has_extended(&self) -> bool {
        true
    }

    fn write(&mut self, record: Record) {
        self.state = record.state;
    }
}

/// Applies `action` to `counter`, to which the caller has exclusive access.
#[inline(always)]
pub fn apply_action(
    quota: &Quota,
    counter: &mut impl CounterAccess,
    now: Millis,
    action: Action,
) -> Verdict {
    let degraded = counter.is_overflow();
    let verdict = match action {
        Action::Charge(_) | Action::Look(_)
            if is_built_in_rate(quota)
                && let Some(verdict) = try_apply_action(quota, counter, now, action) =>
        {
            verdict
        }
        _ => apply_slow_path(quota, counter, now, action),
    };
    Verdict { degraded, ..verdict }
}

/// Returns whether `quota` counts costs over time, unlike a `concurrent` limit or a timer.
#[inline(always)]
pub fn is_rate(quota: &Quota) -> bool {
    !matches!(quota.algorithm(), Algorithm::Concurrent | Algorithm::Timer)
}

/// Returns the largest refund that keeps the arithmetic exact. Debt can exceed the capacity, so a
/// refund can too.
pub fn get_max_refund(quota: &Quota) -> u64 {
    match quota.algorithm() {
        algorithm if algorithm.is_bucket() => MAX_EXACT / quota.period_ms(),
        _ if is_rate(quota) => MAX_EXACT,
        _ => quota.capacity(),
    }
}

/// Returns the usage at which [`Action::Overdraw`] stops adding debt.
///
/// A bucket's debt would otherwise take any time to drain, and a log would grow without bound.
pub fn get_overdraft_ceiling(quota: &Quota) -> u64 {
    if quota.algorithm().is_bucket() || quota.algorithm() == Algorithm::SlidingWindowLog {
        (2 * quota.capacity()).min(MAX_EXACT)
    } else {
        MAX_EXACT
    }
}

/// Returns whether [`try_apply_action`] supports the algorithm of `quota`.
#[inline(always)]
fn is_built_in_rate(quota: &Quota) -> bool {
    !matches!(quota.algorithm(), Algorithm::Custom(_) | Algorithm::Concurrent | Algorithm::Timer)
}

/// Returns whether [`try_apply_action`] needs only a [`State`], which can be read without a lock.
#[inline(always)]
pub fn needs_only_state(quota: &Quota) -> bool {
    use Algorithm::{Concurrent, Custom, SlidingWindowLog, Timer};
    !matches!(quota.algorithm(), SlidingWindowLog | Custom(_) | Concurrent | Timer)
}

#[inline(never)]
fn apply_slow_path(
    quota: &Quota,
    counter: &mut impl CounterAccess,
    now: Millis,
    action: Action,
) -> Verdict {
    // An adjustment may deliberately be made at the time of its charge, which is no clock step.
    let is_adjustment = matches!(action, Action::Adjust { .. } | Action::Overdraw(_));
    if !is_adjustment && rebase::is_needed(counter.state().at, now) {
        rebase::rebase_counter(quota, counter, now);
    }
    // On an overflow counter, these actions would reset or ban other keys.
    let is_per_key = matches!(action, Action::Reset | Action::Start(_));
    let action = if is_per_key && counter.is_overflow() { Action::Look(0) } else { action };
    match quota.algorithm() {
        Algorithm::Concurrent => return concurrency::apply_action(quota, counter, now, action),
        Algorithm::Timer => return timer::apply_action(quota, counter, now, action),
        Algorithm::Custom(custom) => {
            return custom::apply_action(custom, quota, counter, now, action);
        }
        _ => {}
    }
    let stored = counter.has_extended().then(|| counter.extended().reservations.take()).flatten();
    let mut reservations =
        stored.filter(|_| action != Action::Reset).map_or_default(|boxed| *boxed);
    let at = now.max(counter.state().at);
    let verdict = dispatch_action(
        ActionContext { quota, now, at, action, reservations: Some(&mut reservations) },
        counter,
    );
    if !reservations.0.is_empty() {
        *counter.reservations() = reservations;
    }
    verdict.expect("the caller has exclusive access to the counter")
}

/// Applies a charge or a dry run to a built-in rate algorithm. Returns `None` if `counter` was
/// written concurrently or must be rebased.
#[inline(always)]
pub fn try_apply_action(
    quota: &Quota,
    counter: &mut impl CounterAccess,
    now: Millis,
    action: Action,
) -> Option<Verdict> {
    let mut at = now;
    if counter.state().at > now {
        std::hint::cold_path();
        at = counter.state().at;
        if rebase::is_needed(at, now) {
            return None;
        }
    }
    dispatch_action(ActionContext { quota, now, at, action, reservations: None }, counter)
}

#[inline(always)]
fn dispatch_action(
    context: ActionContext<'_>,
    counter: &mut impl CounterAccess,
) -> Option<Verdict> {
    let ActionContext { quota, at, action, .. } = context;
    let state = if action == Action::Reset { State::default() } else { counter.state() };
    match quota.algorithm() {
        Algorithm::TokenBucket | Algorithm::LeakyBucket => {
            context.apply(Bucket::new(quota, state, at), counter)
        }
        Algorithm::IntervalBucket => context.apply(IntervalBucket::new(quota, state, at), counter),
        Algorithm::FixedWindow => context.apply(FixedWindow::new(quota, state, at), counter),
        Algorithm::SlidingWindowCounter => {
            context.apply(SlidingCounter::new(quota, state, at), counter)
        }
        Algorithm::SlidingWindowLog => {
            let log = &mut counter.extended().log;
            if action == Action::Reset {
                *log = Log::default();
            }
            let (verdict, record) =
                context.evaluate_action(SlidingLog::new(quota, log, at), || true)?;
            record.into_iter().for_each(|record| counter.write(record));
            Some(verdict)
        }
        Algorithm::Custom(_) | Algorithm::Concurrent | Algorithm::Timer => None,
    }
}

struct ActionContext<'a> {
    quota: &'a Quota,
    now: Millis,
    /// The later of `now` and the counter's last write.
    at: Millis,
    action: Action,
    /// `None` for a `Charge` or a `Look`, which need no reservations.
    reservations: Option<&'a mut Reservations>,
}

impl ActionContext<'_> {
    #[inline(always)]
    fn apply(self, usage: impl Usage, counter: &mut impl CounterAccess) -> Option<Verdict> {
        let (verdict, record) = self.evaluate_action(
            usage,
            #[inline(always)]
            || counter.prepare_write(),
        )?;
        if let Some(record) = record {
            counter.write(record);
        }
        Some(verdict)
    }

    #[inline(always)]
    fn evaluate_action(
        self,
        mut usage: impl Usage,
        prepare_write: impl FnOnce() -> bool,
    ) -> Option<(Verdict, Option<Record>)> {
        let Self { quota, now, at, action, reservations } = self;
        let delay = match action {
            Action::Charge(cost) | Action::Look(cost) | Action::Hold { cost, .. } => {
                if cost > quota.capacity() {
                    return Some((build_verdict(&usage, Fit::Never, 0, at), None));
                } else if !usage.fits(cost) {
                    // A clock that is slightly behind the counter has to reach it before usage expires.
                    let wait_ms = at.since(now) + usage.get_wait_ms(cost);
                    return Some((build_verdict(&usage, Fit::Later, wait_ms, at), None));
                } else if cost == 0 {
                    return Some((build_verdict(&usage, Fit::Now, 0, at), None));
                } else if let Action::Look(_) = action {
                    return Some((build_verdict(&usage, Fit::Now, usage.delay(), at), None));
                }
                prepare_write().then_some(())?;
                let delay = usage.delay();
                usage.charge(cost);
                if let (Action::Hold { ticket, .. }, Some(reservations)) = (action, reservations) {
                    usage.add_reservation(ticket, cost, reservations);
                }
                delay
            }
            Action::Adjust { charged, owed, charged_at, ticket } => {
                let debt = owed.saturating_sub(charged);
                let charged = charged.min(get_max_refund(quota));
                usage.refund(
                    Refund { charged, amount: charged.saturating_sub(owed), charged_at, ticket },
                    reservations?,
                );
                add_debt(&mut usage, quota, debt, MAX_EXACT);
                0
            }
            Action::Overdraw(cost) => {
                add_debt(&mut usage, quota, cost, get_overdraft_ceiling(quota));
                0
            }
            Action::Reset => 0,
            Action::Renew { .. } | Action::Expect(_) | Action::Start(_) => {
                return Some((build_verdict(&usage, Fit::Now, 0, at), None));
            }
        };
        let verdict = build_verdict(&usage, Fit::Now, delay, at);
        Some((verdict, Some(Record { state: usage.state(), expires: at + verdict.reset_ms })))
    }
}

/// Charges as much of `debt` as keeps the usage within `max_usage`.
fn add_debt(usage: &mut impl Usage, quota: &Quota, debt: u64, max_usage: u64) {
    let debt = debt.min(usage.get_max_debt(max_usage));
    // A limit of 0 would never pay a debt off.
    if debt > 0 && quota.count() > 0 {
        usage.charge(debt);
    }
}

#[inline(always)]
fn build_verdict(usage: &impl Usage, fit: Fit, wait_ms: u64, at: Millis) -> Verdict {
    let (reset_ms, remaining) = (usage.reset_after(), usage.remaining());
    Verdict { fit, remaining, wait_ms, reset_ms, at, degraded: false }
}

/// Divides `amount` by `rate`, rounding up. In the initial state both are 0.
#[inline]
fn steps_to_drain(amount: u64, rate: u64) -> u64 {
    amount.div_ceil(rate.max(1))
}
