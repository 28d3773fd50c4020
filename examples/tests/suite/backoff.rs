//! Tests of the custom backoff algorithm.

use std::time::Duration;

use tidegate::Check;
use tidegate_examples::backoff;

use crate::fixture::build_gate;

#[tokio::test]
async fn delay_doubles_until_idle_state_expires() {
    backoff::register().unwrap();
    let (gate, clock) = build_gate(include_str!("../../backoff.yaml")).await;
    let check = Check::new().with("user", "ann");
    let measure_delays = async |attempt_count| {
        let mut delays = Vec::new();
        for _ in 0..attempt_count {
            let mut delay = Duration::ZERO;
            if let Some(retry) = gate.check(&check).await.unwrap().retry_after() {
                clock.advance(retry - Duration::from_millis(1));
                assert!(!gate.check(&check).await.unwrap().is_allowed());
                clock.advance(Duration::from_millis(1));
                assert!(gate.check(&check).await.unwrap().is_allowed());
                delay = retry;
            }
            delays.push(delay.as_secs());
        }
        delays
    };
    assert_eq!(measure_delays(6).await, [0, 0, 0, 1, 2, 4]);
    assert_eq!(measure_delays(80).await.last(), Some(&86_400));
    clock.advance(Duration::from_secs(2 * 86_400));
    assert_eq!(measure_delays(4).await, [0, 0, 0, 1]);

    // A refunded attempt does not increase the delay.
    clock.advance(Duration::from_secs(2));
    let (_, hold) = gate.hold(&check).await.unwrap();
    hold.settle(tidegate::Settlement::new().cost(0)).await.unwrap();
    assert_eq!(measure_delays(1).await, [2]);
}
