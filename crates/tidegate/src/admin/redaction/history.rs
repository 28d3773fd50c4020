//! Redacts the history: the steps that an undo reads, and the text that describes them.

use std::collections::BTreeMap;

use super::edits::redact_edit;
use crate::admin::history::ChangeSummary;
use crate::admin::item::{Edit, Key, Kind};
use crate::admin::secrets::list_redactions;
use crate::admin::serialize::to_value;
use crate::admin::size_limits::parse_item;
use crate::admin::{Admin, Result};
use crate::database::audit::{redact_stored_value, replace_key_part};
use crate::database::changes::{BAN_ITEM_PREFIX, ChangeRow, SUBJECT_ITEM, StepRow};
use crate::database::subjects::SubjectRow;
use crate::policy::Policy;

const CHANGES_PER_PAGE: usize = 100;
/// The text between a key and its rule's name, in the description of a reset or a ban.
const KEY_SUFFIX: &str = "` under rule `";

/// The redacted form of each secret in a change's text.
type Replacements = BTreeMap<String, String>;

/// Replaces each occurrence of `old` that is a whole YAML scalar, or is between backticks.
fn replace_delimited(text: &str, old: &str, new: &str) -> String {
    let mut replaced = String::new();
    let mut copied_length = 0;
    for (start, _) in text.match_indices(old) {
        let end = start + old.len();
        if text[..start].ends_with(['`', '\'', '"', ' ', '[', '{'])
            && text[end..].chars().next().is_none_or(|next| "`'\" ,]}\n".contains(next))
        {
            replaced.extend([&text[copied_length..start], new]);
            copied_length = end;
        }
    }
    replaced + &text[copied_length..]
}

/// Adds the keys in the description of a reset or a ban.
fn add_key_replacements(policy: &Policy, text: &str, replacements: &mut Replacements) {
    for (index, _) in text.match_indices(KEY_SUFFIX) {
        let key = text[..index].rsplit('`').next().unwrap_or_default();
        let rule_name = text[index + KEY_SUFFIX.len()..].split('`').next().unwrap_or_default();
        let attributes = match policy.rule(rule_name) {
            _ if key.starts_with("(unidentified)") => vec!["ip"],
            Some(rule) => rule.counts_by().collect(),
            None => vec!["key"],
        };
        let values = key.trim_start_matches("(unidentified)").trim_start();
        let mut redacted = key.to_owned();
        for (value, attribute) in values.splitn(attributes.len(), ", ").zip(attributes) {
            if let Some(digest) = redact_stored_value(policy, attribute, value) {
                redacted = replace_key_part(&redacted, value, &digest);
            }
        }
        if redacted != key && !values.is_empty() {
            replacements.insert(key.to_owned(), redacted);
        }
    }
}

/// Adds the patterns in the YAML of a rule or an entry, which the step describes as `what`.
fn add_pattern_replacements(
    policy: &Policy,
    what: &str,
    yaml: &str,
    replacements: &mut Replacements,
) {
    let kinds: &[Kind] = match what.split(' ').next() {
        Some("rule") => &[Kind::Rule],
        // An entry that expires has its patterns under `match`, as a rule does.
        Some("deny" | "exempt") => &[Kind::Deny, Kind::Rule],
        _ => return,
    };
    if let Ok(value) = parse_item(yaml).and_then(|node| to_value(&node)) {
        replacements
            .extend(kinds.iter().flat_map(|&kind| list_redactions(policy, kind, value.clone())));
    }
}

/// Applies `replacements`, and those that the text itself calls for, to the text of `summary`.
fn redact_summary(policy: &Policy, summary: &mut ChangeSummary, mut replacements: Replacements) {
    add_key_replacements(policy, &summary.summary, &mut replacements);
    let mut texts = vec![&mut summary.summary];
    for step in &mut summary.steps {
        add_key_replacements(policy, &step.what, &mut replacements);
        for yaml in step.before.iter().chain(&step.after) {
            add_pattern_replacements(policy, &step.what, yaml, &mut replacements);
        }
        texts.extend([&mut step.what].into_iter().chain(&mut step.before).chain(&mut step.after));
    }
    for text in texts {
        for (old, new) in &replacements {
            if text.contains(old) {
                *text = replace_delimited(text, old, new);
            }
        }
    }
}

impl Admin {
    /// Redacts the page of changes that follows `id`, and returns the id of its last change, unless it is
    /// empty.
    pub(super) async fn redact_history_page(
        &self,
        policy: &Policy,
        id: i64,
    ) -> Result<Option<i64>> {
        let changes = self.database()?.read_changes_after(id, CHANGES_PER_PAGE).await?;
        for change in &changes {
            self.redact_change(policy, change).await?;
        }
        Ok(changes.last().map(|change| change.id as i64))
    }

    async fn redact_change(&self, policy: &Policy, change: &ChangeRow) -> Result<()> {
        let database = self.database()?;
        let Ok(mut summary) = serde_json::from_str(&change.summary_json) else { return Ok(()) };
        let mut replacements = Replacements::new();
        let mut redacted_steps = Vec::new();
        for StepRow { item, was, became } in database.read_steps(change.id).await? {
            let new_was = self.redact_step(policy, &item, &was, &mut replacements).await?;
            let new_became = self.redact_step(policy, &item, &became, &mut replacements).await?;
            if new_was.is_some() || new_became.is_some() {
                let was = new_was.unwrap_or(was);
                redacted_steps.push(StepRow { item, was, became: new_became.unwrap_or(became) });
            }
        }
        redact_summary(policy, &mut summary, replacements);
        let json = serde_json::to_string(&summary).expect("serializing to memory cannot fail");
        if json != change.summary_json || !redacted_steps.is_empty() {
            database.rewrite_change(change.id, &json, &redacted_steps).await?;
        }
        Ok(())
    }

    /// Returns `json`, one side of a step that changed `item`, redacted if it has a secret. It adds that
    /// secret to `replacements`.
    async fn redact_step(
        &self,
        policy: &Policy,
        item: &str,
        json: &str,
        replacements: &mut Replacements,
    ) -> Result<Option<String>> {
        if let Some(id) = item.strip_prefix(BAN_ITEM_PREFIX) {
            let Some(record) = self.gate.redact_ban(policy, id, json).await? else {
                return Ok(None);
            };
            return self.gate.seal_ban(&record).await.map(Some);
        }
        if item == SUBJECT_ITEM {
            let mut row = SubjectRow::from_json(json)?;
            let Some(digest) = redact_stored_value(policy, &row.attribute, &row.shown) else {
                return Ok(None);
            };
            replacements.insert(std::mem::replace(&mut row.shown, digest.clone()), digest);
            return Ok(Some(row.to_json()));
        }
        let redacted = redact_edit(policy, item, json);
        // The step's YAML may be truncated, so that its patterns cannot be parsed from it.
        if redacted.is_some()
            && let Some(key) = Key::from_stored(item)
            && let Ok(Edit { value: Some(value), .. }) = serde_json::from_str(json)
        {
            replacements.extend(list_redactions(policy, key.kind, value));
        }
        Ok(redacted)
    }
}
