//! Custom algorithms.

use std::sync::LazyLock;
use std::time::Duration;

use tidegate::admin::Expect;
use tidegate::config::Reader;
use tidegate::custom::{Adjustment, Charge, CustomAlgorithm, MAX_NUMBER, State, register};
use tidegate::store::{Action, Meter, Operation, Verdict};
use tidegate::{Algorithm, Gate, Limit, Limiter, Millis, Quota, Reason, Settlement};
use tidegate_testkit::{Redis, SqlKind, SqlServer};

use crate::fixture::{Fixture, StoreKind, assert_within, check, retry_ms};
use crate::log::Log;

/// A window that starts at a key's first charge. A cost of 13 panics, and a cost of 14 overflows.
struct OwnWindow;

impl CustomAlgorithm for OwnWindow {
    fn charge(
        &self,
        quota: &Quota,
        state @ [used, started_at]: State,
        now: Millis,
        cost: u64,
    ) -> Charge {
        match cost {
            13 => panic!("a simulated bug in the algorithm"),
            14 => Charge::Allow([MAX_NUMBER + 1, now.0]),
            _ if cost > self.remaining(quota, state, now) => {
                Charge::RetryAt(self.expiry(quota, state))
            }
            _ => Charge::Allow([used + cost, if started_at == 0 { now.0 } else { started_at }]),
        }
    }

    fn remaining(&self, quota: &Quota, [used, _]: State, _: Millis) -> u64 {
        quota.capacity().saturating_sub(used)
    }

    fn adjust(
        &self,
        _: &Quota,
        state @ [used, started_at]: State,
        _: Millis,
        adjustment: Adjustment,
    ) -> State {
        let is_this_window = (1..=adjustment.charged_at.0).contains(&started_at);
        if is_this_window {
            [used + adjustment.owed - adjustment.charged, started_at]
        } else {
            state
        }
    }

    fn expiry(&self, quota: &Quota, [_, started_at]: State) -> Millis {
        Millis(started_at) + quota.period_ms()
    }
}

static OWN_WINDOW: LazyLock<Algorithm> =
    LazyLock::new(|| register("own-window", OwnWindow).unwrap());

fn build_rules(limit: &str, extra_yaml: &str) -> String {
    let name = OWN_WINDOW.name();
    format!(
        "rules:\n  - {{ name: own, by: user, algorithm: {name}, limit: {limit} }}\n{extra_yaml}"
    )
}

async fn decisions_follow_the_algorithm(kind: StoreKind) {
    let fixture = Fixture::new(kind, &build_rules("3/10s", "")).await;
    // (milliseconds, cost, remaining, retry)
    for (time, cost, remaining, retry) in [
        (4_000, 0, 3, None),
        (5_000, 2, 1, None),
        (6_000, 2, 1, Some(9_000)),
        (7_000, 1, 0, None),
        (3_000, 1, 0, Some(12_000)),
        (14_999, 1, 0, Some(1)),
        (15_000, 1, 2, None),
    ] {
        let decision = fixture.at(time).decide(&format!("user=ann|cost={cost}")).await;
        assert_eq!((decision.remaining(), retry_ms(&decision)), (remaining, retry), "{time}");
    }
    assert_eq!(fixture.decide("user=ann|cost=4").await.reason(), Some(Reason::Never));
    fixture.load(&build_rules("3/10s burst 5", ""));
    let peek = fixture.decide("user=ann|cost=0").await;
    assert_eq!((peek.remaining(), peek.reset_after()), (4, Some(Duration::from_secs(10))));
    fixture.gate.reset(&check("user=ann")).await.unwrap();
    assert_eq!(fixture.decide("user=ann|cost=0").await.remaining(), 5);

    // After the clock steps back, the algorithm's time continues from the key's last charge.
    for (time, expected_retry) in
        [(3_600_000, None), (0, Some(10_000)), (9_999, Some(1)), (10_000, None), (19_999, Some(1))]
    {
        assert_eq!(
            retry_ms(&fixture.at(time).decide("user=ann|cost=5").await),
            expected_retry,
            "{time}"
        );
    }
}

async fn charges_are_atomic_with_other_rules(kind: StoreKind) {
    let fixture =
        Fixture::new(kind, &build_rules("2/1m", "  - { name: all, by: global, limit: 3/1h }"))
            .await;
    let users = ["user=ann", "user=ann", "user=ann", "user=bob", "user=bob"];
    assert_eq!(fixture.outcomes(&users).await, "++-+-");
    assert_eq!(fixture.decide("user=bob|rule=own|cost=0").await.remaining(), 1);

    // If a rule on another engine refuses, the charge is refunded.
    fixture.load(&build_rules("2/1m, engine: local", "  - { name: all, by: global, limit: 3/1h }"));
    assert_eq!(fixture.outcomes(&["user=cy"]).await, "-");
    assert_eq!(fixture.decide("user=cy|rule=own|cost=0").await.remaining(), 2);
}

async fn a_hold_is_settled_by_id(kind: StoreKind) {
    let fixture = Fixture::new(kind, &build_rules("10/1m", "")).await;
    for (owed, remaining) in [(1, 9), (7, 2)] {
        let request = check("user=ann|cost=4").hold_for(Duration::from_secs(30));
        let decision = fixture.gate.check(&request).await.unwrap();
        let settlement = Settlement::new().cost(owed);
        assert!(fixture.gate.settle(decision.hold().unwrap(), &settlement).await.unwrap());
        assert_eq!(fixture.decide("user=ann|cost=0").await.remaining(), remaining);
    }
}

async fn a_panic_or_overflow_refuses_one_request_and_charges_nothing(kind: StoreKind) {
    let fixture =
        Fixture::new(kind, &build_rules("20/1m", "  - { name: all, by: global, limit: 15/1h }"))
            .await;
    for faulty in ["user=ann|cost=13", "user=ann|cost=14"] {
        assert_eq!(fixture.decide(faulty).await.reason(), Some(Reason::Never));
    }
    assert_eq!(fixture.outcomes(&["user=ann|cost=15"]).await, "+");
}

async fn run_scenarios(kind: StoreKind) {
    decisions_follow_the_algorithm(kind).await;
    charges_are_atomic_with_other_rules(kind).await;
    a_hold_is_settled_by_id(kind).await;
    a_panic_or_overflow_refuses_one_request_and_charges_nothing(kind).await;
}

#[tokio::test]
async fn scenarios_pass_in_memory() {
    run_scenarios(StoreKind::Memory).await;
}

#[tokio::test]
async fn scenarios_pass_on_every_sql_store() {
    let directory = tempfile::tempdir().unwrap();
    let servers = [SqlKind::Postgres, SqlKind::Mysql].map(SqlServer::start);
    let sqlite = format!("sqlite://{}/counters.db", directory.path().display());
    for url in servers.iter().map(SqlServer::new_database).chain([sqlite]) {
        run_scenarios(StoreKind::Sql(url.leak())).await;
    }
}

#[tokio::test]
async fn counters_are_restored_from_the_counter_file() {
    let fixture = Fixture::new(StoreKind::Memory, &build_rules("3/10s", "")).await;
    assert_eq!(fixture.outcomes(&["user=ann|cost=3"]).await, "+");
    let mut file = Vec::new();
    assert_eq!(fixture.gate.memory().save(&mut file).unwrap(), 1);
    let restored = fixture.at(4_000).gate.memory().restore(&file[..]).unwrap();
    let gate = Gate::builder().policy(fixture.gate.policy()).memory(restored).build();
    assert_eq!(retry_ms(&gate.check(&check("user=ann")).await.unwrap()), Some(6_000));
    assert_eq!(fixture.at(10_100).gate.memory().save(Vec::new()).unwrap(), 0);
}

#[test]
fn racing_threads_get_exactly_the_limit() {
    let limiter = Limiter::new(Limit::new("5000/1w", *OWN_WINDOW).unwrap());
    let race = || (0..3_000).filter(|_| limiter.check("ann").is_allowed()).count();
    let allowed = std::thread::scope(|scope| {
        [(); 4].map(|()| scope.spawn(race)).map(|thread| thread.join().unwrap())
    });
    assert_eq!(allowed.iter().sum::<usize>(), 5_000);
}

#[tokio::test]
async fn redis_rejects_a_custom_algorithm_at_load_and_on_apply() {
    let (redis, directory) = (Redis::start(), tempfile::tempdir().unwrap());
    let (path, store) =
        (directory.path().join("rules.yaml"), format!("store: {{ url: '{}' }}", redis.url()));
    let cause = "Redis cannot run the custom algorithm `own-window`";
    let error = Gate::from_yaml(&build_rules("3/1w", &store)).await.unwrap_err().to_string();
    assert!(error.starts_with(&format!("rule `own`: {cause}")), "{error}");

    std::fs::write(&path, build_rules("3/1w, engine: local", &store)).unwrap();
    let (log, gate) = (Log::start(), Gate::from_file(&path).await.unwrap());
    let limit = async || gate.check(&check("user=ann|cost=0")).await.unwrap().limit();
    // The gate retains its store, although the file no longer names one.
    std::fs::write(&path, build_rules("4/1w", "")).unwrap();
    assert_within(1, async || log.lines_with(path.to_str().unwrap()).concat().contains(cause))
        .await;
    assert_eq!(limit().await, Some(3));
    std::fs::write(&path, build_rules("5/1w, engine: local", &store)).unwrap();
    assert_within(1, async || limit().await == Some(5)).await;

    // The prefix is separate, because nodes that share a store but not a database reject changes.
    let store = format!("store: {{ url: '{}', prefix: admin }}", redis.url());
    let database = format!("{store}\ndatabase: sqlite://{}/live.db", directory.path().display());
    let admin = Gate::from_yaml(&database).await.unwrap().admin("ann");
    let rule = "{ name: own, by: user, algorithm: own-window, limit: 1/1m }";
    let error = admin.put_rule(None, rule, None, Expect::Any).await.unwrap_err();
    assert!(error.to_string().contains(cause), "{error}");

    let meter = &Meter::new("own", Limit::new("3/1w", *OWN_WINDOW).unwrap().quotas()[0]);
    let charge = Operation { meter, key: b"ann", action: Action::Charge(1) };
    let error = gate.store().unwrap().apply(&[charge]).await.unwrap_err();
    assert!(error.to_string().starts_with(cause) && !error.may_have_run(), "{error}");
}

#[test]
fn names_are_validated_and_an_unknown_name_lists_the_registered_ones() {
    for (name, cause) in [
        (OWN_WINDOW.name(), "taken"),
        ("fixed-window", "taken"),
        ("timer", "taken"),
        ("Own Window", "lower-case"),
        ("", "lower-case"),
    ] {
        assert!(register(name, OwnWindow).unwrap_err().to_string().contains(cause), "{name}");
    }
    assert_eq!(" Own_Window".parse(), Ok(*OWN_WINDOW));
    let error =
        Reader::default().yaml(&build_rules("1/1s", "").replace("own-", "my-")).unwrap_err();
    assert!(error.to_string().ends_with("`sliding-window-counter`, `own-window`"), "{error}");
}

#[cfg(target_pointer_width = "64")]
#[test]
fn types_that_every_check_copies_are_40_bytes() {
    assert_eq!([size_of::<Quota>(), size_of::<Action>(), size_of::<Verdict>()], [40, 40, 40]);
}
