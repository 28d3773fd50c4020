//! Queues the transactions for one Redis primary, and sends them in batches.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use tokio::time::{Instant, sleep};

use super::Shared;
use super::batch::Batch;
use super::server::{Failure, Server};
use super::url::Address;
use crate::store::hashed_operation::HashedOperation;
use crate::store::remote::{CallError, CallTimer, Job, Queue, fail, fail_with_late_reply};
use crate::store::{StoreError, Verdicts};

/// One call is in transit while Redis runs another. More calls would only make the batches smaller.
const CALLS_IN_FLIGHT: usize = 2;
/// How many times a call that is known not to have run is resent, to another server or on a new
/// connection.
const MAX_REDIRECTS: usize = 4;
const TRY_AGAIN_DELAY: Duration = Duration::from_millis(5);

#[derive(Clone)]
pub struct Dispatcher {
    pub server: Arc<Server>,
    pub queue: Queue,
}

impl Dispatcher {
    pub fn open(shared: &Arc<Shared>, address: Address) -> Self {
        let server = Arc::new(Server::new(shared.url.clone(), address, &shared.remote.options));
        let (shared, target) = (Arc::downgrade(shared), server.clone());
        let call = move |jobs| Some(dispatch(shared.upgrade()?, target.clone(), jobs));
        let queue = Queue::open(server.health.clone(), CALLS_IN_FLIGHT, call);
        Self { server, queue }
    }
}

/// Sends `jobs` unless the breaker is open, and records the outcome.
async fn dispatch(shared: Arc<Shared>, server: Arc<Server>, jobs: Vec<Job>) {
    let Some((mut jobs, mut timer)) = server.health.admit(jobs) else { return };
    let (outcome, has_timed_out) = if shared.url.is_cluster() {
        // A script's keys must share a slot. The calls are still pipelined.
        jobs.sort_by_cached_key(|job| job.ops.first().map(HashedOperation::slot));
        let mut calls = Vec::new();
        while let Some(slot) = jobs.last().map(|job| job.ops.first().map(HashedOperation::slot)) {
            let start =
                jobs.partition_point(|job| job.ops.first().map(HashedOperation::slot) < slot);
            let (slot_jobs, mut timer) = (jobs.split_off(start), timer.clone());
            let (shared, server) = (&shared, &server);
            calls.push(async move {
                (execute_batch(shared, server, slot_jobs, &mut timer).await, timer.has_expired())
            });
        }
        let results = join_all(calls).await;
        let has_timed_out = results.iter().any(|(_, has_timed_out)| *has_timed_out);
        (results.into_iter().try_for_each(|(outcome, _)| outcome), has_timed_out)
    } else {
        (execute_batch(&shared, &server, jobs, &mut timer).await, timer.has_expired())
    };
    if outcome.is_err() {
        shared.routes_are_stale.notify_one();
    }
    server.health.record(outcome, has_timed_out);
}

async fn execute_batch(
    shared: &Arc<Shared>,
    server: &Arc<Server>,
    jobs: Vec<Job>,
    timer: &mut CallTimer,
) -> Result<(), StoreError> {
    let batch = build_batch(&jobs);
    let results = match send(shared, server, &batch, timer).await {
        Ok(reply) => {
            let received_at = Instant::now();
            let mut results = Vec::with_capacity(jobs.len());
            let is_valid = batch.read_reply(&reply, |ops, verdicts, states, now| {
                let get_state = |index: usize| states[states[index].owner].counter.clone();
                shared.remote.refusal_cache.record_reply(
                    ops,
                    &verdicts,
                    get_state,
                    now,
                    received_at,
                );
                results.push(verdicts);
            });
            is_valid.map(|()| results).ok_or_else(build_mismatch_error)
        }
        Err(CallError { error, late_reply: None }) => Err(error),
        Err(CallError { error, late_reply: Some(reply) }) => {
            let (store, server) = (Arc::downgrade(shared), server.clone());
            fail_with_late_reply(jobs, &error, reply, move |jobs, reply| {
                let mut reply = reply.map_err(|error| server.interpret_late_error(&error));
                // A write to a replaced primary may not have reached its successor, where refunding
                // it would create quota.
                if reply.is_ok()
                    && !store.upgrade().is_some_and(|store| is_primary(&store, &server))
                {
                    reply =
                        Err(StoreError::unanswered("the primary was replaced before it replied"));
                }
                let results = reply.and_then(|reply| read_late_reply(&jobs, &reply));
                let _ = complete_jobs(jobs, results);
            });
            return shared.remote.record_outcome(Err(error));
        }
    };
    shared.remote.record_outcome(complete_jobs(jobs, results))
}

fn is_primary(shared: &Shared, server: &Arc<Server>) -> bool {
    shared.routes.load().dispatchers().any(|dispatcher| Arc::ptr_eq(&dispatcher.server, server))
}

/// A job with no operations is a health probe, and is omitted.
fn build_batch(jobs: &[Job]) -> Batch<'_> {
    Batch::new(jobs.iter().map(|job| &job.ops[..]).filter(|ops| !ops.is_empty()))
}

/// The states in a late reply are stale, so they are not added to the refusal cache.
fn read_late_reply(jobs: &[Job], reply: &[u8]) -> Result<Vec<Verdicts>, StoreError> {
    let mut results = Vec::new();
    let is_valid = build_batch(jobs).read_reply(reply, |_, verdicts, _, _| results.push(verdicts));
    is_valid.map(|()| results).ok_or_else(build_mismatch_error)
}

fn build_mismatch_error() -> StoreError {
    StoreError::unanswered("the reply from Redis does not match the batch")
}

fn complete_jobs(
    jobs: Vec<Job>,
    results: Result<Vec<Verdicts>, StoreError>,
) -> Result<(), StoreError> {
    match results {
        Ok(results) => {
            let mut results = results.into_iter();
            for job in jobs {
                let verdicts = if job.ops.is_empty() { None } else { results.next() };
                job.complete(Ok(verdicts.unwrap_or_default()));
            }
            Ok(())
        }
        Err(error) => {
            fail(jobs, &error);
            Err(error)
        }
    }
}

/// Sends `batch`, and retries only when it is known not to have run.
async fn send(
    shared: &Arc<Shared>,
    server: &Arc<Server>,
    batch: &Batch<'_>,
    timer: &mut CallTimer,
) -> Result<Vec<u8>, CallError<redis::RedisResult<Vec<u8>>>> {
    let (now, margin) =
        (shared.remote.clock.as_ref().map(|clock| clock.now()), shared.remote.expiry_margin());
    let write_arguments = |command: &mut redis::Cmd| {
        batch.write_arguments(command, &shared.remote.options.prefix, now, margin)
    };
    let (mut target, mut is_asking, mut redirects) = (server.clone(), false, 0);
    loop {
        let failure = match target.transact(&write_arguments, is_asking, timer).await {
            Ok(reply) => return Ok(reply),
            Err(failure) => failure,
        };
        match failure {
            Failure::Final(error) => return Err(error.into()),
            Failure::TimedOut(error, reply) => {
                return Err(CallError { error, late_reply: Some(reply) });
            }
            // The slot is being migrated. That is brief, and its owner then redirects the call.
            Failure::TryAgain(error) => {
                timer.run(sleep(TRY_AGAIN_DELAY)).await.ok_or(error)?;
                (target, is_asking, redirects) = (server.clone(), false, 0);
                continue;
            }
            Failure::Demoted(error) | Failure::Disconnected(error) if redirects > 0 => {
                return Err(error.into());
            }
            Failure::Demoted(_) | Failure::Disconnected(_) => {}
            Failure::Redirect { address, is_permanent } => {
                if is_permanent {
                    shared.routes_are_stale.notify_one();
                }
                (target, is_asking) = (super::topology::get_server(shared, address), !is_permanent);
            }
        }
        redirects += 1;
        if redirects > MAX_REDIRECTS {
            return Err(StoreError::not_run(
                "too many redirects: the cluster's servers disagree about the owner of a slot",
            )
            .into());
        }
    }
}
