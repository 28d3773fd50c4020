//! Tests that every built-in store passes the conformance suite, and that each kind of faulty store
//! fails it.
//!
//! The shared stores run on one thread. On several, a reply can reach the refusal cache between two
//! transactions that are sent together, and the second then reports a slightly older `remaining`.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use tidegate::store::conformance::check;
use tidegate::store::{
    Applying, Change, Counters, MemoryStore, Operation, RedisStore, SqlStore, Store, Telling,
    Transaction, Verdicts,
};
use tidegate::{Clock, ManualClock};
use tidegate_testkit::{Cluster, Redis, SqlKind, SqlServer};

use crate::fixture::create_isolated_options;

#[tokio::test(flavor = "multi_thread")]
async fn memory_conforms() {
    let memory = MemoryStore::new();
    check(async |clock| memory.clone().with_clock(clock)).await.unwrap();
}

#[tokio::test]
async fn redis_and_a_cluster_conform() {
    let (redis, cluster, options) = (Redis::start(), Cluster::start(), create_isolated_options());
    for url in [redis.url(), cluster.url()] {
        let connect =
            |clock| RedisStore::connect_with_clock(url.parse().unwrap(), options.clone(), clock);
        check(connect).await.unwrap();
    }
}

async fn assert_sql_conformance(url: &str) {
    let options = create_isolated_options();
    let connect =
        |clock| SqlStore::connect_with_clock(url.parse().unwrap(), options.clone(), clock);
    check(async |clock| connect(clock).await.unwrap()).await.unwrap();
}

#[tokio::test]
async fn sqlite_conforms() {
    let directory = tempfile::tempdir().unwrap();
    assert_sql_conformance(&format!("sqlite://{}/counters.db", directory.path().display())).await;
}

#[tokio::test]
async fn postgres_conforms() {
    assert_sql_conformance(&SqlServer::start(SqlKind::Postgres).new_database()).await;
}

#[tokio::test]
async fn mariadb_conforms() {
    assert_sql_conformance(&SqlServer::start(SqlKind::Mysql).new_database()).await;
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Defect {
    None,
    WritesAfterUnlocking,
    AppliesOperationsSingly,
    AppliesOnFirstPoll,
    ExpiresEarly,
    TruncatesKeys,
    DropsStatesOver32Bytes,
    ExpiresAfter30Days,
    DropsStatesOver255Bytes,
    HasSecretPerNode,
}

#[derive(Clone)]
struct FaultyStore {
    defect: Defect,
    rows: Arc<Mutex<HashMap<u128, Change>>>,
    clock: ManualClock,
    secret: MemoryStore,
}

impl FaultyStore {
    fn evaluate(
        &self,
        rows: &HashMap<u128, Change>,
        transaction: &Transaction,
    ) -> (Verdicts, Vec<Change>) {
        let (mut counters, now) = (Counters::default(), self.clock.now());
        let is_live =
            |row: &&Change| now + u64::from(self.defect == Defect::ExpiresEarly) < row.expires;
        for row in transaction.counters().filter_map(|id| rows.get(&id)).filter(is_live) {
            if self.defect != Defect::DropsStatesOver32Bytes || row.bytes.len() <= 32 {
                counters.load(row.id, &row.bytes).unwrap();
            }
        }
        let verdicts = counters.apply(transaction, now);
        let mut changes: Vec<_> = counters.changes().collect();
        changes.retain(|change| {
            self.defect != Defect::DropsStatesOver255Bytes || change.bytes.len() <= 255
        });
        for change in changes.iter_mut().filter(|_| self.defect == Defect::ExpiresAfter30Days) {
            change.expires = change.expires.min(now + 30 * 86_400_000);
        }
        (verdicts, changes)
    }

    fn apply_and_commit(&self, transaction: &Transaction) -> Verdicts {
        let mut rows = self.rows.lock().unwrap();
        let (verdicts, changes) = self.evaluate(&rows, transaction);
        rows.extend(changes.into_iter().map(|change| (change.id, change)));
        verdicts
    }
}

impl Store for FaultyStore {
    fn apply(&self, operations: &[Operation<'_>]) -> Applying {
        let (store, transaction) = (self.clone(), Transaction::new(operations));
        let verdicts = match self.defect {
            Defect::AppliesOnFirstPoll => {
                return Box::pin(async move { Ok(store.apply_and_commit(&transaction)) });
            }
            Defect::WritesAfterUnlocking => {
                let (verdicts, changes) = self.evaluate(&self.rows.lock().unwrap(), &transaction);
                return Box::pin(async move {
                    tokio::task::yield_now().await;
                    store
                        .rows
                        .lock()
                        .unwrap()
                        .extend(changes.into_iter().map(|change| (change.id, change)));
                    Ok(verdicts)
                });
            }
            Defect::AppliesOperationsSingly => operations
                .chunks(1)
                .flat_map(|operation| self.apply_and_commit(&Transaction::new(operation)))
                .collect(),
            Defect::TruncatesKeys => {
                let mut truncated = operations.to_vec();
                truncated.iter_mut().for_each(|operation| {
                    operation.key = &operation.key[..operation.key.len().min(255)]
                });
                self.apply_and_commit(&Transaction::new(&truncated))
            }
            _ => self.apply_and_commit(&transaction),
        };
        Box::pin(async { Ok(verdicts) })
    }

    fn secret(&self) -> Telling<'_> {
        self.secret.secret()
    }
}

#[tokio::test]
async fn each_defect_fails_the_expected_test() {
    for (defect, failing_test) in [
        (Defect::None, None),
        (Defect::WritesAfterUnlocking, Some("racing nodes admit exactly the limit")),
        (Defect::WritesAfterUnlocking, Some("one racing node stops a timer")),
        (Defect::AppliesOperationsSingly, Some("a transaction is all or nothing")),
        (Defect::AppliesOnFirstPoll, Some("transactions keep their order")),
        (Defect::ExpiresEarly, Some("usage lasts until it has drained")),
        (Defect::ExpiresEarly, Some("any node frees a slot")),
        (Defect::TruncatesKeys, Some("keys and meters have separate counters")),
        (Defect::DropsStatesOver32Bytes, Some("verdicts equal the memory store's")),
        (Defect::ExpiresAfter30Days, Some("usage lasts until it has drained")),
        (Defect::DropsStatesOver255Bytes, Some("a large counter is not truncated")),
        (Defect::HasSecretPerNode, Some("nodes agree on a secret")),
    ] {
        let (rows, secret) = (Arc::default(), MemoryStore::new());
        let secret =
            || if defect == Defect::HasSecretPerNode { MemoryStore::new() } else { secret.clone() };
        let outcome = check(async |clock| FaultyStore {
            defect,
            rows: Arc::clone(&rows),
            clock,
            secret: secret(),
        })
        .await;
        match failing_test {
            None => outcome.unwrap(),
            Some(failing_test) => {
                let failures = outcome.unwrap_err();
                assert!(
                    failures.promises().any(|name| name == failing_test),
                    "{defect:?}: {failures}"
                );
            }
        }
    }
}
