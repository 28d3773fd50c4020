//! Text patterns in which `*` matches any characters.

/// A pattern, stored as the literals between its stars.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Glob(Box<[Box<str>]>);

impl Glob {
    /// Parses `pattern`.
    pub fn new(pattern: &str) -> Self {
        Self(pattern.split('*').map(Box::from).collect())
    }

    /// Returns whether `text` matches. Matching each literal at its first occurrence never rules out a
    /// match, so there is no backtracking.
    #[inline]
    pub fn matches(&self, text: &str) -> bool {
        let [first, middle @ .., last] = &*self.0 else { return *self.0[0] == *text };
        let Some(inner) = strip_affixes(text, first, last) else { return false };
        let mut literals = middle.iter();
        literals.try_fold(inner, |rest, literal| Some(rest.split_once(&**literal)?.1)).is_some()
    }

    /// Returns the substrings that every match contains.
    pub fn literals(&self) -> impl Iterator<Item = &str> {
        self.0.iter().map(|literal| &**literal).filter(|literal| !literal.is_empty())
    }
}

/// Returns `text` without `prefix` and `suffix`, if it has both.
#[inline(always)]
pub fn strip_affixes<'a>(text: &'a str, prefix: &str, suffix: &str) -> Option<&'a str> {
    // An empty string has a dangling pointer, on which glibc's vector comparison takes 100 ns.
    let text = if prefix.is_empty() { text } else { text.strip_prefix(prefix)? };
    if suffix.is_empty() { Some(text) } else { text.strip_suffix(suffix) }
}
