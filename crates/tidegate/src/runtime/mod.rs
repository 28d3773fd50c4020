//! The async runtime: Tokio with the `tokio` feature, and otherwise one that spawns nothing.

#[cfg(feature = "tokio")]
mod call_timer;
#[cfg_attr(feature = "tokio", path = "tokio.rs")]
#[cfg_attr(not(feature = "tokio"), path = "none.rs")]
mod implementation;
#[cfg(feature = "tokio")]
mod wait_queue;

use std::pin::{Pin, pin};
use std::task::{Context, Poll, Waker};
use std::time::Instant;

#[cfg(feature = "tokio")]
pub use call_timer::CallTimer;
pub use implementation::{
    Runtime, Semaphore, Task, TaskSet, WaitQueues, sleep, timeout, with_deadline, yield_now,
};

pub type BoxFuture<'a, T> = Pin<Box<dyn Future<Output = T> + Send + 'a>>;

/// Runs `task` in the background, or drops it if the current thread has no runtime.
pub fn spawn(task: impl Future<Output = ()> + Send + 'static) {
    if let Some(runtime) = Runtime::current() {
        runtime.spawn(task);
    }
}

/// Awaits `work` until `deadline`. If that passes, or if this future is dropped, `work` finishes in the
/// background: a store may never send a transaction that nobody awaits.
pub async fn await_or_detach<F: Future + Send + Unpin + 'static>(
    deadline: Option<Instant>,
    work: F,
) -> Option<F::Output> {
    struct DetachOnDrop<F: Future + Send + 'static>(Option<F>);

    impl<F: Future + Send + 'static> Drop for DetachOnDrop<F> {
        fn drop(&mut self) {
            if let Some(work) = self.0.take() {
                spawn(async { drop(work.await) });
            }
        }
    }

    let mut guard = DetachOnDrop(Some(work));
    let output = with_deadline(deadline, guard.0.as_mut()?).await?;
    guard.0 = None;
    Some(output)
}

/// Returns the output of `future` if it is ready now.
#[inline]
pub fn poll_once<F: Future>(future: F) -> Option<F::Output> {
    match pin!(future).poll(&mut Context::from_waker(Waker::noop())) {
        Poll::Ready(output) => Some(output),
        Poll::Pending => None,
    }
}
