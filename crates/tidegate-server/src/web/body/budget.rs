//! One bound on the memory of all buffered request bodies, across connections and listeners.

use std::sync::LazyLock;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use axum::http::StatusCode;
use tidegate::Limiter;

use crate::web::ApiError;

const MAX_TOTAL_BYTES: usize = 128 << 20;
/// Large bodies stop here, which leaves the rest to ordinary checks.
const MAX_TOTAL_BYTES_FOR_LARGE_BODY: usize = 96 << 20;
pub const MAX_SMALL_BODY_BYTES: usize = 16 << 10;

static RESERVED_BYTES: AtomicUsize = AtomicUsize::new(0);
static LOG_LIMITER: LazyLock<Limiter> =
    LazyLock::new(|| Limiter::new("1/1m".parse().expect("the limit is valid")));

/// One body's share of the budget, which is returned on drop.
#[derive(Default)]
pub struct BodyReservation {
    byte_count: usize,
}

impl BodyReservation {
    /// Raises the reservation to `byte_count`, if it is lower.
    ///
    /// # Errors
    ///
    /// Returns a 503 error, and reserves nothing more, if the budget is exhausted.
    pub fn grow_to(&mut self, byte_count: usize) -> Result<(), ApiError> {
        let increase = byte_count.saturating_sub(self.byte_count);
        let is_small = byte_count <= MAX_SMALL_BODY_BYTES;
        let max_total = if is_small { MAX_TOTAL_BYTES } else { MAX_TOTAL_BYTES_FOR_LARGE_BODY };
        let add_increase = |total: usize| Some(total + increase).filter(|&sum| sum <= max_total);
        if increase > 0 && RESERVED_BYTES.try_update(Relaxed, Relaxed, add_increase).is_err() {
            let message = format!(
                "the server's {} MiB of memory for request bodies is in use; retry shortly",
                MAX_TOTAL_BYTES >> 20
            );
            if LOG_LIMITER.check(()).is_allowed() {
                tracing::warn!("refusing requests: {message}");
            }
            return Err(ApiError::new(StatusCode::SERVICE_UNAVAILABLE, message));
        }
        self.byte_count += increase;
        Ok(())
    }
}

impl Drop for BodyReservation {
    fn drop(&mut self) {
        if self.byte_count > 0 {
            RESERVED_BYTES.fetch_sub(self.byte_count, Relaxed);
        }
    }
}
