//! Brings a copy of the edits up to date, from the history if possible.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::{BAN_ITEM_PREFIX, Edits, MAX_LIST_LEN, SUBJECT_ITEM};
use crate::clock::{MAX_SKEW_MS, Millis};
use crate::sql::Result;
use crate::sql::connection::{Connection, Value};

/// A node that is more changes behind than this reads the whole table.
const MAX_REPLAYED_CHANGES: i64 = 1_000;

/// The state of the tables, from `tidegate_revisions`.
#[derive(Clone, Copy, Default)]
pub struct Version {
    /// It grows by a random amount at each write to the edits.
    pub edits_revision: i64,
    pub last_change_id: i64,
}

/// The edits as of one version.
#[derive(Clone, Default)]
pub struct Snapshot {
    pub edits: Arc<Edits>,
    /// `None` unless `edits` came from the database.
    pub(super) version: Option<Version>,
    /// The time of the last change. A restored backup can reuse its id, but not at the same time.
    last_change_at_ms: Option<i64>,
}

impl Snapshot {
    /// Wraps `edits` from the local cache.
    pub(super) fn from_cache(edits: Edits) -> Self {
        Self { edits: edits.into(), ..Self::default() }
    }

    /// Returns the snapshot at `version`, or `None` if the edits are unchanged.
    pub(super) async fn read_update(
        &self,
        connection: &mut Connection,
        version: Version,
    ) -> Result<Option<Self>> {
        if self.version.is_some_and(|own| own.edits_revision == version.edits_revision) {
            return Ok(None);
        }
        match self.replay_history(connection, version).await? {
            Some(snapshot) => Ok(Some(snapshot)),
            None => Self::read_table(connection, version).await.map(Some),
        }
    }

    /// The table may already have later changes than `version`. Replaying them again is harmless.
    async fn read_table(connection: &mut Connection, version: Version) -> Result<Self> {
        let last_id = version.last_change_id;
        let last_change_at_ms = read_change_times(connection, last_id, last_id).await?.pop();
        let mut edits = Edits::default();
        for row in connection.run("SELECT item, edit FROM tidegate_edits", &[]).await? {
            edits.set(row.text(0)?, row.text(1)?);
        }
        Ok(Self { edits: edits.into(), version: Some(version), last_change_at_ms })
    }

    /// Applies the steps of the changes up to `version`. It returns `None` if the history has a gap,
    /// does not continue this snapshot, or does not explain the new revision.
    async fn replay_history(
        &self,
        connection: &mut Connection,
        version: Version,
    ) -> Result<Option<Self>> {
        const SQL: &str = "SELECT item, became FROM tidegate_steps \
                           WHERE change_id > ? AND change_id <= ? ORDER BY change_id";
        let Some(Version { last_change_id: first_id, .. }) = self.version else { return Ok(None) };
        let last_id = version.last_change_id;
        if !(1..=MAX_REPLAYED_CHANGES).contains(&(last_id - first_id)) {
            return Ok(None);
        }
        let times = read_change_times(connection, first_id, last_id).await?;
        if times.len() as i64 != last_id - first_id + 1 || Some(times[0]) != self.last_change_at_ms
        {
            return Ok(None);
        }
        let mut edits = Edits::clone(&self.edits);
        let mut has_edit_step = false;
        for row in connection.run(SQL, &[first_id.into(), last_id.into()]).await? {
            let item = row.text(0)?;
            if item != SUBJECT_ITEM && !item.starts_with(BAN_ITEM_PREFIX) {
                edits.set(item, row.text(1)?);
                has_edit_step = true;
            }
        }
        if !has_edit_step {
            return Ok(None);
        }
        let latest_ms = times.iter().copied().fold(0, i64::max) as u64;
        remove_purged(connection, &mut edits, Millis(latest_ms + MAX_SKEW_MS)).await?;
        let last_change_at_ms = times.last().copied();
        Ok(Some(Self { edits: edits.into(), version: Some(version), last_change_at_ms }))
    }
}

/// Returns the times of the changes from `first_id` to `last_id`, inclusive.
async fn read_change_times(
    connection: &mut Connection,
    first_id: i64,
    last_id: i64,
) -> Result<Vec<i64>> {
    const SQL: &str = "SELECT at_ms FROM tidegate_changes WHERE id >= ? AND id <= ? ORDER BY id";
    let rows = connection.run(SQL, &[first_id.into(), last_id.into()]).await?;
    rows.iter().map(|row| row.number(0)).collect()
}

/// Removes the edits that expire by `latest_expiry` and are no longer in the table. A change deletes
/// the expired edits without recording a step for them.
async fn remove_purged(
    connection: &mut Connection,
    edits: &mut Edits,
    latest_expiry: Millis,
) -> Result<()> {
    const SQL: &str = "SELECT item FROM tidegate_edits WHERE item IN ()";
    let candidates = Vec::from_iter(edits.list_expiring(Millis(0), latest_expiry));
    let mut purged = BTreeSet::from_iter(candidates.iter().map(|item| item.to_string()));
    for items in candidates.chunks(MAX_LIST_LEN) {
        let items = Vec::from_iter(items.iter().map(|item| Value::Text(item)));
        for row in connection.run_with_list(SQL, &[], &items).await? {
            purged.remove(row.text(0)?);
        }
    }
    purged.iter().for_each(|item| edits.remove(item));
    Ok(())
}
