//! Resets usage. That needs no database, so the entry in the history is queued during an outage.

use std::collections::VecDeque;
use std::sync::Mutex;

use super::history::ChangeSummary;
use super::{Admin, AdminError, Change, Result};
use crate::check::Check;
use crate::clock::Millis;
use crate::gate::Gate;
use crate::lock;
use crate::policy::{Evaluation, EvaluationArena, RuleView};

const MAX_QUEUED_RESETS: usize = 1_000;

#[derive(Clone)]
struct Reset {
    at: Millis,
    actor: String,
    summary: String,
}

/// The resets that were made while the database was unavailable, oldest first.
#[derive(Default)]
pub(crate) struct UnrecordedResets(Mutex<VecDeque<Reset>>);

impl Admin {
    /// Resets every limit that `check` would charge, and lifts its bans. It returns `None` if no
    /// rule applies, or if the reset could not be recorded. During a database outage it is recorded
    /// after recovery.
    ///
    /// # Errors
    ///
    /// Fails if `check` is invalid, or if the store is unavailable.
    pub async fn reset(&self, check: &Check<'_>) -> Result<Option<Change>, AdminError> {
        // With a cost of 0, no rule needs the attribute that it takes its cost from.
        let check = &self.resolve_check(check).await?.to_peek();
        let policy = self.gate.policy();
        let mut arena = EvaluationArena::default();
        let mut evaluation = Evaluation::new(&mut arena);
        policy.evaluate(check, 0, &mut evaluation)?;
        let describe_counter = |view: RuleView<'_, '_>| {
            format!("`{}` under rule `{}`", view.format_key(&policy), view.rule().name())
        };
        let names = Vec::from_iter(evaluation.iter_rules().map(describe_counter));
        self.gate.reset(check).await?;
        if names.is_empty() {
            return Ok(None);
        }
        let summary = format!("Reset {}", names.join(", "));
        let reset = Reset { at: self.gate.now(), actor: self.actor.clone(), summary };
        let result = self.gate.record_reset(&reset).await;
        if let Err(error) = &result {
            let Reset { actor, summary, .. } = &reset;
            tracing::warn!(
                "cannot add a reset by {actor} to the history yet ({}): {error}",
                summary.escape_debug()
            );
            if error.kind() == super::ErrorKind::Unavailable
                && let Some(mut queue) = self.gate.policy_sync().map(|sync| lock(&sync.resets.0))
                && queue.len() < MAX_QUEUED_RESETS
            {
                queue.push_back(reset);
            }
        }
        Ok(result.ok())
    }
}

impl Gate {
    async fn record_reset(&self, Reset { at, actor, summary }: &Reset) -> Result<Change> {
        let admin = self.admin(actor);
        admin.check_database()?;
        let transaction = admin.database()?.begin_change().await?;
        admin
            .commit_change_at(*at, transaction, ChangeSummary::new(summary.clone()), &[], None)
            .await
    }

    /// Records the queued resets. Only one task may call it at a time.
    pub(crate) async fn record_queued_resets(&self) {
        let Some(resets) = self.policy_sync().map(|sync| &sync.resets) else { return };
        let get_oldest = || lock(&resets.0).front().cloned();
        while let Some(reset) = get_oldest()
            && self.record_reset(&reset).await.is_ok()
        {
            lock(&resets.0).pop_front();
        }
    }
}
