//! Redacts the patterns in stored rules and list entries.

use crate::admin::change_set::ChangeSet;
use crate::admin::item::{Edit, Key};
use crate::admin::overlay::Overlay;
use crate::admin::secrets::redact_for_storage;
use crate::admin::{Admin, Result, run_blocking};
use crate::policy::Policy;

/// Returns the stored edit `json` of `item` with digests instead of secrets, if it has any.
pub fn redact_edit(policy: &Policy, item: &str, json: &str) -> Option<String> {
    let edit: Edit = serde_json::from_str(json).ok()?;
    let value = Some(redact_for_storage(policy, Key::from_stored(item)?.kind, edit.value.clone()?));
    (value != edit.value).then(|| {
        serde_json::to_string(&Edit { value, ..edit }).expect("serializing to memory cannot fail")
    })
}

fn list_redacted_edits(overlay: &Overlay) -> impl Iterator<Item = (&str, String)> {
    let edits = overlay.edits.iter();
    edits.filter_map(|(item, json)| Some((item, redact_edit(&overlay.base, item, json)?)))
}

impl Admin {
    /// Redacts the edits as a change, so that every node replaces its copy of them.
    pub(super) async fn redact_edits(&self) -> Result<()> {
        let overlay = self.fetch_overlay().await;
        if overlay.edits.is_empty() || overlay.require_source().is_err() {
            return Ok(());
        }
        if run_blocking(move || Ok(list_redacted_edits(&overlay).next().is_none())).await? {
            return Ok(());
        }
        let redact = |change_set: &mut ChangeSet<'_>| {
            for (item, json) in list_redacted_edits(change_set.old) {
                change_set.edits.set(item, &json);
            }
            Ok(("Redacted the secrets in stored rules and entries".to_owned(), ()))
        };
        self.commit_edits(None, redact).await.map(drop)
    }
}
