//! The audit log.
//!
//! ```text
//! audit: all ──▶ pending ─────┐            ┌──▶ database
//!                             ├─▶ writer ──┤       ▲
//! refusals ────▶ aggregator ──┘            └──▶ spool ──▶ forwarder
//! ```

mod aggregator;
mod query;
mod read;
mod recent;
mod record;
mod redaction;
mod retention;
mod segment;
mod sink;
mod spool_forwarder;
mod stored_text;
mod table;
mod writer;

use std::path::PathBuf;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use aggregator::RefusalAggregator;
pub use query::{AuditEntry, AuditPage, AuditQuery, AuditStats, Cursor};
pub(super) use read::{read_page, read_stats};
pub use recent::RecentRefusals;
pub(crate) use record::to_storable;
use segment::Segment;
pub(crate) use stored_text::{redact_stored_value, replace_key_part};
use tokio::sync::{Notify, mpsc, oneshot};
use tokio::task::JoinSet;
use tokio::time::{Instant, timeout};

use super::{AuditOptions, DatabaseError, DatabaseStatus, QUERY_TIMEOUT, Result};
use crate::lock;
use crate::sql::error_state::ErrorState;
use crate::sql::pool::Pool;

/// If more than this is pending for one commit, the disk has stalled.
const MAX_PENDING_BYTES: usize = 64 << 20;
const PRUNE_INTERVAL: Duration = Duration::from_secs(60);
/// The status reports a failure until pruning succeeds, so it is retried quickly.
const PRUNE_RETRY_INTERVAL: Duration = Duration::from_secs(1);

/// Resolves to whether the records are durable.
pub(crate) type CommitReceiver = oneshot::Receiver<bool>;

pub(crate) struct AuditLog {
    pool: Arc<Pool>,
    options: AuditOptions,
    directory: PathBuf,
    /// Redacts `directory` in errors.
    redactor: crate::redact::Redactor,
    aggregator: RefusalAggregator,
    pending: Mutex<PendingCommit>,
    has_pending: Notify,
    /// The segments that the writer has created and the forwarder has not yet taken.
    new_segments: Mutex<Vec<Arc<Segment>>>,
    retired_writers: Mutex<Vec<String>>,
    has_spooled: Notify,
    deliveries: mpsc::UnboundedSender<spool_forwarder::Request>,
    /// The bytes in the spool that are not yet in the database.
    backlog_bytes: AtomicU64,
    unlogged: AtomicU64,
    database_error: ErrorState,
    spool_error: ErrorState,
    pruning_error: ErrorState,
}

#[derive(Default)]
struct PendingCommit {
    records: Vec<u8>,
    replies: Vec<oneshot::Sender<bool>>,
    includes_refusals: bool,
    seals_segment: bool,
}

impl AuditLog {
    pub(super) fn start(
        pool: Arc<Pool>,
        options: AuditOptions,
        tasks: &mut JoinSet<()>,
    ) -> Arc<Self> {
        let (deliveries, requests) = mpsc::unbounded_channel();
        let log = Arc::new(Self {
            directory: options.spool.clone().unwrap_or_else(|| pool.url.default_spool()),
            redactor: [options.spool_redactor.clone(), pool.url.redactor.clone()]
                .into_iter()
                .collect(),
            pool,
            options,
            aggregator: RefusalAggregator::default(),
            pending: Mutex::default(),
            has_pending: Notify::new(),
            new_segments: Mutex::default(),
            retired_writers: Mutex::default(),
            has_spooled: Notify::new(),
            deliveries,
            backlog_bytes: 0.into(),
            unlogged: 0.into(),
            database_error: ErrorState::new("write the audit log to the database"),
            spool_error: ErrorState::new("log decisions"),
            pruning_error: ErrorState::new("remove old rows of the audit log"),
        });
        tasks.spawn(writer::Writer::run(log.clone()));
        tasks.spawn(spool_forwarder::SpoolForwarder::run(log.clone(), requests));
        let task = log.clone();
        tasks.spawn(async move {
            let mut pruned_at = Instant::now();
            loop {
                tokio::time::sleep(PRUNE_RETRY_INTERVAL).await;
                if task.pruning_error.is_failing() || pruned_at.elapsed() >= PRUNE_INTERVAL {
                    let _ = task.prune().await;
                    pruned_at = Instant::now();
                }
            }
        });
        log
    }

    fn take_pending(&self) -> PendingCommit {
        std::mem::take(&mut lock(&self.pending))
    }

    fn new_segments(&self) -> MutexGuard<'_, Vec<Arc<Segment>>> {
        lock(&self.new_segments)
    }

    fn retired_writers(&self) -> MutexGuard<'_, Vec<String>> {
        lock(&self.retired_writers)
    }

    fn join_next_commit(&self, add_to_commit: impl FnOnce(&mut PendingCommit)) -> CommitReceiver {
        let (reply, receiver) = oneshot::channel();
        let mut pending = lock(&self.pending);
        if pending.records.len() > MAX_PENDING_BYTES {
            self.unlogged.fetch_add(1, Relaxed);
            return receiver;
        }
        add_to_commit(&mut pending);
        pending.replies.push(reply);
        if pending.replies.len() == 1 {
            self.has_pending.notify_one();
        }
        receiver
    }

    pub fn submit(&self, records: &[u8]) -> CommitReceiver {
        self.join_next_commit(|pending| pending.records.extend_from_slice(records))
    }

    /// Returns once everything that is in the spool now is in the database.
    async fn deliver(&self) -> Result<()> {
        let (request, response) = oneshot::channel();
        let _ = self.deliveries.send(request);
        response
            .await
            .unwrap_or_else(|_| Err(DatabaseError::transient("the audit log has shut down")))
    }

    /// Returns once every decision so far is in the database.
    pub(crate) async fn flush(&self) -> Result<()> {
        let flushing = async {
            let _ = self.join_next_commit(|pending| pending.includes_refusals = true).await;
            self.deliver().await
        };
        let message = "timed out delivering the spooled decisions to the database";
        timeout(QUERY_TIMEOUT, flushing)
            .await
            .unwrap_or_else(|_| Err(DatabaseError::transient(message)))
    }

    pub(super) async fn prune(&self) -> Result<()> {
        let result = retention::prune(&self.pool, &self.options).await;
        self.pruning_error.record(&result);
        result
    }

    pub(super) async fn close(&self, close_timeout: Duration) {
        let seal = |pending: &mut PendingCommit| {
            pending.includes_refusals = true;
            pending.seals_segment = true;
        };
        let _ = self.join_next_commit(seal).await;
        let _ = timeout(close_timeout, self.deliver()).await;
        if self.backlog_bytes.load(Relaxed) > 0 {
            let directory = self.redactor.redact(self.directory.display());
            tracing::warn!(
                "part of the audit log remains in {directory} until the next start; do not delete that directory"
            );
        }
    }

    pub(super) fn status(&self) -> DatabaseStatus {
        let error_states = [&self.spool_error, &self.database_error, &self.pruning_error];
        DatabaseStatus {
            error: error_states.into_iter().find_map(ErrorState::message),
            spooled_bytes: self.backlog_bytes.load(Relaxed),
            unlogged: self.unlogged.load(Relaxed),
        }
    }
}
