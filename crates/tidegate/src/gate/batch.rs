//! Many decisions in one call, which share their round trips to the store and the database.

use std::time::Duration;

use super::{Execution, Gate, Options};
use crate::check::Check;
use crate::decision::Decision;
use crate::error::CheckError;
use crate::policy::{Evaluation, EvaluationArena};

/// The most checks that batches have in flight. It is enough for several full calls to the store, and
/// keeps batches from filling its queue or delaying single checks.
pub const MAX_CHECKS_IN_FLIGHT: u32 = 8_192;
/// After this long a batch proceeds without permits, and the store's queue accepts or refuses it.
const PERMIT_TIMEOUT: Duration = Duration::from_secs(5);

impl Gate {
    /// Decides on each check separately, in order.
    ///
    /// # Errors
    ///
    /// Fails as [`check`](Self::check) does if any check is invalid, and then charges none of them.
    pub async fn check_each(&self, checks: &[Check<'_>]) -> Result<Vec<Decision>, CheckError> {
        // This comes first, so that a batch that has to wait uses no memory or CPU time yet.
        let _permits = self.acquire_batch_permits(checks.len()).await;
        let active = self.load_policy();
        let mut arenas = Vec::new();
        arenas.resize_with(checks.len(), EvaluationArena::default);
        let mut evaluations = Vec::from_iter(arenas.iter_mut().map(Evaluation::new));
        for (index, (check, evaluation)) in checks.iter().zip(&mut evaluations).enumerate() {
            active
                .policy
                .evaluate(check, 0, evaluation)
                .map_err(|error| error.with_index(index))?;
        }

        let options = &Options::DEFAULT;
        let mut lookups = Vec::new();
        for (index, evaluation) in evaluations.iter_mut().enumerate() {
            if !self.try_resolve_limits(&active, evaluation, options, &mut { options.clock }) {
                lookups.push((index, self.start_subject_lookups(evaluation)));
            }
        }
        for (index, lookups) in lookups {
            lookups.resolve_limits(self, &mut evaluations[index], options).await;
        }

        let mut decisions = Vec::with_capacity(checks.len());
        // A hold's id is encrypted with the shared store's secret, even if all its rules are local.
        let may_wait = self.has_shared_store()
            || evaluations.iter().any(|evaluation| self.may_wait(evaluation));
        let executions = evaluations.iter_mut();
        let executions =
            executions.map(|evaluation| Execution::new(self, &active, evaluation, options));
        if !may_wait {
            decisions.extend(executions.map(|mut execution| execution.complete_now()));
            return Ok(decisions);
        }

        let mut executions = Vec::from_iter(executions);
        charge_in_order(&mut executions).await;
        for execution in &mut executions {
            decisions.push(execution.decide().await);
        }
        for (execution, decision) in executions.iter_mut().zip(&mut decisions) {
            execution.finish(decision).await;
        }
        Ok(decisions)
    }

    /// Waits, in order of arrival, until `check_count` more checks may be sent to the shared store. It
    /// does not wait for a store that is failing.
    async fn acquire_batch_permits(&self, check_count: usize) -> Option<impl Sized> {
        let store = self.store()?;
        let permit_count = check_count.min(MAX_CHECKS_IN_FLIGHT as usize) as u32;
        match self.0.batch_permits.try_acquire(permit_count) {
            None if store.status().error.is_none() => {
                self.0.batch_permits.acquire(permit_count, PERMIT_TIMEOUT).await
            }
            permits => permits,
        }
    }
}

/// Sends every transaction before it awaits any. The exception is a check that a local limit would
/// refuse while earlier charges may still be refunded: it waits for those first.
async fn charge_in_order(mut executions: &mut [Execution<'_, '_>]) {
    while !executions.is_empty() {
        let mut has_tentative_charges = false;
        let mut started_count = 0;
        for execution in &mut *executions {
            if has_tentative_charges && !execution.has_local_capacity() {
                break;
            }
            execution.start_charges();
            has_tentative_charges |= execution.has_tentative_charges();
            started_count += 1;
        }
        let started;
        (started, executions) = executions.split_at_mut(started_count);
        for execution in started {
            execution.await_charges().await;
        }
    }
}
