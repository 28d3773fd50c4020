//! Holds: charges that are corrected, and slots that are released, when the work ends.
//!
//! A [`HoldRecord`](record::HoldRecord) lists what a decision charged. In this process a [`Hold`] owns
//! it, and so settles it once. For other callers it is encrypted into an id, and a marker in the store
//! lets it be settled once.

mod guard;
mod id;
mod pending;
mod record;
mod settlement;

use std::time::Duration;

pub use guard::Hold;
pub use pending::PendingHold;
use record::{PendingTransactions, Stage};
pub use settlement::Settlement;
use smallvec::SmallVec;

use super::{Execution, Gate, HoldMode, Options};
use crate::check::Check;
use crate::decision::Decision;
use crate::error::CheckError;
use crate::policy::{DEFAULT_HOLD_MS, Evaluation, EvaluationArena, validate_hold_duration};
use crate::store::{Fit, Verdict};

impl Gate {
    /// Decides on one request, and holds what it charged until the [`Hold`] is settled or dropped.
    /// A refusal's hold is empty.
    ///
    /// ```
    /// use tidegate::policy::{By, Policy, Rule};
    /// use tidegate::{Check, Gate, Settlement};
    ///
    /// # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
    /// let tokens = Rule::new("tokens", By::new(["user"])?, "1000/1d".parse()?)?;
    /// let gate = Gate::builder().policy(Policy::builder().rule(tokens)?.build()).build();
    /// let alice = Check::new().with("user", "alice");
    ///
    /// let (decision, hold) = gate.hold(&alice.clone().cost(400)).await?;
    /// assert_eq!(decision.remaining(), 600);
    /// hold.settle(Settlement::new().cost(150)).await?;
    /// assert_eq!(gate.check(&alice.cost(0)).await?.remaining(), 850);
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// Fails if `check` is invalid, as for [`check`](Self::check).
    pub async fn hold(&self, check: &Check<'_>) -> Result<(Decision, Hold), CheckError> {
        self.hold_with_mode(check, HoldMode::ByGuard).await
    }

    pub(super) async fn hold_with_mode(
        &self,
        check: &Check<'_>,
        hold_mode: HoldMode,
    ) -> Result<(Decision, Hold), CheckError> {
        let active = self.load_policy();
        let mut arena = EvaluationArena::default();
        let mut evaluation = Evaluation::new(&mut arena);
        evaluation.hold_for_ms = Some(DEFAULT_HOLD_MS);
        evaluation.has_detail = hold_mode == HoldMode::Waiting;
        active.policy.evaluate(check, 0, &mut evaluation)?;
        let options = Options { hold_mode, ..Options::DEFAULT };
        let mut execution = Execution::new(self, &active, &mut evaluation, &options);
        Ok((execution.run().await, execution.hold))
    }

    /// Settles the hold with the [id](Decision::hold) `id`, from any node. Returns `false` if it was
    /// already settled, or expired over an hour ago.
    ///
    /// # Errors
    ///
    /// Fails if `id` or `settlement` is invalid, or if the store fails. After a store failure it is safe
    /// to retry; this node also applies the settlement by itself when the store recovers.
    pub async fn settle(&self, id: &str, settlement: &Settlement) -> Result<bool, CheckError> {
        let record = self.decrypt_hold_id(id).await?;
        record.validate(self, settlement)?;
        if record.marker.is_none() {
            return Ok(record.check_unsettled_locally(self, true)
                && was_unsettled(record.settle(self, settlement, Stage::Unregistered)).await);
        }
        let markers = await_markers(record.settle(self, settlement, Stage::OnTime)).await?;
        let mut is_settled = markers.iter().any(|marker| marker.fit == Fit::Now);
        if markers.iter().any(|marker| marker.fit != Fit::Now && marker.remaining > 0) {
            let markers = await_markers(record.settle(self, settlement, Stage::Late)).await?;
            is_settled |= markers.iter().any(|marker| marker.fit == Fit::Now);
        }
        Ok(is_settled)
    }

    /// Makes the hold with the [id](Decision::hold) `id` last for `duration` from now, or 30 s if that is
    /// `None`. Returns `false` if it has been settled or has expired.
    ///
    /// # Errors
    ///
    /// Fails if `id` or `duration` is invalid, or if the store fails.
    pub async fn renew(&self, id: &str, duration: Option<Duration>) -> Result<bool, CheckError> {
        let for_ms = duration.map_or(Ok(DEFAULT_HOLD_MS), validate_hold_duration)?;
        let record = self.decrypt_hold_id(id).await?;
        if record.marker.is_none() {
            return Ok(record.check_unsettled_locally(self, false)
                && was_unsettled(record.renew(self, for_ms, Stage::Unregistered)).await);
        }
        let markers = await_markers(record.renew(self, for_ms, Stage::OnTime)).await?;
        Ok(markers.iter().all(|marker| marker.fit == Fit::Now))
    }
}

/// Awaits the transactions of an id from an outage, and returns `false` if the store knows that it was
/// already settled. While the store is unavailable, this node's own record decides.
async fn was_unsettled(transactions: PendingTransactions) -> bool {
    let markers = await_markers(transactions).await;
    markers.map_or(true, |markers| markers.iter().any(|marker| marker.fit == Fit::Now))
}

/// Returns the first verdict of each transaction. It awaits them all even after an error, as one that is
/// dropped may never be sent.
async fn await_markers(
    transactions: PendingTransactions,
) -> Result<SmallVec<Verdict, 1>, CheckError> {
    let mut results = SmallVec::<_, 1>::new();
    for reply in transactions {
        results.push(reply.await.map(|verdicts| verdicts.first().copied()));
    }
    results
        .into_iter()
        .filter_map(Result::transpose)
        .collect::<Result<_, _>>()
        .map_err(CheckError::from_store)
}
