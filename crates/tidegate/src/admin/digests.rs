//! Replaces the digests that an operator gives with the values that they stand for.

use super::{Admin, AdminError, Result};
use crate::check::Check;
use crate::database::subjects::SubjectRow;
use crate::database::subjects::gate_api::{create_subject_row, validate_subject};
use crate::gate::subjects::Subject;
use crate::policy::{Attribute, Policy, is_digest, parse_digest, strip_ipv6_prefix};

fn create_unknown_digest_error(attribute: &str, digest: &str) -> AdminError {
    AdminError::invalid(format_args!(
        "no secret value of `{attribute}` is known for the digest {}; pass the value itself",
        digest.trim()
    ))
}

impl Admin {
    /// Returns the value of `attribute` that is shown as `digest`, if it is stored.
    async fn find_value(
        &self,
        policy: &Policy,
        attribute: &str,
        digest: &str,
    ) -> Result<Option<String>> {
        let Attribute { name, .. } = attribute.parse().map_err(AdminError::invalid)?;
        let Some(digest) = parse_digest(digest.trim(), "sha256") else { return Ok(None) };
        let value = self.gate.find_secret(digest).await?;
        // Under an attribute that is not secret, the response would show the value.
        let value = value.filter(|value| policy.is_secret_value(&name, value));
        let value = value.and_then(|value| String::from_utf8(value).ok());
        Ok(value.map(|value| if &*name == "ip" { strip_ipv6_prefix(&value).into() } else { value }))
    }

    /// Returns `check` with a value instead of each digest, and with its derived attributes.
    pub(super) async fn resolve_check(&self, check: &Check<'_>) -> Result<Check<'static>> {
        let policy = self.gate.policy();
        let mut resolved = check.to_static();
        for (name, digest) in
            Vec::from_iter(check.attributes().filter(|(_, value)| is_digest(value)))
        {
            let value = self.find_value(&policy, name, digest).await?;
            let value = value.ok_or_else(|| create_unknown_digest_error(name, digest))?;
            resolved.set(name.to_owned(), value);
        }
        Ok(policy.derive_attributes(&resolved).unwrap_or(resolved))
    }

    /// Validates `subject`, and returns its row. `value` may be a digest.
    pub(super) async fn resolve_subject_row(
        &self,
        policy: &Policy,
        attribute: &str,
        value: &str,
        subject: Subject,
    ) -> Result<SubjectRow> {
        if !is_digest(value) {
            return Ok(create_subject_row(policy, attribute, value, subject)?);
        }
        if let Some(value) = self.find_value(policy, attribute, value).await? {
            return Ok(create_subject_row(policy, attribute, &value, subject)?);
        }
        // An existing subject's id is in its row, so its value is not needed.
        let Attribute { name, .. } = attribute.parse().map_err(AdminError::invalid)?;
        validate_subject(policy, &name, &subject).map_err(AdminError::invalid)?;
        let shown = value.trim().to_ascii_lowercase();
        let id = self.database()?.find_subject_id(&name, &shown).await?;
        let id = id.ok_or_else(|| create_unknown_digest_error(attribute, value))?;
        Ok(SubjectRow { id, attribute: name.into(), shown, subject })
    }

    /// Stores the value of a subject that is being written, so that its digest stays usable.
    pub(super) async fn retain_subject_secret(&self, row: &SubjectRow, value: &str) {
        let policy = self.gate.policy();
        if !is_digest(value) {
            self.gate.queue_subject_secret(&policy, row, value);
        } else if let Ok(Some(value)) = self.find_value(&policy, &row.attribute, value).await {
            self.gate.queue_subject_secret(&policy, row, &value);
        }
    }
}
