//! Records each ban in the database, in the background.
//!
//! Lifting a ban requires its key. A key that contains a secret is sealed with the store's secret,
//! so the database alone reveals nothing, and only the nodes that enforce the ban can open it.

use std::collections::BTreeMap;
use std::sync::Mutex;

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use serde::{Deserialize, Serialize};

use crate::admin::{AdminError, PolicySync, Result};
use crate::clock::Millis;
use crate::database::audit::{replace_key_part, to_storable};
use crate::database::bans::BanRow;
use crate::digest;
use crate::gate::{BanListener, Gate};
use crate::lock;
use crate::policy::{Evaluation, EvaluationArena, Policy, RuleView, redact_secret};
use crate::seal;
use crate::store::Secret;

/// Once this many records are queued, further bans are enforced but not listed.
const MAX_QUEUED_RECORDS: usize = 10_000;

/// A ban, with the key that is needed to lift it.
#[derive(Clone)]
pub(crate) struct BanRecord {
    pub(super) id: String,
    pub(super) key: Vec<u8>,
    pub(super) stored: StoredBan,
}

/// The column `ban`, in JSON.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct StoredBan {
    pub rule: String,
    pub client: String,
    pub since: u64,
    pub until: u64,
    pub is_shared: bool,
    is_sealed: bool,
    /// The key in Base64. It is empty until the record is stored.
    key: String,
}

#[derive(Default)]
pub(crate) struct BanRecordQueue {
    pending: Mutex<BTreeMap<String, BanRecord>>,
    /// It is held during a write, so that a listing waits for the records in flight.
    write_lock: tokio::sync::Mutex<()>,
}

impl BanRecordQueue {
    pub fn add(&self, record: BanRecord) {
        let mut pending = lock(&self.pending);
        if pending.len() < MAX_QUEUED_RECORDS {
            pending.insert(record.id.clone(), record);
        }
    }
}

impl BanRecord {
    /// Describes a ban of the key of `view` that lasts for `duration_ms` from `now`.
    pub(super) fn new(
        policy: &Policy,
        view: RuleView<'_, '_>,
        now: Millis,
        duration_ms: u64,
    ) -> Self {
        let rule = view.rule();
        let key = view.key();
        let stored = StoredBan {
            rule: rule.name().into(),
            client: to_storable(&view.format_key(policy)).into_owned(),
            since: now.0,
            until: now.0 + duration_ms,
            is_shared: view.is_shared(),
            is_sealed: view.list_secrets(policy).next().is_some(),
            key: String::new(),
        };
        let id = format!("{:032x}", digest(&[rule.name().as_bytes(), b"\n", key].concat()));
        Self { id, key: key.into(), stored }
    }
}

impl BanListener for PolicySync {
    fn record_ban(&self, gate: &Gate, policy: &Policy, rule: RuleView<'_, '_>, duration_ms: u64) {
        gate.database().inspect(|database| database.queue_secrets(policy, rule, || gate.now()));
        self.bans.add(BanRecord::new(policy, rule, gate.now(), duration_ms));
    }
}

impl Gate {
    async fn read_secret(&self, is_shared: bool) -> Result<Secret> {
        self.read_store_secret(is_shared).await.map_err(AdminError::from_store)
    }

    pub(in crate::admin) async fn seal_ban(
        &self,
        BanRecord { id, key, stored }: &BanRecord,
    ) -> Result<String> {
        let mut key = key.clone();
        if stored.is_sealed {
            // An id identifies one key, so it is never used with two plaintexts.
            key = seal::seal(&self.read_secret(stored.is_shared).await?, id.as_bytes(), &key);
        }
        let stored = StoredBan { key: URL_SAFE_NO_PAD.encode(key), ..stored.clone() };
        Ok(serde_json::to_string(&stored).expect("serializing to memory cannot fail"))
    }

    /// Parses a stored ban. It returns `None` if the ban was sealed with another store's secret.
    pub(super) async fn open_ban(&self, id: &str, text: &str) -> Result<Option<BanRecord>> {
        let Ok(stored) = serde_json::from_str::<StoredBan>(text) else { return Ok(None) };
        let mut key = URL_SAFE_NO_PAD.decode(&stored.key).ok();
        if stored.is_sealed {
            let secret = self.read_secret(stored.is_shared).await?;
            key = key.and_then(|sealed| seal::open(&secret, id.as_bytes(), &sealed));
        }
        Ok(key.map(|key| BanRecord { id: id.into(), key, stored }))
    }

    /// Parses a stored ban, and returns it redacted if it shows a value that `policy` makes a secret.
    pub(in crate::admin) async fn redact_ban(
        &self,
        policy: &Policy,
        id: &str,
        text: &str,
    ) -> Result<Option<BanRecord>> {
        let Some(BanRecord { id, key, mut stored }) = self.open_ban(id, text).await? else {
            return Ok(None);
        };
        let Some(rule) = policy.rule(&stored.rule) else { return Ok(None) };
        let mut arena = EvaluationArena::default();
        let mut evaluation = Evaluation::new(&mut arena);
        evaluation.push_rule(rule, &key, 0);
        let view = evaluation.get_rule(0);
        // A value that is already a digest must stay one, even if it is no longer a secret.
        let client = if stored.is_sealed {
            view.list_secrets(policy).fold(stored.client.clone(), |client, value| {
                replace_key_part(&client, &String::from_utf8_lossy(value), &redact_secret(value))
            })
        } else {
            to_storable(&view.format_key(policy)).into_owned()
        };
        if client == stored.client {
            return Ok(None);
        }
        self.database().inspect(|database| database.queue_secrets(policy, view, || self.now()));
        stored.client = client;
        stored.is_sealed = true;
        Ok(Some(BanRecord { id, key: key.clone(), stored }))
    }

    /// Writes the queued records. They stay queued until the write succeeds.
    pub(crate) async fn write_ban_records(&self) -> Result<(), AdminError> {
        let Some(queue) = self.policy_sync().map(|sync| &sync.bans) else { return Ok(()) };
        let _guard = queue.write_lock.lock().await;
        let pending = lock(&queue.pending).clone();
        let Some(database) = self.database().filter(|_| !pending.is_empty()) else { return Ok(()) };
        let mut rows = Vec::new();
        for (id, record) in pending {
            let since = Millis(record.stored.since);
            let until = Millis(record.stored.until);
            rows.push(BanRow { ban: self.seal_ban(&record).await?, id, since, until });
        }
        database.write_bans(&rows, self.now()).await?;
        let mut pending = lock(&queue.pending);
        for row in rows {
            if pending.get(&row.id).is_some_and(|record| record.stored.until == row.until.0) {
                pending.remove(&row.id);
            }
        }
        Ok(())
    }
}
