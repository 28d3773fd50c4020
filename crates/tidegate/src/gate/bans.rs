//! Counts a rule's refusals of a key as violations, and bans the key after the last.

use super::{Execution, Gate, HoldMode};
use crate::policy::{BanMeters, RuleView};
use crate::runtime::with_deadline;
use crate::store::{Action, Fit, Operation, Phase, Verdict, all_fit};

impl Execution<'_, '_> {
    /// Records a violation under each rule that refused the request and has a ban.
    pub(super) async fn record_violations(&mut self) {
        for rule_index in 0..self.evaluation.rules.len() {
            let view = self.evaluation.get_rule(rule_index);
            // A proxy reports no status, so the attempts that exhausted the limit may have succeeded.
            if self.options.hold_mode == HoldMode::Disabled && !view.rule().charge_on.is_empty() {
                continue;
            }
            let Some((ban, timer)) = find_violation(view) else { continue };
            let recording = self.gate.record_violation(view.is_shared(), ban, view.key(), timer);
            let Some(timer) = with_deadline(self.options.deadline, recording).await.flatten()
            else {
                continue;
            };
            if let Some(listener) = &self.gate.0.extensions.ban_listener {
                listener.record_ban(self.gate, self.policy(), view, timer.wait_ms);
            }
            let timer_index = view.matched.limits.end as usize - 1;
            self.evaluation.limits[timer_index].verdict = Some(timer);
        }
    }
}

/// Returns the rule's ban and its timer's verdict, if the rule refused a key that is not yet banned.
fn find_violation<'a>(view: RuleView<'_, 'a>) -> Option<(&'a BanMeters, Verdict)> {
    let ban = view.rule().ban.as_deref()?;
    let (timer, limits) = view.limits().split_last()?;
    let timer = timer.verdict?;
    let verdicts = || limits.iter().flat_map(|entry| &entry.verdict);
    let is_violation = timer.fit == Fit::Now
        && !all_fit(verdicts())
        && verdicts().all(|verdict| !verdict.degraded)
        && !view.matched.is_peek;
    is_violation.then_some((ban, timer))
}

impl Gate {
    /// Counts one violation of `key`, whose ban timer gave the verdict `timer`. Returns the timer's new
    /// verdict if the key is now banned.
    async fn record_violation(
        &self,
        is_shared: bool,
        ban: &BanMeters,
        key: &[u8],
        timer: Verdict,
    ) -> Option<Verdict> {
        let to_operation = |(meter, action)| Operation { meter, key, action };
        let charges = [(&ban.throttle, Action::Charge(1)), (&ban.violations, Action::Charge(1))];
        let reply = self.apply(is_shared, &charges.map(to_operation));
        let [throttle, violations] = *reply.await.ok()? else { return None };
        // An overflow counter of a full table is shared by unrelated keys, so it must ban none of them.
        if throttle.fit != Fit::Now || violations.remaining > 0 || violations.degraded {
            return None;
        }
        let duration_ms = ban.get_duration_ms(timer.remaining);
        let start = [
            (&ban.timer, Action::Expect(Phase::Stopped)),
            (&ban.timer, Action::Start(duration_ms)),
            (&ban.violations, Action::Reset),
        ];
        let reply = self.apply(is_shared, &start.map(to_operation));
        let previous = *reply.await.ok()?.first().filter(|verdict| !verdict.degraded)?;
        // Another decision may have started the ban in the meantime.
        let wait_ms = if previous.fit == Fit::Now { duration_ms } else { previous.wait_ms };
        if is_shared && let Some(store) = self.fallback_store() {
            store.record_ban(&ban.timer, key, wait_ms);
        }
        Some(Verdict { fit: Fit::Later, wait_ms, degraded: timer.degraded, ..previous })
    }
}
