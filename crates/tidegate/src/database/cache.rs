//! A node's local copy of live changes and of the subjects that it has used.
//!
//! Format 1 is a [checksummed file](crate::state_file) of [`Content`], in postcard.

use std::collections::BTreeMap;
use std::io::{self, Read, Write};

use serde::{Deserialize, Serialize};

use super::Database;
use super::changes::Edits;
use super::subjects::SavedSubjects;
use crate::gate::GateBuilder;
use crate::state_file;
use crate::store::RestoreError;

const FORMAT: state_file::Format = state_file::Format { magic: *b"TGDBCOPY", version: 1 };

/// The state that a gate needs if it restarts while its database is unavailable.
///
/// [`Database::save_cache`] writes it, and [`GateBuilder::database_cache`] restores it. It is used
/// only until the database responds.
pub struct DatabaseCache(Option<Content>);

#[derive(Serialize, Deserialize)]
struct Content {
    edits: BTreeMap<String, String>,
    subjects: SavedSubjects,
}

impl DatabaseCache {
    /// Reads what [`Database::save_cache`] wrote.
    ///
    /// # Errors
    ///
    /// Fails if `reader` does, or if the data is damaged or from a newer release.
    pub fn read(reader: impl Read) -> Result<Self, RestoreError> {
        FORMAT.read(reader).map(Self)
    }
}

impl std::fmt::Debug for DatabaseCache {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("DatabaseCache").finish_non_exhaustive()
    }
}

impl GateBuilder {
    /// Restores what [`Database::save_cache`] wrote, for the [database](Self::database) that the builder
    /// has. It has no effect without one.
    pub fn database_cache(self, DatabaseCache(content): DatabaseCache) -> Self {
        if let (Some(Database(database)), Some(content)) = (self.extensions.get_task(), content) {
            let mut edits = Edits::default();
            content.edits.iter().for_each(|(item, edit)| edits.set(item, edit));
            database.replica.restore(edits);
            database.subjects.restore(content.subjects);
        }
        self
    }
}

impl Database {
    /// Writes the live changes, and the subjects that this node has used. Call it whenever
    /// [`cache_revision`](Self::cache_revision) has changed, and keep the file private.
    ///
    /// # Errors
    ///
    /// Fails if `writer` does.
    pub fn save_cache(&self, writer: impl Write) -> io::Result<()> {
        let edits = self.0.replica.edits();
        let content = self.has_loaded().then(|| Content {
            edits: edits.iter().map(|(item, edit)| (item.into(), edit.into())).collect(),
            subjects: self.0.subjects.save(),
        });
        FORMAT.write(writer, &content)
    }

    /// Returns a number that changes when [`save_cache`](Self::save_cache) has something new to write.
    pub fn cache_revision(&self) -> u64 {
        self.0.replica.count_loads() + self.0.subjects.count_changes()
    }

    /// Returns whether live changes and subjects were read once, from the database or from a cache.
    pub(super) fn has_loaded(&self) -> bool {
        self.0.replica.count_loads() > 0 && self.0.subjects.is_ready()
    }
}
