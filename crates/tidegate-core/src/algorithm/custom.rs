//! Custom rate-limiting algorithms.
//!
//! Implement [`CustomAlgorithm`], and [`register`] it before reading any rules that name it.
//!
//! ```
//! use tidegate::custom::{Adjustment, Charge, CustomAlgorithm, MAX_NUMBER, State, register};
//! use tidegate::{Limit, Limiter, Millis, Quota};
//!
//! /// Counts charges, and resets the count after a full period without one.
//! struct UntilQuiet;
//!
//! impl CustomAlgorithm for UntilQuiet {
//!     fn charge(&self, quota: &Quota, state: State, now: Millis, cost: u64) -> Charge {
//!         if cost <= self.remaining(quota, state, now) {
//!             Charge::Allow([state[0] + cost, now.0])
//!         } else {
//!             Charge::RetryAt(self.expiry(quota, state))
//!         }
//!     }
//!
//!     fn remaining(&self, quota: &Quota, [used, _]: State, _: Millis) -> u64 {
//!         quota.capacity().saturating_sub(used)
//!     }
//!
//!     fn adjust(&self, _: &Quota, [used, last]: State, now: Millis, change: Adjustment) -> State {
//!         let next = (used + change.owed).saturating_sub(change.charged).min(MAX_NUMBER);
//!         [next, if change.owed > change.charged { now.0 } else { last }]
//!     }
//!
//!     fn expiry(&self, quota: &Quota, [_, last]: State) -> Millis {
//!         Millis(last) + quota.period_ms()
//!     }
//! }
//!
//! let algorithm = register("until-quiet", UntilQuiet)?;
//! let limiter = Limiter::new(Limit::new("2/1m", algorithm)?);
//! assert_eq!([1, 2, 3].map(|_| limiter.check("alice").is_allowed()), [true, true, false]);
//! # Ok::<(), tidegate::Invalid>(())
//! ```

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::OnceLock;

pub use tidegate_limit::Custom;
use tidegate_limit::{Algorithm, Invalid, MAX_CUSTOM_ALGORITHMS, MAX_EXACT, Quota};

use super::{Action, CounterAccess, Fit, Record, Reservation, Verdict};
use crate::base::clock::Millis;

/// A key's usage, as two numbers whose meaning the algorithm defines. The initial state is `[0,
/// 0]`.
pub type State = [u64; 2];

/// The maximum value of each number in a [`State`]: 2^53. Times in milliseconds are below it.
pub const MAX_NUMBER: u64 = MAX_EXACT;

/// A rate-limiting algorithm.
///
/// The methods must be fast and pure: they run under the counter's lock, possibly several times per
/// decision, and a state that they return may be discarded. `now` never decreases for a state:
/// after the clock steps back, it runs ahead by the step until the state expires. If a method
/// panics or returns a number above [`MAX_NUMBER`], the request is refused as
/// [`Never`](crate::base::decision::Reason::Never) and the state is unchanged.
pub trait CustomAlgorithm: Send + Sync + 'static {
    /// Evaluates `cost`, which is between 1 and the capacity of `quota`.
    fn charge(&self, quota: &Quota, state: State, now: Millis, cost: u64) -> Charge;

    /// Returns the largest cost that would be allowed at `now`.
    fn remaining(&self, quota: &Quota, state: State, now: Millis) -> u64;

    /// Returns the state after correcting an earlier charge. It is called to settle a hold, and to
    /// refund a charge when a limit on another engine refuses or a wait is cancelled.
    fn adjust(&self, quota: &Quota, state: State, now: Millis, adjustment: Adjustment) -> State;

    /// Returns the time at which `state` becomes equivalent to the initial state. From then on the
    /// key has `[0, 0]`, and a store may evict it. It is not called for the initial state.
    fn expiry(&self, quota: &Quota, state: State) -> Millis;
}

/// The result of [`CustomAlgorithm::charge`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Charge {
    /// The cost fits, and this is the next state.
    Allow(State),
    /// The cost does not fit until this time. The state is unchanged.
    RetryAt(Millis),
}

/// A correction of an earlier charge.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Adjustment {
    /// The cost that was charged.
    pub charged: u64,
    /// The actual cost, at most [`MAX_NUMBER`]. Below `charged` it is a refund. Above it, it is
    /// debt, which may exceed the capacity.
    pub owed: u64,
    /// The time of the charge.
    pub charged_at: Millis,
}

static ALGORITHMS: [OnceLock<Box<dyn CustomAlgorithm>>; MAX_CUSTOM_ALGORITHMS] =
    [const { OnceLock::new() }; MAX_CUSTOM_ALGORITHMS];

/// Registers `algorithm`, so that this process's rules can select it with `algorithm: NAME`.
/// Counters are stored under `name`, so use a new name when the meaning of the state changes.
///
/// # Errors
///
/// Fails if `name` is malformed or already in use, or if too many algorithms are registered.
pub fn register(name: &str, algorithm: impl CustomAlgorithm) -> Result<Algorithm, Invalid> {
    let install = |index: usize| _ = ALGORITHMS[index].set(Box::new(algorithm));
    Custom::register(name, install).map(Algorithm::Custom)
}

pub(super) fn apply_action(
    custom: Custom,
    quota: &Quota,
    counter: &mut impl CounterAccess,
    now: Millis,
    action: Action,
) -> Verdict {
    let algorithm =
        &**ALGORITHMS[custom.index()].get().expect("only `register` creates a `Custom`");
    let super::State { at, used, extra } = counter.state();
    let at = at.max(now);
    let clock_offset_ms = get_clock_offset(counter);
    // A panic would otherwise terminate the task that serves every other key of a shared store.
    let outcome = catch_unwind(AssertUnwindSafe(|| {
        let create_context = |clock_offset_ms: u64| {
            let [now, at] = [now, at].map(|time| (time + clock_offset_ms).min(Millis::LATEST));
            ActionContext { algorithm, quota, now, at, clock_offset_ms }
        };
        let mut context = create_context(clock_offset_ms);
        let mut state = [used, extra];
        // The verdict must not depend on whether the store has evicted an expired key yet.
        if context.get_reset_ms(state) == 0 {
            context = create_context(0);
            state = State::default();
        }
        (context.apply(state, action), context.clock_offset_ms)
    }));
    let Ok(((verdict, next), next_offset_ms)) = outcome else {
        let fit = Fit::Never;
        return Verdict { fit, remaining: 0, wait_ms: 0, reset_ms: 0, at, degraded: false };
    };
    if let Some([used, extra]) = next {
        if next_offset_ms != clock_offset_ms {
            counter.extended().reservations = None;
        }
        let state = super::State { at, used, extra };
        counter.write(Record { state, expires: at + verdict.reset_ms });
    }
    Verdict { at, ..verdict }
}

/// Returns how far the algorithm's time for this counter is ahead of the store's.
///
/// A custom state is opaque and cannot be rebased, so its time continues from where it was instead.
/// The offset is stored as the counter's only reservation, which every format supports.
fn get_clock_offset(counter: &mut impl CounterAccess) -> u64 {
    if !counter.has_extended() {
        return 0;
    }
    let reservation =
        counter.extended().reservations.as_ref().and_then(|reservations| reservations.0.front());
    reservation.map_or(0, |reservation| reservation.at.min(Millis::LATEST).0)
}

/// Adds `step_ms` to the counter's [clock offset](get_clock_offset).
pub(super) fn add_clock_offset(counter: &mut impl CounterAccess, step_ms: u64) {
    let offset = Millis(get_clock_offset(counter) + step_ms).min(Millis::LATEST);
    counter.reservations().0 = [Reservation { id: 0, at: offset, level: 0 }].into();
}

struct ActionContext<'a> {
    algorithm: &'a dyn CustomAlgorithm,
    quota: &'a Quota,
    now: Millis,
    /// The later of `now` and the counter's last write.
    at: Millis,
    /// How far `now` and `at` are ahead of the store's clock.
    clock_offset_ms: u64,
}

impl ActionContext<'_> {
    /// Returns the verdict of `action`, and the state to store if it changed.
    fn apply(&self, state: State, action: Action) -> (Verdict, Option<State>) {
        let Self { algorithm, quota, now, at, clock_offset_ms } = *self;
        let adjust = |charged: u64, owed: u64, charged_at: Millis| {
            let charged_at = (charged_at.min(at) + clock_offset_ms).min(at);
            let adjustment = Adjustment { charged, owed: owed.min(MAX_NUMBER), charged_at };
            algorithm.adjust(quota, state, at, adjustment)
        };
        let unchanged = |fit, wait_ms| (self.build_verdict(state, fit, wait_ms), None);
        let next = match action {
            Action::Charge(cost) | Action::Look(cost) | Action::Hold { cost, .. } if cost > 0 => {
                if cost > quota.capacity() {
                    return unchanged(Fit::Never, 0);
                }
                match algorithm.charge(quota, state, at, cost) {
                    Charge::Allow(next) => next,
                    Charge::RetryAt(retry_at) => {
                        return unchanged(
                            Fit::Later,
                            retry_at.min(Millis::LATEST).max(at + 1).since(now),
                        );
                    }
                }
            }
            Action::Adjust { charged, owed, charged_at, .. } => adjust(charged, owed, charged_at),
            Action::Overdraw(cost) => adjust(0, cost, at),
            Action::Reset => State::default(),
            _ => return unchanged(Fit::Now, 0),
        };
        let name = quota.algorithm().name();
        assert!(
            next.iter().all(|&number| number <= MAX_NUMBER),
            "the algorithm `{name}` returned a number above 2^53"
        );
        // This also runs for a dry run: a cost that was found to fit must not panic after the
        // transaction's other counters have been charged.
        let verdict = self.build_verdict(next, Fit::Now, 0);
        if let Action::Look(_) = action { unchanged(Fit::Now, 0) } else { (verdict, Some(next)) }
    }

    fn get_reset_ms(&self, state: State) -> u64 {
        if state == State::default() {
            return 0;
        }
        self.algorithm.expiry(self.quota, state).min(Millis::LATEST).since(self.at)
    }

    fn build_verdict(&self, state: State, fit: Fit, wait_ms: u64) -> Verdict {
        let Self { algorithm, quota, at, .. } = *self;
        let reset_ms = self.get_reset_ms(state);
        let state = if reset_ms == 0 { State::default() } else { state };
        let remaining = algorithm.remaining(quota, state, at).min(quota.capacity());
        Verdict { fit, remaining, wait_ms, reset_ms, at, degraded: false }
    }
}
