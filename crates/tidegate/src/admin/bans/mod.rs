//! Lists and lifts bans. The store, not the database, determines which bans are active.

mod records;

use records::BanRecord;
pub(crate) use records::BanRecordQueue;

use super::error::to_unsaved_error;
use super::history::{ChangeSummary, Step};
use super::serialize::format_timestamp;
use super::{Admin, AdminError, Change, Page, Result};
use crate::check::Check;
use crate::clock::Millis;
use crate::database::changes::{BAN_ITEM_PREFIX, StepRow};
use crate::gate::Options;
use crate::policy::{Evaluation, EvaluationArena, Policy};
use crate::store::{Action, Applying, Fit, Operation, Phase};

const PAGE_SIZE: usize = 200;

/// A ban of one key under one rule.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Ban {
    /// A digest of the rule and the key.
    pub id: String,
    /// The rule's name.
    pub rule: String,
    /// The banned key, with a digest instead of each secret.
    pub client: String,
    /// When the ban started.
    pub since: Millis,
    /// When the ban ends.
    pub until: Millis,
}

impl BanRecord {
    fn describe(&self) -> String {
        format!("the ban of `{}` under rule `{}`", self.stored.client, self.stored.rule)
    }
}

impl Admin {
    /// Applies `action` to a ban's timer, if its rule still has bans.
    fn apply_to_timer(
        &self,
        policy: &Policy,
        record: &BanRecord,
        action: Action,
    ) -> Option<Applying> {
        let ban = policy.rule(&record.stored.rule)?.ban.as_ref()?;
        let key = &*record.key;
        let to_operation = |meter| Operation { meter, key, action };
        if action != Action::Reset {
            return Some(self.gate.apply(record.stored.is_shared, &[to_operation(&ban.timer)]));
        }
        // Memory is reset too, as it holds the bans that started while the store was unavailable.
        let resets = [to_operation(&ban.timer), to_operation(&ban.violations)];
        self.gate.memory().apply_now(&resets);
        Some(self.gate.apply(record.stored.is_shared, &resets))
    }

    /// Returns the bans that are active in the store, each with the store's end time.
    async fn filter_active(&self, records: Vec<BanRecord>) -> Result<Vec<BanRecord>> {
        let policy = self.gate.policy();
        let mut active = Vec::new();
        let start_query = |record| {
            Some((self.apply_to_timer(&policy, &record, Action::Expect(Phase::Stopped))?, record))
        };
        for (query, mut record) in Vec::from_iter(records.into_iter().filter_map(start_query)) {
            let verdicts = query.await.map_err(AdminError::from_store)?;
            if let Some(timer) = verdicts.first().filter(|timer| timer.fit != Fit::Now) {
                record.stored.until = self.gate.now().0 + timer.wait_ms;
                active.push(record);
            }
        }
        Ok(active)
    }

    /// Returns the page of active bans that follows `after`, newest first. A short page may still
    /// have a next one.
    ///
    /// # Errors
    ///
    /// Fails if `after` is invalid, if the gate has no database, or if the database or the store is
    /// unavailable.
    pub async fn bans(&self, after: Option<&str>) -> Result<Page<Ban>, AdminError> {
        let cursor = after.map_or(Some((Millis(u64::MAX), "")), |text| {
            let (since, id) = text.split_once('-').filter(|(_, id)| is_id(id))?;
            Some((Millis(since.parse().ok()?), id))
        });
        let cursor = cursor.ok_or_else(AdminError::invalid_cursor)?;
        self.gate.write_ban_records().await?;
        let rows = self.database()?.read_bans(cursor, self.gate.now(), PAGE_SIZE).await?;
        let next = rows.get(PAGE_SIZE - 1).map(|last| format!("{}-{}", last.since.0, last.id));
        let mut records = Vec::new();
        for row in rows {
            records.extend(self.gate.open_ban(&row.id, &row.ban).await?);
        }
        let to_ban = |BanRecord { id, stored, .. }| {
            let since = Millis(stored.since);
            let until = Millis(stored.until);
            Ban { id, rule: stored.rule, client: stored.client, since, until }
        };
        Ok(Page {
            items: self.filter_active(records).await?.into_iter().map(to_ban).collect(),
            next,
        })
    }

    /// Replaces the records of the unexpired bans whose keys have become secrets.
    pub(super) async fn redact_bans(&self, policy: &Policy) -> Result<()> {
        let mut cursor = (Millis(u64::MAX), String::new());
        loop {
            let rows = self
                .database()?
                .read_bans((cursor.0, &cursor.1), self.gate.now(), PAGE_SIZE)
                .await?;
            for row in &rows {
                if let Some(record) = self.gate.redact_ban(policy, &row.id, &row.ban).await? {
                    self.policy_sync()?.bans.add(record);
                }
            }
            self.gate.write_ban_records().await?;
            let Some(last) = rows.get(PAGE_SIZE - 1) else { return Ok(()) };
            cursor = (last.since, last.id.clone());
        }
    }

    /// Lifts the ban `id`, and resets the key's escalation but not its usage.
    ///
    /// # Errors
    ///
    /// Fails if no such ban is active, or if the store is unavailable.
    pub async fn lift_ban(&self, id: &str) -> Result<Option<Change>, AdminError> {
        self.gate.write_ban_records().await?;
        let mut records = Vec::new();
        if is_id(id)
            && let Some(row) = self.database()?.read_ban(id).await.map_err(to_unsaved_error)?
        {
            records.extend(self.gate.open_ban(id, &row.ban).await?);
        }
        let lifted = self.lift_bans(self.filter_active(records).await?, None).await?;
        lifted.map(Some).ok_or_else(|| AdminError::not_found("no such ban is active"))
    }

    /// Lifts the bans that would refuse `check`.
    ///
    /// # Errors
    ///
    /// Fails if `check` is invalid, or if the store is unavailable.
    pub async fn unban(&self, check: &Check<'_>) -> Result<Option<Change>, AdminError> {
        let gate = &self.gate;
        let check = self.resolve_check(check).await?.to_peek();
        let active = gate.load_policy();
        let mut arena = EvaluationArena::default();
        let mut evaluation = Evaluation::new(&mut arena);
        active.policy.evaluate(&check, 0, &mut evaluation)?;
        gate.resolve_limits(&active, &mut evaluation, &Options::DEFAULT).await;
        gate.dry_run(&mut evaluation).await?;
        let bans = Vec::from_iter(evaluation.iter_rules().filter_map(|view| {
            let timer = view.limits().last()?.running_ban()?;
            Some(BanRecord::new(&active.policy, view, gate.now(), timer.wait_ms))
        }));
        self.lift_bans(bans, None).await
    }

    async fn lift_bans(
        &self,
        records: Vec<BanRecord>,
        undone_id: Option<(u64, String)>,
    ) -> Result<Option<Change>> {
        let Some(first) = records.first() else { return Ok(None) };
        let (undone_id, summary) = undone_id.unzip();
        let summary = summary.unwrap_or_else(|| format!("Lifted {}", first.describe()));
        self.update_timers(&records, |_| Action::Reset, summary, undone_id).await.map(Some)
    }

    pub(super) async fn undo_bans(
        &self,
        id: u64,
        summary: String,
        rows: &[StepRow],
    ) -> Result<Option<Change>> {
        let mut records = Vec::new();
        let now = self.gate.now().0;
        for StepRow { item, was, became } in rows {
            let text = if was.is_empty() { became } else { was };
            records
                .extend(self.gate.open_ban(item.trim_start_matches(BAN_ITEM_PREFIX), text).await?);
        }
        records.retain(|record| now < record.stored.until);
        if rows.iter().all(|row| row.was.is_empty()) {
            return self.lift_bans(records, Some((id, summary))).await;
        }
        if records.is_empty() {
            return Err(AdminError::conflict("the ban would have ended by now"));
        }
        if let Some(renewed) = self.filter_active(records.clone()).await?.first() {
            return Err(super::history::create_undo_conflict(renewed.describe()));
        }
        let restart = |record: &BanRecord| Action::Start(record.stored.until - now);
        let change = self.update_timers(&records, restart, summary, Some(id)).await?;
        let sync = self.policy_sync()?;
        records.into_iter().for_each(|record| sync.bans.add(record));
        Ok(Some(change))
    }

    /// Starts or resets the timers of bans, and records that as a change.
    async fn update_timers(
        &self,
        records: &[BanRecord],
        action: impl Fn(&BanRecord) -> Action,
        description: String,
        undone_id: Option<u64>,
    ) -> Result<Change> {
        let policy = self.gate.policy();
        let mut summary = ChangeSummary::new(description);
        let mut rows = Vec::new();
        // This detects an unavailable database before any timer is changed.
        self.database()?.read_changes(0, 1).await.map_err(to_unsaved_error)?;
        for record in records {
            let action = action(record);
            let ban = self.gate.seal_ban(record).await?;
            let create_error = || {
                AdminError::conflict(format_args!("the rules no longer have {}", record.describe()))
            };
            self.apply_to_timer(&policy, record, action)
                .ok_or_else(create_error)?
                .await
                .map_err(AdminError::from_store)?;
            let until = format!("until: {}\n", format_timestamp(Millis(record.stored.until)));
            let mut sides = [(ban, Some(until)), (String::new(), None)];
            if action != Action::Reset {
                sides.reverse();
            }
            let [(was, before), (became, after)] = sides;
            summary.add_step(|| Step { what: record.describe(), before, after });
            rows.push(StepRow { item: format!("{BAN_ITEM_PREFIX}{}", record.id), was, became });
        }
        self.commit_change(self.database()?.begin_change().await?, summary, &rows, undone_id).await
    }
}

fn is_id(text: &str) -> bool {
    text.len() == 32 && text.bytes().all(|byte| byte.is_ascii_hexdigit())
}
