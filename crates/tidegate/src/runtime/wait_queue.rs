//! Per-key FIFO queues for callers that wait for capacity.
//!
//! Only the head of a queue makes attempts, and nothing is reserved for the others. A caller that gives
//! up therefore has nothing to refund.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use tidegate_limit::Algorithm;
use tokio::time::{Instant, sleep, timeout_at};

use crate::decision::{Decision, LimitOutcome, Reason};
use crate::lock;

/// A slot may be released at any moment, so waiting for one means polling.
const SLOT_POLL_INTERVAL: Duration = Duration::from_millis(20);
/// Up to this delay the next caller need not wait, so that the timer's resolution caps no rate.
const MAX_UNQUEUED_DELAY: Duration = Duration::from_millis(20);
const MAX_TIMEOUT: Duration = Duration::from_hours(24 * 36_500);

/// Tokio's mutex is fair.
type Queue = Arc<tokio::sync::Mutex<()>>;

#[derive(Debug, Default)]
pub struct WaitQueues(Mutex<HashMap<u128, Queue>>);

/// Membership of a queue. The last member to leave removes it.
struct QueueGuard<'a> {
    queues: &'a WaitQueues,
    key: u128,
    queue: Option<Queue>,
}

impl WaitQueues {
    /// Calls `attempt` until it is allowed and its delay has elapsed, or until that is impossible within
    /// `timeout`. An attempt returns a `T` that refunds its charge if it is dropped.
    pub async fn wait<T, E, F: Future<Output = Result<(Decision, T), E>>>(
        &self,
        key: u128,
        timeout: Duration,
        attempt: impl Fn() -> F,
    ) -> Result<(Decision, Option<T>), E> {
        let deadline = Instant::now() + timeout.min(MAX_TIMEOUT);
        let queue = Some(lock(&self.0).entry(key).or_default().clone());
        let guard = QueueGuard { queues: self, key, queue };
        let queue = guard.queue.as_ref().expect("the queue is taken only on drop");
        let Ok(head_lock) = timeout_at(deadline, queue.lock()).await else {
            return Ok((Decision::refused(Reason::Limit, 0), None));
        };
        loop {
            let (decision, charge) = attempt().await?;
            let delay = decision.delay();
            let remaining_time = deadline.duration_since(Instant::now());
            if delay > remaining_time {
                return Ok((Decision::refused(Reason::Limit, delay.as_millis() as u64), None));
            }
            if decision.is_allowed() {
                let _head_lock = (delay > MAX_UNQUEUED_DELAY).then_some(head_lock);
                if !delay.is_zero() {
                    sleep(delay).await;
                }
                return Ok((decision.without_delay(), Some(charge)));
            }
            match get_retry_interval(&decision) {
                Some(interval) if interval <= remaining_time => sleep(interval).await,
                _ => return Ok((decision, None)),
            }
        }
    }
}

fn get_retry_interval(refusal: &Decision) -> Option<Duration> {
    let get_interval = |limit: &LimitOutcome| {
        let retry_after = limit.decision.retry_after()?;
        let is_slot = limit.quota.algorithm() == Algorithm::Concurrent;
        Some(if is_slot { retry_after.min(SLOT_POLL_INTERVAL) } else { retry_after })
    };
    let enforced_limits = refusal.limits().iter().filter(|limit| !limit.is_shadow);
    match enforced_limits.filter_map(get_interval).max() {
        Some(interval) if refusal.reason() == Some(Reason::Limit) => Some(interval),
        _ => refusal.retry_after(),
    }
}

impl Drop for QueueGuard<'_> {
    fn drop(&mut self) {
        let mut queues = lock(&self.queues.0);
        // The references are counted under the lock, so that exactly one member sees itself as last.
        if self.queue.take().is_some_and(|queue| Arc::strong_count(&queue) == 2) {
            queues.remove(&self.key);
        }
    }
}
