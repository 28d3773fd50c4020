//! Stores the value of each digest that an operator may see, so that the digest can identify its customer.
//!
//! A value is sealed with the store's secret. The database alone reveals nothing, and only the nodes that
//! have the value's counters can open it.

mod queue;
mod table;

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
pub(crate) use queue::SecretQueue;
use queue::{Retention, SecretId};
use table::SecretRow;
pub(super) use table::prune;

use super::{Database, DatabaseError, Result};
use crate::clock::Millis;
use crate::gate::Gate;
use crate::policy::{Policy, RuleView};
use crate::store::Secret;
use crate::{digest, seal};

const ROWS_PER_COMMIT: usize = 1_000;

/// Returns the row's id, which is also the label of its seal. It depends on `store_secret`, so nodes with
/// different stores do not overwrite each other's rows.
fn compute_row_id(store_secret: &Secret, id: SecretId) -> String {
    let label = format!("secret {} {:016x}", id.retention as u8, id.digest);
    format!("{:032x}", digest(&[store_secret, label.as_bytes()].concat()))
}

impl Database {
    /// Queues the values in the key of `view` that are shown as digests.
    pub(crate) fn queue_secrets(
        &self,
        policy: &Policy,
        view: RuleView<'_, '_>,
        read_clock: impl Fn() -> Millis,
    ) {
        view.list_secrets(policy).for_each(|value| self.0.secrets.add_recent(value, read_clock()));
    }
}

impl Gate {
    async fn read_sealing_secret(&self) -> Result<Secret> {
        self.read_store_secret(true).await.map_err(DatabaseError::transient)
    }

    /// Writes the queued secrets. They stay queued until the write succeeds.
    pub(crate) async fn write_queued_secrets(&self) -> Result<()> {
        let Some(database) = self.database() else { return Ok(()) };
        let queue = &database.0.secrets;
        for _ in 0..queue.len().div_ceil(ROWS_PER_COMMIT) {
            let store_secret = self.read_sealing_secret().await?;
            let secrets = queue.peek(ROWS_PER_COMMIT);
            let to_row = |(id, value): &(SecretId, Vec<u8>)| {
                let used_at =
                    if id.retention == Retention::Subject { Millis::LATEST } else { self.now() };
                let id = compute_row_id(&store_secret, *id);
                let sealed =
                    URL_SAFE_NO_PAD.encode(seal::seal(&store_secret, id.as_bytes(), value));
                SecretRow { id, used_at, sealed }
            };
            database.write_secrets(secrets.iter().map(to_row).collect()).await?;
            queue.remove(secrets.iter().map(|(id, _)| *id));
        }
        Ok(())
    }

    /// Returns the value that has the short `digest`, if it is stored.
    pub(crate) async fn find_secret(&self, digest: u64) -> Result<Option<Vec<u8>>> {
        let Some(database) = self.database() else { return Ok(None) };
        let ids =
            [Retention::Recent, Retention::Subject].map(|retention| SecretId { digest, retention });
        if let Some(value) = ids.into_iter().find_map(|id| database.0.secrets.get(id)) {
            return Ok(Some(value));
        }
        let store_secret = self.read_sealing_secret().await?;
        let rows = database.read_secrets(ids.map(|id| compute_row_id(&store_secret, id))).await?;
        let open_row = |SecretRow { id, sealed, .. }| {
            seal::open(&store_secret, id.as_bytes(), &URL_SAFE_NO_PAD.decode(sealed).ok()?)
        };
        Ok(rows.into_iter().find_map(open_row))
    }
}
