//! Batches a busy thread's socket writes, so that they follow all of its ready decisions.
//!
//! A send runs much of the kernel's network code, which evicts ours from the CPU caches, and may
//! wake the caller's thread. Batching amortizes both costs. There is no timer: a response waits
//! only for requests that have already arrived.

use std::cell::Cell;
use std::io;
use std::mem::replace;
use std::pin::Pin;
use std::task::{Context, Poll};

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

thread_local!(static HAS_WRITTEN: Cell<bool> = const { Cell::new(false) });

/// Resets the state when a thread unparks. Its first response is written immediately, so batching
/// adds no latency for a single caller.
pub fn reset_on_unpark() {
    HAS_WRITTEN.set(false);
}

/// A stream that yields to the thread's other ready tasks before it writes.
pub struct BatchedWrites<S> {
    stream: S,
    has_yielded: bool,
}

impl<S> BatchedWrites<S> {
    pub fn new(stream: S) -> Self {
        Self { stream, has_yielded: false }
    }
}

impl<S: AsyncRead + Unpin> AsyncRead for BatchedWrites<S> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_read(cx, buffer)
    }
}

impl<S: AsyncWrite + Unpin> AsyncWrite for BatchedWrites<S> {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        if HAS_WRITTEN.replace(true) && !replace(&mut self.has_yielded, true) {
            cx.waker().wake_by_ref();
            return Poll::Pending;
        }
        let written = Pin::new(&mut self.stream).poll_write(cx, bytes);
        // After a write to a full socket, wait for readiness instead of yielding again.
        self.has_yielded = written.is_pending();
        written
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(cx)
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;
    use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
    use std::task::{Wake, Waker};

    use super::*;

    struct WakeCounter(AtomicU32);

    impl Wake for WakeCounter {
        fn wake(self: Arc<Self>) {
            self.0.fetch_add(1, Relaxed);
        }
    }

    #[test]
    fn each_write_after_the_first_yields_once() {
        let (stream, _unread) = tokio::io::duplex(3);
        let mut stream = BatchedWrites::new(stream);
        let wakes = Arc::new(WakeCounter(0.into()));
        let waker = Waker::from(wakes.clone());
        // The columns are whether the thread unparks, whether the byte is written, and the wake
        // count.
        for (step, (is_unparking, is_written, wake_count)) in [
            (true, true, 0),
            (false, false, 1),
            (false, true, 1),
            (true, true, 1),
            (false, false, 2),
            // The socket is full.
            (false, false, 2),
            (false, false, 2),
        ]
        .into_iter()
        .enumerate()
        {
            if is_unparking {
                reset_on_unpark();
            }
            let written = Pin::new(&mut stream).poll_write(&mut Context::from_waker(&waker), b"x");
            assert_eq!(
                (written.is_ready(), wakes.0.load(Relaxed)),
                (is_written, wake_count),
                "{step}"
            );
        }
    }
}
