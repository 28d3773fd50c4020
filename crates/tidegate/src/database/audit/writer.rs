//! Group commit: all pending records are written as one batch, to the database or else to the
//! spool.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::time::Duration;

use tokio::task::spawn_blocking;
use tokio::time::{MissedTickBehavior, interval};

use super::record::Record;
use super::segment::{Batch, Segment};
use super::{AuditLog, PendingCommit, table};
use crate::database::{DatabaseError, Result};
use crate::sql::disk_space::probe_directory;

/// How long a decision waits for the database before its batch is spooled instead.
const COMMIT_TIMEOUT: Duration = Duration::from_secs(1);
const AGGREGATION_INTERVAL: Duration = Duration::from_secs(1);
const MAX_SEGMENT_BYTES: u64 = 16 << 20;
/// Above this backlog, decisions wait for a healthy database to catch up.
const MAX_BACKLOG_BYTES: u64 = 16 << 20;

pub struct Writer {
    log: Arc<AuditLog>,
    /// Each segment has a new name, so that segments can be delivered in any order.
    name: String,
    batch_count: u64,
    segment: Option<Arc<Segment>>,
    /// If the last batch found the spool full, the backlog at which it would have fitted.
    required_backlog: Option<u64>,
}

fn generate_name() -> String {
    format!("{:032x}", crate::random_u128())
}

impl Writer {
    pub async fn run(log: Arc<AuditLog>) {
        let mut writer = Self {
            log: log.clone(),
            name: generate_name(),
            batch_count: 0,
            segment: None,
            required_backlog: None,
        };
        let mut ticker = interval(AGGREGATION_INTERVAL);
        ticker.set_missed_tick_behavior(MissedTickBehavior::Delay);
        loop {
            let is_tick = tokio::select! {
                biased;
                _ = ticker.tick() => true,
                () = log.has_pending.notified() => false,
            };
            let PendingCommit { records, replies, includes_refusals, seals_segment } =
                log.take_pending();
            if is_tick {
                writer.detect_free_space().await;
            }
            if is_tick || includes_refusals {
                // Refusals may fill only half of the spool, which reserves the rest for `audit:
                // all`.
                writer
                    .write_batch(log.aggregator.take_batch(), log.options.max_spool_bytes / 2)
                    .await;
            }
            let is_stored = writer.write_batch(records, log.options.max_spool_bytes).await;
            if seals_segment {
                writer.rotate_segment();
            }
            replies.into_iter().for_each(|reply| _ = reply.send(is_stored));
            if log.backlog_bytes.load(Relaxed) > MAX_BACKLOG_BYTES
                && !log.database_error.is_failing()
            {
                let _ = tokio::time::timeout(COMMIT_TIMEOUT, log.deliver()).await;
            }
        }
    }

    /// Clears the spool's error once there is space. An idle node would otherwise keep reporting
    /// it.
    async fn detect_free_space(&mut self) {
        let has_space = match self.required_backlog {
            _ if !self.log.spool_error.is_failing() => return,
            Some(max_backlog) => self.log.backlog_bytes.load(Relaxed) <= max_backlog,
            None => probe_directory(&self.log.directory).await.is_ok(),
        };
        if has_space {
            self.log.spool_error.record(&Ok(()));
        }
    }

    /// Writes `records` as one batch, and returns whether they are durable.
    async fn write_batch(&mut self, records: Vec<u8>, max_bytes: u64) -> bool {
        if records.is_empty() {
            return true;
        }
        let log = self.log.clone();
        // A commit costs SQLite a page write for each client in it, so it gets large batches from
        // the spool.
        let is_direct = log.pool.url.file().is_none() && !log.database_error.is_failing();
        let is_finished = |segment: &Arc<Segment>| {
            segment.len.load(SeqCst) > MAX_SEGMENT_BYTES || segment.is_damaged.load(SeqCst)
        };
        if self.segment.as_ref().is_some_and(|segment| is_direct || is_finished(segment)) {
            self.rotate_segment();
        }
        self.batch_count += 1;
        self.required_backlog = None;
        let batch = Arc::new(Batch { number: self.batch_count, records });
        let is_inserted = is_direct && {
            let insert = table::insert_next_batch(&log.pool, &self.name, &batch);
            let result = log.pool.with_timeout(COMMIT_TIMEOUT, insert).await;
            log.database_error.record(&result);
            result.is_ok()
        };
        let result = if is_inserted { Ok(()) } else { self.spool(batch.clone(), max_bytes).await };
        log.spool_error.record(&result);
        if result.is_err() {
            log.unlogged.fetch_add(
                Record::parse_batch(&batch.records).map(|record| record.times).sum(),
                Relaxed,
            );
            // A file that is still usable stays open, or each failure would create another. The
            // database accepts the gap in the numbers of its batches.
            if self.segment.is_none() {
                self.rotate_segment();
            }
        }
        result.is_ok()
    }

    async fn spool(&mut self, batch: Arc<Batch>, max_bytes: u64) -> Result<()> {
        let log = self.log.clone();
        let create_error = |cause: &dyn std::fmt::Display| {
            let directory = log.redactor.redact(log.directory.display());
            DatabaseError::transient(format_args!("the spool in {directory}: {cause}"))
        };
        if log.backlog_bytes.load(Relaxed) + batch.records.len() as u64 > max_bytes {
            self.required_backlog = Some(max_bytes.saturating_sub(batch.records.len() as u64));
            return Err(create_error(
                &"it is full; restore the database, or raise audit.max_spool_mib",
            ));
        }
        let open_segment = self.segment.clone();
        let name = self.name.clone();
        let shared = log.clone();
        let append = move || {
            let segment = match open_segment {
                Some(segment) => segment,
                None => Arc::new(Segment::create(&shared.directory, &name)?),
            };
            let appended = segment.append(&batch);
            std::io::Result::Ok((segment, appended))
        };
        let (segment, appended) = spawn_blocking(append)
            .await
            .map_err(|error| create_error(&error))?
            .map_err(|error| create_error(&error))?;
        if self.segment.replace(segment.clone()).is_none() {
            log.new_segments().push(segment.clone());
        }
        let bytes = appended.map_err(|error| {
            if !error.is_rolled_back {
                self.rotate_segment();
            }
            create_error(&error.cause)
        })?;
        log.backlog_bytes.fetch_add(bytes, Relaxed);
        segment.len.fetch_add(bytes, SeqCst);
        log.has_spooled.notify_one();
        Ok(())
    }

    /// Seals the segment, and continues under a new name.
    fn rotate_segment(&mut self) {
        match self.segment.take() {
            Some(segment) => segment.is_sealed.store(true, SeqCst),
            None if self.batch_count > 0 && !self.log.spool_error.is_failing() => {
                self.log.retired_writers().push(self.name.clone());
            }
            None => {}
        }
        self.log.has_spooled.notify_one();
        self.name = generate_name();
        self.batch_count = 0;
    }
}
