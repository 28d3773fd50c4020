//! A circuit breaker, so that callers do not wait for a server that has stopped responding.

use std::time::Duration;

use tokio::time::Instant;

use crate::store::BreakerState;

pub struct Breaker {
    threshold: u64,
    recovery: Duration,
    consecutive_failures: u64,
    open_until: Option<Instant>,
    is_trial_in_flight: bool,
}

impl Breaker {
    pub fn new(threshold: u64, recovery: Duration) -> Self {
        Self {
            threshold,
            recovery,
            consecutive_failures: 0,
            open_until: None,
            is_trial_in_flight: false,
        }
    }

    pub fn state(&self, now: Instant) -> BreakerState {
        match self.open_until {
            None => BreakerState::Closed,
            Some(until) if now < until => BreakerState::Open,
            Some(_) => BreakerState::HalfOpen,
        }
    }

    /// Returns whether a call may be sent. A half-open breaker allows one call at a time.
    pub fn admit(&mut self, now: impl FnOnce() -> Instant) -> bool {
        self.open_until.is_none_or(|until| {
            now() >= until && !std::mem::replace(&mut self.is_trial_in_flight, true)
        })
    }

    pub fn handle_success(&mut self) {
        *self = Self::new(self.threshold, self.recovery);
    }

    /// Records a failed call, and returns whether it opened a closed breaker.
    pub fn handle_failure(&mut self, now: Instant) -> bool {
        self.consecutive_failures += 1;
        self.is_trial_in_flight = false;
        self.consecutive_failures >= self.threshold
            && self.open_until.replace(now + self.recovery).is_none()
    }
}

#[cfg(test)]
mod tests {
    use BreakerState::{Closed, HalfOpen, Open};

    use super::*;

    #[test]
    fn opens_after_consecutive_failures_and_closes_after_a_successful_trial() {
        let (mut breaker, start) = (Breaker::new(2, Duration::from_secs(5)), Instant::now());
        // (second, state before the call, whether it is admitted, whether it succeeds)
        for (second, state, admitted, success) in [
            (0, Closed, true, Some(false)),
            (0, Closed, true, Some(true)),
            (0, Closed, true, Some(false)),
            (1, Closed, true, Some(false)),
            (5, Open, false, None),
            (6, HalfOpen, true, None),
            (6, HalfOpen, false, Some(false)),
            (10, Open, false, None),
            (11, HalfOpen, true, Some(true)),
            (11, Closed, true, Some(false)),
            (11, Closed, true, None),
        ] {
            let now = start + Duration::from_secs(second);
            assert_eq!(
                (breaker.state(now), breaker.admit(|| now)),
                (state, admitted),
                "at {second}"
            );
            match success {
                Some(true) => breaker.handle_success(),
                Some(false) => _ = breaker.handle_failure(now),
                None => {}
            }
        }
    }
}
