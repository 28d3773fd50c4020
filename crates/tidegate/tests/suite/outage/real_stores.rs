//! Stalls, closed connections and overload on real servers, with the default timeout and breaker.

use std::time::Duration;

use futures_util::future::join_all;
use sqlx::{Connection, SqliteConnection};
use tempfile::TempDir;
use tidegate::store::BreakerState;
use tidegate::{Check, Reason, Settlement, UsageLossKind};
use tidegate_testkit::{Cluster, Proxy, Redis, SqlKind, SqlServer, wait_until_async};

use crate::fixture::{assert_within, check};
use crate::node::{LONG_TIMEOUT, Node};

/// Only the breaker's recovery time is shortened.
const STORE_OPTIONS: &str = "breaker: { recovery: 200ms }";
const MONTHLY: &str = "{ name: api, by: user, limit: 1000/month }";

enum Deployment {
    Redis(Redis),
    Cluster(Box<Cluster>),
    SqlServer { proxy: Proxy, url: String, _server: SqlServer },
    Sqlite { url: String, lock_holder: Option<SqliteConnection>, _directory: TempDir },
}

impl Deployment {
    fn start_sql_server(kind: SqlKind) -> Self {
        let server = SqlServer::start(kind);
        let proxy = Proxy::to(server.port);
        let ports = [server.port, proxy.port()].map(|port| format!(":{port}/"));
        let url = server.new_database().replace(&ports[0], &ports[1]);
        Self::SqlServer { proxy, url, _server: server }
    }

    fn get_url(&self) -> String {
        match self {
            Self::Redis(redis) => redis.url(),
            Self::Cluster(cluster) => cluster.url(),
            Self::SqlServer { url, .. } | Self::Sqlite { url, .. } => url.clone(),
        }
    }

    fn list_redis_servers(&self) -> &[Redis] {
        match self {
            Self::Redis(redis) => std::slice::from_ref(redis),
            Self::Cluster(cluster) => &cluster.shards,
            _ => &[],
        }
    }

    async fn set_stalled(&mut self, is_stalled: bool) {
        self.list_redis_servers().iter().for_each(if is_stalled {
            Redis::hang
        } else {
            Redis::resume
        });
        match self {
            Self::SqlServer { proxy, .. } => proxy.set_stalled(is_stalled),
            Self::Sqlite { url, lock_holder, .. } if is_stalled => {
                let connection = lock_holder.insert(SqliteConnection::connect(url).await.unwrap());
                sqlx::raw_sql("BEGIN IMMEDIATE").execute(connection).await.unwrap();
            }
            Self::Sqlite { lock_holder, .. } => lock_holder.take().unwrap().close().await.unwrap(),
            _ => {}
        }
    }

    async fn start_node(&self, prefix: &str, rules: &str) -> Node {
        let node =
            Node::new(&self.get_url(), &format!("prefix: {prefix}, {STORE_OPTIONS}"), rules).await;
        wait_until_recovered(&node).await;
        node
    }
}

async fn wait_until_recovered(node: &Node) {
    wait_until_async(async || node.status().error.is_none()).await;
    node.wait_for_recovery().await;
}

async fn count_admitted(node: &Node, check_count: usize, attributes: &str) -> usize {
    let decisions = join_all((0..check_count).map(|_| node.decide(attributes))).await;
    decisions.iter().filter(|decision| decision.is_allowed()).count()
}

/// Asserts that the store has the `expected` remaining quotas soon after it recovers: the breaker
/// closes within two heartbeats, and pending charges are sent within a second of that.
async fn wait_until_remaining(node: &Node, attributes: &str, expected: &[u64]) {
    assert_within(3, async || {
        let decision = node.0.check(&check(attributes).cost(0).detail(true)).await.unwrap();
        let remaining = decision.limits().iter().map(|limit| limit.decision.remaining());
        !decision.is_degraded() && remaining.eq(expected.iter().copied())
    })
    .await;
}

async fn a_stall_admits_only_what_remained(deployment: &mut Deployment) {
    let node = deployment.start_node("remained", MONTHLY).await;
    node.charge("user=a|cost=999").await;
    deployment.set_stalled(true).await;
    assert_eq!(count_admitted(&node, 1_000, "user=a").await, 1);
    deployment.set_stalled(false).await;
    wait_until_recovered(&node).await;
    assert_eq!(count_admitted(&node, 10, "user=a").await, 0);
}

async fn a_stall_neither_grants_nor_takes_quota(deployment: &mut Deployment) {
    let node = deployment.start_node("exact", MONTHLY).await;
    deployment.set_stalled(true).await;
    let admitted_count = count_admitted(&node, 1_000, "user=a").await;
    assert_eq!(admitted_count, 9);
    deployment.set_stalled(false).await;
    wait_until_remaining(&node, "user=a", &[991]).await;
    assert_eq!(count_admitted(&node, 1_000, "user=a").await, 991);
}

async fn slots_are_free_after_a_stall(deployment: &mut Deployment) {
    let node = deployment.start_node("slots", "{ name: api, by: user, limit: 2 concurrent }").await;
    let open_hold = async |user: &String| {
        let decision = node.0.check(&check(user).hold_for(Duration::from_hours(1))).await.unwrap();
        decision.hold().unwrap().to_owned()
    };
    let users: Vec<_> = (0..50).map(|index| format!("user={index}")).collect();
    let earlier_ids = join_all(users.iter().map(open_hold)).await;
    deployment.set_stalled(true).await;
    let outage_ids = join_all(users.iter().map(open_hold)).await;
    let settlement = &Settlement::new();
    let settle = |id| node.0.settle(id, settlement);
    assert!(join_all(outage_ids.iter().map(|id| settle(id))).await.into_iter().all(Result::unwrap));
    assert!(join_all(earlier_ids.iter().map(|id| settle(id))).await.iter().all(Result::is_err));
    deployment.set_stalled(false).await;
    for user in &users {
        wait_until_remaining(&node, user, &[2]).await;
    }
}

async fn a_closed_connection_is_reopened(deployment: &mut Deployment) {
    let node = deployment.start_node("closed", MONTHLY).await;
    node.charge("user=a").await;
    // Otherwise a heartbeat could find the connection closed first.
    node.0.shutdown().await;
    for redis in deployment.list_redis_servers() {
        redis.run::<()>("CLIENT KILL TYPE normal");
    }
    if let Deployment::SqlServer { proxy, .. } = deployment {
        proxy.close_connections();
    }
    tokio::time::sleep(Duration::from_millis(150)).await;
    assert_eq!(node.charge("user=a").await, 998);
}

async fn a_burst_of_batches_is_not_an_outage(deployment: &mut Deployment) {
    // The timeout allows for an unoptimized build; the burst still takes many times as long.
    let options = "prefix: burst, timeout: 2s";
    let node = Node::new(&deployment.get_url(), options, MONTHLY).await;
    node.charge("user=nearly-exhausted|cost=999").await;
    let send_batch = |batch_index: usize| {
        let gate = node.0.clone();
        tokio::spawn(async move {
            let build_check = |index: usize| match index {
                500 => Check::new().with("user", "nearly-exhausted"),
                _ => Check::new().with("user", format!("{}-{index}", batch_index % 2)),
            };
            gate.check_each(&Vec::from_iter((0..1_000).map(build_check))).await.unwrap()
        })
    };
    let batches = join_all((0..100).map(send_batch)).await;
    let batches: Vec<_> = batches.into_iter().map(Result::unwrap).collect();
    for decision in batches.iter().flatten().filter(|decision| decision.is_degraded()) {
        assert_eq!(decision.reason(), Some(Reason::Unavailable));
    }
    let count_admitted = |index: usize, step: usize| {
        batches.iter().step_by(step).filter(|batch| batch[index].is_allowed()).count() as u64
    };
    assert_eq!(count_admitted(500, 1), 1);
    assert_eq!(node.charge("user=0-7|cost=0").await, 1_000 - count_admitted(7, 2));
    assert_eq!((node.status().breaker, node.status().failures), (BreakerState::Closed, 0));
}

async fn run_every_scenario(mut deployment: Deployment) {
    a_stall_admits_only_what_remained(&mut deployment).await;
    a_stall_neither_grants_nor_takes_quota(&mut deployment).await;
    slots_are_free_after_a_stall(&mut deployment).await;
    a_closed_connection_is_reopened(&mut deployment).await;
    a_burst_of_batches_is_not_an_outage(&mut deployment).await;
}

#[tokio::test]
async fn on_redis() {
    run_every_scenario(Deployment::Redis(Redis::start())).await;
}

#[tokio::test]
async fn on_a_cluster() {
    run_every_scenario(Deployment::Cluster(Cluster::start().into())).await;
}

#[tokio::test]
async fn on_postgres() {
    run_every_scenario(Deployment::start_sql_server(SqlKind::Postgres)).await;
}

#[tokio::test]
async fn on_mariadb() {
    run_every_scenario(Deployment::start_sql_server(SqlKind::Mysql)).await;
}

#[tokio::test]
async fn on_sqlite() {
    let directory = tempfile::tempdir().unwrap();
    let url = format!("sqlite://{}/counters.db", directory.path().display());
    run_every_scenario(Deployment::Sqlite { url, lock_holder: None, _directory: directory }).await;
}

#[tokio::test]
async fn a_decision_across_cluster_slots_is_charged_once_after_one_server_stalls() {
    let cluster = Cluster::start();
    let rules = format!("{MONTHLY}, {{ name: tenant, by: tenant, limit: 1000/month }}");
    let node = Node::new(&cluster.url(), STORE_OPTIONS, &rules).await;
    let checks: Vec<_> = (0..30).map(|index| format!("user=u{index}|tenant=t{index}")).collect();
    join_all(checks.iter().map(|attributes| node.charge(attributes))).await;
    cluster.shards[0].hang();
    for _ in 0..3 {
        let decisions = join_all(checks.iter().map(|attributes| node.decide(attributes))).await;
        assert!(decisions.iter().all(|decision| decision.is_allowed()));
    }
    cluster.shards[0].resume();
    for attributes in &checks {
        wait_until_remaining(&node, attributes, &[996, 996]).await;
    }
}

#[tokio::test]
async fn an_emptied_server_of_a_cluster_is_reported() {
    let cluster = Cluster::start();
    let node = Node::new(&cluster.url(), LONG_TIMEOUT, MONTHLY).await;
    // The second round of canaries shows that the first has been answered.
    let answered = node.status().answered;
    wait_until_async(async || node.status().answered > answered + 50).await;
    assert_eq!(node.0.usage_losses(), []);
    cluster.shards[2].run::<()>("FLUSHALL");
    assert_within(1, async || !node.0.usage_losses().is_empty()).await;
    assert_eq!(node.0.usage_losses()[0].kind, UsageLossKind::StoreDataLost);
}
