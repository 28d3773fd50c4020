//! An observer that raises an alert when a customer has used 80% of a limit, configured by
//! `quota-alerts.yaml`.

use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use tidegate::config::Reader;
use tidegate::{Gate, Millis, Observation, Observer};
use tokio::sync::mpsc::{Receiver, Sender, channel};

use crate::Error;

const ALERT_AT_PERCENT: u64 = 80;

/// A notification that a customer's quota is nearly exhausted.
#[derive(Debug, PartialEq, Eq)]
pub struct Alert {
    /// The time at which usage crossed the threshold.
    pub at: Millis,
    /// The rule's name.
    pub rule: &'static str,
    /// The customer's key, or its digest if the rule counts by a secret.
    pub customer: String,
    /// The customer's plan, if the rule lists it.
    pub plan: Option<String>,
    /// The limit in its string form.
    pub limit: String,
    /// The remaining quota.
    pub remaining: u64,
}

/// Sending mail is slow and an observer must not block, so alerts go through a bounded queue.
pub struct QuotaAlerts {
    queue: Sender<Alert>,
    /// The number of alerts that were dropped because the queue was full.
    pub dropped_count: AtomicU64,
}

impl QuotaAlerts {
    /// Creates the observer and the receiver of its queue, which holds up to `capacity` alerts.
    pub fn with_capacity(capacity: usize) -> (Arc<Self>, Receiver<Alert>) {
        let (queue, alerts) = channel(capacity);
        (Arc::new(Self { queue, dropped_count: AtomicU64::new(0) }), alerts)
    }
}

/// Builds a gate like [`Gate::from_file`], and registers `alerts` as its observer.
pub async fn build_gate(rules_file: &Path, alerts: Arc<QuotaAlerts>) -> Result<Gate, Error> {
    let (config, watching) = Reader::default().watch(rules_file)?;
    Ok(config.builder().await?.observer(alerts).build_watching(watching)?)
}

impl Observer for QuotaAlerts {
    fn observe(&self, observation: &Observation<'_>) {
        if !observation.decision().is_allowed() {
            return;
        }
        for rule in observation.rules().filter(|rule| !rule.is_shadow()) {
            for (quota, verdict) in rule.limits() {
                // Only the request that crosses the threshold raises an alert, on any node.
                let threshold = quota.capacity() * (100 - ALERT_AT_PERCENT) / 100;
                if verdict.remaining <= threshold && verdict.remaining + rule.cost() > threshold {
                    let alert = Alert {
                        at: observation.now(),
                        rule: rule.name(),
                        customer: rule.subject(),
                        plan: rule.plan().map(str::to_owned),
                        limit: quota.to_string(),
                        remaining: verdict.remaining,
                    };
                    self.dropped_count
                        .fetch_add(self.queue.try_send(alert).is_err().into(), Relaxed);
                }
            }
        }
    }
}

/// Makes twenty requests as one customer, and prints the alerts.
pub async fn run_demo(rules_file: &Path) -> Result<(), Error> {
    let (observer, mut alerts) = QuotaAlerts::with_capacity(1_000);
    let gate = build_gate(rules_file, observer).await?;
    for _ in 0..20 {
        let _ = gate.check(&tidegate::Check::new().with("user", "ann")).await?;
    }
    while let Ok(Alert { rule, customer, limit, remaining, .. }) = alerts.try_recv() {
        println!("{customer} has {remaining} left of {limit} under `{rule}`");
    }
    Ok(())
}
