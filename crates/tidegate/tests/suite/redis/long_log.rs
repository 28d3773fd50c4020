//! Refunds on a long sliding log: their cost, their exactness, and older nodes beside them.

use std::time::Duration;

use futures_util::future::join_all;
use tidegate::store::{Action, Fit, Meter, Operation, Verdict};
use tidegate::{Algorithm, Clock, Millis, Settlement};
use tidegate_testkit::Redis;

use super::format_1_node::Format1Node;
use crate::fixture::{EPOCH, Fixture, StoreKind, check};
use crate::timelines::create_meter;

/// One log in memory and one on Redis, which must give the same verdicts.
struct MirroredLog {
    redis: Redis,
    fixtures: [Fixture; 2],
    meter: Meter,
    /// The time and the remaining cost of each charge.
    charges: Vec<(Millis, u64)>,
    random: fastrand::Rng,
}

impl MirroredLog {
    async fn start(limit: &str, seed: u64) -> Self {
        let redis = Redis::start();
        let kinds = [StoreKind::Memory, StoreKind::Redis(redis.url().leak())];
        Self {
            redis,
            fixtures: [Fixture::new(kinds[0], "").await, Fixture::new(kinds[1], "").await],
            meter: create_meter(limit, Algorithm::SlidingWindowLog),
            charges: Vec::new(),
            random: fastrand::Rng::with_seed(seed),
        }
    }

    fn now(&self) -> Millis {
        self.fixtures[0].clock.now()
    }

    fn set_time(&self, now: Millis) {
        self.fixtures.iter().for_each(|fixture| fixture.clock.set(now));
    }

    async fn apply_to(&self, fixture_index: usize, action: Action) -> Verdict {
        let operation = Operation { meter: &self.meter, key: b"ann", action };
        self.fixtures[fixture_index].store().apply(&[operation]).await.unwrap()[0]
    }

    async fn apply(&self, action: Action) -> Verdict {
        let expected = self.apply_to(0, action).await;
        assert_eq!(self.apply_to(1, action).await, expected, "{action:?}");
        expected
    }

    /// Advances the clock by 1 ms, and charges a random cost.
    async fn charge(&mut self) {
        self.set_time(self.now() + 1);
        let cost = self.random.u64(1..6);
        if self.apply(Action::Charge(cost)).await.fit == Fit::Now {
            self.charges.push((self.now(), cost));
        }
    }

    /// Picks one of the last `age_range` charges, and some or all of its remaining cost.
    fn pick_refund(&mut self, age_range: usize) -> (Millis, u64) {
        let index =
            self.random.usize(self.charges.len().saturating_sub(age_range)..self.charges.len());
        let (charged_at, remaining_cost) = &mut self.charges[index];
        let amount = self.random.u64(1..5).min(*remaining_cost);
        *remaining_cost -= amount;
        (*charged_at, amount)
    }

    async fn read_expected_usage(&self) -> u64 {
        self.meter.quota().capacity() - self.apply_to(0, Action::Look(0)).await.remaining
    }
}

/// Returns the number of list commands that Redis has run since `CONFIG RESETSTAT`.
fn count_list_commands(redis: &Redis) -> u64 {
    let statistics: String = redis.run("INFO commandstats");
    let lines = statistics.lines().filter(|line| line.starts_with("cmdstat_l"));
    lines.map(|line| line.split(['=', ',']).nth(1).unwrap().parse::<u64>().unwrap()).sum()
}

#[tokio::test]
async fn parallel_settlements_cost_the_same_at_any_position_of_a_long_log() {
    const ENTRY_COUNT: u64 = 12_000;
    const HOLD_COUNT: u64 = 64;
    let redis = Redis::start();
    let rules = "rules: [{ name: api, by: user, limit: 100000/1h, algorithm: sliding-window-log }]";
    let fixture = Fixture::new(StoreKind::Redis(redis.url().leak()), rules).await;
    let mut holds = Vec::new();
    for index in 0..ENTRY_COUNT {
        let mut request = check("user=ann|cost=5");
        if index % ENTRY_COUNT.div_ceil(HOLD_COUNT) == 0 {
            request = request.hold_for(Duration::from_secs(600));
        }
        holds.extend(
            fixture.at(index).gate.check(&request).await.unwrap().hold().map(str::to_owned),
        );
    }

    redis.run::<()>("CONFIG RESETSTAT");
    let settlement = Settlement::new().cost(2);
    let outcomes = join_all(holds.iter().map(|hold| fixture.gate.settle(hold, &settlement))).await;
    assert!(outcomes.into_iter().all(Result::unwrap));
    let commands_per_refund = count_list_commands(&redis) / HOLD_COUNT;
    assert!(commands_per_refund < 200, "{commands_per_refund}");
    let expected_usage = 5 * ENTRY_COUNT - 3 * HOLD_COUNT;
    assert_eq!(fixture.decide("user=ann|cost=0").await.remaining(), 100_000 - expected_usage);

    // Envoy's negative hits refund the newest usage, which here spans 6,000 entries.
    redis.run::<()>("CONFIG RESETSTAT");
    fixture
        .gate
        .refund_for_proxy(&[tidegate::internal::ProxyCheck::Check(&check("user=ann|cost=30000"))])
        .await
        .unwrap();
    let command_count = count_list_commands(&redis);
    assert!(command_count < 200, "{command_count}");
    assert_eq!(fixture.decide("user=ann|cost=0").await.remaining(), 130_000 - expected_usage);

    assert_eq!(fixture.at(2 * 3_600_000).decide("user=ann").await.remaining(), 99_999);
    assert_eq!(redis.run::<Vec<String>>("KEYS *corrections"), [""; 0]);
}

#[tokio::test]
async fn random_refunds_on_a_long_log_give_the_same_verdicts_as_in_memory() {
    let mut log = MirroredLog::start("2500/1s", 1).await;
    let mut has_had_corrections = false;
    log.charge().await;
    for iteration in 0..6_000 {
        log.charge().await;
        match log.random.u32(..1_000) {
            0..500 => {
                let (charged_at, amount) = log.pick_refund(1_100);
                log.apply(Action::refund(amount, charged_at)).await;
            }
            500..700 => {
                let cost = log.random.u64(..2_600);
                log.apply(Action::Look(cost)).await;
            }
            700..703 => {
                let amount = log.random.u64(..900);
                log.apply(Action::refund(amount, Millis::LATEST)).await;
            }
            703..705 => {
                let pause_ms = log.random.u64(..700);
                log.set_time(log.now() + pause_ms);
            }
            _ => {}
        }
        if iteration % 2_000 == 1_500 {
            let expiry_ms: Vec<i64> = (log.redis.counters().iter())
                .map(|key| log.redis.run(&format!("PTTL {key}")))
                .collect();
            assert!(expiry_ms.iter().all(|&time_to_live| time_to_live > 0), "{expiry_ms:?}");
            has_had_corrections |= expiry_ms.len() == 2;
            // A step back of the clock rewrites the log, corrections included.
            log.set_time(log.now() + 1);
            log.apply(Action::refund(10, Millis::LATEST)).await;
            log.set_time(log.now() + 1);
            assert_eq!(log.apply(Action::Charge(1)).await.fit, Fit::Now);
            log.set_time(Millis(log.now().0 - 60_000));
            log.charges.clear();
            log.charge().await;
        }
    }
    assert!(has_had_corrections);
}

#[tokio::test]
async fn an_older_node_shares_a_long_log_with_exact_counts() {
    let mut log = MirroredLog::start("100000/1s", 2).await;
    log.charge().await;
    let mut older_node = Format1Node::attach(&log.redis, "LOG", 100_000, 1_000);
    for _ in 0..2_500 {
        if log.random.bool() {
            log.charge().await;
        } else {
            log.set_time(log.now() + 1);
            older_node.charge(log.now().0, 3);
            log.apply_to(0, Action::Charge(3)).await;
            log.charges.push((log.now(), 3));
        }
        let (charged_at, amount) = log.pick_refund(1_100);
        if log.random.u8(..10) == 0 {
            older_node.refund(log.now().0, amount, charged_at.0);
            log.apply_to(0, Action::refund(amount, charged_at)).await;
        } else if log.random.bool() {
            log.apply(Action::refund(amount, charged_at)).await;
        }
        assert_eq!(older_node.read_usage(log.now().0), log.read_expected_usage().await);
    }

    // Used by the older node alone, the log can only be counted too high, and only until a newer
    // node uses it.
    log.set_time(log.now() + 400);
    older_node.charge(log.now().0, 1);
    log.apply_to(0, Action::Charge(1)).await;
    assert!(older_node.read_usage(log.now().0) >= log.read_expected_usage().await);
    log.apply(Action::Look(0)).await;
    assert_eq!(older_node.read_usage(log.now().0), log.read_expected_usage().await);
}

#[tokio::test]
async fn an_older_node_counts_the_same_slots() {
    let redis = Redis::start();
    let fixture = Fixture::new(StoreKind::Redis(redis.url().leak()), "").await;
    let meter = &create_meter("3 concurrent", Algorithm::Concurrent);
    let take_slot = async |ticket| {
        let action = Action::Hold { cost: 1, ticket, for_ms: 30_000 };
        fixture.store().apply(&[Operation { meter, key: b"ann", action }]).await.unwrap()[0]
            .remaining
    };
    assert_eq!(take_slot(1).await, 2);
    let mut older_node = Format1Node::attach(&redis, "SLOTS", 3, 0);
    for (ticket, expected_remaining) in [(2, 1), (3, 0)] {
        assert_eq!(older_node.read_usage(EPOCH), ticket - 1);
        assert_eq!(take_slot(ticket).await, expected_remaining);
    }
}

/// Each log has two keys, and one Lua call can take 7,999 arguments.
#[tokio::test]
async fn the_largest_transaction_can_consist_of_logs() {
    let redis = Redis::start();
    let fixture = Fixture::new(StoreKind::Redis(redis.url().leak()), "").await;
    let meter = &create_meter("5/1m", Algorithm::SlidingWindowLog);
    let keys: Vec<_> = (0..4_096u16).map(u16::to_le_bytes).collect();
    let charge = |key| Operation { meter, key, action: Action::Charge(1) };
    let operations: Vec<_> = keys.iter().map(|key| charge(key.as_slice())).collect();
    for expected_remaining in [4, 3] {
        let verdicts = fixture.store().apply(&operations).await.unwrap();
        assert!(verdicts.iter().all(|verdict| verdict.remaining == expected_remaining));
    }
}
