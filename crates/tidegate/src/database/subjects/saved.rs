//! Saves and restores the subjects that this node has used. Restored subjects apply only while the
//! database is unavailable.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use foldhash::HashMap;
use serde::{Deserialize, Serialize};

use super::Subjects;
use super::table::StoredSubject;
use crate::gate::subjects::{Found, MAX_CACHED_SUBJECTS, Subject, SubjectId};
use crate::lock;

#[derive(Serialize, Deserialize)]
pub(crate) struct SavedSubjects {
    /// Every change up to this revision is included.
    revision: i64,
    attributes: Vec<String>,
    present: Vec<([u8; 16], StoredSubject)>,
    absent: Vec<[u8; 16]>,
}

/// The restored subjects that have been neither looked up nor changed since.
#[derive(Default)]
pub(super) struct RestoredSubjects {
    pub subjects: HashMap<SubjectId, Found>,
    /// The revision at which the first poll resumes.
    pub revision: Option<i64>,
}

impl Subjects {
    pub(crate) fn is_ready(&self) -> bool {
        self.attributes.load().is_some()
    }

    pub(crate) fn count_changes(&self) -> u64 {
        self.change_count.load(Relaxed)
    }

    pub(crate) fn save(&self) -> SavedSubjects {
        let restored = lock(&self.restored);
        let mut saved = SavedSubjects {
            revision: restored.revision.unwrap_or(self.revision.load(Relaxed)),
            attributes: self.attributes.load().as_deref().cloned().unwrap_or_default(),
            present: Vec::new(),
            absent: Vec::new(),
        };
        let restored_subjects = { restored }.subjects.clone();
        for (SubjectId(id), found) in self.cache.list_all().chain(restored_subjects) {
            match found {
                Some(subject) if saved.present.len() < MAX_CACHED_SUBJECTS => {
                    saved.present.push((id.to_le_bytes(), Subject::clone(&subject).into()));
                }
                None if saved.absent.len() < MAX_CACHED_SUBJECTS => {
                    saved.absent.push(id.to_le_bytes());
                }
                _ => {}
            }
        }
        saved
    }

    pub(crate) fn restore(&self, saved: SavedSubjects) {
        let present =
            saved.present.into_iter().map(|(id, stored)| (id, Some(Arc::new(stored.into()))));
        let subjects = present
            .chain(saved.absent.into_iter().map(|id| (id, None)))
            .map(|(id, found)| (SubjectId(u128::from_le_bytes(id)), found));
        *lock(&self.restored) =
            RestoredSubjects { subjects: subjects.collect(), revision: Some(saved.revision) };
        let slots = saved.attributes.iter().map(String::as_str).collect();
        if self
            .attributes
            .compare_and_swap(&None::<Arc<_>>, Some(saved.attributes.into()))
            .is_none()
        {
            self.state.set_slots(slots);
        }
    }
}
