//! The cache of the subjects that this node has used, which follows changes in the database.
//!
//! One task runs both the lookups and the polls, so an older result never replaces a newer one.

pub(crate) mod gate_api;
mod redaction;
mod saved;
pub(super) mod table;

use std::pin::pin;
use std::sync::atomic::{AtomicI64, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use arc_swap::ArcSwapOption;
use foldhash::HashMap;
use saved::RestoredSubjects;
pub(crate) use saved::SavedSubjects;
pub(crate) use table::SubjectRow;
use tokio::sync::mpsc::error::TrySendError;
use tokio::sync::{Notify, mpsc, oneshot};
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep_until};

use super::{Database, Result};
use crate::attribute_slot::SlotSet;
use crate::clock::Millis;
use crate::gate::subjects::{
    Found, LOOKUP_TIMEOUT, Lookup, ProviderState, Subject, SubjectCache, SubjectId, SubjectProvider,
};
use crate::lock;
use crate::runtime::{CallTimer, poll_once};
use crate::sql::error_state::ErrorState;
use crate::sql::pool::Pool;

const POLL_INTERVAL: Duration = Duration::from_millis(500);
const POLL_TIMEOUT: Duration = Duration::from_secs(5);
const MAX_QUEUED_REQUESTS: usize = 65_536;
const MAX_OVERRIDDEN_SUBJECTS: i64 = 10_000;
const LOOKUPS_PER_QUERY: usize = 500;

enum Request {
    LookUp(SubjectId, oneshot::Sender<Found>),
    Refresh(oneshot::Sender<()>),
}

pub(crate) struct Subjects {
    pool: Arc<Pool>,
    cache: SubjectCache<()>,
    restored: Mutex<RestoredSubjects>,
    /// The last revision whose changes are in `cache`.
    revision: AtomicI64,
    /// How many times `cache` or `attributes` has changed.
    change_count: AtomicU64,
    /// How many queries have succeeded.
    response_count: AtomicU64,
    /// The value of `response_count` when a lookup last timed out.
    stalled_response_count: AtomicU64,
    recovery_count: AtomicU64,
    /// The attributes that have subjects. No other is looked up. It is `None` until the database
    /// responds.
    attributes: ArcSwapOption<Vec<String>>,
    state: Arc<ProviderState>,
    requests: mpsc::Sender<Request>,
    stop_signal: Notify,
    error_state: ErrorState,
}

impl Subjects {
    pub(super) async fn start(pool: Arc<Pool>, tasks: &mut JoinSet<()>) -> Result<Arc<Self>> {
        let (requests, receiver) = mpsc::channel(MAX_QUEUED_REQUESTS);
        let subjects = Arc::new(Self {
            pool,
            cache: SubjectCache::default(),
            restored: Mutex::default(),
            revision: 0.into(),
            change_count: 0.into(),
            response_count: 0.into(),
            stalled_response_count: u64::MAX.into(),
            recovery_count: 0.into(),
            attributes: ArcSwapOption::empty(),
            state: Arc::default(),
            requests,
            stop_signal: Notify::new(),
            error_state: ErrorState::new("read subjects"),
        });
        subjects.state.set_slots(SlotSet::ALL);
        let mut revision = None;
        match subjects.poll_changes(&mut revision).await {
            Err(error) if !error.is_transient() => return Err(error),
            result => subjects.error_state.record(&result),
        }
        let task = subjects.clone();
        tasks.spawn(async move {
            tokio::select! {
                () = task.serve(receiver, revision) => {}
                () = task.stop_signal.notified() => {}
            }
        });
        Ok(subjects)
    }

    pub(super) fn stop(&self) {
        self.stop_signal.notify_one();
    }

    pub(super) fn error(&self) -> Option<String> {
        self.error_state.message()
    }

    async fn serve(&self, mut receiver: mpsc::Receiver<Request>, mut revision: Option<i64>) {
        let mut next_poll = Instant::now();
        let mut requests = Vec::new();
        let mut refresh_replies = Vec::new();
        loop {
            tokio::select! {
                biased;
                _ = receiver.recv_many(&mut requests, LOOKUPS_PER_QUERY) => {}
                () = sleep_until(next_poll) => {}
            }
            let mut lookups = HashMap::<_, Vec<_>>::default();
            for request in requests.drain(..) {
                match request {
                    Request::LookUp(id, reply) => lookups.entry(id).or_default().push(reply),
                    Request::Refresh(reply) => refresh_replies.push(reply),
                }
            }
            if !lookups.is_empty() && !self.error_state.is_failing() {
                self.record_result(&self.query_subjects(lookups).await);
            }
            if Instant::now() >= next_poll || !refresh_replies.is_empty() {
                let result = self.poll_changes(&mut revision).await;
                self.record_result(&result);
                next_poll = Instant::now();
                if result != Ok(false) {
                    next_poll += POLL_INTERVAL;
                    refresh_replies.clear();
                }
            }
        }
    }

    fn record_result<T>(&self, result: &Result<T>) {
        if result.is_ok() {
            self.response_count.fetch_add(1, Relaxed);
            self.recovery_count.fetch_add(self.error_state.is_failing().into(), Relaxed);
        }
        self.error_state.record(result);
    }

    fn cache_subject(&self, id: SubjectId, subject: Option<Subject>) -> Found {
        let found = self.cache.insert(id, subject, ());
        lock(&self.restored).subjects.remove(&id);
        self.change_count.fetch_add(1, Relaxed);
        found
    }

    /// Awaits `lookup` for as long as the queries ahead of it keep succeeding. After one timeout no
    /// lookup waits until the next response, as the timeouts of a batch's lookups would add up.
    async fn wait_while_responsive(
        &self,
        lookup: impl Future<Output = Option<Found>>,
    ) -> Option<Found> {
        let mut lookup = pin!(lookup);
        loop {
            let response_count = self.response_count.load(Relaxed);
            if self.stalled_response_count.load(Relaxed) == response_count {
                return poll_once(tokio::task::unconstrained(lookup)).flatten();
            }
            match CallTimer::start(LOOKUP_TIMEOUT).run(&mut lookup).await {
                Some(found) => return found,
                None => self.stalled_response_count.store(response_count, Relaxed),
            }
        }
    }

    async fn query_subjects(
        &self,
        mut lookups: HashMap<SubjectId, Vec<oneshot::Sender<Found>>>,
    ) -> Result<()> {
        let ids: Vec<_> = lookups.keys().copied().collect();
        let mut rows: HashMap<_, _> = self
            .pool
            .with_timeout(POLL_TIMEOUT, table::read_subjects(&self.pool, &ids))
            .await?
            .into_iter()
            .collect();
        for (id, replies) in lookups.drain() {
            let found = self.cache_subject(id, rows.remove(&id));
            replies.into_iter().for_each(|reply| drop(reply.send(found.clone())));
        }
        Ok(())
    }

    /// Applies one page of changes, and returns whether it was the last.
    async fn poll_changes(&self, revision: &mut Option<i64>) -> Result<bool> {
        let (latest_revision, attributes) =
            self.pool.with_timeout(POLL_TIMEOUT, table::read_summary(&self.pool)).await?;
        let applied_revision = revision.get_or_insert(latest_revision);
        if let Some(restored_revision) = lock(&self.restored).revision.take() {
            *applied_revision = restored_revision.min(*applied_revision);
            self.revision.store(*applied_revision, Relaxed);
        }
        // The database was restored from a backup.
        if *applied_revision > latest_revision {
            self.cache.clear();
            self.state.increment_revision();
            *applied_revision = latest_revision;
        }
        if *applied_revision < latest_revision {
            for (id, subject) in self
                .pool
                .with_timeout(
                    POLL_TIMEOUT,
                    table::read_changes_after(&self.pool, *applied_revision),
                )
                .await?
            {
                self.cache_subject(id, Some(subject));
            }
            self.state.increment_revision();
            *applied_revision =
                latest_revision.min(*applied_revision + table::CHANGES_PER_PAGE as i64);
        }
        self.state.set_slots(attributes.iter().map(String::as_str).collect());
        let attributes = Some(Arc::new(attributes));
        if self.attributes.swap(attributes.clone()) != attributes {
            self.change_count.fetch_add(1, Relaxed);
        }
        self.revision.store(*applied_revision, Relaxed);
        Ok(*applied_revision == latest_revision)
    }
}

impl SubjectProvider for Subjects {
    fn state(&self) -> &Arc<ProviderState> {
        &self.state
    }

    fn get_cached(&self, attribute: &str, value: &str) -> Option<(Found, u64)> {
        self.cache.get(SubjectId::new(attribute, value)).map(|(found, ())| (found, u64::MAX))
    }

    fn has_attribute(&self, attribute: &str) -> bool {
        self.attributes
            .load()
            .as_ref()
            .is_none_or(|known| known.iter().any(|name| name == attribute))
    }

    fn look_up(self: Arc<Self>, attribute: &str, value: &str) -> Lookup {
        let id = SubjectId::new(attribute, value);
        if let Some((found, ())) = self.cache.get(id) {
            return Lookup::Ready(found);
        }
        let last_known = lock(&self.restored).subjects.get(&id).cloned();
        if self.error_state.is_failing() {
            return Lookup::Failed { last_known };
        }
        let (reply, response) = oneshot::channel();
        let unsent = match self.requests.try_send(Request::LookUp(id, reply)) {
            Err(TrySendError::Full(request)) => Some(request),
            _ => None,
        };
        let lookup = Box::pin(async move {
            let lookup = async {
                if let Some(request) = unsent {
                    self.requests.send(request).await.ok()?;
                }
                response.await.ok()
            };
            self.wait_while_responsive(lookup).await
        });
        Lookup::Pending { result: lookup, last_known }
    }

    fn count_recoveries(&self) -> u64 {
        self.recovery_count.load(Relaxed)
    }
}

impl Database {
    /// Writes `rows`, and returns once they are active on this node.
    pub(crate) async fn write_subjects(&self, rows: &[SubjectRow]) -> Result<()> {
        let write = async {
            let mut connection = self.0.pool.connection().await?;
            connection.begin(true).await?;
            table::write(&mut connection, rows).await?;
            connection.commit().await
        };
        self.run_for_caller(write).await?;
        self.refresh_subjects().await;
        Ok(())
    }

    /// Returns up to [`MAX_OVERRIDDEN_SUBJECTS`] of the subjects that have an active override at `now`.
    pub(crate) async fn read_overridden_subjects(&self, now: Millis) -> Result<Vec<SubjectRow>> {
        self.0
            .pool
            .with_timeout(
                POLL_TIMEOUT,
                table::read_overridden(&self.0.pool, now, MAX_OVERRIDDEN_SUBJECTS),
            )
            .await
    }

    pub(crate) async fn refresh_subjects(&self) {
        let (reply, response) = oneshot::channel();
        let _ = self.0.subjects.requests.send(Request::Refresh(reply)).await;
        let _ = response.await;
    }

    /// Returns the id of the subject of `attribute` that is shown as `digest`. It scans the table.
    pub(crate) async fn find_subject_id(
        &self,
        attribute: &str,
        digest: &str,
    ) -> Result<Option<SubjectId>> {
        self.run_for_caller(table::find_id(&self.0.pool, attribute, digest)).await
    }

    pub(crate) async fn read_subject(&self, id: SubjectId) -> Result<Option<Subject>> {
        let found = self.run_for_caller(table::read_subjects(&self.0.pool, &[id])).await?;
        Ok(found.into_iter().map(|(_, subject)| subject).find(|subject| !subject.is_blank()))
    }
}
