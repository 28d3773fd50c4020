//! The health of one server: its breaker, its last error, and the time of its last reply.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Mutex, MutexGuard};
use std::time::Duration;

use tokio::time::Instant;

use super::breaker::Breaker;
use super::queue::{Job, fail};
use crate::lock;
use crate::runtime::CallTimer;
use crate::store::{BreakerState, StoreError, StoreOptions};

pub struct Health {
    pub server: String,
    timeout: Duration,
    /// Whether `state` has an error, so that a healthy server's callers take no lock.
    has_error: AtomicBool,
    state: Mutex<State>,
}

struct State {
    breaker: Breaker,
    /// The error of the last call, if it failed.
    error: Option<StoreError>,
    last_reply_at: Option<Instant>,
    last_timeout_at: Option<Instant>,
}

impl Health {
    pub fn new(server: String, options: &StoreOptions) -> Self {
        let breaker = Breaker::new(options.breaker_failures, options.breaker_recovery);
        let state = State { breaker, error: None, last_reply_at: None, last_timeout_at: None };
        Self { server, timeout: options.timeout, has_error: false.into(), state: state.into() }
    }

    fn lock_state(&self) -> MutexGuard<'_, State> {
        lock(&self.state)
    }

    pub fn breaker(&self) -> BreakerState {
        self.lock_state().breaker.state(Instant::now())
    }

    pub fn error(&self) -> Option<String> {
        self.lock_state().error.as_ref().map(ToString::to_string)
    }

    /// Fails while the breaker is open.
    #[inline]
    pub fn check_breaker(&self) -> Result<(), StoreError> {
        if self.has_error.load(Relaxed) && self.breaker() == BreakerState::Open {
            return Err(StoreError::not_run(
                "the store is unavailable, and its circuit breaker is open",
            ));
        }
        Ok(())
    }

    /// Returns the error for a transaction that missed its deadline. It is an overload if the
    /// server has replied since `since`, and otherwise a failure of the server.
    pub fn explain_delay(&self, since: Instant) -> StoreError {
        let state = self.lock_state();
        match &state.error {
            Some(error) => StoreError::not_run(error),
            None if state.last_reply_at >= Some(since) => self.build_overload_error(),
            None => {
                StoreError::not_run(format_args!("{}: timed out waiting for a reply", self.server))
            }
        }
    }

    /// Returns the error of a transaction that was dropped from the queue, or found it full.
    pub fn explain_queue_overflow(&self) -> StoreError {
        let state = self.lock_state();
        state.error.as_ref().map_or_else(|| self.build_overload_error(), StoreError::not_run)
    }

    fn build_overload_error(&self) -> StoreError {
        StoreError::overloaded(format_args!("{}: too many decisions are queued", self.server))
    }

    /// Fails the jobs that must not be sent. Returns the rest, and the timer of their call, whose
    /// outcome must be [recorded](Self::record).
    pub fn admit(&self, mut jobs: Vec<Job>) -> Option<(Vec<Job>, CallTimer)> {
        jobs.retain(|job| !job.is_abandoned());
        let now = Instant::now();
        // A job that waited behind a call that timed out would otherwise wait for a second timeout.
        let last_timeout_at = self.lock_state().last_timeout_at;
        let is_expired =
            |job: &mut Job| job.deadline <= now || Some(job.queued_at) < last_timeout_at;
        let expired: Vec<_> = jobs.extract_if(.., is_expired).collect();
        if !expired.is_empty() {
            fail(expired, &self.explain_queue_overflow());
        }
        // The probe at start-up has a longer timeout, as it includes connecting.
        let timeout = jobs.iter().map(|job| job.deadline - job.queued_at).min()?;
        if !self.lock_state().breaker.admit(|| now) {
            fail(
                jobs,
                &StoreError::not_run("the store is unavailable, and its circuit breaker is open"),
            );
            return None;
        }
        Some((jobs, CallTimer::start(timeout.max(self.timeout))))
    }

    pub fn record(&self, outcome: Result<(), StoreError>, has_timed_out: bool) {
        let now = Instant::now();
        let mut state = self.lock_state();
        self.has_error.store(outcome.is_err(), Relaxed);
        match outcome {
            Ok(()) => {
                state.breaker.handle_success();
                state.last_reply_at = Some(now);
                if state.error.take().is_some() {
                    tracing::info!("{} is available again; the breaker is closed", self.server);
                }
            }
            Err(error) => {
                if state.breaker.handle_failure(now) {
                    tracing::error!(
                        "the breaker is open, so each rule's on_failure applies: {error}"
                    );
                } else if state.error.is_none() {
                    tracing::warn!(
                        "a store call failed, so each rule's on_failure applies: {error}"
                    );
                }
                state.error = Some(error);
                if has_timed_out {
                    state.last_timeout_at = Some(now);
                }
            }
        }
    }
}
