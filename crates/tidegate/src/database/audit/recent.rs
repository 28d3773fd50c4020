//! Reads the newest refusals, in time that is independent of the log's size.

use std::cmp::Reverse;
use std::collections::HashSet;

use super::query::{AuditEntry, AuditQuery};
use super::read::{find_streams, list_logged_forms, parse_entry};
use super::record::ALLOWED;
use crate::clock::Millis;
use crate::database::{Database, DatabaseError};

const COLUMNS: &str = "id, at_ms, client, rule, outcome, times, request";

/// The result of [`Database::recent_refusals`].
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct RecentRefusals {
    /// The rows, newest first.
    pub entries: Vec<AuditEntry>,
    /// Whether older refusals in the requested range may have been omitted.
    pub is_partial: bool,
}

impl Database {
    /// Returns the `limit` newest refusals of `client`, and the last refusal of each other rule,
    /// newest first. They include every refusal that this process has returned.
    ///
    /// # Errors
    ///
    /// Fails if the database is unavailable.
    pub async fn refusals_of(
        &self,
        client: &str,
        limit: usize,
    ) -> Result<Vec<AuditEntry>, DatabaseError> {
        self.0.audit.flush().await?;
        let query = AuditQuery { is_allowed: Some(false), ..AuditQuery::default() };
        let sql = format!(
            "SELECT {COLUMNS} FROM tidegate_audit WHERE stream = ? ORDER BY at_ms DESC, id DESC LIMIT ?"
        );
        self.run_for_caller(async {
            let mut connection = self.0.pool.connection().await?;
            let mut entries = Vec::new();
            let clients = list_logged_forms(client);
            connection.begin(false).await?;
            for client in &clients {
                for stream in find_streams(&mut connection, client, &query).await? {
                    for row in
                        connection.run(&sql, &[stream.into(), to_sql_limit(limit).into()]).await?
                    {
                        entries.push(parse_entry(&row)?);
                    }
                }
            }
            connection.commit().await?;
            // Stream ids are hashes, so two clients may share one.
            entries.retain(|entry| clients.contains(&entry.client));
            entries.sort_by_key(|entry| Reverse((entry.at, entry.id)));
            let mut rules = HashSet::new();
            let mut free_slots = 0..limit;
            entries.retain(|entry| rules.insert(entry.rule.clone()) | free_slots.next().is_some());
            Ok(entries)
        })
        .await
    }

    /// Returns the refusals of all clients since `from` that are already in the database. It scans
    /// at most the `limit` newest rows of `audit: all` rules, and as many rows of the other rules.
    ///
    /// # Errors
    ///
    /// Fails if the database is unavailable.
    pub async fn recent_refusals(
        &self,
        from: Millis,
        limit: usize,
    ) -> Result<RecentRefusals, DatabaseError> {
        let newest = "FROM tidegate_audit WHERE complete = ? AND at_ms >= ? \
                      ORDER BY at_ms DESC, id DESC";
        let refusals = format!(
            "SELECT {COLUMNS} FROM (SELECT {COLUMNS} {newest} LIMIT ?) newest \
             WHERE outcome <> '{ALLOWED}' AND times > 0"
        );
        let has_more_sql = format!("SELECT id {newest} LIMIT 1 OFFSET ?");
        self.run_for_caller(async {
            let mut connection = self.0.pool.connection().await?;
            let mut recent = RecentRefusals::default();
            connection.begin(false).await?;
            for complete in [0, 1] {
                let values = [complete, from.min(Millis::LATEST).0 as i64, to_sql_limit(limit)]
                    .map(Into::into);
                for row in connection.run(&refusals, &values).await? {
                    recent.entries.push(parse_entry(&row)?);
                }
                recent.is_partial |= !connection.run(&has_more_sql, &values).await?.is_empty();
            }
            connection.commit().await?;
            recent.entries.sort_by_key(|entry| Reverse((entry.at, entry.id)));
            Ok(recent)
        })
        .await
    }
}

fn to_sql_limit(limit: usize) -> i64 {
    limit.try_into().unwrap_or(i64::MAX)
}
