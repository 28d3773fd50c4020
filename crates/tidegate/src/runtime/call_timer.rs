//! The timeout of one call to a server.

use std::pin::pin;
use std::time::Duration;

use tokio::time::{Instant, timeout_at};

/// The timeout is counted in this many sleeps. A process that is paused or starved of CPU loses
/// one of them, and so does not attribute its own delay to the server.
const INTERVAL_COUNT: u32 = 4;

#[derive(Clone)]
pub struct CallTimer {
    interval: Duration,
    interval_ends_at: Instant,
    remaining_intervals: u32,
}

impl CallTimer {
    pub fn start(timeout: Duration) -> Self {
        let interval = timeout / INTERVAL_COUNT;
        let interval_ends_at = Instant::now() + interval;
        Self { interval, interval_ends_at, remaining_intervals: INTERVAL_COUNT }
    }

    /// Awaits `work`, and returns `None` if the call's time runs out first.
    pub async fn run<F: Future>(&mut self, work: F) -> Option<F::Output> {
        let mut work = pin!(work);
        while !self.has_expired() {
            if let Ok(output) = timeout_at(self.interval_ends_at, &mut work).await {
                return Some(output);
            }
            self.interval_ends_at = Instant::now() + self.interval;
            self.remaining_intervals -= 1;
        }
        None
    }

    pub fn has_expired(&self) -> bool {
        self.remaining_intervals == 0
    }
}
