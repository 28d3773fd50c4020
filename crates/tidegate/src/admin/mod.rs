//! The admin API of a running gate: change its rules, explain a refusal, and reset usage.
//!
//! Changes are stored in the gate's [database](crate::database), and applied on top of its own
//! rules. Every gate on that database applies them within two seconds. Each is recorded, and can be
//! undone.
//!
//! Where a method takes the value of a secret attribute, it also takes the `sha256:` digest that is shown
//! for that value. A digest whose value is not known is an error.
//!
//! ```
//! use tidegate::admin::Expect;
//! use tidegate::{Check, Gate};
//!
//! # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
//! # let directory = tempfile::tempdir()?;
//! # let url = format!("sqlite://{}/tidegate.db", directory.path().display());
//! let gate = Gate::from_yaml(&format!("database: {url}")).await?;
//! let admin = gate.admin("ann");
//! let alice = Check::new().with("user", "alice");
//!
//! let change = admin.put_rule(Some("api"), "{ by: user, limit: 0/1m }", None, Expect::Absent).await?;
//! assert_eq!(admin.explain(&alice).await?.decision.rule(), Some("api"));
//! admin.undo(change.unwrap().id).await?;
//! assert!(gate.check(&alice).await?.is_allowed());
//! # Ok(()) }
//! ```

mod bans;
mod change_set;
mod database_mismatch;
mod definitions;
mod digests;
mod document;
mod error;
mod explain;
mod history;
mod import_export;
mod item;
mod lists;
mod memory_nodes;
mod overlay;
mod overrides;
mod policy_sync;
mod redaction;
mod replace_limits;
mod reset;
mod rules;
mod secrets;
mod serialize;
mod size_limits;
mod subjects;
mod variables;

use std::sync::Arc;

pub use bans::Ban;
#[doc(hidden)]
pub use definitions::Definitions;
pub use error::{AdminError, ErrorKind};
pub use explain::{Assigned, Explanation, RuleReport, Skipped};
pub use history::{Change, Step};
pub use item::Origin;
pub use lists::{Entry, List};
use overlay::Overlay;
pub use policy_sync::Conflict;
use policy_sync::PolicySync;
#[doc(hidden)]
pub use replace_limits::replace_limits;
pub use rules::RuleText;
pub use serialize::Format;

use crate::database::Database;
use crate::gate::Gate;

type Result<T, E = AdminError> = std::result::Result<T, E>;

/// The admin API of a [`Gate`]. A mutating method returns its [`Change`], or `None` for a no-op,
/// after the change is active on this node.
///
/// Besides the errors that it lists, a mutating method fails if the gate has no database, if that
/// is unavailable, or as [`check_writable`](Self::check_writable) does. The methods for rules and
/// lists also fail if the gate's rules were built in code.
#[derive(Clone, Debug)]
pub struct Admin {
    gate: Gate,
    actor: String,
}

/// The precondition of a change, like HTTP's `If-Match`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Expect {
    /// The caller has not read the item, so the change fails if it would overwrite another change.
    Unseen,
    /// The item must not exist.
    Absent,
    /// The item must still have this version.
    Version(String),
    /// There is no precondition.
    Any,
}

/// One page of a list.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Page<T> {
    /// The items of this page.
    pub items: Vec<T>,
    /// The `after` argument for the next page, if there is one.
    pub next: Option<String>,
}

impl Expect {
    /// Checks the precondition. `version` is the current version of `item`, if that exists.
    fn check(&self, item: &str, version: Option<&str>, overwrites: bool) -> Result<()> {
        let (kind, problem) = match self {
            Self::Unseen if overwrites => {
                (ErrorKind::NeedsVersion, "has changes that this would overwrite")
            }
            Self::Absent if version.is_some() => (ErrorKind::Stale, "already exists"),
            Self::Version(expected) if version != Some(expected) => {
                (ErrorKind::Stale, "has changed since it was read")
            }
            _ => return Ok(()),
        };
        Err(AdminError::new(kind, format_args!("{item} {problem}")))
    }
}

impl Gate {
    /// Returns the admin API of this gate. The history records `actor` as the author of its
    /// changes.
    pub fn admin(&self, actor: impl Into<String>) -> Admin {
        Admin { gate: self.clone(), actor: actor.into() }
    }
}

impl Admin {
    /// Returns the gate.
    pub fn gate(&self) -> &Gate {
        &self.gate
    }

    fn database(&self) -> Result<&Database> {
        Ok(self.gate.require_database()?)
    }

    fn policy_sync(&self) -> Result<&PolicySync> {
        self.database()?;
        Ok(self.gate.policy_sync().expect("a gate with a database has this state"))
    }

    /// Fails immediately if the last poll of the database failed, so that a caller need not wait
    /// for a timeout.
    #[doc(hidden)]
    pub fn check_database(&self) -> Result<(), AdminError> {
        let is_available = !self.database()?.0.replica.is_failing();
        is_available.ok_or_else(|| AdminError::unavailable("the database is unavailable"))
    }

    /// Returns the overlay of the edits in the database, or of the last known ones if it is
    /// unavailable.
    async fn fetch_overlay(&self) -> Arc<Overlay> {
        match self.gate.database() {
            Some(database) if !database.0.replica.is_failing() => self.gate.sync_edits().await,
            _ => self.gate.refresh_edits().await,
        }
        self.gate.load_overlay()
    }

    /// Runs `read` on the current overlay, on a blocking thread.
    async fn read_overlay<T: Send + 'static>(
        &self,
        read: impl FnOnce(&Overlay) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let overlay = self.fetch_overlay().await;
        overlay.require_source()?;
        run_blocking(move || read(&overlay)).await
    }
}

/// Runs `work` on a blocking thread, as it may take time in proportion to the number of rules.
async fn run_blocking<T: Send + 'static>(
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    tokio::task::spawn_blocking(work).await.map_err(AdminError::unavailable)?
}

/// Returns a digest of `text` as 16 hexadecimal digits.
fn compute_short_digest(text: &str) -> String {
    format!("{:016x}", crate::policy::compute_short_digest(text.as_bytes()))
}
