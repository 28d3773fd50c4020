//! Faults under load, against the documented bounds on over-admission.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::time::Duration;

use tidegate_testkit::{Cluster, Proxy, Redis, wait_until};
use tokio::runtime::Runtime;

use super::{LONG_TIMEOUT, Node, SHORT_TIMEOUT};
use crate::fixture::check;

const LIMIT: u64 = 1_000;
const NODES: u64 = 3;
/// The checks that can be in flight, and so unknown to the other tasks, when a fault begins.
const IN_FLIGHT: u64 = 8 * NODES;
/// The checks that Redis admits before the fault.
const HEALTHY_CHECKS: u64 = 300;

#[derive(Default)]
struct Counts {
    exact: AtomicU64,
    degraded: AtomicU64,
    /// Decisions on a second key, whose limit is never reached, so that calls never stop.
    traffic: AtomicU64,
    degraded_traffic: AtomicU64,
    /// The number of checks of the first key that may still be made, so that the fault occurs
    /// before the limit is reached.
    allowance: AtomicU64,
    is_exhausted: AtomicBool,
}

/// Runs eight tasks on each node until it is dropped.
struct Load {
    counts: Arc<Counts>,
    _runtime: Runtime,
}

impl Load {
    fn start(url: &str, store: &str) -> Self {
        let rules = format!(
            "{{ name: api, by: user, limit: [{LIMIT}/52w, 9999/51w], plans: {{ high: 9999999/1s }} }}"
        );
        let (runtime, counts) = (Runtime::new().unwrap(), Arc::new(Counts::default()));
        let nodes = runtime.block_on(Node::start_many(NODES, url, store, &rules));
        for gate in nodes.iter().cycle().take(8 * NODES as usize).map(|node| node.0.clone()) {
            let counts = counts.clone();
            runtime.spawn(async move {
                loop {
                    let is_degraded =
                        gate.check(&check("user=b|plan=high")).await.unwrap().is_degraded();
                    counts.traffic.fetch_add(1, SeqCst);
                    counts.degraded_traffic.fetch_add(is_degraded.into(), SeqCst);
                    if counts
                        .allowance
                        .try_update(SeqCst, SeqCst, |remaining| remaining.checked_sub(1))
                        .is_ok()
                    {
                        let decision = gate.check(&check("user=a")).await.unwrap();
                        match (decision.is_allowed(), decision.is_degraded()) {
                            (true, false) => _ = counts.exact.fetch_add(1, SeqCst),
                            (true, true) => _ = counts.degraded.fetch_add(1, SeqCst),
                            (false, is_degraded) => {
                                _ = counts.is_exhausted.fetch_or(!is_degraded, SeqCst)
                            }
                        }
                    }
                    tokio::task::yield_now().await;
                }
            });
        }
        let load = Self { counts, _runtime: runtime };
        load.send(HEALTHY_CHECKS);
        load
    }

    /// Allows `checks` more checks of the first key, and waits until they have started.
    fn send(&self, checks: u64) {
        self.counts.allowance.fetch_add(checks, SeqCst);
        wait_until(|| self.counts.allowance.load(SeqCst) == 0);
    }

    /// Runs until Redis itself refuses. Returns how many checks Redis admitted, and how many the
    /// nodes did.
    fn finish(self) -> (u64, u64) {
        let counts = &self.counts;
        counts.allowance.store(u64::MAX, SeqCst);
        wait_until(|| counts.is_exhausted.load(SeqCst));
        let traffic = counts.traffic.load(SeqCst);
        wait_until(|| counts.traffic.load(SeqCst) > traffic + 2_000);
        (counts.exact.load(SeqCst), counts.degraded.load(SeqCst))
    }

    /// Sends enough checks to exhaust every node's share.
    fn exhaust_shares(&self) {
        self.send(5 * LIMIT);
    }
}

/// Asserts that the nodes decided locally, and that about `expected` checks passed in total. The
/// upper bound allows for each node's last reply before the fault being several rounds old.
#[track_caller]
fn assert_total((exact, degraded): (u64, u64), expected: u64) {
    let bounds = expected - IN_FLIGHT..=expected + HEALTHY_CHECKS / 2;
    assert!(degraded > 0 && bounds.contains(&(exact + degraded)), "{exact} + {degraded}");
}

#[test]
fn flushing_scripts_degrades_no_decision() {
    let redis = Redis::start();
    let load = Load::start(&redis.url(), LONG_TIMEOUT);
    for _ in 0..10 {
        redis.run::<()>("SCRIPT FLUSH");
        load.send(30);
    }
    assert_eq!(load.counts.degraded_traffic.load(SeqCst), 0);
    assert_eq!(load.finish(), (LIMIT, 0));
}

#[test]
fn resharding_degrades_no_decision() {
    let cluster = Cluster::start();
    let load = Load::start(&cluster.url(), LONG_TIMEOUT);
    for key in cluster.shards.iter().flat_map(Redis::counters).collect::<Vec<_>>() {
        cluster.move_slot_of(&key, || {
            // While a slot is being migrated its checks wait, so there is no event to wait for.
            load.counts.allowance.fetch_add(20, SeqCst);
            std::thread::sleep(Duration::from_millis(30));
        });
    }
    assert_eq!(load.counts.degraded_traffic.load(SeqCst), 0);
    assert_eq!(load.finish(), (LIMIT, 0));
}

#[test]
fn running_out_of_memory_grants_no_second_quota() {
    let redis = Redis::start();
    let load = Load::start(&redis.url(), SHORT_TIMEOUT);
    redis.run::<()>("CONFIG SET maxmemory 1");
    load.exhaust_shares();
    redis.run::<()>("CONFIG SET maxmemory 0");
    assert_total(load.finish(), LIMIT);
}

#[test]
fn a_hang_grants_no_second_quota() {
    let redis = Redis::start();
    let load = Load::start(&redis.url(), SHORT_TIMEOUT);
    redis.hang();
    load.exhaust_shares();
    redis.resume();
    assert_total(load.finish(), LIMIT);
}

#[test]
fn lost_replies_grant_no_second_quota() {
    for on_failure in ["local", "refuse"] {
        let redis = Redis::start();
        let proxy = Proxy::to(redis.port);
        let load = Load::start(&proxy.url(), &format!("{SHORT_TIMEOUT}, on_failure: {on_failure}"));
        load.counts.allowance.fetch_add(200, SeqCst);
        proxy.drop_replies(true);
        load.exhaust_shares();
        proxy.drop_replies(false);
        let (exact, degraded) = load.finish();
        if on_failure == "local" {
            assert_total((exact, degraded), LIMIT);
        } else {
            assert!((LIMIT - IN_FLIGHT..=LIMIT).contains(&exact) && degraded == 0, "{exact}");
        }
    }
}

#[test]
fn a_crash_admits_extra_only_what_redis_lost() {
    let mut redis = Redis::start();
    let load = Load::start(&redis.url(), SHORT_TIMEOUT);
    redis.kill();
    load.exhaust_shares();
    let lost_count = load.counts.exact.load(SeqCst);
    redis.restart();
    assert_total(load.finish(), LIMIT + lost_count);
}

#[test]
fn a_demotion_admits_extra_only_what_was_not_replicated() {
    let (old, new) = (Redis::start(), Redis::start());
    new.follow(&old);
    let proxy = Proxy::to(old.port);
    let load = Load::start(&proxy.url(), SHORT_TIMEOUT);
    wait_until(|| load.counts.exact.load(SeqCst) == 300);
    new.catch_up_with(&old);
    new.run::<()>("REPLICAOF NO ONE");
    load.send(100);
    wait_until(|| load.counts.exact.load(SeqCst) == 400);
    old.run::<()>(&format!("REPLICAOF 127.0.0.1 {}", new.port));
    load.exhaust_shares();
    proxy.set_target(new.port);
    assert_total(load.finish(), LIMIT + 100);
}
