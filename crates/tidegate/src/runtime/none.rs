//! The runtime without the `tokio` feature. It spawns nothing, and nothing times out.

use std::time::{Duration, Instant};

#[derive(Clone)]
pub enum Runtime {}

impl Runtime {
    pub fn current() -> Option<Self> {
        None
    }

    pub fn spawn(&self, _task: impl Future<Output = ()>) -> Task {
        match *self {}
    }
}

pub struct Task;

impl Task {
    pub fn abort(&self) {}
}

#[derive(Default)]
pub struct TaskSet {}

impl TaskSet {
    pub fn spawn(&self, _task: impl Future<Output = ()>) {}

    pub async fn join_all(&self) -> bool {
        false
    }
}

/// A semaphore with unlimited permits.
pub struct Semaphore;

impl Semaphore {
    pub fn new(_permit_count: u32) -> Self {
        Self
    }

    pub fn try_acquire(&self, _permit_count: u32) -> Option<()> {
        Some(())
    }

    pub async fn acquire(&self, _permit_count: u32, _timeout: Duration) -> Option<()> {
        Some(())
    }
}

#[derive(Debug, Default)]
pub struct WaitQueues {}

/// Blocks the thread for `duration`.
pub async fn sleep(duration: Duration) {
    std::thread::sleep(duration);
}

pub async fn yield_now() {}

pub async fn timeout<F: Future>(_duration: Duration, work: F) -> Option<F::Output> {
    Some(work.await)
}

pub async fn with_deadline<F: Future>(_deadline: Option<Instant>, work: F) -> Option<F::Output> {
    Some(work.await)
}
