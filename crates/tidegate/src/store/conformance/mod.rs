//! The tests that every [`Store`] must pass.
//!
//! ```
//! use tidegate::store::{MemoryStore, conformance};
//!
//! # #[tokio::main] async fn main() -> Result<(), conformance::Failures> {
//! let memory = MemoryStore::new();
//! conformance::check(async |clock| memory.clone().with_clock(clock)).await?;
//! # Ok(()) }
//! ```

mod multi_node;
mod random;
mod single_node;

use std::fmt;
use std::pin::Pin;
use std::sync::Arc;
use std::time::Duration;

use super::{Action, Meter, Operation, Store, Verdicts};
use crate::clock::{ManualClock, Millis};
use tidegate_limit::{Algorithm, Limit};

const NODE_COUNT: usize = 4;
/// A test that takes longer than this is assumed to be deadlocked.
const TEST_TIMEOUT: Duration = Duration::from_secs(120);
/// A multiple of every fixed period in the tests, so that a window starts at time 0.
const EPOCH: Millis = Millis(1_814_400_000_000);

const RATE_ALGORITHMS: [Algorithm; 6] = [
    Algorithm::TokenBucket,
    Algorithm::IntervalBucket,
    Algorithm::LeakyBucket,
    Algorithm::FixedWindow,
    Algorithm::SlidingWindowLog,
    Algorithm::SlidingWindowCounter,
];

type TestResult<T = ()> = Result<T, String>;
type Test = for<'a> fn(&'a Harness) -> Pin<Box<dyn Future<Output = TestResult> + Send + 'a>>;

const TESTS: [(&str, Test); 10] = [
    ("keys and meters have separate counters", |harness| {
        Box::pin(single_node::test_counter_isolation(harness))
    }),
    ("a transaction is all or nothing", |harness| Box::pin(single_node::test_atomicity(harness))),
    ("transactions keep their order", |harness| Box::pin(single_node::test_ordering(harness))),
    ("usage lasts until it has drained", |harness| Box::pin(single_node::test_retention(harness))),
    ("a large counter is not truncated", |harness| {
        Box::pin(single_node::test_large_counter(harness))
    }),
    ("verdicts equal the memory store's", |harness| Box::pin(random::test_memory_parity(harness))),
    ("racing nodes admit exactly the limit", |harness| {
        Box::pin(multi_node::test_concurrent_charges(harness))
    }),
    ("any node frees a slot", |harness| Box::pin(multi_node::test_shared_slots(harness))),
    ("one racing node stops a timer", |harness| {
        Box::pin(multi_node::test_concurrent_timer_reset(harness))
    }),
    ("nodes agree on a secret", |harness| Box::pin(multi_node::test_shared_secret(harness))),
];

/// Tests a store on the current Tokio runtime. Use a multi-threaded runtime, so that the nodes
/// race.
///
/// Each call of `connect` must return a node that shares the same counters, and that reads the time
/// from the clock that it is passed. Each run uses new keys, so the store need not be empty.
///
/// # Errors
///
/// Returns every test that failed or timed out.
pub async fn check<S: Store>(connect: impl AsyncFn(ManualClock) -> S) -> Result<(), Failures> {
    let (clock, mut nodes) = (ManualClock::starting_at(EPOCH), Vec::<Arc<dyn Store>>::new());
    for _ in 0..NODE_COUNT {
        nodes.push(Arc::new(connect(clock.clone()).await));
    }
    let (mut harness, mut failures) = (Harness { nodes, clock, rule: String::new() }, Vec::new());
    for (name, test) in TESTS {
        harness.rule = format!("{:x}", crate::random_u128());
        let on_timeout = |_| Err(format!("timed out after {TEST_TIMEOUT:?}"));
        let outcome = tokio::time::timeout(TEST_TIMEOUT, test(harness.set_time(0)))
            .await
            .unwrap_or_else(on_timeout);
        failures.extend(outcome.err().map(|message| (name, message)));
    }
    for node in &harness.nodes {
        node.close().await;
    }
    if failures.is_empty() { Ok(()) } else { Err(Failures(failures)) }
}

/// The tests that a store failed. It displays each one with the observed result.
#[derive(Clone)]
pub struct Failures(Vec<(&'static str, String)>);

impl Failures {
    /// Returns the names of the failed tests, such as `a transaction is all or nothing`.
    pub fn promises(&self) -> impl Iterator<Item = &'static str> {
        self.0.iter().map(|&(name, _)| name)
    }
}

impl fmt::Display for Failures {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("the store failed these conformance tests:")?;
        self.0.iter().try_for_each(|(name, message)| write!(f, "\n- {name}: {message}"))
    }
}

/// Uses the [`Display`](fmt::Display) format, so that `unwrap` prints a readable report.
impl fmt::Debug for Failures {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl std::error::Error for Failures {}

/// The store's nodes, their clock, and a rule name that is unique to the current test.
struct Harness {
    nodes: Vec<Arc<dyn Store>>,
    clock: ManualClock,
    rule: String,
}

impl Harness {
    fn set_time(&self, milliseconds: u64) -> &Self {
        self.clock.set(EPOCH + milliseconds);
        self
    }

    /// Creates a meter with a capacity of `count`, which is replenished every `period`.
    fn create_rate_meter(&self, count: u64, period: &str, algorithm: Algorithm) -> Meter {
        let burst = if algorithm.is_bucket() { format!("burst {count}") } else { String::new() };
        self.create_meter(&format!("{count}/{period} {burst}"), algorithm)
    }

    fn create_concurrency_meter(&self, count: u64) -> Meter {
        self.create_meter(&format!("{count} concurrent"), Algorithm::Concurrent)
    }

    fn create_meter(&self, limit: &str, algorithm: Algorithm) -> Meter {
        let limit = Limit::new(limit, algorithm).expect("the tests' limits are valid");
        Meter::new(&self.rule, limit.quotas()[0])
    }

    fn create_timer(&self, remembered_ms: u64) -> Meter {
        Meter::new(&self.rule, tidegate_limit::Quota::timer(remembered_ms))
    }

    /// Sends a transaction on `key` through `node`, without waiting for the future to be polled.
    fn send(
        &self,
        node: usize,
        key: &[u8],
        actions: &[(Meter, Action)],
    ) -> impl Future<Output = TestResult<Verdicts>> + use<> {
        send(&*self.nodes[node % NODE_COUNT], key, actions)
    }
}

fn send(
    store: &dyn Store,
    key: &[u8],
    actions: &[(Meter, Action)],
) -> impl Future<Output = TestResult<Verdicts>> + use<> {
    let operations: Vec<_> =
        actions.iter().map(|(meter, action)| Operation { meter, key, action: *action }).collect();
    let (applying, count) = (store.apply(&operations), actions.len());
    async move {
        let verdicts = applying.await.map_err(|error| format!("the store failed: {error}"))?;
        expect_eq("the number of verdicts", verdicts.len(), count).map(|()| verdicts)
    }
}

fn expect_eq<T: PartialEq + fmt::Debug>(
    subject: impl fmt::Display,
    actual: T,
    expected: T,
) -> TestResult {
    (actual == expected).ok_or_else(|| format!("{subject} was {actual:?}; expected {expected:?}"))
}
