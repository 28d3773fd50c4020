//! The most refused keys of all nodes. They are read from the audit log, so decisions pay nothing
//! for them.

use std::cmp::Reverse;
use std::sync::Arc;
use std::time::{Duration, Instant};

use foldhash::HashMap;
use tidegate::Millis;
use tidegate::database::AuditEntry;
use tokio::sync::Mutex;

use super::TimeRange;
use crate::dashboard::Dashboard;
use crate::dashboard::view::Scope;

const MAX_ROWS: usize = 5_000;
const MAX_KEYS: usize = 10;
/// The cache lifetime for each range, which bounds database queries regardless of open pages.
const CACHE_TTL: Duration = Duration::from_secs(5);
/// The charts wait for the query, and must keep updating while the database is unavailable.
const QUERY_TIMEOUT: Duration = Duration::from_secs(2);

pub struct TopKeys {
    /// The newest refusal for each key and rule, with `count` set to their total.
    pub keys: Vec<AuditEntry>,
    /// Whether only the newest part of the range was counted.
    pub is_partial: bool,
    pub scope: Scope,
}

type QueryResult = Result<Arc<TopKeys>, String>;

#[derive(Default)]
pub struct TopKeysCache(Mutex<HashMap<&'static str, (Instant, QueryResult)>>);

impl TopKeysCache {
    pub async fn get(&self, dashboard: &Dashboard, range: TimeRange) -> QueryResult {
        let mut cache = self.0.lock().await;
        if let Some((_, result)) =
            cache.get(range.name).filter(|(cached_at, _)| cached_at.elapsed() < CACHE_TTL)
        {
            return result.clone();
        }
        let result = tokio::time::timeout(QUERY_TIMEOUT, query_top_keys(dashboard, range)).await;
        let result =
            result.unwrap_or_else(|_| Err("timed out reading the audit log after 2 s".to_owned()));
        cache.insert(range.name, (Instant::now(), result.clone()));
        result
    }
}

async fn query_top_keys(
    Dashboard { gate, database, .. }: &Dashboard,
    range: TimeRange,
) -> QueryResult {
    let from = Millis(gate.now().0.saturating_sub(range.length_ms()));
    let recent =
        database.recent_refusals(from, MAX_ROWS).await.map_err(|error| error.to_string())?;
    let mut keys = HashMap::<_, AuditEntry>::default();
    for entry in recent.entries {
        (keys.entry((entry.client.clone(), entry.rule.clone())))
            .and_modify(|newest| newest.count += entry.count)
            .or_insert(entry);
    }
    let mut keys = Vec::from_iter(keys.into_values());
    keys.sort_by_key(|entry| Reverse((entry.count, entry.id)));
    keys.truncate(MAX_KEYS);
    // `check_writable` fails unless all nodes of the store share this database.
    let is_fleet_wide =
        gate.store().is_some() && gate.admin("dashboard").check_writable().await.is_ok();
    let scope = if is_fleet_wide { Scope::Fleet } else { Scope::Database };
    Ok(Arc::new(TopKeys { keys, is_partial: recent.is_partial, scope }))
}
