//! Groups of descriptors that have `quota_mode` in Envoy's files.
//!
//! A group represents one backend that could serve the request. It is exhausted when any of its
//! descriptors is, and the request is refused only when every group is.

use tidegate_rls::Entry;

pub const BACKEND_KEY: &str = "backend_name";
pub const MODEL_KEY: &str = "model_name_override";

/// What the descriptors of one group have in common.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum GroupId<'a> {
    /// The values of [`BACKEND_KEY`] and [`MODEL_KEY`], at least one of which is not empty.
    Backend { backend: &'a [u8], model: &'a [u8] },
    /// All the entries of a descriptor that has neither value.
    Entries(&'a [Entry]),
}

impl<'a> GroupId<'a> {
    pub fn from_entries(entries: &'a [Entry]) -> Self {
        let find_value = |key: &str| {
            let entry = entries.iter().rfind(|entry| entry.key == key);
            entry.map_or(&[][..], |entry| &entry.value)
        };
        match (find_value(BACKEND_KEY), find_value(MODEL_KEY)) {
            ([], []) => Self::Entries(entries),
            (backend, model) => Self::Backend { backend, model },
        }
    }
}
