//! A timer, which counts its starts and is cleared one period after it expires.

use super::{Action, CounterAccess, Fit, Phase, Record, State, Verdict};
use crate::base::clock::Millis;
use tidegate_limit::Quota;

/// The state's `used` is the start count, and its `extra` is the timer's expiry.
pub(super) fn apply_action(
    quota: &Quota,
    counter: &mut impl CounterAccess,
    now: Millis,
    action: Action,
) -> Verdict {
    let State { at, mut used, extra } = counter.state();
    let (at, mut ends_at) = (at.max(now), Millis(extra));
    if action == Action::Reset || ends_at + quota.period_ms() <= at {
        (used, ends_at) = (0, Millis(0));
    }
    let (fit, wait_ms) = match action {
        Action::Expect(Phase::Stopped) if at < ends_at => (Fit::Later, ends_at.since(now)),
        Action::Expect(Phase::Running) if at >= ends_at => (Fit::Never, 0),
        Action::Expect(Phase::Remembered) if used == 0 => (Fit::Never, 0),
        _ => (Fit::Now, 0),
    };
    if let Action::Start(for_ms) = action {
        (used, ends_at) = (used + 1, at + for_ms);
    }
    let reset_ms = if used == 0 { 0 } else { (ends_at + quota.period_ms()).since(at) };
    if matches!(action, Action::Start(_) | Action::Reset) {
        counter
            .write(Record { state: State { at, used, extra: ends_at.0 }, expires: at + reset_ms });
    }
    Verdict { fit, remaining: used, wait_ms, reset_ms, at, degraded: false }
}
