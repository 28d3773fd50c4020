//! Waiting for a gate's capacity, to pace outbound calls.

use std::time::Duration;

use super::{Gate, Hold, HoldMode, Settlement};
use crate::check::Check;
use crate::decision::Decision;
use crate::digest;
use crate::error::CheckError;
use crate::policy::{Evaluation, EvaluationArena, RuleView};

impl Gate {
    /// Like [`hold`](Self::hold), but waits for capacity, and then for any delay. It returns the refusal
    /// as soon as an admission is impossible within `timeout`.
    ///
    /// In this process, checks on the same counters are served in order of arrival. A wait that is
    /// refused or dropped is not charged, unless it is dropped while a shared store is replying.
    ///
    /// # Errors
    ///
    /// Fails if `check` is invalid, as for [`check`](Self::check).
    pub async fn wait(
        &self,
        check: &Check<'_>,
        timeout: Duration,
    ) -> Result<(Decision, Hold), CheckError> {
        let attempt = || async {
            let (decision, mut hold) = self.hold_with_mode(check, HoldMode::Waiting).await?;
            hold.record(Settlement::cancelled());
            Ok::<_, CheckError>((decision, hold))
        };
        let queue_key = self.compute_queue_key(check)?;
        let (decision, hold) = self.0.wait_queues.wait(queue_key, timeout, attempt).await?;
        let mut hold = hold.unwrap_or_default();
        hold.record(Settlement::new());
        Ok((decision, hold))
    }

    fn compute_queue_key(&self, check: &Check<'_>) -> Result<u128, CheckError> {
        let active = self.load_policy();
        let mut arena = EvaluationArena::default();
        let mut evaluation = Evaluation::new(&mut arena);
        active.policy.evaluate(check, 0, &mut evaluation)?;
        let digest_counter = |view: RuleView<'_, '_>| {
            digest(&[view.rule().name().as_bytes(), b"\n", view.key()].concat())
        };
        Ok(evaluation.iter_rules().map(digest_counter).fold(0, u128::wrapping_add))
    }
}
