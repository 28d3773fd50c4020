//! The methods of a gate that read and write subjects.

use std::collections::BTreeMap;

use crate::database::DatabaseError;
use crate::database::subjects::SubjectRow;
use crate::error::Invalid;
use crate::gate::Gate;
use crate::gate::subjects::{Subject, SubjectId};
use crate::policy::{Policy, is_digest};

const MAX_NAME_BYTES: usize = 256;
const MAX_OVERRIDES: usize = 64;

impl Gate {
    /// Replaces the plan and overrides of one `value` of `attribute`, such as `user`, `tenant` or
    /// `key`. The change applies on this node immediately, and on every node of the database within
    /// two seconds. Usage is preserved.
    ///
    /// # Errors
    ///
    /// Fails if the gate has no database, if that is unavailable, if `attribute` or `value` is
    /// invalid, or if an override does not fit its rule. A `sha256:` digest is an invalid `value`; only
    /// the [admin API](crate::admin) resolves one.
    pub async fn set_subject(
        &self,
        attribute: &str,
        value: &str,
        subject: Subject,
    ) -> Result<(), DatabaseError> {
        self.set_subjects(attribute, [(value, subject)]).await
    }

    /// Replaces many subjects of `attribute` in one transaction.
    ///
    /// # Errors
    ///
    /// Fails as [`set_subject`](Self::set_subject) does, and then changes none of them.
    pub async fn set_subjects(
        &self,
        attribute: &str,
        subjects: impl IntoIterator<Item = (impl AsRef<str>, Subject)>,
    ) -> Result<(), DatabaseError> {
        let policy = self.policy();
        let mut rows = BTreeMap::new();
        for (value, subject) in subjects {
            let row = create_subject_row(&policy, attribute, value.as_ref(), subject)?;
            self.queue_subject_secret(&policy, &row, value.as_ref());
            rows.insert(row.id, row);
        }
        self.require_database()?.write_subjects(&Vec::from_iter(rows.into_values())).await
    }

    /// Removes the plan and overrides of one `value` of `attribute`.
    ///
    /// # Errors
    ///
    /// Fails as [`set_subject`](Self::set_subject) does.
    pub async fn remove_subject(&self, attribute: &str, value: &str) -> Result<(), DatabaseError> {
        self.set_subject(attribute, value, Subject::default()).await
    }

    /// Reads a subject from the database, even if it has expired.
    ///
    /// # Errors
    ///
    /// Fails if the gate has no database, if that is unavailable, or if `attribute` or `value` is
    /// invalid.
    pub async fn subject(
        &self,
        attribute: &str,
        value: &str,
    ) -> Result<Option<Subject>, DatabaseError> {
        let id = create_subject_row(&self.policy(), attribute, value, Subject::default())?.id;
        self.require_database()?.read_subject(id).await
    }

    /// Queues `value`, from which `row` was created, if the row shows only its digest.
    pub(crate) fn queue_subject_secret(&self, policy: &Policy, row: &SubjectRow, value: &str) {
        if let Some(database) = self.database()
            && is_digest(&row.shown)
            && let Ok((_, value)) = policy.normalize_subject(&row.attribute, value)
        {
            database.0.secrets.add_subject(value.as_bytes());
        }
    }
}

/// Validates `subject` against `policy`, and returns its row.
pub(crate) fn create_subject_row(
    policy: &Policy,
    attribute: &str,
    value: &str,
    subject: Subject,
) -> Result<SubjectRow, DatabaseError> {
    // Otherwise a caller could present the digest, which is not secret, as a credential.
    if is_digest(value) {
        return Err(DatabaseError::permanent(
            "a subject's value may not be a `sha256:` digest; pass the value, or use the admin API",
        ));
    }
    let (attribute, value) =
        policy.normalize_subject(attribute, value).map_err(DatabaseError::permanent)?;
    validate_subject(policy, &attribute, &subject).map_err(DatabaseError::permanent)?;
    let shown = policy.show(&attribute, value.as_bytes()).into_owned();
    Ok(SubjectRow { id: SubjectId::new(&attribute, &value), attribute, shown, subject })
}

pub(crate) fn validate_subject(
    policy: &Policy,
    attribute: &str,
    subject: &Subject,
) -> Result<(), Invalid> {
    if attribute.len() > MAX_NAME_BYTES {
        return Err(Invalid::new(format!(
            "an attribute's name may be at most {MAX_NAME_BYTES} bytes"
        )));
    }
    if subject
        .plan
        .as_ref()
        .is_some_and(|plan| plan.trim().is_empty() || plan.len() > MAX_NAME_BYTES)
    {
        return Err(Invalid::new(format!(
            "`plan` must be 1 to {MAX_NAME_BYTES} bytes, and not blank"
        )));
    }
    if subject.overrides.len() > MAX_OVERRIDES {
        return Err(Invalid::new(format!("`overrides` may name at most {MAX_OVERRIDES} rules")));
    }
    if let Some(rule) =
        subject.overrides_expire.keys().find(|rule| !subject.overrides.contains_key(*rule))
    {
        return Err(Invalid::new(format!("`overridesExpire`: there is no override for `{rule}`")));
    }
    subject.overrides.iter().try_for_each(|(rule, limits)| {
        let result = validate_override(policy, attribute, rule, limits);
        result.map_err(|cause| Invalid::new(format!("`overrides`: {cause}")))
    })
}

pub(crate) fn validate_override(
    policy: &Policy,
    attribute: &str,
    name: &str,
    limits: &[String],
) -> Result<(), Invalid> {
    let rule = policy.require_rule(name)?;
    if attribute != "tenant" && !rule.counts_by().any(|by| by == attribute) {
        return Err(Invalid::new(format!("rule `{name}` does not count by `{attribute}`")));
    }
    rule.compile_override(limits).map(drop)
}
