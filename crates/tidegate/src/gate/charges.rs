//! Turns a decision's limits into store operations.

use smallvec::SmallVec;
use tidegate_limit::Algorithm;

use super::Gate;
use super::hold::PendingHold;
use crate::error::CheckError;
use crate::policy::{Evaluation, LimitEntry, MatchedRule};
use crate::store::{Action, Operation, Phase};

pub type Operations<'a> = SmallVec<Operation<'a>, 8>;

/// Returns the action that charges a limit of `matched`, unless the decision opens a hold.
#[inline(always)]
pub fn get_charge_action(matched: &MatchedRule<'_>, algorithm: Algorithm) -> Action {
    match algorithm {
        Algorithm::Timer => Action::Expect(Phase::Stopped),
        Algorithm::Concurrent => Action::Charge(u64::from(!matched.is_peek)),
        // Only a dry run has a cost and charges nothing.
        _ if matched.is_peek && matched.cost > 0 => Action::Look(matched.cost),
        _ => Action::Charge(matched.cost),
    }
}

/// Returns the charge of each selected limit, followed by the markers of `hold`.
#[inline(always)]
pub fn build_charges<'e>(
    evaluation: &'e Evaluation<'_>,
    is_selected: impl Fn(&LimitEntry<'_>) -> bool,
    hold: Option<&'e PendingHold>,
) -> Operations<'e> {
    let mut operations = Operations::new();
    for entry in evaluation.select_limits(is_selected) {
        operations.push(entry.operation);
    }
    if let Some(hold) = hold {
        hold.push_markers(&mut operations);
    }
    operations
}

/// Returns, for each selected limit, an operation that gives its charge's verdict and changes nothing.
pub fn build_dry_runs<'e>(
    evaluation: &'e Evaluation<'_>,
    is_selected: impl Fn(&LimitEntry<'_>) -> bool,
) -> Operations<'e> {
    let charges = evaluation.select_limits(is_selected).map(|entry| entry.operation);
    charges.map(|charge| Operation { action: charge.action.dry_run(), ..charge }).collect()
}

impl Gate {
    /// Fills in the verdicts of `evaluation`, whose limits must be resolved, without charging, logging or
    /// notifying observers.
    pub(crate) async fn dry_run(&self, evaluation: &mut Evaluation<'_>) -> Result<(), CheckError> {
        for is_shared in [false, true] {
            let is_selected = |entry: &LimitEntry<'_>| entry.is_shared == is_shared;
            let reply = self.apply(is_shared, &build_dry_runs(evaluation, is_selected));
            evaluation.set_verdicts(is_selected, &reply.await.map_err(CheckError::from_store)?);
        }
        Ok(())
    }
}
