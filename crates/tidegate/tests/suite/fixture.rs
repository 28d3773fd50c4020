//! A gate on any store, with a manual clock.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use tidegate::config::Reader;
use tidegate::store::{RedisStore, SqlStore, Store, StoreOptions};
use tidegate::{Check, Decision, Gate, GateBuilder, ManualClock, Millis};
use tidegate_testkit::wait_until_async;

/// The scheduling delay that timing assertions tolerate, for a loaded two-core machine.
const TIMING_MARGIN: Duration = Duration::from_secs(3);

/// A multiple of every period in the tests, so that a window starts at time 0.
pub const EPOCH: u64 = 1_814_400_000_000;

#[derive(Clone, Copy, Debug)]
pub enum StoreKind {
    Memory,
    /// A Redis server or cluster, with its URL.
    Redis(&'static str),
    Sql(&'static str),
}

impl StoreKind {
    /// Returns a builder for one node of this store, on `clock`. Nodes with equal `options` share
    /// their counters, except in memory.
    pub async fn node(self, options: StoreOptions, clock: &ManualClock) -> GateBuilder {
        let (builder, clock) = (Gate::builder().clock(clock.clone()), clock.clone());
        match self {
            Self::Memory => builder,
            Self::Redis(url) => builder
                .store(RedisStore::connect_with_clock(url.parse().unwrap(), options, clock).await),
            Self::Sql(url) => builder.store(
                SqlStore::connect_with_clock(url.parse().unwrap(), options, clock).await.unwrap(),
            ),
        }
    }
}

/// Generates one test per store kind for each `async fn(StoreKind)`.
macro_rules! on_every_store {
    ($($scenario:ident),+ $(,)?) => {
        mod memory {$(
            #[tokio::test]
            async fn $scenario() {
                super::$scenario(crate::fixture::StoreKind::Memory).await;
            }
        )+}

        mod redis {$(
            #[tokio::test]
            async fn $scenario() {
                let redis = tidegate_testkit::Redis::start();
                super::$scenario(crate::fixture::StoreKind::Redis(redis.url().leak())).await;
            }
        )+}

        mod sqlite {$(
            #[tokio::test]
            async fn $scenario() {
                let directory = tempfile::tempdir().unwrap();
                let url = format!("sqlite://{}/counters.db", directory.path().display());
                super::$scenario(crate::fixture::StoreKind::Sql(url.leak())).await;
            }
        )+}

        /// A server takes a second or two to start, so the scenarios share one.
        async fn run_scenarios(kind: tidegate_testkit::SqlKind) {
            let server = tidegate_testkit::SqlServer::start(kind);
            let url = &*server.new_database().leak();
            $($scenario(StoreKind::Sql(url)).await;)+
        }

        #[tokio::test]
        async fn all_on_postgres() {
            run_scenarios(tidegate_testkit::SqlKind::Postgres).await;
        }

        #[tokio::test]
        async fn all_on_mariadb() {
            run_scenarios(tidegate_testkit::SqlKind::Mysql).await;
        }

        #[tokio::test]
        async fn all_on_a_cluster() {
            let cluster = tidegate_testkit::Cluster::start();
            $($scenario(StoreKind::Redis(cluster.url().leak())).await;)+
        }
    };
}
pub(crate) use on_every_store;

/// Returns options with a unique prefix, and a timeout that is long enough for a loaded machine.
pub fn create_isolated_options() -> StoreOptions {
    static NEXT_PREFIX: AtomicU64 = AtomicU64::new(0);
    let options =
        StoreOptions::default().prefix(&format!("test{}", NEXT_PREFIX.fetch_add(1, Relaxed)));
    options.unwrap().timeout(Duration::from_secs(20)).unwrap()
}

pub struct Fixture {
    pub gate: Gate,
    pub clock: ManualClock,
}

impl Fixture {
    pub async fn new(kind: StoreKind, yaml: &str) -> Self {
        let clock = ManualClock::starting_at(Millis(EPOCH));
        let fixture =
            Self { gate: kind.node(create_isolated_options(), &clock).await.build(), clock };
        fixture.load(yaml);
        fixture
    }

    pub fn store(&self) -> &dyn Store {
        self.gate.store().unwrap_or(self.gate.memory())
    }

    pub fn load(&self, yaml: &str) {
        self.gate.set_policy(Reader::default().yaml(yaml).unwrap().policy);
    }

    /// Sets the clock to `milliseconds` after [`EPOCH`].
    pub fn at(&self, milliseconds: u64) -> &Self {
        self.clock.set(Millis(EPOCH + milliseconds));
        self
    }

    pub async fn decide(&self, attributes: &str) -> Decision {
        let decision = self.gate.check(&check(attributes)).await.unwrap();
        assert!(!decision.is_degraded(), "{attributes}");
        decision
    }

    /// Returns `+` for each check that is allowed and `-` for each that is refused.
    pub async fn outcomes(&self, checks: &[&str]) -> String {
        let mut outcomes = String::new();
        for attributes in checks {
            outcomes.push(if self.decide(attributes).await.is_allowed() { '+' } else { '-' });
        }
        outcomes
    }

    /// Returns the names of the rules that a check would charge.
    pub async fn list_rules(&self, attributes: &str) -> String {
        let decision = self.gate.check(&check(attributes).cost(0).detail(true)).await.unwrap();
        let rules = decision.limits().iter().map(|limit| limit.decision.rule().unwrap());
        rules.collect::<Vec<_>>().join(" ")
    }

    pub async fn get_error(&self, attributes: &str) -> String {
        self.gate.check(&check(attributes)).await.unwrap_err().to_string()
    }
}

/// Parses a check such as `user=alice|path=/a|cost=5|rule=api`.
pub fn check(attributes: &str) -> Check<'_> {
    let pairs = attributes.split_terminator('|').map(|pair| pair.split_once('=').unwrap());
    pairs.fold(Check::new(), |check, pair| match pair {
        ("cost", cost) => check.cost(cost.parse().unwrap()),
        ("rule", rule) => check.rule(rule),
        (name, value) => check.with(name, value),
    })
}

/// Asserts that `condition` becomes true within `promised_seconds` plus [`TIMING_MARGIN`].
pub async fn assert_within(promised_seconds: u64, condition: impl AsyncFnMut() -> bool) {
    let timeout = Duration::from_secs(promised_seconds) + TIMING_MARGIN;
    let result = tokio::time::timeout(timeout, wait_until_async(condition)).await;
    assert!(result.is_ok(), "the condition is still false after {timeout:?}");
}

pub fn retry_ms(decision: &Decision) -> Option<u64> {
    decision.retry_after().map(|wait| wait.as_millis() as u64)
}
