//! Narrows many conditions down to the few that a check could meet, in time that hardly depends on
//! their number.
//!
//! Each condition is indexed under the rarest thing that it requires: a path pattern, a value, a substring
//! or a network.

use aho_corasick::{AhoCorasick, AhoCorasickKind};
use foldhash::{HashMap, HashSet};
use ipnet::IpNet;
use smallvec::SmallVec;

use super::attribute::{Attribute, Kind};
use super::key_display::compute_short_digest;
use super::matcher::{Match, Patterns};
use super::normalized_check::NormalizedCheck;
use super::path::Form;
use super::path_trie::{PathTrie, TrieSegment};

/// Up to this many conditions, testing each is faster than any index.
const MAX_UNINDEXED: usize = 2;
/// Up to this many conditions, only paths are worth indexing.
pub const MAX_PATH_INDEXED: usize = 16;
/// A DFA is faster than an NFA, but takes about 200 bytes for each byte of its patterns.
const MAX_DFA_PATTERN_BYTES: usize = 64 << 10;
/// Building an automaton takes time quadratic in its patterns, so more are split among several.
const MAX_PATTERNS_PER_AUTOMATON: usize = 16_384;

/// A set of indices of conditions.
#[derive(Clone, Debug, Default)]
pub struct Postings {
    /// A bit for each index below 64.
    low_mask: u64,
    high_indices: Vec<u32>,
}

impl Postings {
    fn insert(&mut self, index: u32) {
        match 1u64.checked_shl(index) {
            Some(bit) => self.low_mask |= bit,
            None => self.high_indices.push(index),
        }
    }
}

/// The result of a search. It iterates over its indices in ascending order.
#[derive(Default)]
pub struct CandidateSet {
    low_mask: u64,
    /// Sorted in descending order once the search is complete.
    high_indices: SmallVec<u32, 8>,
}

impl CandidateSet {
    #[inline(always)]
    pub fn insert(&mut self, postings: &Postings) {
        self.low_mask |= postings.low_mask;
        if !postings.high_indices.is_empty() {
            self.insert_high_indices(&postings.high_indices);
        }
    }

    #[inline(never)]
    fn insert_high_indices(&mut self, indices: &[u32]) {
        self.high_indices.extend_from_slice_copy(indices);
    }
}

impl Iterator for CandidateSet {
    type Item = usize;

    #[inline(always)]
    fn next(&mut self) -> Option<usize> {
        if self.low_mask == 0 {
            return self.high_indices.pop().map(|index| index as usize);
        }
        let index = self.low_mask.trailing_zeros();
        self.low_mask &= self.low_mask - 1;
        Some(index as usize)
    }
}

#[derive(Debug, Default)]
pub struct Index {
    unindexed: Postings,
    paths: Option<PathTrie>,
    /// Whether there are more conditions than [`MAX_PATH_INDEXED`], so that the fields below are used.
    is_large: bool,
    values: Vec<(Attribute, HashMap<String, Postings>)>,
    digests: Vec<(Attribute, HashMap<u64, Postings>)>,
    substrings: Vec<(Attribute, AhoCorasick, Vec<Postings>)>,
    networks: HashMap<IpNet, Postings>,
    prefix_lengths: Vec<u8>,
}

#[derive(Clone, PartialEq, Eq, Hash)]
enum IndexKey<'a> {
    Path(Vec<TrieSegment<'a>>),
    Value(&'a Attribute, &'a str),
    Digest(&'a Attribute, u64),
    Substring(&'a Attribute, String),
    Network(IpNet),
}

/// Returns, for each attribute of `condition` and each of its patterns, the keys that every match of
/// that pattern has.
fn list_index_keys(condition: &Match) -> impl Iterator<Item = Vec<Vec<IndexKey<'_>>>> {
    // These attributes get their values from the match itself.
    let is_indexable = |kind| ![Kind::Param, Kind::Route].contains(&kind);
    let indexable = condition.conditions.iter().filter(move |(name, _)| is_indexable(name.kind));
    indexable.enumerate().map(|(condition_index, (attribute, patterns))| {
        let to_key = |text: String| IndexKey::Substring(attribute, text);
        match patterns {
            Patterns::Path(paths) => (paths.iter())
                .map(|path| match path.to_trie_segments() {
                    Some(segments) if condition_index == 0 => vec![IndexKey::Path(segments)],
                    _ => path.list_substrings().into_iter().map(to_key).collect(),
                })
                .collect(),
            Patterns::Address(networks) => {
                networks.ranges().iter().map(|&network| vec![IndexKey::Network(network)]).collect()
            }
            Patterns::Text { values, globs, digests } => {
                let values = values.iter().map(|value| vec![IndexKey::Value(attribute, value)]);
                let substrings = globs
                    .iter()
                    .map(|glob| glob.literals().map(String::from).map(to_key).collect());
                let digests =
                    digests.iter().map(|&digest| vec![IndexKey::Digest(attribute, digest)]);
                values.chain(substrings).chain(digests).collect()
            }
        }
    })
}

impl Index {
    /// Also returns, for each condition, whether it is indexed by all the patterns of its first path. If
    /// so, being found proves that a path with only normal segments matches one of them.
    pub fn new<'a>(
        conditions: impl ExactSizeIterator<Item = &'a Match> + Clone,
    ) -> (Self, Vec<bool>) {
        let condition_count = conditions.len();
        let mut index = Self { is_large: condition_count > MAX_PATH_INDEXED, ..Self::default() };
        let mut use_counts = HashMap::<IndexKey<'_>, usize>::default();
        for key in conditions.clone().flat_map(list_index_keys).flatten().flatten() {
            *use_counts.entry(key).or_default() += 1;
        }
        let are_paths = |keys: &HashSet<_>| keys.iter().all(|key| matches!(key, IndexKey::Path(_)));
        let mut entries = HashMap::<IndexKey<'_>, Postings>::default();
        let mut are_paths_proven = Vec::new();
        for (condition, condition_index) in conditions.zip(0..) {
            let find_rarest = |keys: Vec<_>| keys.into_iter().min_by_key(|key| use_counts[key]);
            let choices = list_index_keys(condition)
                .filter_map(|patterns| patterns.into_iter().map(find_rarest).collect())
                .filter(|keys| {
                    index.is_large || (condition_count > MAX_UNINDEXED && are_paths(keys))
                });
            let get_max_count = |keys: &HashSet<_>| keys.iter().map(|key| use_counts[key]).max();
            let keys = choices.min_by_key(get_max_count);
            are_paths_proven.push(keys.as_ref().is_some_and(are_paths));
            match keys {
                Some(keys) => {
                    keys.into_iter()
                        .for_each(|key| entries.entry(key).or_default().insert(condition_index));
                }
                None => index.unindexed.insert(condition_index),
            }
        }
        index.insert_entries(entries);
        (index, are_paths_proven)
    }

    fn insert_entries(&mut self, entries: HashMap<IndexKey<'_>, Postings>) {
        let mut values = HashMap::<&Attribute, HashMap<String, Postings>>::default();
        let mut digests = HashMap::<&Attribute, HashMap<u64, Postings>>::default();
        let mut substrings = HashMap::<&Attribute, (Vec<String>, Vec<Postings>)>::default();
        for (key, postings) in entries {
            match key {
                IndexKey::Path(segments) => {
                    self.paths.get_or_insert_default().insert(&segments, postings)
                }
                IndexKey::Value(attribute, value) => {
                    values.entry(attribute).or_default().insert(value.into(), postings);
                }
                IndexKey::Digest(attribute, digest) => {
                    digests.entry(attribute).or_default().insert(digest, postings);
                }
                IndexKey::Substring(attribute, text) => {
                    substrings.entry(attribute).or_default().extend([(text, postings)]);
                }
                IndexKey::Network(network) => _ = self.networks.insert(network, postings),
            }
        }
        self.values.extend(values.into_iter().map(|(attribute, map)| (attribute.clone(), map)));
        self.digests.extend(digests.into_iter().map(|(attribute, map)| (attribute.clone(), map)));
        for (attribute, (texts, postings)) in substrings {
            let chunks = texts.chunks(MAX_PATTERNS_PER_AUTOMATON);
            for (texts, postings) in chunks.zip(postings.chunks(MAX_PATTERNS_PER_AUTOMATON)) {
                let is_small =
                    texts.iter().map(String::len).sum::<usize>() <= MAX_DFA_PATTERN_BYTES;
                let mut builder = AhoCorasick::builder();
                builder.prefilter(false).kind(is_small.then_some(AhoCorasickKind::DFA));
                let automaton =
                    builder.build(texts).expect("a rules file is far smaller than the limit");
                self.substrings.push((attribute.clone(), automaton, postings.to_vec()));
            }
        }
        let lengths: HashSet<u8> = self.networks.keys().map(IpNet::prefix_len).collect();
        self.prefix_lengths.extend(lengths);
    }

    /// Fills the empty set `found` with the conditions that `check` could meet.
    #[inline(always)]
    pub fn search(&self, check: &NormalizedCheck<'_>, found: &mut CandidateSet) {
        found.low_mask = self.unindexed.low_mask;
        if let (Some(trie), Some(path)) = (&self.paths, &check.path) {
            trie.search(path.folded(Form::Normal).as_bytes(), found);
            if !path.is_normal() {
                trie.search(path.folded(Form::Raw).as_bytes(), found);
            }
        }
        if self.is_large {
            self.search_attributes(check, found);
        }
    }

    fn search_attributes(&self, check: &NormalizedCheck<'_>, found: &mut CandidateSet) {
        let mut visit_all = |postings: Option<&Postings>| {
            postings.into_iter().for_each(|postings| found.insert(postings));
        };
        visit_all(Some(&self.unindexed));
        for (attribute, values) in &self.values {
            check.visit_values(attribute, |value| visit_all(values.get(value)));
        }
        for (attribute, digests) in &self.digests {
            check.visit_values(attribute, |value| {
                visit_all(digests.get(&compute_short_digest(value.as_bytes())));
            });
        }
        for (attribute, automaton, postings) in &self.substrings {
            let mut seen_patterns = SmallVec::<usize, 8>::new();
            let mut scan_text = |text: &str| {
                for found in automaton.find_overlapping_iter(text) {
                    let pattern = found.pattern().as_usize();
                    if let Err(insertion_index) = seen_patterns.binary_search(&pattern) {
                        seen_patterns.insert(insertion_index, pattern);
                        visit_all(postings.get(pattern));
                    }
                }
            };
            if let (Kind::Path, Some(path)) = (attribute.kind, &check.path) {
                scan_text(path.folded(Form::Normal));
                if !path.is_normal() {
                    scan_text(path.folded(Form::Raw));
                }
            } else {
                check.visit_values(attribute, scan_text);
            }
        }
        if let Some(address) = check.address {
            for network in self.prefix_lengths.iter().flat_map(|&bits| IpNet::new(address, bits)) {
                visit_all(self.networks.get(&network.trunc()));
            }
        }
        found.high_indices.sort_unstable_by(|left, right| right.cmp(left));
        found.high_indices.dedup();
    }
}
