//! Redacts the rows that were stored before one of their values became a secret.
//!
//! A node scans the tables when it starts, when its set of secret attributes changes, and every hour, as
//! another node may still have the previous set. For each set, the database records how far each table
//! has been scanned.

mod edits;
mod history;

use std::time::Duration;

use tokio::time::{Instant, sleep};

use super::{Admin, Result, compute_short_digest};
use crate::database::{BATCH_INTERVAL, Cursor};
use crate::gate::WeakGate;
use crate::policy::Policy;

const POLL_INTERVAL: Duration = Duration::from_millis(500);
const SCAN_INTERVAL: Duration = Duration::from_hours(1);
const RETRY_INTERVAL: Duration = Duration::from_secs(5);
/// A scan of the audit log starts this long before the end of the last, as rows arrive out of order.
const AUDIT_OVERLAP_MS: i64 = 300_000;
const PAGES_PER_CHECKPOINT: u64 = 100;
/// The author of the change that redacts stored rules and entries.
const ACTOR: &str = "tidegate";

#[derive(Clone, Copy)]
enum Table {
    Audit { is_complete: bool },
    Subjects,
    History,
}

/// Identifies the set of secret attributes of `policy`.
fn compute_secrets_id(policy: &Policy) -> String {
    compute_short_digest(&policy.list_declared_secrets().join(" "))
}

pub(super) async fn redact_stored_secrets(weak_gate: &WeakGate) {
    let mut scanned_id = String::new();
    let mut next_scan = Instant::now();
    let mut is_failing = false;
    loop {
        sleep(POLL_INTERVAL).await;
        let Some(gate) = weak_gate.upgrade() else { return };
        let admin = gate.admin(ACTOR);
        let policy = gate.policy();
        let secrets_id = compute_secrets_id(&policy);
        if (secrets_id == scanned_id && Instant::now() < next_scan)
            || admin.check_database().is_err()
        {
            continue;
        }
        let result = admin.redact_tables(&policy, &secrets_id).await;
        if let Err(error) = &result
            && !is_failing
        {
            tracing::warn!("cannot redact the secrets in stored rows, and will retry: {error}");
        }
        is_failing = result.is_err();
        next_scan = Instant::now() + if is_failing { RETRY_INTERVAL } else { SCAN_INTERVAL };
        scanned_id = secrets_id;
    }
}

impl Admin {
    /// Scans every table, even if one fails. The audit log is last, as it may be very large.
    async fn redact_tables(&self, policy: &Policy, secrets_id: &str) -> Result<()> {
        // An undo compares an edit with a step of the history, so neither is redacted without the other.
        let redact_changes = async {
            self.redact_edits().await?;
            self.scan_table(Table::History, policy, secrets_id).await
        };
        let results = [
            self.scan_table(Table::Subjects, policy, secrets_id).await,
            self.redact_bans(policy).await,
            redact_changes.await,
            self.scan_table(Table::Audit { is_complete: false }, policy, secrets_id).await,
            self.scan_table(Table::Audit { is_complete: true }, policy, secrets_id).await,
        ];
        results.into_iter().collect()
    }

    /// Redacts `table` from its checkpoint to its end.
    async fn scan_table(&self, table: Table, policy: &Policy, secrets_id: &str) -> Result<()> {
        let database = self.database()?;
        let table_name = match table {
            Table::Audit { is_complete: false } => "refusals",
            Table::Audit { is_complete: true } => "decisions",
            Table::Subjects => "subjects",
            Table::History => "changes",
        };
        let checkpoint_name = format!("redacted {table_name} {secrets_id}");
        let mut checkpoint = database.read_named_value(&checkpoint_name).await?.unwrap_or(0);
        let mut position = checkpoint;
        let mut cursor = Cursor::from_time(checkpoint - AUDIT_OVERLAP_MS);
        if let Table::Audit { .. } = table {
            database.0.audit.flush().await?;
        }
        for page_count in 1.. {
            let now = self.gate.now();
            let page_end = match table {
                Table::Audit { is_complete } => {
                    let end = database.redact_audit_page(policy, is_complete, cursor, now).await?;
                    cursor = end.unwrap_or(cursor);
                    // A row from a clock that is ahead must not hide later rows from the next scan.
                    end.map(|end| end.at_ms().min(now.0 as i64))
                }
                Table::Subjects => database.redact_subject_page(policy, position).await?,
                Table::History => self.redact_history_page(policy, position).await?,
            };
            position = page_end.unwrap_or(position);
            if position != checkpoint
                && (page_end.is_none() || page_count % PAGES_PER_CHECKPOINT == 0)
            {
                database.write_named_value(&checkpoint_name, position).await?;
                checkpoint = position;
            }
            if page_end.is_none() {
                break;
            }
            // If this fails, the secrets stay queued.
            let _ = self.gate.write_queued_secrets().await;
            sleep(BATCH_INTERVAL).await;
        }
        Ok(())
    }
}
