//! An ordered map whose copies share memory.

use std::borrow::Borrow;
use std::sync::Arc;

/// A copy costs one reference count per chunk, and a modification copies one chunk. This size
/// balances the two at the maximum of 20,000 edits.
const MAX_CHUNK_LEN: usize = 128;

type Chunk<K, V> = Arc<Vec<(K, V)>>;

/// A B-tree of two levels with copy-on-write leaves.
#[derive(Clone)]
pub struct PersistentMap<K, V> {
    /// Sorted by key. No chunk is empty.
    chunks: Vec<Chunk<K, V>>,
    len: usize,
}

impl<K, V> Default for PersistentMap<K, V> {
    fn default() -> Self {
        Self { chunks: Vec::new(), len: 0 }
    }
}

impl<K: Clone + Ord, V: Clone> PersistentMap<K, V> {
    pub fn len(&self) -> usize {
        self.len
    }

    /// Returns the chunk for `key`, and the result of a binary search in it.
    fn search<Q: Ord + ?Sized>(&self, key: &Q) -> (usize, Result<usize, usize>)
    where
        K: Borrow<Q>,
    {
        let index = self.chunks.partition_point(|chunk| chunk[0].0.borrow() <= key);
        let index = index.saturating_sub(1);
        let entries = self.chunks.get(index).map_or(&[][..], |chunk| chunk);
        (index, entries.binary_search_by(|(other, _)| other.borrow().cmp(key)))
    }

    pub fn get<Q: Ord + ?Sized>(&self, key: &Q) -> Option<&V>
    where
        K: Borrow<Q>,
    {
        let (chunk_index, index) = self.search(key);
        index.ok().map(|index| &self.chunks[chunk_index][index].1)
    }

    pub fn get_mut(&mut self, key: &K) -> Option<&mut V> {
        let (chunk_index, index) = self.search(key);
        index.ok().map(|index| &mut Arc::make_mut(&mut self.chunks[chunk_index])[index].1)
    }

    pub fn insert(&mut self, key: K, value: V) {
        let (chunk_index, index) = self.search(&key);
        if self.chunks.is_empty() {
            self.chunks.push(Chunk::default());
        }
        let chunk = Arc::make_mut(&mut self.chunks[chunk_index]);
        match index {
            Ok(index) => chunk[index].1 = value,
            Err(index) => {
                chunk.insert(index, (key, value));
                self.len += 1;
            }
        }
        if chunk.len() > MAX_CHUNK_LEN {
            let upper_half = chunk.split_off(MAX_CHUNK_LEN / 2);
            self.chunks.insert(chunk_index + 1, upper_half.into());
        }
    }

    pub fn remove<Q: Ord + ?Sized>(&mut self, key: &Q) -> Option<V>
    where
        K: Borrow<Q>,
    {
        let (chunk_index, Ok(index)) = self.search(key) else { return None };
        let (_, value) = Arc::make_mut(&mut self.chunks[chunk_index]).remove(index);
        if self.chunks[chunk_index].is_empty() {
            self.chunks.remove(chunk_index);
        }
        self.len -= 1;
        Some(value)
    }

    /// Returns the entries in key order.
    pub fn iter(&self) -> impl Iterator<Item = &(K, V)> {
        self.chunks.iter().flat_map(|chunk| chunk.iter())
    }

    /// Returns the entries whose key is at least `start`, in key order.
    pub fn iter_from(&self, start: &K) -> impl Iterator<Item = &(K, V)> + use<'_, K, V> {
        let (chunk_index, Ok(index) | Err(index)) = self.search(start);
        self.chunks[chunk_index..].iter().flat_map(|chunk| chunk.iter()).skip(index)
    }

    /// Returns the entries that `other` lacks or has another value for. It skips shared chunks.
    pub fn difference<'a>(&'a self, other: &'a Self) -> impl Iterator<Item = &'a (K, V)>
    where
        V: PartialEq,
    {
        let is_shared = |chunk: &Chunk<K, V>| {
            let counterpart = other.chunks.get(other.search(&chunk[0].0).0);
            counterpart.is_some_and(|counterpart| Arc::ptr_eq(chunk, counterpart))
        };
        let unshared = self.chunks.iter().filter(move |chunk| !is_shared(chunk));
        let entries = unshared.flat_map(|chunk| chunk.iter());
        entries.filter(|(key, value)| other.get(key) != Some(value))
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use super::*;

    #[test]
    fn map_and_its_earlier_copies_match_a_btree_map() {
        let mut rng = fastrand::Rng::with_seed(1);
        let mut map = PersistentMap::default();
        let mut model = BTreeMap::new();
        for step in 0..300 {
            let old_map = map.clone();
            let old_model = model.clone();
            let removal_percentage = [10, 100, 50][step / 100];
            for _ in 0..rng.usize(..150) {
                let key = rng.u16(..900);
                if rng.u8(..100) < removal_percentage {
                    assert_eq!(map.remove(&key), model.remove(&key));
                } else {
                    map.insert(key, step % 3);
                    model.insert(key, step % 3);
                }
            }
            let start = rng.u16(..900);
            assert_eq!(map.len(), model.len());
            assert!(old_map.iter().copied().eq(old_model.clone()));
            assert!(map.iter_from(&start).copied().eq(model.clone().split_off(&start)));
            let is_changed = |(key, value): &(u16, usize)| old_model.get(key) != Some(value);
            let expected = model.clone().into_iter().filter(is_changed);
            assert!(map.difference(&old_map).copied().eq(expected));
        }
    }
}
