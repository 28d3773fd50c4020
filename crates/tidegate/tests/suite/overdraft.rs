//! Charges that are applied although they do not fit, on every store.

use tidegate::internal::ProxyCheck;
use tidegate::store::{Action, Fit, Operation};
use tidegate::{Algorithm, Limit, Millis};

use crate::fixture::{Fixture, StoreKind, check, on_every_store, retry_ms};
use crate::timelines::ALGORITHMS;

on_every_store!(
    an_overdraft_stops_at_one_capacity_on_buckets_and_logs,
    a_late_charge_is_not_capped_and_sums_costs_on_one_counter,
);

async fn an_overdraft_stops_at_one_capacity_on_buckets_and_logs(kind: StoreKind) {
    let fixture = Fixture::new(kind, "").await;
    for algorithm in ALGORITHMS {
        let limit = if algorithm.is_bucket() { "10/1h burst 10" } else { "10/1h" };
        let quota = Limit::new(limit, algorithm).unwrap().quotas()[0];
        let meter = &tidegate::store::Meter::new("rule", quota);
        let apply = async |action| {
            fixture.store().apply(&[Operation { meter, key: b"ann", action }]).await.unwrap()[0]
        };
        for (cost, expected_remaining) in [(4, 6), (9, 0), (37, 0)] {
            assert_eq!(apply(Action::Overdraw(cost)).await.remaining, expected_remaining);
        }
        assert_eq!(apply(Action::Charge(0)).await.fit, Fit::Later, "{algorithm:?}");

        let is_capped = algorithm.is_bucket() || algorithm == Algorithm::SlidingWindowLog;
        let expected_usage = if is_capped { 20 } else { 50 };
        let refund = Action::refund(expected_usage - 3, Millis::LATEST);
        assert_eq!(apply(refund).await.remaining, 7, "{algorithm:?}");
    }
}

async fn a_late_charge_is_not_capped_and_sums_costs_on_one_counter(kind: StoreKind) {
    let fixture = Fixture::new(kind, "rules: [{ name: api, by: user, limit: 10/10s }]").await;
    let charge = check("user=ann|cost=25");
    fixture.gate.charge_for_proxy(&[ProxyCheck::Check(&charge); 2], None).await.unwrap();
    assert_eq!(retry_ms(&fixture.decide("user=ann|cost=0").await), Some(40_000));
}
