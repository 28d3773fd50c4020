//! A custom store that saves counters in one JSON file, shared by the processes of one machine.
//!
//! Each transaction reads and writes the whole file, so it suits a few keys, such as a script's calls
//! to a third-party API.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{ErrorKind, Write};
use std::path::{Path, PathBuf};
use std::sync::mpsc;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use tidegate::store::{
    Applying, Counters, Operation, Secret, Store, StoreError, Telling, Transaction, Verdicts,
};
use tidegate::{Check, Clock, Gate, Millis};
use tokio::sync::oneshot;

use crate::Error;

const TIMEOUT: Duration = Duration::from_secs(10);

/// A store that sends transactions to one worker thread, which runs them in order and may block.
pub struct FileStore(mpsc::Sender<Job>);

struct Job {
    transaction: Transaction,
    reply: oneshot::Sender<Result<(Verdicts, Secret), StoreError>>,
}

#[derive(Serialize, Deserialize)]
struct Contents {
    secret: Secret,
    /// Each counter's expiry time and serialized state, by id.
    counters: BTreeMap<u128, (u64, Vec<u8>)>,
}

impl FileStore {
    /// Creates a store in the file at `path`. The file is created on first use.
    pub fn new(path: impl Into<PathBuf>, clock: impl Clock) -> Self {
        let path = path.into();
        let (jobs, receiver) = mpsc::channel::<Job>();
        std::thread::spawn(move || {
            // Skip the transactions whose callers have timed out, so that they are not charged
            // late.
            for job in receiver.iter().filter(|job| !job.reply.is_closed()) {
                let result = apply_transaction(&path, &job.transaction, &clock);
                drop(job.reply.send(result.map_err(StoreError::not_run)));
            }
        });
        Self(jobs)
    }

    fn send(
        &self,
        operations: &[Operation<'_>],
    ) -> impl Future<Output = Result<(Verdicts, Secret), StoreError>> + use<> {
        let (reply, receiver) = oneshot::channel();
        drop(self.0.send(Job { transaction: Transaction::new(operations), reply }));
        async {
            let result = tokio::time::timeout(TIMEOUT, receiver).await;
            result.map_err(StoreError::unanswered)?.map_err(StoreError::unanswered)?
        }
    }
}

impl Store for FileStore {
    fn apply(&self, operations: &[Operation<'_>]) -> Applying {
        let response = self.send(operations);
        Box::pin(async { Ok(response.await?.0) })
    }

    fn secret(&self) -> Telling<'_> {
        Box::pin(async { Ok(self.send(&[]).await?.1) })
    }
}

/// Applies `transaction` under a file lock. The last step replaces the file atomically, so an error
/// leaves it unchanged.
fn apply_transaction(
    path: &Path,
    transaction: &Transaction,
    clock: &impl Clock,
) -> Result<(Verdicts, Secret), Error> {
    let lock = File::create(path.with_added_extension("lock"))?;
    lock.lock()?;
    let (mut contents, is_new) = match fs::read(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => {
            let mut secret = Secret::default();
            getrandom::fill(&mut secret)?;
            (Contents { secret, counters: BTreeMap::new() }, true)
        }
        json => (serde_json::from_slice(&json?)?, false),
    };

    let mut counters = Counters::default();
    let now = clock.now();
    for id in transaction.counters() {
        if let Some((_, bytes)) = contents.counters.get(&id) {
            counters.load(id, bytes)?;
        }
    }
    let verdicts = counters.apply(transaction, now);
    let changes: Vec<_> =
        counters.changes().map(|change| (change.id, (change.expires.0, change.bytes))).collect();

    if is_new || !changes.is_empty() {
        contents.counters.extend(changes);
        contents.counters.retain(|_, (expires, _)| now < Millis(*expires));
        // A temporary file is readable only by its owner, which protects the secret.
        let mut staging_file = tempfile::NamedTempFile::new_in(path.with_file_name(""))?;
        staging_file.write_all(&serde_json::to_vec(&contents)?)?;
        staging_file.persist(path)?;
    }
    Ok((verdicts, contents.secret))
}

/// The clock that all of a machine's processes share.
#[derive(Debug)]
struct WallClock;

impl Clock for WallClock {
    fn now(&self) -> Millis {
        Millis(std::time::UNIX_EPOCH.elapsed().unwrap_or_default().as_millis() as u64)
    }
}

/// Checks `key` against a limit of three per minute, which all processes share through `path`.
pub async fn check_key(path: &str, key: &str) -> Result<(), Error> {
    let rules = "store: { on_failure: refuse }\nrules: [{ name: script, by: key, limit: 3/1m }]";
    let policy = tidegate::config::Reader::default().yaml(rules)?.policy;
    let gate = Gate::builder().policy(policy).store(FileStore::new(path, WallClock)).build();
    let decision = gate.check(&Check::new().with("key", key)).await?;
    match decision.retry_after() {
        _ if decision.is_allowed() => println!("allowed, {} remaining", decision.remaining()),
        _ if decision.is_degraded() => {
            return Err(format!("cannot store counters in {path}").into());
        }
        wait => return Err(format!("refused for {:?}", wait.unwrap_or_default()).into()),
    }
    Ok(())
}
