//! Finds the path patterns that a path matches, in time that does not depend on their number.

use foldhash::HashMap;

use super::index::{CandidateSet, Postings};

/// Up to this many children, comparing with each is faster than hashing.
const MAX_LINEAR_CHILDREN: usize = 8;

/// One segment of a pattern in the trie.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum TrieSegment<'a> {
    Literal(&'a str),
    /// `*` or `{name}`.
    Wildcard,
    /// `**`, which must be the last segment.
    Subtree,
}

#[derive(Debug, Default)]
pub struct PathTrie {
    /// The patterns that end here.
    exact: Postings,
    /// The patterns that end here with `**`.
    subtree: Postings,
    literal_children: Vec<(Box<str>, PathTrie)>,
    /// The index of each of `literal_children`.
    child_indices: HashMap<Box<str>, usize>,
    wildcard_child: Option<Box<PathTrie>>,
}

impl PathTrie {
    pub fn insert(&mut self, segments: &[TrieSegment<'_>], postings: Postings) {
        let mut node = self;
        for &segment in segments {
            node = match segment {
                TrieSegment::Subtree => return node.subtree = postings,
                TrieSegment::Wildcard => node.wildcard_child.get_or_insert_default(),
                TrieSegment::Literal(text) => {
                    let child_count = node.literal_children.len();
                    let index = *node.child_indices.entry(text.into()).or_insert(child_count);
                    if index == child_count {
                        node.literal_children.push((text.into(), Self::default()));
                    }
                    &mut node.literal_children[index].1
                }
            };
        }
        node.exact = postings;
    }

    /// Adds the patterns that match `path` to `found`. A wildcard matches an empty segment too.
    pub fn search(&self, mut path: &[u8], found: &mut CandidateSet) {
        let mut node = self;
        loop {
            found.insert(&node.subtree);
            let Some((_slash, rest)) = path.split_first() else { return found.insert(&node.exact) };
            if node.literal_children.is_empty() && node.wildcard_child.is_none() {
                return;
            }
            let segment;
            (segment, path) =
                rest.split_at(rest.iter().position(|&byte| byte == b'/').unwrap_or(rest.len()));
            node = match (node.find_literal_child(segment), &node.wildcard_child) {
                (Some(literal), Some(wildcard)) => {
                    wildcard.search(path, found);
                    literal
                }
                (Some(child), None) => child,
                (None, Some(child)) => child,
                (None, None) => return,
            };
        }
    }

    #[inline(always)]
    fn find_literal_child(&self, segment: &[u8]) -> Option<&Self> {
        if self.literal_children.len() > MAX_LINEAR_CHILDREN {
            let index = self.child_indices.get(str::from_utf8(segment).ok()?)?;
            return Some(&self.literal_children[*index].1);
        }
        // Segments are short, so this is faster than a call to `memcmp`.
        let is_equal = |text: &str| {
            text.len() == segment.len()
                && text.bytes().zip(segment).all(|(left, &right)| left == right)
        };
        self.literal_children.iter().find(|(text, _)| is_equal(text)).map(|(_, child)| child)
    }
}
