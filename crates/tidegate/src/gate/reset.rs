//! Resets counters.

use super::charges::Operations;
use super::{Gate, Options};
use crate::check::Check;
use crate::error::CheckError;
use crate::policy::{Engine, Evaluation, EvaluationArena};
use crate::store::{Action, Operation};

impl Gate {
    /// Clears the usage of every limit that `check` would charge, and lifts its bans. Under
    /// `engine: leased` it first waits a second, for the nodes' leases to expire.
    ///
    /// # Errors
    ///
    /// Fails if `check` is invalid, as for [`check`](Self::check), or if the store fails.
    pub async fn reset(&self, check: &Check<'_>) -> Result<(), CheckError> {
        let active = self.load_policy();
        let mut arena = EvaluationArena::default();
        let mut evaluation = Evaluation::new(&mut arena);
        active.policy.evaluate(check, 0, &mut evaluation)?;
        self.resolve_limits(&active, &mut evaluation, &Options::DEFAULT).await;

        if let Some(store) = &self.0.shared {
            let leased_counters = evaluation
                .select_limits(|entry| entry.is_shared && entry.algorithm().can_be_leased())
                .filter(|entry| entry.rule.engine == Engine::Leased)
                .map(|entry| (entry.operation.meter, entry.operation.key));
            store
                .pause_leases(Vec::from_iter(leased_counters))
                .await
                .map_err(CheckError::from_store)?;
        }
        for is_shared in [false, true] {
            let reply = self.apply(is_shared, &build_resets(&evaluation, is_shared));
            reply.await.map_err(CheckError::from_store)?;
        }
        Ok(())
    }
}

fn build_resets<'e>(evaluation: &'e Evaluation<'_>, is_shared: bool) -> Operations<'e> {
    let mut resets = Operations::new();
    for entry in evaluation.select_limits(|entry| entry.is_shared == is_shared) {
        let reset = Operation { action: Action::Reset, ..entry.operation };
        if let Some(ban) = &entry.rule.ban
            && ban.timer.id == reset.meter.id
        {
            resets.push(Operation { meter: &ban.violations, ..reset });
        }
        resets.push(reset);
    }
    resets
}
