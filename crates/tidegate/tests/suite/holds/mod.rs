//! Holds, as timelines that every store must follow.

pub mod faults;
mod model;

use std::time::Duration;

use futures_util::future::join_all;
use tidegate::{Reason, Settlement};

use crate::fixture::{Fixture, StoreKind, check, on_every_store, retry_ms};

on_every_store!(
    a_settlement_corrects_each_cost_once,
    an_overrun_is_debt,
    a_bucket_refunds_what_has_not_drained_oldest_first,
    slots_are_released_on_settlement_or_expiry,
    an_expired_hold_stays_charged_and_accepts_an_overrun_for_an_hour,
    only_failures_count_and_parallel_guesses_cannot_pass,
    a_modified_or_foreign_id_is_rejected,
    a_guard_settles_when_dropped,
    a_refusal_acquires_no_slot_in_any_engine,
    a_shadow_rule_opens_holds,
);

const HOUR_MS: u64 = 3_600_000;
const EACH_ALGORITHM: [&str; 6] = [
    "algorithm: token-bucket",
    "refill: interval",
    "algorithm: leaky-bucket",
    "algorithm: fixed-window",
    "algorithm: sliding-window-log",
    "algorithm: sliding-window-counter",
];

fn build_rules(count: u64, period: &str, algorithm: &str) -> String {
    let burst = if algorithm.contains("leaky") { format!("burst {count}") } else { String::new() };
    format!("rules: [{{ name: r, by: key, limit: {count}/{period} {burst}, {algorithm} }}]")
}

impl Fixture {
    /// Opens a hold that lasts one minute, and returns its id.
    pub async fn open_hold(&self, attributes: &str) -> String {
        let decision = self.gate.check(&check(attributes).hold_for(Duration::from_secs(60))).await;
        decision.unwrap().hold().expect("the check is allowed").to_owned()
    }

    pub async fn settle(&self, id: &str, settlement: Settlement) -> bool {
        self.gate.settle(id, &settlement).await.unwrap()
    }

    /// Returns the remaining quota of each limit.
    pub async fn get_remaining(&self, attributes: &str) -> Vec<u64> {
        let decision = self.gate.check(&check(attributes).cost(0).detail(true)).await.unwrap();
        decision.limits().iter().map(|limit| limit.decision.remaining()).collect()
    }
}

fn cost(cost: u64) -> Settlement {
    Settlement::new().cost(cost)
}

async fn a_settlement_corrects_each_cost_once(kind: StoreKind) {
    let rules = "rules:
  - { name: requests, by: user, limit: 10/1m, cost: 1 }
  - { name: tokens, by: user, limit: 1000/1m }
  - { name: images, by: tenant, limit: 50/day, cost: images }
  - { name: streams, by: tenant, limit: 2 concurrent }";
    let (fixture, attributes) = (Fixture::new(kind, rules).await, "user=a|tenant=t");
    let first = fixture.open_hold(&format!("{attributes}|cost=400|images=5")).await;
    let second = fixture.open_hold(&format!("{attributes}|cost=100|images=0")).await;
    assert_eq!(fixture.get_remaining(attributes).await, [8, 500, 45, 0]);

    let error = fixture.gate.settle(&first, &cost(1).with("images", "many")).await.unwrap_err();
    assert!(error.to_string().contains("`images`") && !error.is_transient());
    assert!(fixture.settle(&first, cost(150).with("Images", 7)).await);
    assert_eq!(fixture.get_remaining(attributes).await, [8, 750, 43, 1]);
    assert!(!fixture.settle(&first, cost(999).with("images", 0)).await);
    assert!(!fixture.gate.renew(&first, None).await.unwrap());
    assert_eq!(fixture.get_remaining(attributes).await, [8, 750, 43, 1]);

    let racing =
        join_all([(); 8].map(|()| fixture.settle(&second, Settlement::new().with("images", 3))))
            .await;
    assert!(racing.contains(&true));
    assert_eq!(fixture.get_remaining(attributes).await, [8, 750, 40, 2]);

    // With a cost of 0, a hold still acquires its slot and charges the other rules.
    fixture.open_hold("user=c|tenant=v|cost=0|images=2").await;
    assert_eq!(fixture.get_remaining("user=c|tenant=v").await, [9, 1_000, 48, 1]);

    let twice = [(); 2]
        .map(|()| check("user=b|tenant=u|cost=100|images=1").hold_for(Duration::from_secs(9)));
    let decision = fixture.gate.check_all(&twice).await.unwrap();
    assert_eq!(fixture.get_remaining("user=b|tenant=u").await, [8, 800, 48, 1]);
    assert!(fixture.settle(decision.hold().unwrap(), cost(10)).await);
    assert_eq!(fixture.get_remaining("user=b|tenant=u").await, [8, 980, 48, 2]);
}

async fn an_overrun_is_debt(kind: StoreKind) {
    let fixture = Fixture::new(kind, "").await;
    for (algorithm, retry) in
        EACH_ALGORITHM.into_iter().zip([1_600, 2_000, 1_600, 1_000, 1_000, 1_640])
    {
        fixture.load(&build_rules(10, "1s", algorithm));
        assert!(fixture.at(0).settle(&fixture.open_hold("key=a|cost=0").await, cost(25)).await);
        assert_eq!(fixture.outcomes(&["key=a|cost=0"]).await, "-", "{algorithm}");
        assert_eq!(retry_ms(&fixture.decide("key=a").await), Some(retry), "{algorithm}");
        assert_eq!(fixture.at(retry - 1).outcomes(&["key=a"]).await, "-", "{algorithm}");
        assert_eq!(fixture.at(retry).outcomes(&["key=a"]).await, "+", "{algorithm}");

        // A huge overrun neither overflows nor wraps around to a credit.
        for id in [fixture.open_hold("key=b").await, fixture.open_hold("key=b").await] {
            assert!(fixture.settle(&id, cost(u64::MAX)).await);
            assert_eq!(fixture.decide("key=b").await.reason(), Some(Reason::Limit), "{algorithm}");
        }
    }
}

async fn a_bucket_refunds_what_has_not_drained_oldest_first(kind: StoreKind) {
    let fixture = Fixture::new(kind, "rules: [{ name: r, by: key, limit: 1/1s burst 100 }]").await;
    // Three holds of 10 are opened at time 0. Each step is (second, hold, actual cost, expected
    // remaining), and is an ordinary charge if it has no hold.
    for (key, steps) in (0..).zip([
        &[(4, Some(0), 0, 80), (4, Some(1), 0, 90), (4, Some(2), 0, 100)][..],
        &[(4, Some(2), 0, 84), (4, Some(1), 0, 94), (4, Some(0), 0, 100)],
        &[(4, Some(0), 7, 77), (15, Some(1), 0, 90), (15, Some(2), 0, 100)],
        &[(15, Some(0), 0, 85), (15, Some(2), 0, 95), (15, Some(1), 0, 100)],
        // After the first is refunded, the second has drained by 10 s, and must not refund a later
        // charge.
        &[(0, Some(0), 0, 80), (0, Some(2), 0, 90), (10, None, 30, 70), (10, Some(1), 0, 70)],
    ]) {
        let (attributes, mut ids) = (format!("key={key}"), Vec::new());
        for _ in 0..3 {
            ids.push(fixture.at(0).open_hold(&format!("{attributes}|cost=10")).await);
        }
        for &(second, hold, amount, remaining) in steps {
            fixture.at(second * 1_000);
            match hold {
                Some(index) => assert!(fixture.settle(&ids[index], cost(amount)).await),
                None => assert!(
                    fixture.decide(&format!("{attributes}|cost={amount}")).await.is_allowed()
                ),
            }
            assert_eq!(fixture.get_remaining(&attributes).await, [remaining], "{steps:?}");
        }
    }
}

async fn slots_are_released_on_settlement_or_expiry(kind: StoreKind) {
    let fixture = Fixture::new(
        kind,
        "rules: [{ name: r, by: key, limit: 2 concurrent, plans: { no: 0 concurrent } }]",
    )
    .await;
    let long = fixture.open_hold("key=a|cost=50").await;
    let short = fixture.at(1_000).decide("key=a").await;
    assert_eq!((short.remaining(), short.reset_after()), (0, Some(Duration::from_secs(59))));
    let refusal = fixture.decide("key=a").await;
    assert_eq!((retry_ms(&refusal), refusal.hold()), (Some(30_000), None));
    assert_eq!(fixture.decide("key=b|plan=no").await.reason(), Some(Reason::Never));

    assert!(
        fixture
            .at(30_000)
            .gate
            .renew(short.hold().unwrap(), Some(Duration::from_secs(40)))
            .await
            .unwrap()
    );
    assert_eq!(retry_ms(&fixture.at(59_999).decide("key=a").await), Some(1));
    let successor = fixture.at(60_000).open_hold("key=a").await;
    assert!(!fixture.gate.renew(&long, None).await.unwrap());
    // Another hold has its slot by now.
    assert!(fixture.settle(&long, Settlement::new()).await);
    assert_eq!(fixture.get_remaining("key=a").await, [0]);
    assert!(fixture.settle(&successor, Settlement::new()).await);
    assert_eq!(fixture.at(69_999).get_remaining("key=a").await, [1]);
    assert_eq!(fixture.at(70_000).get_remaining("key=a").await, [2]);
}

async fn an_expired_hold_stays_charged_and_accepts_an_overrun_for_an_hour(kind: StoreKind) {
    let fixture = Fixture::new(kind, "rules: [{ name: r, by: key, limit: 100/day }]").await;
    // (time, actual cost, whether the settlement is accepted, expected remaining)
    for (time, amount, is_settled, remaining) in [
        (59_999, 1, true, 99),
        (60_000, 1, true, 90),
        (60_000 + HOUR_MS - 1, 30, true, 70),
        (60_000 + HOUR_MS, 30, false, 90),
    ] {
        let attributes = format!("key={time}");
        let id = fixture.at(0).open_hold(&format!("{attributes}|cost=10")).await;
        assert_eq!(fixture.at(time).settle(&id, cost(amount)).await, is_settled);
        assert!(!fixture.settle(&id, cost(60)).await);
        assert_eq!(fixture.get_remaining(&attributes).await, [remaining], "at {time}");
    }
    let midnight = 24 * HOUR_MS;
    let id = fixture.at(midnight - 1).open_hold("key=late|cost=10").await;
    assert!(
        fixture.at(midnight).decide("key=late|cost=20").await.is_allowed()
            && fixture.settle(&id, cost(0)).await
    );
    assert_eq!(fixture.get_remaining("key=late").await, [80]);
}

async fn only_failures_count_and_parallel_guesses_cannot_pass(kind: StoreKind) {
    let fixture = Fixture::new(kind, "").await;
    for algorithm in EACH_ALGORITHM {
        fixture.load(&build_rules(
            5,
            "1h",
            &format!("{algorithm}, cost: 1, charge_on: [401, 5xx]"),
        ));
        let guesses = join_all([(); 50].map(|()| fixture.at(0).decide("key=a"))).await;
        let ids: Vec<_> = guesses.iter().filter_map(|decision| decision.hold()).collect();
        assert_eq!((ids.len(), guesses.iter().filter(|guess| guess.is_allowed()).count()), (5, 5));
        for (id, (status, remaining)) in ids.iter().rev().zip([
            (Some(200), 1),
            (Some(401), 1),
            (None, 1),
            (Some(403), 2),
            (Some(503), 2),
        ]) {
            assert!(
                fixture
                    .at(300)
                    .settle(id, status.into_iter().fold(cost(9), Settlement::status))
                    .await
            );
            assert_eq!(fixture.get_remaining("key=a").await, [remaining], "{algorithm} {status:?}");
        }
    }
}

async fn a_modified_or_foreign_id_is_rejected(kind: StoreKind) {
    let rules = "rules: [{ name: r, by: key, limit: 10/1h }]";
    let (fixture, unrelated) = (Fixture::new(kind, rules).await, Fixture::new(kind, rules).await);
    let id = fixture.open_hold("key=test-secret-123|cost=5").await;
    let altered = (0..id.len()).map(|index| {
        format!(
            "{}{}{}",
            &id[..index],
            if &id[index..=index] == "A" { "B" } else { "A" },
            &id[index + 1..]
        )
    });
    for invalid in altered.chain([
        String::new(),
        id[..id.len() - 4].to_owned(),
        unrelated.open_hold("key=a").await,
    ]) {
        let error = fixture.gate.settle(&invalid, &cost(0)).await.unwrap_err();
        assert!(error.to_string().contains("`hold`") && !error.is_transient());
    }
    assert_eq!(fixture.get_remaining("key=test-secret-123").await, [5]);
    for length in [Duration::ZERO, Duration::from_hours(25)] {
        assert!(fixture.gate.check(&check("key=a").hold_for(length)).await.is_err());
        assert!(fixture.gate.renew(&id, Some(length)).await.is_err());
    }
}

async fn a_guard_settles_when_dropped(kind: StoreKind) {
    let fixture =
        Fixture::new(kind, "rules: [{ name: r, by: key, limit: [100/1h, 1 concurrent] }]").await;
    let request = check("key=a|cost=10");
    let (decision, mut hold) = fixture.gate.hold(&request).await.unwrap();
    assert_eq!((decision.is_allowed(), decision.hold(), hold.is_empty()), (true, None, false));
    assert!(fixture.gate.hold(&request).await.unwrap().1.is_empty());
    hold.record(cost(4));
    drop(hold);
    assert_eq!(fixture.get_remaining("key=a").await, [96, 1]);

    let (_, hold) = fixture.gate.hold(&request).await.unwrap();
    assert!(
        std::thread::spawn(move || panic!("a simulated panic that drops {hold:?}")).join().is_err()
    );
    assert_eq!(fixture.get_remaining("key=a").await, [86, 1]);

    // The call is cancelled before the store replies, or just after.
    for polls in 0..4 {
        let mut holding = Box::pin(fixture.gate.hold(&request));
        if futures_util::FutureExt::now_or_never(&mut holding).is_none() {
            for _ in 0..polls {
                tokio::task::yield_now().await;
            }
        }
        drop(holding);
        assert_eq!(fixture.get_remaining("key=a").await[1], 1);
    }
}

async fn a_refusal_acquires_no_slot_in_any_engine(kind: StoreKind) {
    let rules = "rules:
  - { name: local, by: user, limit: 2 concurrent, engine: local }
  - { name: shared, by: tenant, limit: 2 concurrent }
  - { name: budget, by: key, limit: 10/1h }";
    let (fixture, attributes) = (Fixture::new(kind, rules).await, "user=u|tenant=t|key=k");
    let id = fixture.open_hold(&format!("{attributes}|cost=10")).await;
    assert_eq!(fixture.outcomes(&[attributes; 3]).await, "---");
    assert_eq!(fixture.get_remaining(attributes).await, [1, 1, 0]);
    assert!(fixture.settle(&id, cost(3)).await);
    assert_eq!(fixture.get_remaining(attributes).await, [2, 2, 7]);
}

async fn a_shadow_rule_opens_holds(kind: StoreKind) {
    let fixture = Fixture::new(
        kind,
        "rules: [{ name: candidate, by: key, limit: 1 concurrent, shadow: true }]",
    )
    .await;
    let (first, second) = (fixture.decide("key=a").await, fixture.decide("key=a").await);
    assert_eq!((second.is_allowed(), second.shadow().len(), second.hold()), (true, 1, None));
    assert!(fixture.settle(first.hold().unwrap(), Settlement::new()).await);
    assert_eq!(fixture.decide("key=a").await.shadow().len(), 0);
}

#[tokio::test]
async fn a_misspelled_cost_attribute_leaves_the_hold_open() {
    let rules = "
defaults: { by: key, limit: 100/1h, algorithm: fixed-window }
rules: [{ name: chat, cost: tokens }, { name: images, match: by-name, cost: pixels }]";
    let node = Fixture::new(StoreKind::Memory, rules).await;
    let open_hold = async || {
        let held = check("key=a|tokens=40").hold_for(Duration::from_secs(30));
        node.gate.check(&held).await.unwrap().hold().unwrap().to_owned()
    };
    let id = open_hold().await;
    let error =
        node.gate.settle(&id, &Settlement::new().with("tokns", 5)).await.unwrap_err().to_string();
    assert!(error.contains("`tokens`") && error.contains("`tokns`"), "{error}");
    let settlement = Settlement::new().with("TOKENS", 5).with("unread", 1);
    assert!(node.gate.settle(&id, &settlement).await.unwrap());
    assert!(
        node.gate.settle(&open_hold().await, &Settlement::new().with("pixels", 1)).await.unwrap()
    );
    assert_eq!(node.decide("key=a|cost=0").await.remaining(), 55);
}
