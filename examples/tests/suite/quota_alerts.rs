//! Tests of the custom observer.

use std::sync::atomic::Ordering::Relaxed;

use tidegate::Check;
use tidegate_examples::quota_alerts::{Alert, QuotaAlerts, build_gate};

#[tokio::test]
async fn crossing_threshold_raises_one_alert_without_blocking() {
    let (observer, mut alerts) = QuotaAlerts::with_capacity(2);
    let gate = build_gate("quota-alerts.yaml".as_ref(), observer.clone()).await.unwrap();
    let start_time = gate.now();
    let ann = [("ann", "", 1); 12].into_iter();
    let others = [("bob", "pro", 700), ("bob", "pro", 400), ("bob", "pro", 150), ("cy", "", 9)];
    for (user, plan, cost) in ann.chain(others) {
        let check = Check::new().with("user", user).with("plan", plan).cost(cost);
        let _ = gate.check(&check).await.unwrap();
    }
    for (customer, plan, limit, remaining) in
        [("ann", None, "10/month", 2), ("bob", Some("pro"), "1000/month", 150)]
    {
        let alert = alerts.try_recv().unwrap();
        assert!((start_time..=gate.now()).contains(&alert.at));
        let (customer, plan, limit) = (customer.into(), plan.map(Into::into), limit.into());
        assert_eq!(alert, Alert { at: alert.at, rule: "api", customer, plan, limit, remaining });
    }
    assert_eq!(observer.dropped_count.load(Relaxed), 1);
}
