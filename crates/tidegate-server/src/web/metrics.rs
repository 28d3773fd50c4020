//! The gate's metrics, and the counters that the server adds to them.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use tidegate::policy::Rule;
use tidegate::telemetry::{self, Snapshot};
use tokio::time::{Instant, sleep};

/// This is below the 15 s period of Kubernetes' autoscaler, and long enough to smooth a burst.
const RATE_WINDOW_SECONDS: usize = 10;

#[derive(Debug, Default)]
pub struct Metrics {
    gate_metrics: Arc<telemetry::Metrics>,
    bad_requests: AtomicU64,
    decisions_per_second: AtomicU64,
}

impl Metrics {
    pub fn start(gate_metrics: Arc<telemetry::Metrics>) -> Arc<Self> {
        let metrics = Arc::new(Self { gate_metrics, ..Self::default() });
        tokio::spawn(metrics.clone().sample_rate());
        metrics
    }

    /// Samples on a timer, so that the rate does not depend on when it is read.
    async fn sample_rate(self: Arc<Self>) {
        let mut totals = VecDeque::from([(Instant::now(), self.decisions())]);
        loop {
            sleep(Duration::from_secs(1)).await;
            let (window_start, initial_total) = totals[0];
            let total = self.decisions();
            let rate = (total - initial_total) as f64 / window_start.elapsed().as_secs_f64();
            // Round up, because an autoscaler interprets 0 as no traffic.
            self.decisions_per_second.store(rate.ceil() as u64, Relaxed);
            if totals.len() == RATE_WINDOW_SECONDS {
                totals.pop_front();
            }
            totals.push_back((Instant::now(), total));
        }
    }

    pub fn count_bad_request(&self) {
        self.bad_requests.fetch_add(1, Relaxed);
    }

    pub fn decisions(&self) -> u64 {
        self.gate_metrics.decisions()
    }

    pub fn decisions_per_second(&self) -> u64 {
        self.decisions_per_second.load(Relaxed)
    }

    /// Sets the rules of Envoy's configuration files, which are not part of the gate's policy.
    pub fn set_envoy_rules(&self, rules: BTreeMap<&'static str, Rule>) {
        self.gate_metrics.set_external_rules(rules);
    }

    pub fn snapshot(&self) -> Snapshot {
        self.gate_metrics.snapshot()
    }

    pub fn bad_request_count(&self) -> u64 {
        self.bad_requests.load(Relaxed)
    }
}

#[cfg(test)]
mod tests {
    use tidegate::{Check, Gate};

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn rate_is_averaged_over_ten_seconds() {
        let mut builder = Gate::builder();
        let metrics = Metrics::start(builder.metrics());
        let gate = builder.build();
        sleep(Duration::from_millis(500)).await;
        // The columns are the duration in seconds, the decisions per second and the expected rate.
        for (seconds, check_count, rate) in
            [(2, 40, 40), (20, 100, 100), (5, 0, 50), (5, 0, 0), (1, 1, 1)]
        {
            for _ in 0..seconds {
                gate.check_each(&vec![Check::new(); check_count]).await.unwrap();
                sleep(Duration::from_secs(1)).await;
            }
            assert_eq!(metrics.decisions_per_second(), rate);
        }
    }
}
