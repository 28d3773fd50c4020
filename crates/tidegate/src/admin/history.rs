//! The history of changes, and undoing one.

use serde::{Deserialize, Serialize};

use super::change_set::ChangeSet;
use super::error::to_unsaved_error;
use super::item::Key;
use super::{Admin, AdminError, Page, Result};
use crate::clock::Millis;
use crate::database::changes::{
    BAN_ITEM_PREFIX, ChangeRow, ChangeTransaction, SUBJECT_ITEM, StepRow, parse_expiry,
};

const PAGE_SIZE: usize = 100;
const MAX_LISTED_STEPS: usize = 50;
const MAX_TEXT_BYTES: usize = 4 << 10;

/// An entry in the history.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Change {
    /// The change's id. A later change has a higher one.
    pub id: u64,
    /// The time of the change, by its node's clock.
    pub at: Millis,
    /// The author of the change.
    pub actor: String,
    /// A description of the change.
    pub summary: String,
    /// The first 50 items that it changed.
    pub steps: Vec<Step>,
    /// Whether it can be undone. It is false for a reset, and once it has been undone.
    pub can_undo: bool,
    /// The id of the change that undid it.
    pub undone_by: Option<u64>,
    /// A message that names the rules whose usage it restarted from zero, if there are any.
    pub warning: Option<String>,
}

/// What a change did to one item. Each value is YAML with its secrets redacted, truncated to 4 KiB.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Step {
    /// A description of the item.
    pub what: String,
    /// The previous value, if the item existed.
    pub before: Option<String>,
    /// The new value, unless the item was removed.
    pub after: Option<String>,
}

/// The column `account`, in JSON.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct ChangeSummary {
    actor: String,
    pub summary: String,
    pub steps: Vec<Step>,
    can_undo: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    warning: Option<String>,
}

fn truncate_text(text: &mut String) {
    if text.len() > MAX_TEXT_BYTES {
        text.truncate(text.floor_char_boundary(MAX_TEXT_BYTES));
        text.push('…');
    }
}

impl ChangeSummary {
    pub fn new(mut summary: String) -> Self {
        truncate_text(&mut summary);
        Self { summary, ..Self::default() }
    }

    pub fn set_warning(&mut self, warning: Option<String>) {
        self.warning = warning;
    }

    pub fn add_step(&mut self, step: impl FnOnce() -> Step) {
        if self.steps.len() < MAX_LISTED_STEPS {
            let mut step = step();
            step.before.iter_mut().chain(&mut step.after).for_each(truncate_text);
            self.steps.push(step);
        }
    }
}

fn parse_change(ChangeRow { id, at, undone_by, summary_json }: ChangeRow) -> Result<Change> {
    let create_parse_error =
        |cause| AdminError::unavailable(format_args!("change {id} is unreadable: {cause}"));
    let ChangeSummary { actor, summary, steps, can_undo, warning } =
        serde_json::from_str(&summary_json).map_err(create_parse_error)?;
    Ok(Change {
        id,
        at,
        actor,
        summary,
        steps,
        can_undo: can_undo && undone_by.is_none(),
        undone_by,
        warning,
    })
}

/// Returns the error of undoing a change to an `item` that has changed again.
pub fn create_undo_conflict(item: impl std::fmt::Display) -> AdminError {
    AdminError::conflict(format_args!(
        "{item} has changed since, and undoing would overwrite that change"
    ))
}

impl Admin {
    pub(super) async fn commit_change(
        &self,
        transaction: ChangeTransaction<'_>,
        summary: ChangeSummary,
        rows: &[StepRow],
        undone_id: Option<u64>,
    ) -> Result<Change> {
        self.commit_change_at(self.gate.now(), transaction, summary, rows, undone_id).await
    }

    pub(super) async fn commit_change_at(
        &self,
        at: Millis,
        transaction: ChangeTransaction<'_>,
        summary: ChangeSummary,
        rows: &[StepRow],
        undone_id: Option<u64>,
    ) -> Result<Change> {
        let summary =
            ChangeSummary { actor: self.actor.clone(), can_undo: !rows.is_empty(), ..summary };
        let summary = serde_json::to_string(&summary).expect("serializing to memory cannot fail");
        // The commit may have succeeded, with only its response lost.
        let to_commit_error = |error| {
            let message =
                "the commit failed and may have been applied; check the history before retrying";
            AdminError::unavailable(format_args!("{message}: {error}")).with_source(error)
        };
        let row =
            transaction.commit(at, summary, rows, undone_id).await.map_err(to_commit_error)?;
        let change = parse_change(row)?;
        tracing::info!(
            "change {} by {}: {}",
            change.id,
            change.actor,
            change.summary.escape_debug()
        );
        Ok(change)
    }

    /// Returns the page of the history that follows `after`, newest first.
    ///
    /// # Errors
    ///
    /// Fails if `after` is invalid, or if the database is absent or unavailable.
    pub async fn changes(&self, after: Option<&str>) -> Result<Page<Change>, AdminError> {
        let last_id =
            after.map_or(Ok(u64::MAX), str::parse).map_err(|_| AdminError::invalid_cursor())?;
        let mut rows = self.database()?.read_changes(last_id, PAGE_SIZE + 1).await?;
        let next = rows.drain(rows.len().min(PAGE_SIZE)..).next().map(|row| row.id.to_string());
        Ok(Page { items: rows.into_iter().map(parse_change).collect::<Result<_>>()?, next })
    }

    /// Returns the change `id`.
    ///
    /// # Errors
    ///
    /// Fails if there is no such change, or if the database is absent or unavailable.
    pub async fn change(&self, id: u64) -> Result<Change, AdminError> {
        let row = self.database()?.read_changes(id, 1).await?.pop().filter(|row| row.id == id);
        parse_change(
            row.ok_or_else(|| AdminError::not_found(format_args!("there is no change {id}")))?,
        )
    }

    /// Restores what the change `id` replaced, as a new change.
    ///
    /// # Errors
    ///
    /// Fails if there is no such change, if it [cannot be undone](Change::can_undo), or if one of
    /// its items has changed again.
    pub async fn undo(&self, id: u64) -> Result<Option<Change>, AdminError> {
        let change = self.change(id).await.map_err(to_unsaved_error)?;
        if let Some(undoing_id) = change.undone_by {
            return Err(AdminError::conflict(format_args!(
                "change {undoing_id} has already undone it"
            )));
        }
        let summary = format!("Undid change {id}: {}", change.summary);
        let rows = self.database()?.read_steps(id).await.map_err(to_unsaved_error)?;
        match rows.first() {
            None => Err(AdminError::conflict("a reset cannot be undone")),
            Some(row) if row.item == SUBJECT_ITEM => self.undo_subject(id, summary, row).await,
            Some(row) if row.item.starts_with(BAN_ITEM_PREFIX) => {
                self.undo_bans(id, summary, &rows).await
            }
            Some(_) => {
                let modify = move |change_set: &mut ChangeSet<'_>| {
                    change_set.undo(rows).map(|()| (summary, ()))
                };
                Ok(self.commit_edits(Some(id), modify).await?.1)
            }
        }
    }
}

impl ChangeSet<'_> {
    fn undo(&mut self, rows: Vec<StepRow>) -> Result<()> {
        for StepRow { item, was, became } in rows {
            let has_expired = parse_expiry(&became).is_some_and(|expiry| expiry <= self.old.now);
            // An entry that was deleted because it expired does not count as changed.
            if !self
                .edits
                .get(&item)
                .map_or(has_expired || became.is_empty(), |edit| edit == became)
            {
                let key = Key::from_stored(&item).map_or(item, |key| key.to_string());
                return Err(create_undo_conflict(key));
            }
            self.edits.set(&item, &was);
        }
        Ok(())
    }
}
