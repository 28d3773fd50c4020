//! The edits that override the rules file, and the history of changes. The `admin` module defines
//! their contents.

mod edits;
mod history;
mod persistent_map;
mod snapshot;
mod transaction;

use std::sync::Arc;
use std::sync::atomic::{AtomicI64, AtomicU64, Ordering::Relaxed, Ordering::SeqCst};
use std::time::Duration;

use arc_swap::ArcSwap;
pub(crate) use edits::{Edits, parse_expiry};
pub(crate) use history::{ChangeRow, StepRow};
pub(crate) use persistent_map::PersistentMap;
use snapshot::{Snapshot, Version};
use tokio::sync::Mutex;
pub(crate) use transaction::ChangeTransaction;

use super::subjects::table::{REVISIONS_TABLE, SUBJECTS_ROW};
use super::{Database, Result};
use crate::sql::error_state::ErrorState;

/// The item of a step that changes a subject.
pub const SUBJECT_ITEM: &str = "subject";
/// Followed by a ban's id, the item of a step that lifts or restores it.
pub const BAN_ITEM_PREFIX: &str = "ban:";

// The names of rows in `tidegate_revisions`.
const CHANGES_ROW: &str = "changes";
const EDITS_ROW: &str = "edits";
const DATABASE_ID_ROW: &str = "identity";

const POLL_TIMEOUT: Duration = Duration::from_secs(5);
/// The maximum number of items in one `IN` list.
const MAX_LIST_LEN: usize = 500;

/// This node's copy of the edits.
pub(crate) struct EditReplica {
    snapshot: ArcSwap<Snapshot>,
    /// How many calls of [`Database::poll_edits`] have started.
    call_count: AtomicU64,
    /// The value of `call_count` when the last successful read started. It is locked during a read, so
    /// that an older snapshot never replaces a newer one.
    served_call_count: Mutex<u64>,
    /// How many times `snapshot` has been replaced.
    load_count: AtomicU64,
    /// A random number that identifies the database, or 0 until it is known.
    pub database_id: AtomicU64,
    pub subjects_revision: AtomicI64,
    pub(super) error_state: ErrorState,
}

impl Default for EditReplica {
    fn default() -> Self {
        Self {
            snapshot: ArcSwap::default(),
            call_count: 0.into(),
            served_call_count: Mutex::default(),
            load_count: 0.into(),
            database_id: 0.into(),
            subjects_revision: 0.into(),
            error_state: ErrorState::new("read changes to the rules"),
        }
    }
}

impl EditReplica {
    pub fn edits(&self) -> Arc<Edits> {
        self.snapshot.load().edits.clone()
    }

    pub fn is_failing(&self) -> bool {
        self.error_state.is_failing()
    }

    pub(super) fn count_loads(&self) -> u64 {
        self.load_count.load(Relaxed)
    }

    fn store_snapshot(&self, snapshot: Snapshot) {
        self.snapshot.store(snapshot.into());
        self.load_count.fetch_add(1, Relaxed);
    }

    /// Uses the cached `edits` until the database responds, unless it already has.
    pub(super) fn restore(&self, edits: Edits) {
        if let Ok(_guard) = self.served_call_count.try_lock()
            && self.snapshot.load().version.is_none()
        {
            self.store_snapshot(Snapshot::from_cache(edits));
        }
    }
}

impl Database {
    /// Updates this node's copy of the edits. After a failure the copy is unchanged, and the status
    /// reports the error.
    pub(crate) async fn poll_edits(&self) {
        let replica = &self.0.replica;
        let result = self.0.pool.with_timeout(POLL_TIMEOUT, self.update_replica()).await;
        replica.error_state.record(&result);
    }

    async fn update_replica(&self) -> Result<()> {
        let replica = &self.0.replica;
        let call_index = replica.call_count.fetch_add(1, SeqCst);
        let mut served_call_count = replica.served_call_count.lock().await;
        // One read serves every call that started before it. Otherwise a burst of calls would time out.
        if *served_call_count > call_index {
            return Ok(());
        }
        let call_count = replica.call_count.load(SeqCst);
        let mut connection = self.0.pool.connection().await?;
        let mut version = Version::default();
        let sql = format!("SELECT name, amount FROM {REVISIONS_TABLE}");
        for row in connection.run(&sql, &[]).await? {
            match (row.text(0)?, row.number(1)?) {
                (EDITS_ROW, revision) => version.edits_revision = revision,
                (CHANGES_ROW, id) => version.last_change_id = id,
                (SUBJECTS_ROW, revision) => replica.subjects_revision.store(revision, Relaxed),
                (DATABASE_ID_ROW, id) => replica.database_id.store(id as u64, Relaxed),
                _ => {}
            }
        }
        let previous = replica.snapshot.load_full();
        if let Some(snapshot) = previous.read_update(&mut connection, version).await? {
            replica.store_snapshot(snapshot);
        }
        *served_call_count = call_count;
        Ok(())
    }
}
