//! Polls the database, and keeps its live changes applied on top of a gate's own policy.

use std::sync::atomic::AtomicU64;
use std::sync::{Arc, Mutex, OnceLock};
use std::time::Duration;

use arc_swap::ArcSwap;
use tokio::task::{AbortHandle, spawn_blocking};
use tokio::time::{sleep, timeout};

use super::bans::BanRecordQueue;
use super::memory_nodes::MemoryNodeDetector;
use super::overlay::Overlay;
use super::overrides::OverrideScanner;
use super::redaction::redact_stored_secrets;
use super::reset::UnrecordedResets;
use crate::database::Database;
use crate::gate::{BackgroundTask, Gate, GateBuilder, PolicyOverlay, WeakGate};
use crate::lock;
use crate::policy::Policy;
use crate::runtime::BoxFuture;

const POLL_INTERVAL: Duration = Duration::from_millis(500);
/// This is also how long an entry may stay active after its expiry.
const EXPIRY_INTERVAL: Duration = Duration::from_millis(250);
const MISMATCH_CHECK_INTERVAL: Duration = Duration::from_secs(3);
const SHUTDOWN_TIMEOUT: Duration = Duration::from_secs(1);

/// A stored change that conflicts with a gate's own rules, for example after its file was edited.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Conflict {
    /// What conflicts, and what is active instead. It names no customer.
    pub message: String,
    /// For overrides, some of the subjects that have them, each as `attribute/value`.
    pub subjects: Vec<String>,
}

/// The admin API's state in a gate that has a database.
pub(super) struct PolicySync {
    overlay: ArcSwap<Overlay>,
    /// Held while edits are applied, so that a reload and an edit do not undo each other.
    update_lock: Mutex<()>,
    pub override_conflicts: ArcSwap<Vec<Conflict>>,
    pub bans: BanRecordQueue,
    pub resets: UnrecordedResets,
    pub mismatched_node_count: AtomicU64,
    pub import_lock: tokio::sync::Mutex<()>,
    task: OnceLock<AbortHandle>,
}

impl GateBuilder {
    /// Stores the audit log and subjects in `database`, and applies the live changes that are stored there.
    pub fn database(mut self, database: Database) -> Self {
        let sync = Arc::new(PolicySync {
            overlay: ArcSwap::from_pointee(Overlay::new(Arc::default())),
            update_lock: Mutex::default(),
            override_conflicts: ArcSwap::default(),
            bans: BanRecordQueue::default(),
            resets: UnrecordedResets::default(),
            mismatched_node_count: AtomicU64::new(0),
            import_lock: tokio::sync::Mutex::default(),
            task: OnceLock::new(),
        });
        self.attach_database(database);
        self.extensions.ban_listener = Some(sync.clone());
        self.extensions.policy_overlay = Some(sync.clone());
        self.extensions.set_task(sync);
        self
    }
}

impl PolicySync {
    /// Applies the latest edits to `base_policy`, or else to the previous base policy, and passes the
    /// result to `install_policy`.
    fn apply_edits(
        &self,
        gate: &Gate,
        base_policy: Option<Arc<Policy>>,
        install_policy: fn(&Gate, Arc<Policy>),
    ) {
        let _guard = lock(&self.update_lock);
        let previous = self.overlay.load_full();
        let edits = gate.database().map_or_default(|database| database.0.replica.edits());
        let has_new_base = base_policy.is_some();
        let overlay = match base_policy {
            Some(policy) => Overlay::new(policy).update(edits, gate.now()),
            None => previous.update(edits, gate.now()),
        };
        for (_, conflict) in overlay.list_new_conflicts(&previous) {
            tracing::warn!("{}", conflict.message);
        }
        if has_new_base || !Arc::ptr_eq(&overlay.policy, &previous.policy) {
            install_policy(gate, overlay.policy.clone());
        }
        self.overlay.store(overlay.into());
    }
}

impl PolicyOverlay for PolicySync {
    fn set_base_policy(&self, gate: &Gate, policy: Arc<Policy>) {
        self.apply_edits(gate, Some(policy), Gate::activate_policy);
    }
}

impl BackgroundTask for PolicySync {
    fn start(&self, gate: &Gate) {
        let Some(database) = gate.database() else { return };
        // No decision has been made yet, so this restarts no usage.
        self.apply_edits(gate, Some(gate.policy()), Gate::replace_policy);
        let gate = gate.downgrade();
        let task = database.0.runtime.spawn(async move {
            tokio::join!(
                poll_database(&gate),
                expire_entries(&gate),
                announce_database_id(&gate),
                poll_mismatched_nodes(&gate),
                poll_memory_nodes(&gate),
                write_secrets(&gate),
                redact_stored_secrets(&gate)
            );
        });
        self.task.get_or_init(|| task.abort_handle());
    }

    fn stop<'a>(&'a self, gate: &'a Gate) -> BoxFuture<'a, ()> {
        if let Some(task) = self.task.get() {
            task.abort();
        }
        let writes = async { tokio::join!(gate.write_ban_records(), gate.write_queued_secrets()) };
        Box::pin(async { drop(timeout(SHUTDOWN_TIMEOUT, writes).await) })
    }
}

impl Gate {
    /// Returns `None` if the gate has no database.
    pub(super) fn policy_sync(&self) -> Option<&PolicySync> {
        self.extensions().get_task()
    }

    /// Returns the gate's own policy with the edits that are applied to it.
    pub(super) fn load_overlay(&self) -> Arc<Overlay> {
        match self.policy_sync() {
            Some(sync) => sync.overlay.load_full(),
            None => Overlay::new(self.policy()).into(),
        }
    }

    /// Returns once this node has applied every edit that it can read.
    pub(super) async fn sync_edits(&self) {
        if let Some(database) = self.database() {
            database.poll_edits().await;
            self.refresh_edits().await;
        }
    }

    /// Applies the edits again, if they have changed or one has expired.
    pub(super) async fn refresh_edits(&self) {
        let Some(database) = self.database() else { return };
        if self.load_overlay().is_outdated(&database.0.replica.edits(), self.now()) {
            let gate = self.clone();
            let apply = move || {
                gate.policy_sync().map(|sync| sync.apply_edits(&gate, None, Self::activate_policy))
            };
            let _ = spawn_blocking(apply).await;
        }
    }

    /// Returns whether the database has any live change to the rules.
    pub fn has_changes(&self) -> bool {
        self.policy_sync().is_some_and(|sync| !sync.overlay.load().edits.is_empty())
    }

    /// Returns the live changes that conflict with this gate's own rules.
    pub fn conflicts(&self) -> Vec<Conflict> {
        let Some(sync) = self.policy_sync() else { return Vec::new() };
        let to_conflict =
            |message: &str| Conflict { message: message.into(), subjects: Vec::new() };
        let mut conflicts = Vec::from_iter(sync.overlay.load().list_conflicts().map(to_conflict));
        conflicts.extend_from_slice(&sync.override_conflicts.load());
        conflicts
    }
}

async fn poll_database(gate: &WeakGate) {
    let mut scanner = OverrideScanner::default();
    loop {
        sleep(POLL_INTERVAL).await;
        let Some(gate) = gate.upgrade() else { return };
        gate.sync_edits().await;
        if gate.database().is_some_and(|database| !database.0.replica.is_failing()) {
            let _ = gate.write_ban_records().await;
            gate.record_queued_resets().await;
            scanner.scan_if_outdated(&gate).await;
        }
    }
}

/// This is separate from [`poll_database`], so that a large import of subjects delays no live change.
async fn write_secrets(gate: &WeakGate) {
    loop {
        sleep(POLL_INTERVAL).await;
        let Some(gate) = gate.upgrade() else { return };
        if gate.database().is_some_and(|database| !database.0.replica.is_failing()) {
            let _ = gate.write_queued_secrets().await;
        }
    }
}

/// This is separate from [`poll_database`], as entries also expire while the database is unavailable.
async fn expire_entries(gate: &WeakGate) {
    while let Some(gate) = gate.upgrade() {
        gate.refresh_edits().await;
        drop(gate);
        sleep(EXPIRY_INTERVAL).await;
    }
}

async fn poll_mismatched_nodes(gate: &WeakGate) {
    loop {
        sleep(MISMATCH_CHECK_INTERVAL).await;
        let Some(gate) = gate.upgrade() else { return };
        gate.update_mismatched_nodes().await;
    }
}

async fn poll_memory_nodes(gate: &WeakGate) {
    let mut detector = MemoryNodeDetector::default();
    loop {
        sleep(MemoryNodeDetector::POLL_INTERVAL).await;
        let Some(gate) = gate.upgrade().filter(|gate| gate.store().is_none()) else { return };
        detector.poll_database(&gate).await;
    }
}

/// Publishes this node's database id in the store, as soon as that is known.
async fn announce_database_id(gate: &WeakGate) {
    while let Some(gate) = gate.upgrade() {
        if gate.count_mismatched_nodes().await.is_some() {
            // A store keeps its secret only while some node knows it, and ban records need it.
            if let Some(store) = gate.store().filter(|_| gate.policy().has_bans()) {
                let _ = store.secret().await;
            }
            return;
        }
        drop(gate);
        sleep(POLL_INTERVAL).await;
    }
}
