//! Sends pending writes to the store.

use std::collections::VecDeque;
use std::sync::Arc;

use super::Shared;
use super::key_state::WriteResult;
use super::operation::{KeyId, OwnedOperation, OwnedOperations};
use crate::clock::Millis;
use crate::policy::OnFailure;
use crate::runtime::{poll_once, spawn};
use crate::store::{Applying, Meter, StoreError, Verdicts};
use crate::usage_loss::UsageLossKind;

/// Writes that are in flight. If dropped early, it awaits their replies in the background.
pub struct Flush {
    shared: Arc<Shared>,
    writes: VecDeque<Write>,
    /// Whether it belongs to the background task that a drop spawned.
    is_detached: bool,
}

struct Write {
    nonce: u64,
    operations: OwnedOperations,
    sent_at: Millis,
    reply: Applying,
}

impl Flush {
    /// Sends up to `max_per_key` of the pending writes of each of `keys`.
    pub(super) fn start(shared: &Arc<Shared>, keys: &[KeyId], max_per_key: usize) -> Self {
        let conditions = shared.get_conditions();
        let mut table = shared.table.lock();
        let mut writes = VecDeque::new();
        for &key_id in keys {
            table.update(key_id, |state| {
                let started = state.start_writes(max_per_key, conditions);
                if started.abandoned_count > 0 {
                    shared.report_loss(
                        UsageLossKind::ChargesDropped,
                        "charges or settlements from a store outage were dropped, because the \
                         outage lasted too long for them to be applied exactly once",
                    );
                }
                for (nonce, edits) in started.writes {
                    let to_operation = |(meter, action)| OwnedOperation {
                        meter: Meter::with_hashed_key(meter, state.is_key_hashed),
                        key: state.key.clone(),
                        key_id,
                        action,
                        on_failure: OnFailure::Refuse,
                    };
                    let operations: OwnedOperations = edits.into_iter().map(to_operation).collect();
                    // Queued under the lock, so that no later decision on the key overtakes it.
                    let reply = shared.send(&operations, None);
                    writes.push_back(Write { nonce, operations, sent_at: conditions.now, reply });
                }
            });
        }
        drop(table);
        let mut flush = Self { shared: shared.clone(), writes, is_detached: false };
        flush.handle_ready_replies();
        flush
    }

    /// Handles the replies that have arrived, and returns how many of them were confirmations.
    pub fn handle_ready_replies(&mut self) -> usize {
        let mut applied_count = 0;
        while let Some(result) =
            self.writes.front_mut().and_then(|write| poll_once(&mut write.reply))
        {
            applied_count += usize::from(self.handle_reply(result));
        }
        applied_count
    }

    /// Awaits every reply.
    pub async fn finish(mut self) {
        while let Some(write) = self.writes.front_mut() {
            let result = (&mut write.reply).await;
            self.handle_reply(result);
        }
    }

    /// Handles the `result` of the first write, and returns whether the store has applied it.
    fn handle_reply(&mut self, result: Result<Verdicts, StoreError>) -> bool {
        let Some(Write { nonce, operations, sent_at, .. }) = self.writes.pop_front() else {
            return false;
        };
        let outcome = match &result {
            Ok(_) => WriteResult::Applied,
            Err(error) if error.may_have_run() => WriteResult::Unanswered { sent_at },
            Err(_) => WriteResult::NotRun,
        };
        let shared = &self.shared;
        let now = shared.time.now();
        // Recorded first: until the write is removed, a new allowance subtracts it a second time,
        // which admits less and never more.
        if let Ok(verdicts) = &result {
            shared.record_reply(&operations, verdicts);
            shared.confirmed_write_count.fetch_add(1, std::sync::atomic::Ordering::Relaxed);
            shared.mark_changed();
        }
        let key_id = operations[0].key_id;
        shared.table.lock().update(key_id, |state| state.finish_write(nonce, outcome, now));
        result.is_ok()
    }
}

impl Drop for Flush {
    fn drop(&mut self) {
        if self.is_detached {
            while !self.writes.is_empty() {
                self.handle_reply(Err(StoreError::unanswered("the runtime has shut down")));
            }
        } else if !self.writes.is_empty() {
            let writes = std::mem::take(&mut self.writes);
            spawn(Self { shared: self.shared.clone(), writes, is_detached: true }.finish());
        }
    }
}
