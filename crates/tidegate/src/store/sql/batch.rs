//! Applies a batch of jobs in one SQL transaction with two round trips: lock and read, then write
//! and commit.

use std::sync::Arc;

use foldhash::HashMap;
use tokio::time::Instant;

use super::write_connection::{ConnectionGuard, WriteConnection};
use super::{Shared, statements};
use crate::algorithm::OwnedCounter;
use crate::clock::Millis;
use crate::sql::connection::Row;
use crate::sql::{DatabaseError, Result};
use crate::store::hashed_operation::HashedOperation;
use crate::store::remote::{CallError, CallTimer, Job, JobResult, fail, fail_with_late_reply};
use crate::store::{Action, Change, Counters, StoreError};

/// A row's expiry is rounded up to a multiple of at least this, so that few charges update the
/// expiry index and rows expire in groups.
const MIN_EXPIRY_STEP_MS: u64 = 4_096;

/// The counters that a batch has locked and read.
struct LockedCounters {
    /// The database's time.
    now: Millis,
    counters: Counters,
    /// The errors of rows that cannot be decoded. Each fails only the transactions that read its
    /// row.
    unreadable: HashMap<u128, StoreError>,
}

/// Sends `jobs` unless the breaker is open, and records the outcome.
pub async fn dispatch(shared: Arc<Shared>, writer: Arc<WriteConnection>, jobs: Vec<Job>) {
    let Some((jobs, mut timer)) = shared.health.admit(jobs) else { return };
    let result = execute_batch(&shared, &writer, &jobs, &mut timer).await;
    let outcome = result.as_ref().map(drop).map_err(|failure| failure.error.clone());
    shared.health.record(shared.remote.record_outcome(outcome), timer.has_expired());
    match result {
        Ok(results) => complete_jobs(jobs, Ok(results)),
        Err(CallError { error, late_reply: None }) => fail(jobs, &error),
        Err(CallError { error, late_reply: Some(commit) }) => {
            fail_with_late_reply(jobs, &error, commit, complete_jobs);
        }
    }
}

type BatchResult = Result<Vec<JobResult>, StoreError>;

fn complete_jobs(jobs: Vec<Job>, results: BatchResult) {
    match results {
        Ok(results) => jobs.into_iter().zip(results).for_each(|(job, result)| job.complete(result)),
        Err(error) => fail(jobs, &error),
    }
}

async fn execute_batch(
    shared: &Shared,
    writer: &Arc<WriteConnection>,
    jobs: &[Job],
    timer: &mut CallTimer,
) -> Result<Vec<JobResult>, CallError<BatchResult>> {
    let describe = |error| writer.pool.url.annotate_error(error);
    let timed_out = || DatabaseError::transient("timed out waiting for a connection or a reply");
    let read = timer.run(lock_and_read(shared, writer, jobs)).await;
    let (guard, mut locked) = read
        .unwrap_or_else(|| Err(timed_out()))
        .map_err(|error| StoreError::not_run(describe(error)))?;
    let received_at = Instant::now();
    let now = shared.remote.clock.as_ref().map_or(locked.now, |clock| clock.now());
    let results: Vec<_> = jobs.iter().map(|job| locked.apply(&job.ops, now)).collect();

    let to_row = |change: Change| Change {
        id: shared.to_row_id(change.id),
        expires: round_up_expiry(locked.now + margin_ms(shared), change.expires.since(now)),
        ..change
    };
    let mut rows: Vec<_> = locked.counters.changes().map(to_row).collect();
    rows.sort_unstable_by_key(|row| row.id);
    let ConnectionGuard { mut connection, mut idle_connection, .. } = guard;
    let sql = statements::commit(connection.dialect(), &rows);
    let pool = writer.pool.clone();
    let mut commit = Box::pin(async move {
        let committed = connection.run_batch(sql, false).await;
        committed
            .map(|_| connection)
            .map_err(|error| StoreError::unanswered(pool.url.annotate_error(error)))
    });
    let Some(committed) = timer.run(&mut commit).await else {
        return Err(CallError {
            error: StoreError::unanswered(describe(timed_out())),
            late_reply: Some(Box::pin(async { commit.await.map(|_| results) })),
        });
    };
    *idle_connection = Some(committed?);
    drop(idle_connection);

    let last_job: HashMap<_, _> = jobs
        .iter()
        .enumerate()
        .flat_map(|(job_index, job)| job.ops.iter().map(move |op| (op.counter, job_index)))
        .collect();
    for (job_index, (job, result)) in jobs.iter().zip(&results).enumerate() {
        if let Ok(verdicts) = result
            && job.ops.iter().any(|op| last_job[&op.counter] == job_index)
        {
            let get_state = |index: usize| locked.summarize_counter(&job.ops[index], now);
            shared.remote.refusal_cache.record_reply(
                &job.ops,
                verdicts,
                get_state,
                now,
                received_at,
            );
        }
    }
    Ok(results)
}

fn margin_ms(shared: &Shared) -> u64 {
    shared.remote.expiry_margin().as_millis() as u64
}

/// Returns a time at least `lifetime_ms` after `start`. It is later by at most a quarter of
/// `lifetime_ms`, or by the minimum step.
fn round_up_expiry(start: Millis, lifetime_ms: u64) -> Millis {
    let step = (lifetime_ms / 8).next_power_of_two().max(MIN_EXPIRY_STEP_MS);
    Millis((start + lifetime_ms).0.next_multiple_of(step))
}

async fn lock_and_read<'a>(
    shared: &Shared,
    writer: &'a WriteConnection,
    jobs: &[Job],
) -> Result<(ConnectionGuard<'a>, LockedCounters)> {
    let mut ids: Vec<_> =
        jobs.iter().flat_map(|job| &job.ops).map(|op| shared.to_row_id(op.counter)).collect();
    ids.sort_unstable();
    ids.dedup();
    let mut stripes: Vec<_> = ids.iter().copied().map(statements::get_stripe).collect();
    stripes.dedup();

    let (guard, rows) = loop {
        let mut guard = writer.lock().await?;
        let dialect = guard.connection.dialect();
        let lock = statements::lock(dialect, &stripes, shared.remote.options.timeout);
        match guard.connection.run_batch(lock + &statements::read(dialect, &ids), true).await {
            Ok(rows) => break (guard, rows),
            // The server may have closed the idle connection. Nothing has been written yet.
            Err(_) if guard.is_reused => {}
            Err(error) => return Err(error),
        }
    };
    match &rows[..] {
        [locks, time, rows @ ..] if locks.number(0)? == stripes.len() as i64 => {
            Ok((guard, LockedCounters::new(shared, Millis(time.number(0)? as u64), rows)?))
        }
        _ => Err(DatabaseError::permanent("rows are missing from the table tidegate_locks")),
    }
}

impl LockedCounters {
    fn new(shared: &Shared, now: Millis, rows: &[Row]) -> Result<Self> {
        let mut locked =
            Self { now, counters: Counters::default(), unreadable: HashMap::default() };
        for row in rows {
            let id = u128::from_str_radix(row.text(0)?, 16).map_err(DatabaseError::permanent)?;
            let state = hex::decode(row.text(1)?).map_err(DatabaseError::permanent)?;
            let counter = shared.to_counter_id(id);
            if let Err(error) = locked.counters.load(counter, &state) {
                shared.report_unreadable(id, &error);
                locked.unreadable.insert(counter, error);
            }
        }
        locked.now = shared.clock.filter_time(now, &locked.counters);
        Ok(locked)
    }

    fn apply(&mut self, ops: &[HashedOperation], now: Millis) -> JobResult {
        // A reset does not read the old state, so it repairs an unreadable row.
        let mut reads = ops.iter().filter(|op| op.action != Action::Reset);
        match reads.find_map(|op| self.unreadable.get(&op.counter)) {
            Some(error) => Err(error.clone()),
            None => Ok(self.counters.apply_ops(ops, now)),
        }
    }

    /// Returns enough of a counter's state to refuse `op` again. A log is reduced to two hits: the
    /// usage that must expire for the cost to fit, and the rest.
    fn summarize_counter(&self, op: &HashedOperation, now: Millis) -> Option<OwnedCounter> {
        let counter = self.counters.get_counter(op.counter)?;
        let (mut summary, now) = (
            OwnedCounter { state: counter.state, ..OwnedCounter::default() },
            now.max(counter.state.at),
        );
        if op.quota.algorithm().is_custom() {
            // The only reservation is the counter's clock offset.
            summary.extended.reservations = counter.extended.reservations.clone();
        }
        let live =
            || counter.extended.log.charges().filter(|&(at, _)| now < at + op.quota.period_ms());
        let total_cost = live()
            .map(|(_, cost)| cost)
            .fold(op.action.charge_cost().unwrap_or(0), u64::saturating_add);
        let (excess, mut hits) = (total_cost.saturating_sub(op.quota.capacity()), [(now, 0); 2]);
        for (at, cost) in live() {
            let hit = &mut hits[usize::from(hits[0].1 >= excess)];
            *hit = (at, hit.1 + cost);
        }
        hits.into_iter()
            .filter(|&(_, cost)| cost > 0)
            .for_each(|(at, cost)| summary.extended.log.push(at, cost));
        Some(summary)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_row_expires_shortly_after_its_state() {
        for lifetime in (0..45).flat_map(|power| [(1 << power) - 1, 1 << power, 3 << power]) {
            for start in [0, 1, 1_814_400_000_001] {
                let retained_ms = round_up_expiry(Millis(start), lifetime).0 - start;
                assert!(
                    (lifetime..=lifetime + (lifetime / 4).max(MIN_EXPIRY_STEP_MS))
                        .contains(&retained_ms),
                    "{lifetime}"
                );
            }
        }
    }
}
