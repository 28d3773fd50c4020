//! A provider's bounded cache of subjects, and of values that have none.

use std::sync::Arc;
use std::time::Duration;

use quick_cache::UnitWeighter;
use quick_cache::sync::Cache;

use super::{Found, Subject};
use crate::digest;
use crate::key::{KeyBytes, SEPARATOR};

/// How long a decision waits for a subject.
pub const LOOKUP_TIMEOUT: Duration = Duration::from_millis(500);
/// The most present subjects, and also the most absent ones.
pub const MAX_CACHED_SUBJECTS: usize = 200_000;

/// A digest of an attribute and its value, which may be a secret.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct SubjectId(pub u128);

impl SubjectId {
    pub fn new(attribute: &str, value: &str) -> Self {
        let mut bytes = KeyBytes::from(attribute.as_bytes());
        bytes.push(SEPARATOR);
        bytes.extend_from_slice_copy(value.as_bytes());
        Self(digest(&bytes))
    }
}

type Table<V> = Cache<SubjectId, V, UnitWeighter, foldhash::fast::RandomState>;

/// Absent subjects have their own table, so that a flood of unknown values evicts no customer.
pub struct SubjectCache<Metadata> {
    present: Table<(Arc<Subject>, Metadata)>,
    absent: Table<Metadata>,
}

fn create_table<V: Clone>() -> Table<V> {
    Cache::with(
        MAX_CACHED_SUBJECTS,
        MAX_CACHED_SUBJECTS as u64,
        UnitWeighter,
        Default::default(),
        Default::default(),
    )
}

impl<Metadata: Clone> Default for SubjectCache<Metadata> {
    fn default() -> Self {
        Self { present: create_table(), absent: create_table() }
    }
}

impl<Metadata: Clone> SubjectCache<Metadata> {
    pub fn get(&self, id: SubjectId) -> Option<(Found, Metadata)> {
        let present = self.present.get(&id).map(|(subject, metadata)| (Some(subject), metadata));
        present.or_else(|| Some((None, self.absent.get(&id)?)))
    }

    pub fn insert(&self, id: SubjectId, subject: Option<Subject>, metadata: Metadata) -> Found {
        let found = subject.filter(|subject| !subject.is_blank()).map(Arc::new);
        if let Some(subject) = &found {
            self.present.insert(id, (subject.clone(), metadata));
            self.absent.remove(&id);
        } else {
            self.absent.insert(id, metadata);
            self.present.remove(&id);
        }
        found
    }

    pub fn list_all(&self) -> impl Iterator<Item = (SubjectId, Found)> {
        let present = self.present.iter().map(|(id, (subject, _))| (id, Some(subject)));
        present.chain(self.absent.iter().map(|(id, _)| (id, None)))
    }

    pub fn clear(&self) {
        self.present.clear();
        self.absent.clear();
    }
}
