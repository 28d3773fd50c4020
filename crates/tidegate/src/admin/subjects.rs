//! Changes subjects, with an entry in the history.

use serde_json::{Map, Value, json};

use super::error::to_unsaved_error;
use super::history::{ChangeSummary, Step, create_undo_conflict};
use super::serialize::{Format, format_timestamp};
use super::{Admin, AdminError, Change, Expect, Result, compute_short_digest};
use crate::clock::Millis;
use crate::database::changes::{SUBJECT_ITEM, StepRow};
use crate::database::subjects::SubjectRow;
use crate::database::subjects::gate_api::validate_subject;
use crate::gate::subjects::Subject;

/// Returns `None` for a blank subject.
fn to_yaml(subject: &Subject) -> Option<String> {
    let Subject { plan, overrides, overrides_expire, expires, renews } = subject;
    let expiries = overrides_expire.iter().map(|(rule, &at)| (rule.clone(), format_timestamp(at)));
    let fields = [
        ("plan", json!(plan)),
        ("overrides", json!(overrides)),
        ("overridesExpire", Value::from_iter(expiries)),
        ("expires", json!(expires.map(format_timestamp))),
        ("renews", json!(renews.map(format_timestamp))),
    ];
    let present = fields.into_iter().filter(|(_, value)| !value.is_null() && *value != json!({}));
    let map = Map::from_iter(present.map(|(key, value)| (key.into(), value)));
    (!subject.is_blank()).then(|| Format::Yaml.serialize(&map.into()))
}

fn compute_version(subject: &Subject) -> Option<String> {
    to_yaml(subject).as_deref().map(compute_short_digest)
}

fn describe_subject(row: &SubjectRow) -> String {
    format!("{} `{}`", row.attribute, row.shown)
}

/// Returns `subject` without what has expired.
fn remove_expired(subject: &Subject, now: Millis) -> Subject {
    let mut active = subject.clone();
    active.overrides.retain(|rule, _| subject.get_override(rule, now).is_some());
    active.overrides_expire.retain(|_, expiry| now < *expiry);
    if subject.has_expired(now) { Subject::default() } else { active }
}

/// Rejects a new expiry that is in the past. An unchanged one is allowed, so that a subject can be
/// read and submitted again.
fn check_expiries(old: &Subject, new: &Subject, now: Millis) -> Result<()> {
    let is_past = |expiry: &Millis, was: Option<&Millis>| *expiry <= now && was != Some(expiry);
    if new.expires.is_some_and(|expiry| is_past(&expiry, old.expires.as_ref())) {
        return Err(AdminError::invalid("`expires` is in the past"));
    }
    let mut expiries = new.overrides_expire.iter();
    match expiries.find(|(rule, expiry)| is_past(expiry, old.overrides_expire.get(*rule))) {
        Some((rule, _)) => {
            Err(AdminError::invalid(format_args!("`overridesExpire` of `{rule}` is in the past")))
        }
        None => Ok(()),
    }
}

impl Admin {
    /// Returns a subject and its version, even if it has expired.
    ///
    /// # Errors
    ///
    /// Fails as [`Gate::subject`](crate::Gate::subject) does.
    pub async fn subject(
        &self,
        attribute: &str,
        value: &str,
    ) -> Result<Option<(Subject, String)>, AdminError> {
        let policy = self.gate.policy();
        let row = self.resolve_subject_row(&policy, attribute, value, Subject::default()).await?;
        let subject = self.database()?.read_subject(row.id).await?;
        Ok(subject.and_then(|subject| compute_version(&subject).map(|version| (subject, version))))
    }

    /// Replaces a subject. With [`Expect::Unseen`] it must not remove or change an active override.
    ///
    /// # Errors
    ///
    /// Fails if `attribute`, `value` or `subject` is invalid, if a new expiry is in the past, or if
    /// `expect` does not hold.
    pub async fn put_subject(
        &self,
        attribute: &str,
        value: &str,
        subject: Subject,
        expect: Expect,
    ) -> Result<Option<Change>, AdminError> {
        let policy = self.fetch_overlay().await.policy.clone();
        let row = self.resolve_subject_row(&policy, attribute, value, subject.clone()).await?;
        self.retain_subject_secret(&row, value).await;
        let label = describe_subject(&row);
        let now = self.gate.now();
        let replace = |old: &Subject| {
            let is_lost = |(rule, limits)| subject.overrides.get(rule) != Some(limits);
            let overwrites = remove_expired(old, now).overrides.iter().any(is_lost);
            expect.check(&label, compute_version(old).as_deref(), overwrites)?;
            check_expiries(old, &subject, now).map(|()| subject)
        };
        self.write_subject(row, format!("Set the subject {label}"), None, replace).await
    }

    /// Deletes a subject.
    ///
    /// # Errors
    ///
    /// Fails if `attribute` or `value` is invalid, or if `expect` does not hold.
    pub async fn delete_subject(
        &self,
        attribute: &str,
        value: &str,
        expect: Expect,
    ) -> Result<Option<Change>, AdminError> {
        let policy = self.gate.policy();
        let row = self.resolve_subject_row(&policy, attribute, value, Subject::default()).await?;
        let label = describe_subject(&row);
        let remove = |old: &Subject| {
            expect
                .check(&label, compute_version(old).as_deref(), false)
                .map(|()| Subject::default())
        };
        self.write_subject(row, format!("Deleted the subject {label}"), None, remove).await
    }

    /// Modifies a subject atomically. `update` receives it without what has expired.
    ///
    /// # Errors
    ///
    /// Fails as [`put_subject`](Self::put_subject) does.
    pub async fn update_subject(
        &self,
        attribute: &str,
        value: &str,
        expect: Expect,
        update: impl FnOnce(&mut Subject) + Send,
    ) -> Result<Option<Change>, AdminError> {
        let policy = self.fetch_overlay().await.policy.clone();
        let row = self.resolve_subject_row(&policy, attribute, value, Subject::default()).await?;
        self.retain_subject_secret(&row, value).await;
        let label = describe_subject(&row);
        let attribute = row.attribute.clone();
        let now = self.gate.now();
        let update = |old: &Subject| {
            expect.check(&label, compute_version(old).as_deref(), false)?;
            let mut new = remove_expired(old, now);
            update(&mut new);
            check_expiries(&Subject::default(), &new, now)?;
            // An unchanged override that no longer fits its rule must not block other changes.
            let mut changed = new.clone();
            for (rule, _) in old
                .overrides
                .iter()
                .filter(|(rule, limits)| new.overrides.get(*rule) == Some(limits))
            {
                changed.overrides.remove(rule);
                changed.overrides_expire.remove(rule);
            }
            validate_subject(&policy, &attribute, &changed)
                .map(|()| new)
                .map_err(AdminError::invalid)
        };
        self.write_subject(row, format!("Changed the subject {label}"), None, update).await
    }

    /// Sets a subject's `limits` under one `rule`, with the optional expiry `until`. Empty `limits`
    /// remove that override. The rest of the subject is unchanged.
    ///
    /// # Errors
    ///
    /// Fails if `attribute` or `value` is invalid, if `limits` do not fit `rule`, or if `until` is
    /// in the past.
    pub async fn set_override(
        &self,
        attribute: &str,
        value: &str,
        rule: &str,
        limits: &[String],
        until: Option<Millis>,
    ) -> Result<Option<Change>, AdminError> {
        if until.is_some_and(|expiry| expiry <= self.gate.now()) {
            return Err(AdminError::invalid("the override's expiry is in the past"));
        }
        let update = |subject: &mut Subject| {
            subject.overrides.remove(rule);
            subject.overrides_expire.remove(rule);
            if !limits.is_empty() {
                subject.overrides.insert(rule.into(), limits.into());
                subject.overrides_expire.extend(until.map(|expiry| (rule.into(), expiry)));
            }
        };
        self.update_subject(attribute, value, Expect::Any, update).await
    }

    pub(super) async fn undo_subject(
        &self,
        id: u64,
        summary: String,
        step: &StepRow,
    ) -> Result<Option<Change>> {
        let was = SubjectRow::from_json(&step.was)?;
        let became = SubjectRow::from_json(&step.became)?;
        let restore = |stored: &Subject| {
            let is_unchanged = compute_version(stored) == compute_version(&became.subject);
            is_unchanged
                .then(|| was.subject.clone())
                .ok_or_else(|| create_undo_conflict(describe_subject(&was)))
        };
        self.write_subject(became.clone(), summary, Some(id), restore).await
    }

    /// Replaces the subject of `row` with the result of `replace`.
    async fn write_subject(
        &self,
        row: SubjectRow,
        description: String,
        undone_id: Option<u64>,
        replace: impl FnOnce(&Subject) -> Result<Subject>,
    ) -> Result<Option<Change>> {
        let database = self.require_writable_database().await?;
        let mut transaction = database.begin_change().await.map_err(to_unsaved_error)?;
        let was = SubjectRow {
            subject: transaction.lock_subject(row.id).await.map_err(to_unsaved_error)?,
            ..row.clone()
        };
        let became = SubjectRow { subject: replace(&was.subject)?, ..row };
        let [before, after] = [&was, &became].map(|row| to_yaml(&row.subject));
        if before == after {
            return Ok(None);
        }
        transaction.write_subject(&became).await.map_err(to_unsaved_error)?;
        let mut summary = ChangeSummary::new(description);
        summary.add_step(|| Step { what: describe_subject(&was), before, after });
        let step =
            StepRow { item: SUBJECT_ITEM.into(), was: was.to_json(), became: became.to_json() };
        let change = self.commit_change(transaction, summary, &[step], undone_id).await?;
        database.refresh_subjects().await;
        Ok(Some(change))
    }
}
