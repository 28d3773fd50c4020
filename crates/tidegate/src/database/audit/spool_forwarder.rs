//! Delivers spooled batches to the database.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::time::Duration;

use tokio::sync::{mpsc, oneshot};
use tokio::task::spawn_blocking;
use tokio::time::{Instant, sleep, timeout};

use super::segment::{ReadEnd, Segment};
use super::{AuditLog, table};
use crate::database::{DatabaseError, QUERY_TIMEOUT, Result};

const BYTES_PER_COMMIT: u64 = 8 << 20;
const RETRY_INTERVAL: Duration = Duration::from_millis(500);
const ORPHAN_SEARCH_INTERVAL: Duration = Duration::from_secs(5);
/// After each round the forwarder sleeps this many times as long, so that commits are large under
/// load.
const SLEEP_FACTOR: u32 = 8;
const MAX_SLEEP: Duration = Duration::from_secs(1);

/// A request to deliver everything that is in the spool now.
pub type Request = oneshot::Sender<Result<()>>;

pub struct SpoolForwarder {
    log: Arc<AuditLog>,
    /// Each segment, with the offset up to which it has been delivered.
    segments: Vec<(Arc<Segment>, u64)>,
    next_search: Instant,
}

async fn run_file_operation<T: Send + 'static>(
    log: &AuditLog,
    segment: &Arc<Segment>,
    work: impl FnOnce(&Segment) -> std::io::Result<T> + Send + 'static,
) -> Result<T> {
    let shared = segment.clone();
    let result =
        spawn_blocking(move || work(&shared)).await.unwrap_or_else(|error| Err(error.into()));
    result.map_err(|error| {
        DatabaseError::transient(error).with_context(log.redactor.redact(segment.path.display()))
    })
}

impl SpoolForwarder {
    pub async fn run(log: Arc<AuditLog>, mut requests: mpsc::UnboundedReceiver<Request>) {
        let mut forwarder =
            Self { log: log.clone(), segments: Vec::new(), next_search: Instant::now() };
        let mut pending_requests = Vec::<Request>::new();
        loop {
            let started_at = Instant::now();
            let result = forwarder.deliver_all().await;
            pending_requests.drain(..).for_each(|request| _ = request.send(result.clone()));
            let next_round = async {
                if result.is_err() {
                    return sleep(RETRY_INTERVAL).await;
                }
                sleep(MAX_SLEEP.min(started_at.elapsed() * SLEEP_FACTOR)).await;
                let _ = timeout(ORPHAN_SEARCH_INTERVAL, log.has_spooled.notified()).await;
            };
            tokio::select! {
                () = next_round => {}
                _ = requests.recv_many(&mut pending_requests, usize::MAX) => {}
            }
        }
    }

    async fn deliver_all(&mut self) -> Result<()> {
        let log = self.log.clone();
        if Instant::now() >= self.next_search {
            self.next_search = Instant::now() + ORPHAN_SEARCH_INTERVAL;
            let directory = log.directory.clone();
            for orphan in
                spawn_blocking(move || Segment::adopt_orphans(&directory)).await.unwrap_or_default()
            {
                log.backlog_bytes.fetch_add(orphan.len.load(SeqCst), Relaxed);
                self.segments.push((orphan.into(), 0));
            }
        }
        self.segments.extend(log.new_segments().drain(..).map(|segment| (segment, 0)));
        let result = self.deliver_segments().await;
        // Success with an empty spool makes the writer try the database again.
        log.database_error.record(&result);
        result
    }

    async fn deliver_segments(&mut self) -> Result<()> {
        let log = &self.log;
        let mut result = Ok(());
        let mut index = 0;
        while let Some((segment, delivered)) = self.segments.get_mut(index) {
            // `is_sealed` is read first, as the length is final once it is set.
            let is_sealed = segment.is_sealed.load(SeqCst);
            let end = segment.len.load(SeqCst);
            if result.is_ok() {
                result = deliver_segment(log, segment, delivered, end).await;
            }
            // Finished files are closed even after a failure, or failed appends would leak them.
            if !is_sealed || *delivered < end {
                index += 1;
                continue;
            }
            let segment = self.segments.remove(index).0;
            if segment.is_damaged.load(SeqCst) {
                run_file_operation(log, &segment, Segment::mark_as_damaged).await?;
                continue;
            }
            run_file_operation(log, &segment, Segment::remove).await?;
            if result.is_ok() {
                log.retired_writers().push(segment.writer.clone());
            }
        }
        result?;
        let retired = std::mem::take(&mut *log.retired_writers());
        for writer in retired {
            log.pool.with_timeout(QUERY_TIMEOUT, table::delete_writer(&log.pool, &writer)).await?;
        }
        Ok(())
    }
}

/// Delivers the intact batches of `segment` between the offsets `delivered` and `end`.
async fn deliver_segment(
    log: &AuditLog,
    segment: &Arc<Segment>,
    delivered: &mut u64,
    end: u64,
) -> Result<()> {
    while *delivered < end {
        if log.database_error.is_failing() {
            // While the database is failing, test it before reading megabytes from the disk.
            log.pool.with_timeout(QUERY_TIMEOUT, log.pool.connection()).await?;
        }
        let start = *delivered;
        let (batches, read_end) = run_file_operation(log, segment, move |segment| {
            segment.read(start, end, BYTES_PER_COMMIT)
        })
        .await?;
        log.pool
            .with_timeout(
                QUERY_TIMEOUT,
                table::insert_missing_batches(&log.pool, &segment.writer, &batches),
            )
            .await?;
        log.database_error.record(&Ok(()));
        *delivered = match read_end {
            ReadEnd::Offset(offset) => offset,
            ReadEnd::TornEnd => end,
            ReadEnd::Damage { resume_offset } => {
                if !segment.is_damaged.swap(true, SeqCst) {
                    tracing::error!(
                        "part of the spool is damaged, and its decisions are missing from the \
                         audit log; the file is renamed to {}",
                        log.redactor.redact(segment.damaged_path().display())
                    );
                }
                resume_offset
            }
        };
        log.backlog_bytes.fetch_sub(*delivered - start, Relaxed);
    }
    Ok(())
}
