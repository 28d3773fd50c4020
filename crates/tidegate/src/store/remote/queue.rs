//! The queue of transactions for one server.
//!
//! A call costs the server more than a decision's arithmetic, so all queued transactions are
//! batched into one call. There is no batching delay: a single transaction is sent immediately.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::BoxFuture;
use futures_util::stream::FuturesUnordered;
use futures_util::{FutureExt, StreamExt};
use tokio::sync::{mpsc, oneshot};
use tokio::time::{Instant, timeout, timeout_at};

use super::Health;
use crate::store::hashed_operation::HashedOperations;
use crate::store::{Applying, StoreError, Verdicts};

/// How long a call that has timed out is still awaited, in case its reply arrives late.
const LATE_REPLY_TIMEOUT: Duration = Duration::from_secs(600);
const MAX_QUEUED: usize = 65_536;

/// The largest transaction. With [`MAX_OPS_PER_CALL`], a call stays below the 7,999 keys that Lua can
/// pass to one Redis command.
const MAX_OPS: usize = 4_096;
/// Limits a call to a few milliseconds of server time. A call exceeds it by at most one
/// transaction.
const MAX_OPS_PER_CALL: usize = 1_024;
/// This many queued jobs are split into two calls to an idle server, so that both ends stay busy.
const MIN_JOBS_TO_SPLIT: usize = 32;

pub type JobResult = Result<Verdicts, StoreError>;

/// A transaction, and the channel for its result.
pub struct Job {
    pub ops: HashedOperations,
    pub(super) queued_at: Instant,
    /// The job is dropped if it has not been sent by this time.
    pub(super) deadline: Instant,
    reply: oneshot::Sender<JobResult>,
}

impl Job {
    pub(super) fn is_abandoned(&self) -> bool {
        self.reply.is_closed()
    }

    pub fn complete(self, result: JobResult) {
        drop(self.reply.send(result));
    }
}

/// The error of a call to a server.
pub struct CallError<T> {
    pub error: StoreError,
    /// The pending reply, if the call was written and then timed out.
    pub late_reply: Option<BoxFuture<'static, T>>,
}

impl<T> From<StoreError> for CallError<T> {
    fn from(error: StoreError) -> Self {
        Self { error, late_reply: None }
    }
}

pub fn fail(jobs: Vec<Job>, error: &StoreError) {
    jobs.into_iter().for_each(|job| job.complete(Err(error.clone())));
}

/// Fails `jobs`, whose call was sent and has timed out, with `error`. When `late_reply` resolves,
/// `complete` receives the jobs and its output, and their results go to each error's late reply.
pub fn fail_with_late_reply<T>(
    jobs: Vec<Job>,
    error: &StoreError,
    late_reply: impl Future<Output = T> + Send + 'static,
    complete: impl FnOnce(Vec<Job>, T) + Send + 'static,
) {
    let redirect = |mut job: Job| {
        let (sender, receiver) = oneshot::channel();
        let error = error.clone().with_late_reply(Box::pin(Queue::receive_result(Ok(receiver))));
        drop(std::mem::replace(&mut job.reply, sender).send(Err(error)));
        job
    };
    let jobs = jobs.into_iter().map(redirect).collect();
    tokio::spawn(async move {
        if let Ok(output) = timeout(LATE_REPLY_TIMEOUT, late_reply).await {
            complete(jobs, output);
        }
    });
}

/// When a transaction was submitted, and how long it may wait.
#[derive(Clone, Copy)]
pub struct Timing {
    pub queued_at: Instant,
    /// The maximum time in the queue.
    pub timeout: Duration,
    /// When the caller stops waiting, even for a call that has been sent.
    pub caller_deadline: Option<Instant>,
}

impl Timing {
    pub fn starting_now(timeout: Duration) -> Self {
        Self { queued_at: Instant::now(), timeout, caller_deadline: None }
    }
}

#[derive(Clone)]
pub struct Queue {
    jobs: mpsc::Sender<Job>,
    health: Arc<Health>,
}

impl Queue {
    /// Spawns a task that passes batches of jobs to `call`, which returns `None` after the store is
    /// dropped. The task ends when the queue's last clone is dropped.
    pub fn open<F: Future<Output = ()> + Send + 'static>(
        health: Arc<Health>,
        max_calls: usize,
        call: impl Fn(Vec<Job>) -> Option<F> + Send + 'static,
    ) -> Self {
        let (jobs, queue) = mpsc::channel(MAX_QUEUED);
        tokio::spawn(run_queue(queue, max_calls, call));
        Self { jobs, health }
    }

    /// Queues a transaction, and returns a future of its result.
    #[inline]
    pub fn submit(&self, ops: HashedOperations, timing: Timing) -> Applying {
        let queued = self.enqueue(ops, timing);
        let (Ok(_), Some(deadline)) = (&queued, timing.caller_deadline) else {
            return Box::pin(Self::receive_result(queued));
        };
        let health = self.health.clone();
        Box::pin(async move {
            let mut result = Box::pin(Self::receive_result(queued));
            timeout_at(deadline, &mut result).await.unwrap_or_else(|_| {
                let midpoint = deadline - (deadline - timing.queued_at) / 2;
                Err(health.explain_delay(midpoint).with_late_reply(result))
            })
        })
    }

    #[inline]
    fn enqueue(
        &self,
        ops: HashedOperations,
        timing: Timing,
    ) -> Result<oneshot::Receiver<JobResult>, StoreError> {
        self.health.check_breaker()?;
        if ops.len() > MAX_OPS {
            let message = format_args!("a decision may have at most {MAX_OPS} limits");
            return Err(StoreError::not_run(message));
        }
        let (reply, receiver) = oneshot::channel();
        let Timing { queued_at, timeout, caller_deadline } = timing;
        let deadline = caller_deadline.into_iter().fold(queued_at + timeout, Instant::min);
        match self.jobs.try_send(Job { ops, queued_at, deadline, reply }) {
            Ok(()) => Ok(receiver),
            Err(mpsc::error::TrySendError::Full(_)) => Err(self.health.explain_queue_overflow()),
            Err(mpsc::error::TrySendError::Closed(_)) => {
                Err(StoreError::not_run("the store has shut down"))
            }
        }
    }

    async fn receive_result(queued: Result<oneshot::Receiver<JobResult>, StoreError>) -> JobResult {
        queued?.await.unwrap_or_else(|_| Err(StoreError::unanswered("the call was abandoned")))
    }
}

async fn run_queue<F: Future<Output = ()>>(
    mut queue: mpsc::Receiver<Job>,
    max_calls: usize,
    call: impl Fn(Vec<Job>) -> Option<F>,
) {
    let (mut in_flight, mut waiting) = (FuturesUnordered::new(), Vec::new());
    loop {
        let capacity = MAX_OPS_PER_CALL - waiting.len();
        tokio::select! {
            biased;
            Some(()) = in_flight.next() => {
                // Replies arrive in bursts. Yielding lets this reply's callers queue their next
                // transactions, which are sent before the next reply is handled, so the server
                // stays busy.
                if !in_flight.is_empty() || !waiting.is_empty() {
                    tokio::task::yield_now().await;
                    waiting.extend(std::iter::from_fn(|| queue.try_recv().ok()).take(capacity));
                }
            }
            received = queue.recv_many(&mut waiting, capacity), if capacity > 0 => if received == 0 { break },
        }
        while let count @ 1.. = get_batch_size(&waiting, max_calls - in_flight.len()) {
            let Some(sending) = call(waiting.drain(..count).collect()) else { return };
            let mut sending = Box::pin(sending);
            // The first poll sends the call, before any pending reply is handled. `in_flight` polls
            // it again.
            if (&mut sending).now_or_never().is_none() {
                in_flight.push(sending);
            }
        }
    }
    // The queue is closed, because the server was replaced or the store was dropped.
    while let count @ 1.. = get_batch_size(&waiting, 1) {
        in_flight.extend(call(waiting.drain(..count).collect()).map(Box::pin));
    }
    while in_flight.next().await.is_some() {}
}

/// Returns how many of the `waiting` jobs to send as one call, when `free_calls` more may be in
/// flight.
fn get_batch_size(waiting: &[Job], free_calls: usize) -> usize {
    let max_jobs = match free_calls {
        0 => 0,
        2.. if waiting.len() >= MIN_JOBS_TO_SPLIT => waiting.len() / 2,
        _ => waiting.len(),
    };
    let ops_before = waiting[..max_jobs]
        .iter()
        .scan(0, |ops, job| Some(std::mem::replace(ops, *ops + job.ops.len())));
    ops_before.take_while(|&ops| ops < MAX_OPS_PER_CALL).count()
}
