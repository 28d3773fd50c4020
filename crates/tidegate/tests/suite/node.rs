//! Nodes of a shared store, configured from a URL as a user would.

use futures_util::future::join_all;
use tidegate::store::StoreStatus;
use tidegate::{Decision, Gate};
use tidegate_testkit::wait_until_async;

use crate::fixture::{assert_within, check};

/// A gate that uses the store's clock.
pub struct Node(pub Gate);

/// Store options with a timeout that is long enough for a loaded machine.
pub const LONG_TIMEOUT: &str = "timeout: 20s";
/// Store options with a short timeout and a short breaker recovery.
pub const SHORT_TIMEOUT: &str = "timeout: 1s, breaker: { failures: 2, recovery: 50ms }";
pub const FIVE_PER_YEAR: &str = "{ name: api, by: user, limit: 5/52w }";

impl Node {
    /// Starts a node. `store` has additional keys for the `store` section.
    pub async fn new(url: &str, store: &str, rules: &str) -> Self {
        Self(
            Gate::from_yaml(&format!("store: {{ url: '{url}', {store} }}\nrules: [{rules}]"))
                .await
                .unwrap(),
        )
    }

    /// Starts `count` nodes, and waits until each has counted all of them.
    pub async fn start_many(count: u64, url: &str, store: &str, rules: &str) -> Vec<Self> {
        let nodes = join_all((0..count).map(|_| Self::new(url, store, rules))).await;
        assert_within(1, async || {
            nodes.iter().all(|node| node.0.store().unwrap().nodes() == count)
        })
        .await;
        nodes
    }

    pub async fn decide(&self, attributes: &str) -> Decision {
        self.0.check(&check(attributes)).await.unwrap()
    }

    /// Asserts that the store itself allows the check, and returns the remaining quota.
    pub async fn charge(&self, attributes: &str) -> u64 {
        let decision = self.decide(attributes).await;
        assert!(
            decision.is_allowed() && !decision.is_degraded(),
            "{decision:?} {:?}",
            self.status()
        );
        decision.remaining()
    }

    pub fn status(&self) -> StoreStatus {
        self.0.store().unwrap().status()
    }

    pub async fn wait_for_recovery(&self) {
        wait_until_async(async || !self.decide("user=probe|cost=0").await.is_degraded()).await;
    }
}

/// The keys of a rule for each algorithm, with a capacity of 10 that does not refill during a test.
pub const TEN_PER_YEAR_BY_ALGORITHM: [&str; 6] = [
    "limit: 10/52w",
    "limit: 10/52w, refill: interval",
    "limit: 10/52w burst 10, algorithm: leaky-bucket",
    "limit: 10/52w, algorithm: fixed-window",
    "limit: 10/52w, algorithm: sliding-window-log",
    "limit: 10/52w, algorithm: sliding-window-counter",
];

pub async fn racing_nodes_admit_exactly_the_limit(url: &str) {
    for (index, keys) in TEN_PER_YEAR_BY_ALGORITHM.iter().enumerate() {
        let rule = format!("{{ name: r{index}, by: user, {keys} }}");
        let nodes = join_all([(); 4].map(|()| Node::new(url, LONG_TIMEOUT, &rule))).await;
        let race =
            |gate: Gate| tokio::spawn(async move { gate.check(&check("user=a")).await.unwrap() });
        let decisions =
            join_all(nodes.iter().cycle().take(200).map(|node| race(node.0.clone()))).await;
        let decisions: Vec<_> = decisions.into_iter().map(Result::unwrap).collect();
        assert!(decisions.iter().all(|decision| !decision.is_degraded()));
        let mut remaining: Vec<_> = decisions
            .iter()
            .filter(|decision| decision.is_allowed())
            .map(|decision| decision.remaining())
            .collect();
        remaining.sort_unstable();
        assert!(remaining.iter().copied().eq(0..10), "{url} {keys}: {remaining:?}");
    }
}

pub async fn concurrent_decisions_are_batched(url: &str) {
    let node = Node::new(url, LONG_TIMEOUT, "{ name: api, by: user, limit: 1000/52w }").await;
    let users: Vec<_> =
        (0..600).map(|index| format!("user={}", if index % 2 == 0 { 0 } else { index })).collect();
    let before = node.status().answered;
    let remaining = join_all(users.iter().map(|user| node.charge(user))).await;
    assert!(remaining.into_iter().eq((0..600).map(|index| if index % 2 == 0 {
        999 - index / 2
    } else {
        999
    })));
    // On a multi-threaded runtime, some calls are sent before all decisions are queued.
    assert!(node.status().answered - before <= 30, "{:?}", node.status());
}
