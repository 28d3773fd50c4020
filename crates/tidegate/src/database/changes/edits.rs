//! A copy of the table `tidegate_edits`.

use std::collections::BTreeSet;
use std::sync::Arc;

use serde::Deserialize;

use super::PersistentMap;
use crate::clock::Millis;

/// The edit of each item that has one, in JSON. Clones are cheap, and share what neither modifies.
#[derive(Clone, Default)]
pub struct Edits {
    by_item: PersistentMap<Arc<str>, Arc<str>>,
    by_expiry: PersistentMap<(Millis, Arc<str>), ()>,
}

/// Returns when `edit` expires, if it does.
pub fn parse_expiry(edit: &str) -> Option<Millis> {
    #[derive(Deserialize)]
    struct Expiry {
        expires: Option<u64>,
    }
    serde_json::from_str::<Expiry>(edit).ok()?.expires.map(Millis)
}

impl Edits {
    pub fn len(&self) -> usize {
        self.by_item.len()
    }

    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    pub fn get(&self, item: &str) -> Option<&str> {
        self.by_item.get(item).map(|edit| &**edit)
    }

    pub fn iter(&self) -> impl Iterator<Item = (&str, &str)> {
        self.by_item.iter().map(|(item, edit)| (&**item, &**edit))
    }

    /// Replaces the edit of `item`. An empty `edit` removes it, as in a step of the history.
    pub fn set(&mut self, item: &str, edit: &str) {
        let item = Arc::<str>::from(item);
        if let Some(expiry) = self.by_item.remove(&item).and_then(|old| parse_expiry(&old)) {
            self.by_expiry.remove(&(expiry, item.clone()));
        }
        if let Some(expiry) = parse_expiry(edit) {
            self.by_expiry.insert((expiry, item.clone()), ());
        }
        if !edit.is_empty() {
            self.by_item.insert(item, edit.into());
        }
    }

    pub fn remove(&mut self, item: &str) {
        self.set(item, "");
    }

    /// Returns the items whose edits expire from `start` to `end`, inclusive.
    pub fn list_expiring(&self, start: Millis, end: Millis) -> impl Iterator<Item = &str> {
        let keys = self.by_expiry.iter_from(&(start, Arc::default())).map(|(key, ())| key);
        keys.take_while(move |(expiry, _)| *expiry <= end).map(|(_, item)| &**item)
    }

    /// Returns the items whose edits differ between `self` and `other`.
    pub fn list_changed<'a>(&'a self, other: &'a Self) -> BTreeSet<&'a str> {
        let entries = self.by_item.difference(&other.by_item);
        entries.chain(other.by_item.difference(&self.by_item)).map(|(item, _)| &**item).collect()
    }
}
