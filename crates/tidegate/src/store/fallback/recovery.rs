//! Background tasks that deliver pending writes, and detect that the store has lost its data.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use super::Shared;
use super::flush::Flush;
use super::operation::KeyId;
use crate::lock;
use crate::runtime::{Runtime, Task, sleep, timeout, yield_now};
use crate::store::{Action, Meter, Operation};
use crate::usage_loss::UsageLossKind;

const FLUSH_INTERVAL: Duration = Duration::from_millis(250);
const SHUTDOWN_TIMEOUT: Duration = Duration::from_secs(3);
const KEYS_PER_PAGE: usize = 512;
const MAX_WRITES_PER_KEY: usize = 1_024;
/// While the store fails, a round still removes the expired state of this many pages.
const MAX_SWEPT_PAGES: usize = 128;

const CANARY_INTERVAL: Duration = Duration::from_secs(1);
const CANARY_LIFETIME_MS: u64 = 400 * 86_400_000;
/// With this many canaries for each server of a cluster, a server has none once in 3,000 times.
const CANARIES_PER_SERVER: u64 = 8;

/// For each canary, how many times it had been started when this node last started it.
pub type CanaryCounts = Vec<u64>;

/// Dropping it aborts the tasks.
pub struct Recovery {
    tasks: Vec<Task>,
    pub canary_counts: Arc<Mutex<CanaryCounts>>,
    pub is_stopped: AtomicBool,
}

impl Recovery {
    /// Starts the tasks, if the current thread has a runtime.
    pub(super) fn start(shared: &Arc<Shared>, canary_counts: CanaryCounts) -> Self {
        let canary_counts = Arc::new(Mutex::new(canary_counts));
        let tasks = Runtime::current().map_or_default(|runtime| {
            let canary_loop = run_canary_loop(Arc::downgrade(shared), canary_counts.clone());
            vec![runtime.spawn(run_flush_loop(Arc::downgrade(shared))), runtime.spawn(canary_loop)]
        });
        Self { tasks, canary_counts, is_stopped: AtomicBool::new(false) }
    }

    /// Stops the tasks, and makes a last attempt to deliver every pending write.
    pub(super) async fn stop(&self, shared: &Arc<Shared>) {
        if self.tasks.is_empty() {
            return;
        }
        self.tasks.iter().for_each(Task::abort);
        timeout(SHUTDOWN_TIMEOUT, flush_pages(shared, None)).await;
        self.is_stopped.store(true, Relaxed);
    }
}

impl Drop for Recovery {
    fn drop(&mut self) {
        self.tasks.iter().for_each(Task::abort);
    }
}

async fn run_flush_loop(shared: Weak<Shared>) {
    let mut cursor = None;
    loop {
        sleep(FLUSH_INTERVAL).await;
        let Some(shared) = shared.upgrade() else { return };
        cursor = flush_pages(&shared, cursor).await;
    }
}

/// Delivers the writes of the keys after `cursor`, until a whole page fails. Returns where the next
/// round begins.
async fn flush_pages(shared: &Arc<Shared>, mut cursor: Option<KeyId>) -> Option<KeyId> {
    let mut swept_page_count = 0;
    while swept_page_count < MAX_SWEPT_PAGES {
        let keys = shared.table.lock().list_keys(cursor, KEYS_PER_PAGE);
        cursor = Some(*keys.last()?);
        if swept_page_count > 0 {
            drop(Flush::start(shared, &keys, 0));
            swept_page_count += 1;
        } else if !flush_page(shared, &keys).await {
            swept_page_count = 1;
        }
        yield_now().await;
    }
    cursor
}

/// Delivers the writes of `keys`. Returns false if there were some and the store accepted none.
async fn flush_page(shared: &Arc<Shared>, keys: &[KeyId]) -> bool {
    let mut has_progressed = false;
    loop {
        let has_writes = |&key_id: &KeyId| {
            shared.table.lock().update(key_id, |state| state.has_pending_writes()) == Some(true)
        };
        let confirmed_before = shared.confirmed_write_count.load(Relaxed);
        Flush::start(shared, keys, MAX_WRITES_PER_KEY).finish().await;
        if !keys.iter().any(has_writes) {
            return true;
        }
        if shared.confirmed_write_count.load(Relaxed) == confirmed_before {
            return has_progressed;
        }
        has_progressed = true;
    }
}

async fn run_canary_loop(shared: Weak<Shared>, counts: Arc<Mutex<CanaryCounts>>) {
    while let Some(shared) = shared.upgrade() {
        check_canaries(&shared, &counts).await;
        drop(shared);
        sleep(CANARY_INTERVAL).await;
    }
}

/// A canary is a timer that every node restarts. Its count of starts only grows, so a count that is
/// not above the last one seen means that the store has lost writes.
async fn check_canaries(shared: &Shared, counts: &Mutex<CanaryCounts>) {
    let server_count = shared.inner.status().servers;
    let canary_count = if server_count > 1 { server_count * CANARIES_PER_SERVER } else { 1 };
    let meter = &Meter::marker(0, *b"canaries", 0);
    let start = |index: u64| {
        let action = Action::Start(CANARY_LIFETIME_MS);
        shared.inner.apply(&[Operation { meter, key: &index.to_le_bytes(), action }])
    };
    let replies: Vec<_> = (0..canary_count).map(start).collect();
    for (index, reply) in replies.into_iter().enumerate() {
        let Ok(verdicts) = reply.await else { continue };
        shared.first_reply_at.get_or_init(|| shared.time.now());
        let count = verdicts[0].remaining;
        let mut counts = lock(counts);
        if counts.len() <= index {
            counts.resize(index + 1, 0);
        }
        let previous_count = std::mem::replace(&mut counts[index], count);
        if count <= previous_count {
            shared.report_loss(
                UsageLossKind::StoreDataLost,
                "the store has lost counters: it was emptied, replaced or rolled back; turn on \
                 its persistence to keep usage across a restart",
            );
        }
        // A snapshot needs only a lower bound, so it is not rewritten for every increment.
        if count.checked_ilog2() != previous_count.checked_ilog2() {
            shared.mark_changed();
        }
    }
}
