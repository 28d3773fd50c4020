//! An ordered list of rules or entries with an index for matching. A modified copy costs time in
//! proportion to the modification.
//!
//! The items are stored in immutable segments of geometrically decreasing size, as in a log-structured
//! merge tree, and copies share those segments. A list that was never modified has one.

use std::collections::BTreeMap;
use std::sync::{Arc, OnceLock};

use foldhash::HashMap;
use smallvec::SmallVec;

use super::index::{CandidateSet, Index, MAX_PATH_INDEXED};
use super::normalized_check::NormalizedCheck;
use super::{Match, Rule};

/// Each segment has at least this many times the items of the next. A higher ratio gives fewer
/// segments to search, and more work for each modification.
const SEGMENT_RATIO: usize = 32;

/// The sort key of an item in a list.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Position(pub u128);

impl Position {
    /// Returns the position that a builder gives the item at `index`. It leaves gaps for insertions.
    pub fn from_index(index: usize) -> Self {
        Self((index as u128 + 1) << 64)
    }

    /// The inverse of [`from_index`](Self::from_index).
    pub fn to_index(self) -> usize {
        ((self.0 >> 64) as usize).saturating_sub(1)
    }
}

pub trait ListItem: Clone {
    fn condition(&self) -> &Match;
    fn unique_name(&self) -> Option<&'static str>;
    /// See [`Index::new`].
    fn set_path_proven(&mut self, _is_proven: bool) {}
}

impl ListItem for Match {
    fn condition(&self) -> &Match {
        self
    }

    fn unique_name(&self) -> Option<&'static str> {
        None
    }
}

impl ListItem for Rule {
    fn condition(&self) -> &Match {
        &self.matching
    }

    fn unique_name(&self) -> Option<&'static str> {
        Some(self.name())
    }

    fn set_path_proven(&mut self, is_proven: bool) {
        // These attributes need to know which pattern matched.
        let is_from_template = |name: &str| name == "route" || name.starts_with("param.");
        self.is_path_proven = is_proven && !self.attributes().any(is_from_template);
    }
}

#[derive(Debug)]
struct SegmentData<T> {
    /// Sorted, with one for each of `items`.
    positions: Vec<Position>,
    items: Vec<T>,
    index: Index,
    indices_by_name: HashMap<&'static str, usize>,
}

#[derive(Clone, Debug)]
struct Segment<T> {
    data: Arc<SegmentData<T>>,
    /// A bit for each item, which is set if it was removed. It is empty if none was.
    tombstones: Vec<u64>,
    live_count: usize,
}

impl<T: ListItem> Segment<T> {
    fn new(mut entries: Vec<(Position, T)>) -> Self {
        entries.sort_by_key(|(position, _)| *position);
        let (positions, mut items): (Vec<_>, Vec<_>) = entries.into_iter().unzip();
        let (index, are_paths_proven) = Index::new(items.iter().map(T::condition));
        for (item, is_proven) in items.iter_mut().zip(are_paths_proven) {
            item.set_path_proven(is_proven);
        }
        let names = items.iter().enumerate();
        let data = SegmentData {
            positions,
            index,
            indices_by_name: (names)
                .filter_map(|(index, item)| Some((item.unique_name()?, index)))
                .collect(),
            items,
        };
        Self { live_count: data.items.len(), tombstones: Vec::new(), data: Arc::new(data) }
    }

    /// Returns the item at `index`, unless it was removed.
    #[inline]
    fn get(&self, index: usize) -> Option<(Position, &T)> {
        let is_removed =
            self.tombstones.get(index / 64).is_some_and(|word| word & 1 << (index % 64) != 0);
        (!is_removed).then(|| (self.data.positions[index], &self.data.items[index]))
    }

    fn iter(&self) -> impl Iterator<Item = (Position, &T)> {
        (0..self.data.items.len()).filter_map(|index| self.get(index))
    }

    /// Returns the items that `other` has removed. `other` must have the same data, or be `None` to
    /// return every item.
    fn iter_unshared<'a>(&'a self, other: Option<&'a Self>) -> impl Iterator<Item = &'a T> {
        let word_count =
            other.map_or(self.data.items.len().div_ceil(64), |other| other.tombstones.len());
        let is_changed = move |&word: &usize| {
            other.is_none_or(|other| {
                other.tombstones[word] != self.tombstones.get(word).copied().unwrap_or(0)
            })
        };
        let indices = (0..word_count)
            .filter(is_changed)
            .flat_map(|word| 64 * word..self.data.items.len().min(64 * word + 64));
        let is_unshared =
            move |&index: &usize| other.is_none_or(|other| other.get(index).is_none());
        indices.filter(is_unshared).filter_map(|index| Some(self.get(index)?.1))
    }

    fn remove(&mut self, position: Position) -> Option<&T> {
        let index = self.data.positions.binary_search(&position).ok()?;
        self.get(index)?;
        self.tombstones.resize(self.data.items.len().div_ceil(64), 0);
        self.tombstones[index / 64] |= 1 << (index % 64);
        self.live_count -= 1;
        Some(&self.data.items[index])
    }
}

#[derive(Debug)]
pub struct IndexedList<T> {
    /// Largest first.
    segments: Vec<Segment<T>>,
    /// A copy of the items in order, made on demand if they are not already contiguous.
    flattened: OnceLock<Vec<T>>,
}

/// The items of a list whose conditions a check could meet. It iterates over them in order.
pub struct Candidates<'a, T> {
    /// For a contiguous list: its items, and the indices of the candidates.
    items: &'a [T],
    indices: CandidateSet,
    /// For any other list: the candidates, in reverse order.
    merged: SmallVec<(Position, &'a T), 8>,
}

impl<T> Default for Candidates<'_, T> {
    #[inline(always)]
    fn default() -> Self {
        Self { items: &[], indices: CandidateSet::default(), merged: SmallVec::new() }
    }
}

impl<'a, T> Iterator for Candidates<'a, T> {
    type Item = &'a T;

    #[inline(always)]
    fn next(&mut self) -> Option<&'a T> {
        match self.indices.next() {
            Some(index) => self.items.get(index),
            None => self.merged.pop().map(|(_, item)| item),
        }
    }
}

impl<T> Default for IndexedList<T> {
    fn default() -> Self {
        Self { segments: Vec::new(), flattened: OnceLock::new() }
    }
}

impl<T: ListItem> IndexedList<T> {
    pub fn len(&self) -> usize {
        self.segments.iter().map(|segment| segment.live_count).sum()
    }

    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.segments.is_empty()
    }

    /// Returns the items in no particular order.
    pub fn iter(&self) -> impl Iterator<Item = (Position, &T)> {
        self.segments.iter().flat_map(Segment::iter)
    }

    /// Returns the items that `other` does not share with this list. If one list was derived from the
    /// other, it takes time in proportion to the modification.
    pub fn iter_unshared<'a>(&'a self, other: &'a Self) -> impl Iterator<Item = &'a T> {
        self.segments.iter().flat_map(|segment| {
            let mut counterparts = other.segments.iter();
            segment
                .iter_unshared(counterparts.find(|other| Arc::ptr_eq(&other.data, &segment.data)))
        })
    }

    /// Returns whether each item has the position that [`Position::from_index`] gives it.
    pub fn has_default_positions(&self) -> bool {
        self.iter().zip(0..).all(|((position, _), index)| position == Position::from_index(index))
    }

    #[inline(always)]
    fn as_contiguous(&self) -> Option<&SegmentData<T>> {
        match &*self.segments {
            [segment] if segment.tombstones.is_empty() => Some(&segment.data),
            _ => None,
        }
    }

    pub fn as_slice(&self) -> &[T] {
        let flatten = || {
            let mut entries = Vec::from_iter(self.iter());
            entries.sort_by_key(|(position, _)| *position);
            entries.into_iter().map(|(_, item)| item.clone()).collect()
        };
        self.as_contiguous().map_or_else(|| self.flattened.get_or_init(flatten), |data| &data.items)
    }

    #[inline]
    pub fn find_by_name(&self, name: &str) -> Option<(Position, &T)> {
        let mut segments = self.segments.iter();
        segments.find_map(|segment| segment.get(*segment.data.indices_by_name.get(name)?))
    }

    /// Fills the empty `candidates` with the items whose conditions `check` could meet.
    #[inline(always)]
    pub fn find_candidates<'a>(
        &'a self,
        check: &NormalizedCheck<'_>,
        candidates: &mut Candidates<'a, T>,
    ) {
        match self.as_contiguous() {
            Some(data) => {
                candidates.items = &data.items;
                data.index.search(check, &mut candidates.indices);
            }
            None => self.merge_candidates(check, candidates),
        }
    }

    #[inline(never)]
    fn merge_candidates<'a>(
        &'a self,
        check: &NormalizedCheck<'_>,
        candidates: &mut Candidates<'a, T>,
    ) {
        for segment in &self.segments {
            let mut indices = CandidateSet::default();
            segment.data.index.search(check, &mut indices);
            candidates.merged.extend(indices.filter_map(|index| segment.get(index)));
        }
        candidates.merged.sort_unstable_by_key(|(position, _)| std::cmp::Reverse(*position));
    }

    /// Returns whether `is_match` is true for an item whose condition `check` could meet.
    #[inline(always)]
    pub fn has_match(&self, check: &NormalizedCheck<'_>, is_match: impl Fn(&T) -> bool) -> bool {
        if self.is_empty() {
            return false;
        }
        let mut candidates = Candidates::default();
        self.find_candidates(check, &mut candidates);
        candidates.any(is_match)
    }

    /// Returns a copy in which each position of `changes` has the new item, or none. It calls
    /// `count_item` with -1 for each item that it removes, and with 1 for each that it adds.
    pub fn with_changes(
        &self,
        changes: BTreeMap<Position, Option<T>>,
        mut count_item: impl FnMut(&T, isize),
    ) -> Self {
        let mut segments = self.segments.clone();
        let mut entries = Vec::new();
        for (position, item) in changes {
            if let Some(removed) = segments.iter_mut().find_map(|segment| segment.remove(position))
            {
                count_item(removed, -1);
            }
            if let Some(item) = item {
                count_item(&item, 1);
                entries.push((position, item));
            }
        }
        // A segment that is mostly tombstones is merged too, with all that follow it.
        let is_sparse = |segment: &Segment<T>| 2 * segment.live_count < segment.data.items.len();
        let dense_count = segments.iter().position(is_sparse).unwrap_or(segments.len());
        while let Some(last) = segments.last()
            && (segments.len() > dense_count
                || last.live_count < SEGMENT_RATIO * entries.len()
                || last.live_count + entries.len() <= MAX_PATH_INDEXED)
        {
            entries.extend(last.iter().map(|(position, item)| (position, item.clone())));
            segments.pop();
        }
        if !entries.is_empty() {
            segments.push(Segment::new(entries));
        }
        Self { segments, flattened: OnceLock::new() }
    }
}
