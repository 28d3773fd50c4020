//! Applies a transaction whose keys are in several Cluster slots, which one script cannot access.
//!
//! Each slot's part is atomic. If one part is refused or fails, the others are refunded. That can
//! briefly refuse another request too early, but it never admits too much.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::Shared;
use crate::store::hashed_operation::HashedOperations;
use crate::store::remote::{JobResult, Timing};
use crate::store::{StoreError, Verdicts, all_fit};

/// The operations of one slot, with their indices in the transaction.
struct SlotTransaction {
    indices: Vec<usize>,
    ops: HashedOperations,
}

pub fn apply_across_slots(
    shared: Arc<Shared>,
    ops: HashedOperations,
    timing: Timing,
) -> impl Future<Output = JobResult> {
    let mut parts = BTreeMap::<u16, SlotTransaction>::new();
    for (index, op) in ops.into_iter().enumerate() {
        let part = parts.entry(op.slot()).or_insert_with(|| SlotTransaction {
            indices: Vec::new(),
            ops: HashedOperations::new(),
        });
        part.indices.push(index);
        part.ops.push(op);
    }
    let mut replies = Vec::new();
    let mut unsent = Vec::new();
    for part in parts.into_values() {
        match shared.remote.get_refusal(&part.ops, timing.queued_at) {
            Some(verdicts) => replies.push((part, Ok(verdicts))),
            None => unsent.push(part),
        }
    }
    // Otherwise a flood of refused requests would repeatedly charge and refund the limits that it
    // shares.
    if !replies.is_empty() {
        let ops = unsent.iter_mut().flat_map(|part| &mut part.ops);
        ops.for_each(|op| op.action = op.action.dry_run());
    }
    let send = |part: SlotTransaction| (shared.send(part.ops.clone(), timing), part);
    let sent: Vec<_> = unsent.into_iter().map(send).collect();

    async move {
        for (reply, part) in sent {
            replies.push((part, reply.await));
        }
        let mut errors = replies.iter().filter_map(|(_, result)| result.as_ref().err());
        // A failed server takes precedence over an overloaded one.
        let error = errors.clone().find(|error| !error.is_overloaded()).or_else(|| errors.next());
        match error.map(StoreError::without_late_reply) {
            Some(error) => Err(error.with_late_reply(Box::pin(merge_results(shared, replies)))),
            None => merge_results(shared, replies).await,
        }
    }
}

/// Awaits any late replies, and refunds the parts that passed unless all did.
async fn merge_results(
    shared: Arc<Shared>,
    replies: Vec<(SlotTransaction, JobResult)>,
) -> JobResult {
    let mut results = Vec::new();
    let mut failure = None::<StoreError>;
    for (part, result) in replies {
        let result = match result {
            Err(error) => error.resolve().await,
            result => result,
        };
        match result {
            Ok(verdicts) => results.push((part, verdicts)),
            Err(error) if failure.is_none() || error.may_have_run() => failure = Some(error),
            Err(_) => {}
        }
    }
    if failure.is_some() || !results.iter().all(|(_, verdicts)| all_fit(verdicts)) {
        refund_passed_parts(&shared, &mut results).await?;
    }
    if let Some(error) = failure {
        return Err(error);
    }
    let indexed =
        results.into_iter().flat_map(|(part, verdicts)| part.indices.into_iter().zip(verdicts));
    Ok(BTreeMap::from_iter(indexed).into_values().collect())
}

/// Replaces the verdicts of each part that was charged with those of its refund.
async fn refund_passed_parts(
    shared: &Shared,
    results: &mut [(SlotTransaction, Verdicts)],
) -> Result<(), StoreError> {
    let timing = shared.remote.start_timing(None);
    let mut refunds = Vec::new();
    for (part, verdicts) in results.iter_mut().filter(|(_, verdicts)| all_fit(verdicts)) {
        let undo: HashedOperations =
            part.ops.iter().zip(&*verdicts).map(|(op, verdict)| op.undo(verdict)).collect();
        if undo.iter().any(|op| op.action.is_edit()) {
            refunds.push((shared.send(undo, timing), verdicts));
        }
    }
    let mut outcome = Ok(());
    for (refund, verdicts) in refunds {
        match refund.await {
            Ok(refunded) => *verdicts = refunded,
            Err(error) => outcome = Err(StoreError::unanswered(error)),
        }
    }
    outcome
}
