//! Exponential backoff as a custom algorithm, configured by `backoff.yaml`.
//!
//! With `3/1s`, the first three attempts are immediate. The fourth must wait one second, and each
//! further attempt twice as long, up to one day. The state expires after two idle days.

use std::time::Duration;

use tidegate::custom::{self, Adjustment, Charge, CustomAlgorithm, MAX_NUMBER, State};
use tidegate::{Algorithm, Check, Gate, Invalid, Millis, Quota};

use crate::Error;

const MAX_DELAY_MS: u64 = 86_400_000;

/// The algorithm's state is the number of attempts and the time of the last one.
struct Backoff;

/// Registers the algorithm as `backoff`. Call this once, before reading the rules.
pub fn register() -> Result<Algorithm, Invalid> {
    custom::register("backoff", Backoff)
}

/// Returns the earliest time of the next attempt.
fn compute_next_attempt_time(quota: &Quota, [attempts, last_attempt_ms]: State) -> Millis {
    let doublings = attempts.saturating_sub(quota.capacity()).min(32);
    Millis(last_attempt_ms) + quota.period_ms().saturating_mul(1 << doublings).min(MAX_DELAY_MS)
}

impl CustomAlgorithm for Backoff {
    fn charge(
        &self,
        quota: &Quota,
        state @ [attempts, _]: State,
        now: Millis,
        cost: u64,
    ) -> Charge {
        if cost <= self.remaining(quota, state, now) {
            Charge::Allow([(attempts + cost).min(MAX_NUMBER), now.0])
        } else if cost == 1 {
            Charge::RetryAt(compute_next_attempt_time(quota, state))
        } else {
            // After the immediate attempts, only a cost of 1 fits until the state expires.
            Charge::RetryAt(self.expiry(quota, state))
        }
    }

    fn remaining(&self, quota: &Quota, state @ [attempts, _]: State, now: Millis) -> u64 {
        let immediate_attempts = quota.capacity().saturating_sub(attempts);
        immediate_attempts.max(u64::from(now >= compute_next_attempt_time(quota, state)))
    }

    fn adjust(
        &self,
        _: &Quota,
        [attempts, last_attempt_ms]: State,
        now: Millis,
        adjustment: Adjustment,
    ) -> State {
        match (attempts + adjustment.owed).saturating_sub(adjustment.charged).min(MAX_NUMBER) {
            0 => State::default(),
            attempts => [
                attempts,
                if adjustment.owed > adjustment.charged { now.0 } else { last_attempt_ms },
            ],
        }
    }

    fn expiry(&self, _: &Quota, [_, last_attempt_ms]: State) -> Millis {
        Millis(last_attempt_ms) + 2 * MAX_DELAY_MS
    }
}

/// Makes five attempts, each as soon as it is allowed, and prints their times.
pub async fn run_demo(gate: &Gate) -> Result<(), Error> {
    let start = gate.now();
    let check = Check::new().with("user", "ann");
    for attempt in 1..=5 {
        let (decision, _hold) = gate.wait(&check, Duration::from_secs(60)).await?;
        let outcome = if decision.is_allowed() { "allowed" } else { "refused" };
        println!("attempt {attempt}: {outcome} after {} ms", gate.now().since(start));
    }
    Ok(())
}
