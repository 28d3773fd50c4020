//! The runtime with the `tokio` feature.

use std::sync::Mutex;
use std::time::{Duration, Instant};

use tokio::runtime::Handle;
use tokio::sync::SemaphorePermit;
use tokio::task::JoinSet;
pub use tokio::task::{AbortHandle as Task, yield_now};
pub use tokio::time::sleep;

pub use super::wait_queue::WaitQueues;
use crate::lock;

#[derive(Clone)]
pub struct Runtime(Handle);

impl Runtime {
    pub fn current() -> Option<Self> {
        Handle::try_current().ok().map(Self)
    }

    pub fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) -> Task {
        self.0.spawn(task).abort_handle()
    }
}

/// Background tasks that can be awaited together.
#[derive(Default)]
pub struct TaskSet(Mutex<JoinSet<()>>);

impl TaskSet {
    /// Runs `task` in the background, or drops it if the current thread has no runtime.
    pub fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) {
        let Ok(runtime) = Handle::try_current() else { return };
        let mut tasks = lock(&self.0);
        while tasks.try_join_next().is_some() {}
        tasks.spawn_on(task, &runtime);
    }

    /// Awaits the tasks that have been spawned so far, and returns whether there were any.
    pub async fn join_all(&self) -> bool {
        let mut tasks = std::mem::take(&mut *lock(&self.0));
        let had_tasks = !tasks.is_empty();
        while tasks.join_next().await.is_some() {}
        had_tasks
    }
}

pub struct Semaphore(tokio::sync::Semaphore);

impl Semaphore {
    pub fn new(permit_count: u32) -> Self {
        Self(tokio::sync::Semaphore::new(permit_count as usize))
    }

    pub fn try_acquire(&self, permit_count: u32) -> Option<SemaphorePermit<'_>> {
        self.0.try_acquire_many(permit_count).ok()
    }

    /// Waits for permits in order of arrival, for at most `timeout`.
    pub async fn acquire(
        &self,
        permit_count: u32,
        timeout: Duration,
    ) -> Option<SemaphorePermit<'_>> {
        tokio::time::timeout(timeout, self.0.acquire_many(permit_count)).await.ok()?.ok()
    }
}

/// Awaits `work`, and returns `None` if that takes longer than `duration`.
pub async fn timeout<F: Future>(duration: Duration, work: F) -> Option<F::Output> {
    tokio::time::timeout(duration, work).await.ok()
}

/// Awaits `work`, and returns `None` if `deadline` passes first.
#[inline]
pub async fn with_deadline<F: Future>(deadline: Option<Instant>, work: F) -> Option<F::Output> {
    match deadline {
        Some(deadline) => Box::pin(tokio::time::timeout_at(deadline.into(), work)).await.ok(),
        None => Some(work.await),
    }
}
