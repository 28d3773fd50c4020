//! Many first lookups of subjects at once.

use std::time::Duration;

use futures_util::future::join_all;
use tidegate::config::Reader;
use tidegate::{Check, Decision, Gate, PlanSource, SourceError, Subject};
use tidegate_testkit::{Proxy, SqlKind, SqlServer};
use tokio::time::Instant;

use super::TestDatabase;

/// More than the queue of lookups holds, and far more than half a second of work.
const SUBJECT_COUNT: usize = 80_000;
const RULES: &str =
    "rules: [{ name: api, by: user, limit: 1/1h, plans: { pro: 9/1h, max: 99/1h } }]";

#[tokio::test(flavor = "multi_thread")]
async fn every_lookup_waits_while_the_database_is_responsive() {
    let directory = tempfile::tempdir().unwrap();
    let database =
        TestDatabase::from_url(format!("sqlite://{}/tidegate.db", directory.path().display()));
    let users: Vec<_> = (0..SUBJECT_COUNT).map(|index| index.to_string()).collect();
    let subjects = users.iter().map(|user| (user, Subject::on_plan("pro")));
    database.start_node(RULES).await.gate.set_subjects("user", subjects).await.unwrap();

    let gate = database.start_node(RULES).await.gate;
    let check_batch = async |users: &[String]| {
        let checks: Vec<_> = users.iter().map(|user| Check::new().with("user", user)).collect();
        gate.check_each(&checks).await.unwrap()
    };
    let decisions = join_all(users.chunks(1_000).map(check_batch)).await.concat();
    let incorrect =
        decisions.iter().filter(|decision| decision.limit() != Some(9) || decision.is_degraded());
    assert_eq!(incorrect.count(), 0);
}

/// Checks nine unknown subjects, whose timeouts would take 4.5 s in turn.
async fn assert_batch_waits_once(gate: &Gate) {
    let users = Vec::from_iter((0..9).map(|index| index.to_string()));
    let checks = Vec::from_iter(users.iter().map(|user| Check::new().with("user", user)));
    let start = Instant::now();
    let decisions = gate.check_each(&checks).await.unwrap();
    assert!(start.elapsed() < Duration::from_secs(3), "the batch took {:?}", start.elapsed());
    assert!(decisions.iter().all(Decision::is_degraded));
}

#[tokio::test]
async fn a_batch_waits_once_for_a_stalled_database() {
    let server = SqlServer::start(SqlKind::Postgres);
    let proxy = Proxy::to(server.port);
    let [direct, proxied] = [server.port, proxy.port()].map(|port| format!(":{port}/"));
    let database = TestDatabase::from_url(server.new_database().replace(&direct, &proxied));
    let node = database.start_node(RULES).await;
    node.assign_subject("user", "other", Subject::on_plan("pro")).await;
    proxy.set_stalled(true);
    assert_batch_waits_once(&node.gate).await;
}

#[tokio::test(start_paused = true)]
async fn a_batch_waits_once_for_a_stalled_plan_source() {
    struct StalledSource;

    impl PlanSource for StalledSource {
        const ATTRIBUTES: &[&str] = &["user"];

        async fn subject(&self, _: &str, _: &str) -> Result<Option<Subject>, SourceError> {
            std::future::pending().await
        }
    }

    let policy = Reader::default().yaml(RULES).unwrap().policy;
    assert_batch_waits_once(&Gate::builder().policy(policy).plan_source(StalledSource).build())
        .await;
}
