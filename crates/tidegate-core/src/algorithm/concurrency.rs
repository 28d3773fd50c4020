//! The `N concurrent` algorithm: each hold occupies one slot until it is settled or expires.

use super::{Action, CounterAccess, Fit, Record, Reservation, State, Verdict};
use crate::base::clock::Millis;
use tidegate_limit::Quota;

/// The state's `used` counts slots that have no reservation. Only a summary from Redis has any.
pub(super) fn apply_action(
    quota: &Quota,
    counter: &mut impl CounterAccess,
    now: Millis,
    action: Action,
) -> Verdict {
    let State { at, used: unlisted, .. } = counter.state();
    let (at, capacity) = (at.max(now), quota.capacity());
    let slots = &mut counter.reservations().0;
    slots.drain(..slots.partition_point(|slot| slot.at <= at));
    let requested =
        if let Action::Look(cost) = action { cost } else { action.charge_cost().unwrap_or(0) }
            .min(1);
    let (fit, wait_ms) = match (unlisted + slots.len() as u64 + requested).saturating_sub(capacity)
    {
        _ if requested > capacity => (Fit::Never, 0),
        excess @ 1.. if !action.is_edit() => {
            // The slot is missing only if the counter is corrupt.
            let next_to_expire = slots.get((excess - 1).saturating_sub(unlisted) as usize);
            (Fit::Later, next_to_expire.map_or(1, |slot| slot.at.since(now)))
        }
        _ => (Fit::Now, 0),
    };
    let mut remove =
        |id| slots.iter().position(|slot| slot.id == id).and_then(|index| slots.remove(index));
    let acquired = match action {
        Action::Hold { cost: 1.., ticket, for_ms } if fit == Fit::Now => Some((ticket, for_ms)),
        Action::Renew { ticket, for_ms } => remove(ticket).map(|_| (ticket, for_ms)),
        Action::Adjust { ticket, .. } => remove(ticket).and(None),
        Action::Reset => {
            slots.clear();
            None
        }
        _ => None,
    };
    if let Some((id, for_ms)) = acquired {
        let slot = Reservation { id, at: at + for_ms, level: 0 };
        slots.insert(slots.partition_point(|other| other.at <= slot.at), slot);
    }
    let remaining = capacity.saturating_sub(unlisted + slots.len() as u64);
    let reset_ms = slots.back().map_or(0, |last| last.at.since(at));
    if acquired.is_some() || action.is_edit() {
        counter.write(Record {
            state: State { at, used: unlisted, extra: 0 },
            expires: at + reset_ms,
        });
    }
    Verdict { fit, remaining, wait_ms, reset_ms, at, degraded: false }
}
