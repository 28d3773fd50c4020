//! Subjects from an application's own tables.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use foldhash::HashMap;
use tokio::sync::SetOnce;
use tokio::time::{Instant, timeout, timeout_at};

use super::{
    Found, LOOKUP_TIMEOUT, Lookup, ProviderState, Subject, SubjectCache, SubjectId, SubjectProvider,
};
use crate::clock::{Millis, TimeSource};
use crate::gate::GateBuilder;
use crate::lock;

const MAX_QUERIES_IN_FLIGHT: usize = 4_096;
/// A query continues after its decision has stopped waiting, so that the next decision has the result.
const QUERY_TIMEOUT: Duration = Duration::from_secs(10);

/// The error of a [`PlanSource`].
pub type SourceError = Box<dyn std::error::Error + Send + Sync>;

/// Looks up customers' plans in an application's own tables. Pass it to [`GateBuilder::plan_source`].
///
/// Results are cached, including the absence of a subject. While the source fails, the last results stay
/// in use.
///
/// ```
/// use tidegate::{PlanSource, SourceError, Subject};
///
/// struct Accounts;
///
/// impl PlanSource for Accounts {
///     const ATTRIBUTES: &[&str] = &["user"];
///
///     async fn subject(&self, _: &str, user: &str) -> Result<Option<Subject>, SourceError> {
///         Ok(user.ends_with("@example.org").then(|| Subject::on_plan("internal")))
///     }
/// }
///
/// let gate = tidegate::Gate::builder().plan_source(Accounts).build();
/// ```
pub trait PlanSource: Send + Sync + 'static {
    /// The attributes that it has subjects of, such as `user` or `tenant`, in lower case.
    const ATTRIBUTES: &'static [&'static str];

    /// How long a result is used before the source is queried again.
    const MAX_AGE: Duration = Duration::from_secs(1);

    /// Returns the subject whose `attribute` is `value`, if there is one.
    fn subject(
        &self,
        attribute: &str,
        value: &str,
    ) -> impl Future<Output = Result<Option<Subject>, SourceError>> + Send;
}

impl GateBuilder {
    /// Looks subjects up in `source`. The database's subjects take precedence.
    pub fn plan_source(mut self, source: impl PlanSource) -> Self {
        self.plan_source = Some(Box::new(|time| Arc::new(SourceProvider::new(source, time))));
        self
    }
}

/// The result of a query: `None` if it failed.
type QueryResult = Arc<SetOnce<Option<Found>>>;

struct SourceProvider<S> {
    source: S,
    time: TimeSource,
    state: Arc<ProviderState>,
    /// With the monotonic time and the revision at which the source was queried.
    cache: SubjectCache<(Millis, u32)>,
    queries_in_flight: Mutex<HashMap<(SubjectId, u32), QueryResult>>,
    is_failing: AtomicBool,
    recovery_count: AtomicU64,
}

impl<S: PlanSource> SourceProvider<S> {
    fn new(source: S, time: TimeSource) -> Self {
        let state = Arc::<ProviderState>::default();
        state.set_slots(S::ATTRIBUTES.iter().copied().collect());
        Self {
            source,
            time,
            state,
            cache: SubjectCache::default(),
            queries_in_flight: Mutex::default(),
            is_failing: AtomicBool::new(false),
            recovery_count: AtomicU64::new(0),
        }
    }

    /// Returns the last result for `id`, and for how many more milliseconds that is current.
    fn get_last_result(&self, id: SubjectId) -> Option<(Found, u64)> {
        let (found, (queried_at, revision)) = self.cache.get(id)?;
        let max_age_ms = S::MAX_AGE.as_millis().try_into().unwrap_or(u64::MAX);
        let remaining_ms = max_age_ms.saturating_sub(self.time.monotonic_now().since(queried_at));
        Some((found, if revision == self.state.revision() { remaining_ms } else { 0 }))
    }

    /// Returns the query for `id` that is in flight, and starts one if there is none.
    fn join_query(
        self: Arc<Self>,
        id: SubjectId,
        attribute: &str,
        value: &str,
    ) -> Option<QueryResult> {
        let runtime = tokio::runtime::Handle::try_current().ok()?;
        let revision = self.state.revision();
        let mut queries = lock(&self.queries_in_flight);
        if let Some(result) = queries.get(&(id, revision)) {
            return Some(result.clone());
        }
        let max_count = if self.is_failing.load(SeqCst) { 1 } else { MAX_QUERIES_IN_FLIGHT };
        let result = (queries.len() < max_count).then(QueryResult::default)?;
        queries.insert((id, revision), result.clone());
        drop(queries);

        let queried_at = self.time.monotonic_now();
        let (provider, attribute, value) = (self.clone(), attribute.to_owned(), value.to_owned());
        // It is a task of its own, so that a panic in the source is a failure like any other.
        let query = runtime.spawn(async move {
            timeout(QUERY_TIMEOUT, provider.source.subject(&attribute, &value)).await?
        });
        let shared_result = result.clone();
        runtime.spawn(async move {
            let outcome = query.await.unwrap_or_else(|panic| Err(panic.into()));
            match (self.is_failing.swap(outcome.is_err(), SeqCst), &outcome) {
                (false, Err(error)) => {
                    tracing::error!(
                        "the plan source failed, so its last results stay in use: {error}"
                    );
                }
                (true, Ok(_)) => _ = self.recovery_count.fetch_add(1, SeqCst),
                _ => {}
            }
            let found =
                outcome.ok().map(|subject| self.cache.insert(id, subject, (queried_at, revision)));
            lock(&self.queries_in_flight).remove(&(id, revision));
            let _ = shared_result.set(found);
        });
        Some(result)
    }
}

impl<S: PlanSource> SubjectProvider for SourceProvider<S> {
    fn state(&self) -> &Arc<ProviderState> {
        &self.state
    }

    fn has_attribute(&self, attribute: &str) -> bool {
        S::ATTRIBUTES.contains(&attribute)
    }

    fn get_cached(&self, attribute: &str, value: &str) -> Option<(Found, u64)> {
        let result = self.get_last_result(SubjectId::new(attribute, value));
        result.filter(|&(_, remaining_ms)| remaining_ms > 0)
    }

    fn look_up(self: Arc<Self>, attribute: &str, value: &str) -> Lookup {
        let id = SubjectId::new(attribute, value);
        let last_known = match self.get_last_result(id) {
            Some((found, 1..)) => return Lookup::Ready(found),
            result => result.map(|(found, _)| found),
        };
        let is_failing = self.is_failing.load(SeqCst);
        // A batch awaits its lookups in turn, so their timeouts must start now.
        let deadline = Instant::now() + LOOKUP_TIMEOUT;
        match self.join_query(id, attribute, value) {
            Some(query) if !is_failing => Lookup::Pending {
                last_known: last_known.clone(),
                result: Box::pin(async move {
                    timeout_at(deadline, query.wait()).await.ok().cloned().flatten().or(last_known)
                }),
            },
            _ => last_known.map_or(Lookup::Failed { last_known: None }, Lookup::Ready),
        }
    }

    fn count_recoveries(&self) -> u64 {
        self.recovery_count.load(SeqCst)
    }
}
