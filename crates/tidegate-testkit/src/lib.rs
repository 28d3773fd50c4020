//! Real servers on loopback and fault injection, for Tidegate's tests and benchmarks.
//!
//! `TIDEGATE_TEST_REDIS` names the Redis executable. The default is `redis-server`.
#![forbid(unsafe_code)]

mod certificates;
mod fake_clock;
mod proxy;
mod redis_deployments;
mod redis_server;
mod sql_server;

use std::net::TcpListener;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::time::{Duration, Instant};

pub use certificates::make_certificates;
pub use fake_clock::{Environment, FakeClock};
pub use proxy::Proxy;
pub use redis_deployments::{Cluster, Sentinels};
pub use redis_server::Redis;
pub use sql_server::{SqlKind, SqlServer, postgres_program};

/// The timeout of [`wait_until`], which is long enough for a heavily loaded machine.
pub const WAIT_TIMEOUT: Duration = Duration::from_secs(60);
const POLL_INTERVAL: Duration = Duration::from_millis(5);

/// Returns a port that nothing listens on. It is below the ephemeral range, so no outgoing
/// connection takes it while its server is down.
pub fn find_free_port() -> u16 {
    static ATTEMPT_COUNT: AtomicU32 = AtomicU32::new(0);
    let next_port = || {
        10_000
            + ((std::process::id() % 40 * 500 + ATTEMPT_COUNT.fetch_add(1, Relaxed)) % 20_000)
                as u16
    };
    std::iter::repeat_with(next_port)
        .take(20_000)
        .find(|&port| TcpListener::bind(("127.0.0.1", port)).is_ok())
        .expect("no port from 10000 to 29999 is free")
}

/// Polls `condition` until it returns true. Use this to wait for another process or thread, whose clock
/// the test cannot advance.
///
/// # Panics
///
/// Panics after [`WAIT_TIMEOUT`].
#[track_caller]
pub fn wait_until(mut condition: impl FnMut() -> bool) {
    let start = Instant::now();
    while !condition() {
        assert!(
            start.elapsed() < WAIT_TIMEOUT,
            "the condition is still false after {WAIT_TIMEOUT:?}"
        );
        std::thread::sleep(POLL_INTERVAL);
    }
}

/// Polls `condition` like [`wait_until`], without blocking the runtime's other tasks.
///
/// # Panics
///
/// Panics after [`WAIT_TIMEOUT`].
pub async fn wait_until_async(mut condition: impl AsyncFnMut() -> bool) {
    let start = Instant::now();
    while !condition().await {
        assert!(
            start.elapsed() < WAIT_TIMEOUT,
            "the condition is still false after {WAIT_TIMEOUT:?}"
        );
        tokio::time::sleep(POLL_INTERVAL).await;
    }
}
