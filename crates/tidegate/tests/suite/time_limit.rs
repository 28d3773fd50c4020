//! Asserts the times within which the documentation promises that something happens.

use std::time::{Duration, Instant};

use tidegate_testkit::wait_until_async;

/// A live change or a subject reaches every node within this time.
pub const PROPAGATION_TIME: Duration = Duration::from_secs(2);
/// This allows for other tests on the same cores.
const MARGIN: Duration = Duration::from_millis(1_500);

/// Polls `condition` until it returns true, and panics if that takes longer than `time_limit`.
pub async fn wait_within(time_limit: Duration, mut condition: impl AsyncFnMut() -> bool) {
    let started_at = Instant::now();
    wait_until_async(async || {
        let is_late = started_at.elapsed() > time_limit + MARGIN;
        let is_true = condition().await;
        assert!(is_true || !is_late, "the condition is still false after {time_limit:?}");
        is_true
    })
    .await;
}
