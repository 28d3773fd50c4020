//! Saves the fallback's state, so that it survives a restart of the node.
//!
//! Format 1 is a [checksummed file](crate::state_file) of the structures below, in postcard. It has
//! digests instead of keys.

use std::io::{self, Read, Write};
use std::sync::atomic::Ordering::Relaxed;

use polymur_hash::PolymurHash;
use serde::{Deserialize, Serialize};

use super::allowance::Allowance;
use super::key_state::KeyState;
use super::operation::{CounterId, KeyId};
use super::pending::{Delivery, PendingCharge, PendingTransaction};
use super::recovery::CanaryCounts;
use super::replies::KnownUsage;
use super::{FallbackStore, Shared};
use crate::algorithm::{Action, OwnedCounter, Phase};
use crate::clock::Millis;
use crate::digest;
use crate::store::{Meter, RestoreError, Store, encoding};
use crate::{lock, state_file};

const FORMAT: state_file::Format = state_file::Format { magic: *b"TGOUTAGE", version: 1 };
const KEYS_PER_LOCK: usize = 1_024;

/// What a gate needs to keep limiting correctly if it restarts while its store is unavailable: the
/// node count, running bans, known usage, allowances, and charges that the store has not received.
///
/// [`Gate::save_outage_state`](crate::Gate::save_outage_state) writes it, and
/// [`GateBuilder::outage_state`](crate::GateBuilder::outage_state) restores it.
pub struct OutageState(Snapshot);

#[derive(Serialize, Deserialize)]
struct Snapshot {
    is_final: bool,
    saved_at_ms: u64,
    hash_secret: [u8; 16],
    /// `None` if the node has never reached the store.
    node_count: Option<u64>,
    canary_counts: CanaryCounts,
    /// Each ban's counter id and end.
    bans: Vec<(u64, u64)>,
    keys: Vec<SavedKey>,
    /// The store's last replies. They change with every decision, so only a final snapshot has them
    /// all; the others have the exhausted quotas.
    usage: Vec<SavedUsage>,
}

#[derive(Serialize, Deserialize)]
struct SavedUsage {
    counter_id: u64,
    used: u64,
    received_at_ms: u64,
    expires_at_ms: u64,
    is_exhausted_quota: bool,
}

#[derive(Serialize, Deserialize)]
struct SavedKey {
    id: u64,
    digest: [u8; 16],
    allowances: Vec<SavedAllowance>,
    charges: Vec<(SavedMeter, SavedCounter, SavedDelivery)>,
    transactions: Vec<SavedTransaction>,
}

#[derive(Serialize, Deserialize)]
struct SavedAllowance {
    meter: SavedMeter,
    share: SavedCounter,
    minimum_usage: SavedCounter,
    first_request_limit: u64,
}

#[derive(Serialize, Deserialize)]
struct SavedTransaction {
    edits: Vec<(SavedMeter, SavedAction)>,
    deferred_at_ms: u64,
    delivery: SavedDelivery,
}

#[derive(Serialize, Deserialize)]
struct SavedDelivery {
    nonce: u64,
    unanswered_since_ms: Option<u64>,
}

#[derive(Serialize, Deserialize)]
struct SavedMeter(#[serde(with = "encoding::meter")] Meter);

#[derive(Serialize, Deserialize)]
struct SavedCounter(#[serde(with = "encoding::counter")] OwnedCounter);

/// The actions of a deferred transaction.
#[derive(Serialize, Deserialize)]
enum SavedAction {
    Adjust { charged: u64, owed: u64, charged_at_ms: u64, ticket: u64 },
    ExpectRemembered,
    ExpectStopped,
    Start(u64),
    Reset,
}

impl SavedAction {
    fn new(action: Action) -> Option<Self> {
        Some(match action {
            Action::Adjust { charged, owed, charged_at, ticket } => {
                Self::Adjust { charged, owed, charged_at_ms: charged_at.0, ticket }
            }
            Action::Expect(Phase::Running | Phase::Remembered) => Self::ExpectRemembered,
            Action::Expect(Phase::Stopped) => Self::ExpectStopped,
            Action::Start(length_ms) => Self::Start(length_ms),
            Action::Reset => Self::Reset,
            _ => return None,
        })
    }

    fn into_action(self) -> Action {
        match self {
            Self::Adjust { charged, owed, charged_at_ms, ticket } => {
                Action::Adjust { charged, owed, charged_at: Millis(charged_at_ms), ticket }
            }
            Self::ExpectRemembered => Action::Expect(Phase::Remembered),
            Self::ExpectStopped => Action::Expect(Phase::Stopped),
            Self::Start(length_ms) => Action::Start(length_ms),
            Self::Reset => Action::Reset,
        }
    }
}

impl OutageState {
    /// Reads what [`Gate::save_outage_state`](crate::Gate::save_outage_state) wrote.
    ///
    /// # Errors
    ///
    /// Fails if `reader` does, or if the data is damaged or from a newer release.
    pub fn read(reader: impl Read) -> Result<Self, RestoreError> {
        FORMAT.read(reader).map(Self)
    }

    /// Returns whether the state was saved after [`Gate::shutdown`](crate::Gate::shutdown). Such a
    /// state must be restored only once, so delete its file before building the gate.
    pub fn is_final(&self) -> bool {
        self.0.is_final
    }
}

impl std::fmt::Debug for OutageState {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("OutageState").field("is_final", &self.is_final()).finish_non_exhaustive()
    }
}

impl FallbackStore {
    /// Returns a number that changes whenever a new snapshot would differ.
    pub fn get_revision(&self) -> u64 {
        let revision = self.shared.table.revision.load(Relaxed);
        // The node count is small, so it cannot cancel a change of `revision`.
        (revision << 24).wrapping_add(self.nodes())
    }

    pub fn save(&self, writer: impl Write) -> io::Result<()> {
        let shared = &self.shared;
        let now = shared.time.now();
        let mut keys = Vec::<SavedKey>::new();
        loop {
            let mut table = shared.table.lock();
            let page = table.list_keys(keys.last().map(|key| KeyId(key.id)), KEYS_PER_LOCK);
            if page.is_empty() {
                break;
            }
            keys.extend(page.into_iter().filter_map(|key_id| {
                table.update(key_id, |state| SavedKey::new(key_id, state, now))
            }));
        }
        let bans = shared.replies.list_bans().into_iter();
        let is_final = self.recovery.is_stopped.load(Relaxed);
        let usage = (shared.replies)
            .list_usage(|usage| now < usage.expires_at && (is_final || usage.is_exhausted_quota));
        let snapshot = Snapshot {
            is_final,
            saved_at_ms: now.0,
            hash_secret: shared.hash_secret.to_le_bytes(),
            node_count: self.is_ready().then(|| self.nodes()),
            canary_counts: lock(&self.recovery.canary_counts).clone(),
            bans: bans.map(|(id, ends_at)| (id.0, ends_at.0)).collect(),
            keys,
            usage: usage.into_iter().map(|(id, usage)| SavedUsage::new(id, usage)).collect(),
        };
        FORMAT.write(writer, &snapshot)
    }
}

impl Shared {
    pub(super) fn restore(&mut self, OutageState(snapshot): OutageState) -> CanaryCounts {
        self.hash_secret = u128::from_le_bytes(snapshot.hash_secret);
        self.hasher = PolymurHash::new(self.hash_secret);
        self.saved_node_count = snapshot.node_count;
        let now = self.time.now();
        for (id, ends_at_ms) in snapshot.bans {
            self.replies.record_ban(CounterId(id), Millis(ends_at_ms), now);
        }
        for saved in snapshot.usage {
            self.replies.record_usage(CounterId(saved.counter_id), saved.into_usage(), false);
        }
        // A node that crashed may have delivered any write after it saved the snapshot.
        let unanswered_since = (!snapshot.is_final).then_some(Millis(snapshot.saved_at_ms));
        let mut table = self.table.lock();
        for key in snapshot.keys {
            table
                .update_or_insert(KeyId(key.id), |state| *state = key.into_state(unanswered_since));
        }
        snapshot.canary_counts
    }
}

impl SavedUsage {
    fn new(id: CounterId, usage: KnownUsage) -> Self {
        Self {
            counter_id: id.0,
            used: usage.used,
            received_at_ms: usage.received_at.0,
            expires_at_ms: usage.expires_at.0,
            is_exhausted_quota: usage.is_exhausted_quota,
        }
    }

    fn into_usage(self) -> KnownUsage {
        KnownUsage {
            used: self.used,
            received_at: Millis(self.received_at_ms),
            expires_at: Millis(self.expires_at_ms),
            // Any new reply supersedes it.
            store_time: Millis(0),
            is_exhausted_quota: self.is_exhausted_quota,
        }
    }
}

impl SavedDelivery {
    fn new(delivery: &Delivery, now: Millis) -> Self {
        let unanswered_since = delivery.unanswered_since.or(delivery.is_in_flight.then_some(now));
        Self { nonce: delivery.nonce, unanswered_since_ms: unanswered_since.map(|since| since.0) }
    }

    fn into_delivery(self, unanswered_since: Option<Millis>) -> Delivery {
        let unanswered_since = self.unanswered_since_ms.map(Millis).or(unanswered_since);
        Delivery { nonce: self.nonce, is_in_flight: false, unanswered_since }
    }
}

impl SavedKey {
    fn new(key_id: KeyId, state: &mut KeyState, now: Millis) -> Self {
        let stored_digest = state.key[..].try_into().ok().filter(|_| state.is_key_hashed);
        let save_allowance = |allowance: &Allowance| SavedAllowance {
            meter: SavedMeter(allowance.meter),
            share: SavedCounter(allowance.share.clone()),
            minimum_usage: SavedCounter(allowance.minimum_usage.clone()),
            first_request_limit: allowance.first_request_limit,
        };
        let save_charge = |charge: &mut PendingCharge| {
            charge.is_saved = true;
            let delivery = SavedDelivery::new(&charge.delivery, now);
            (SavedMeter(charge.meter), SavedCounter(charge.usage.clone()), delivery)
        };
        let save_transaction = |transaction: &PendingTransaction| SavedTransaction {
            edits: (transaction.edits.iter())
                .filter_map(|&(meter, action)| Some((SavedMeter(meter), SavedAction::new(action)?)))
                .collect(),
            deferred_at_ms: transaction.deferred_at.0,
            delivery: SavedDelivery::new(&transaction.delivery, now),
        };
        Self {
            id: key_id.0,
            digest: stored_digest.unwrap_or_else(|| digest(&state.key).to_be_bytes()),
            allowances: state.allowances.iter().map(save_allowance).collect(),
            charges: state.charges.iter_mut().map(save_charge).collect(),
            transactions: state.transactions.iter().map(save_transaction).collect(),
        }
    }

    fn into_state(self, unanswered_since: Option<Millis>) -> KeyState {
        let restore_allowance = |saved: SavedAllowance| Allowance {
            meter: saved.meter.0,
            share: saved.share.0,
            minimum_usage: saved.minimum_usage.0,
            first_request_limit: saved.first_request_limit,
            adjusted_tickets: Default::default(),
        };
        let restore_charge =
            |(meter, usage, delivery): (SavedMeter, SavedCounter, SavedDelivery)| PendingCharge {
                meter: meter.0,
                usage: usage.0,
                tickets: Default::default(),
                delivery: delivery.into_delivery(unanswered_since),
                is_saved: true,
            };
        let restore_transaction = |saved: SavedTransaction| PendingTransaction {
            edits: (saved.edits.into_iter())
                .map(|(meter, action)| (meter.0, action.into_action()))
                .collect(),
            deferred_at: Millis(saved.deferred_at_ms),
            delivery: saved.delivery.into_delivery(unanswered_since),
        };
        KeyState {
            key: self.digest[..].into(),
            is_key_hashed: true,
            allowances: self.allowances.into_iter().map(restore_allowance).collect(),
            charges: self.charges.into_iter().map(restore_charge).collect(),
            transactions: self.transactions.into_iter().map(restore_transaction).collect(),
        }
    }
}
