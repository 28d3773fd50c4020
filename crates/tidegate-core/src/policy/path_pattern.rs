//! Patterns for paths: `*` within a segment, `**` across any number, and `{id}` to capture.

use std::borrow::Cow;

use super::attribute::fold;
use super::glob::{Glob, strip_affixes};
use super::path::{Form, Path, decode, normalize};
use super::path_trie::TrieSegment;
use crate::base::error::Invalid;

/// Searching and dropping a trie recurse once for each segment.
const MAX_TRIE_DEPTH: usize = 32;

/// How letter case is compared.
#[derive(Clone, Copy)]
pub enum Case {
    Ignored,
    Exact,
}

#[derive(Clone, Debug)]
pub struct PathPattern {
    pub text: Box<str>,
    /// Whether `text` is in its normal form.
    pub is_normal: bool,
    /// Each form of a path is matched against the same form of the pattern. Indexed by [`Form`].
    exact: [Segments; 2],
    folded: [Segments; 2],
}

#[derive(Clone, Debug)]
struct Segments {
    /// The leading segments that are literal text, which take one comparison.
    prefix: Box<str>,
    rest: Box<[Segment]>,
}

#[derive(Clone, Debug)]
enum Segment {
    Text(Box<str>),
    Glob(Glob),
    Param { name: Box<str>, before: Box<str>, after: Box<str> },
    Any,
}

impl PathPattern {
    pub fn new(text: &str) -> Result<Self, Invalid> {
        let text = text.trim();
        let compile = || {
            if !text.starts_with('/') {
                let start =
                    if text.starts_with('*') && !text.starts_with("**") { "/**/" } else { "/" };
                return Err(format!("it must start with a slash, as in `{start}{text}`"));
            }
            if text.contains(['?', '#']) {
                return Err("a path has no query; match `query.NAME` for that".to_owned());
            }
            if text.ends_with("/.*") {
                return Err("patterns are not regular expressions; for anything below write `/**`"
                    .to_owned());
            }
            let normal = normalize(text);
            Ok(Self {
                text: text.into(),
                is_normal: normal == text,
                exact: [Segments::new(&normal)?, Segments::new(text)?],
                folded: [Segments::new(&fold(&normal))?, Segments::new(&fold(text))?],
            })
        };
        compile().map_err(|cause| Invalid::new(format!("path `{}`: {cause}", text.escape_debug())))
    }

    /// Returns whether one form of `path` matches.
    #[inline(always)]
    pub fn matches(&self, path: &Path<'_>, form: Form, case: Case) -> bool {
        let (segments, text) = match case {
            Case::Ignored => (&self.folded, path.folded(form)),
            Case::Exact => (&self.exact, path.exact(form)),
        };
        segments[form as usize].match_path(text, |_, _| {})
    }

    /// Returns the value of `{param_name}` in a matching form of `path`, decoded and in its original case.
    pub fn get_param<'a>(
        &self,
        path: &'a Path<'_>,
        form: Form,
        param_name: &str,
    ) -> Option<Cow<'a, str>> {
        let mut found = None;
        self.folded[form as usize].match_path(path.folded(form), |segment, rest| {
            if let Segment::Param { name, before, after } = segment
                && name.eq_ignore_ascii_case(param_name)
            {
                found = Some((
                    rest.matches('/').count(),
                    before.chars().count(),
                    after.chars().count(),
                ));
            }
        });
        let (from_end, before, after) = found?;
        let mut value = path.exact(form).rsplit('/').nth(from_end)?.chars();
        value.by_ref().take(before).count();
        value.by_ref().rev().take(after).count();
        Some(if form == Form::Raw { decode(value.as_str()) } else { value.as_str().into() })
    }

    /// Returns the pattern's folded segments, unless a trie cannot represent them exactly.
    pub fn to_trie_segments<'a>(&'a self) -> Option<Vec<TrieSegment<'a>>> {
        let Segments { prefix, rest } = &self.folded[Form::Normal as usize];
        let convert_segment = |(index, segment): (usize, &'a Segment)| match segment {
            Segment::Text(text) => Some(TrieSegment::Literal(text)),
            Segment::Glob(glob) if glob.literals().next().is_none() => Some(TrieSegment::Wildcard),
            Segment::Param { before, after, .. } if before.is_empty() && after.is_empty() => {
                Some(TrieSegment::Wildcard)
            }
            Segment::Any if index + 1 == rest.len() => Some(TrieSegment::Subtree),
            _ => None,
        };
        let literals = prefix.split('/').skip(1).map(|text| Some(TrieSegment::Literal(text)));
        let segments: Vec<_> =
            literals.chain(rest.iter().enumerate().map(convert_segment)).collect::<Option<_>>()?;
        (self.is_normal && segments.len() <= MAX_TRIE_DEPTH).then_some(segments)
    }

    /// Returns substrings that a matching path contains, in one of its folded forms.
    pub fn list_substrings(&self) -> Vec<String> {
        let Segments { prefix, rest } = &self.folded[Form::Normal as usize];
        let mut substrings = vec![prefix.to_string()];
        let mut literal_segments = String::new();
        for segment in rest.iter().chain([&Segment::Any]) {
            match segment {
                Segment::Text(text) => literal_segments.extend(["/", text]),
                _ => substrings.push(std::mem::take(&mut literal_segments)),
            }
            match segment {
                Segment::Glob(glob) => substrings.extend(glob.literals().map(String::from)),
                Segment::Param { before, after, .. } => {
                    substrings.extend([before, after].map(|affix| affix.to_string()));
                }
                _ => {}
            }
        }
        let raw_pattern = fold(&self.text);
        substrings.retain(|substring| substring.len() > 1 && raw_pattern.contains(substring));
        substrings
    }
}

impl Segments {
    fn new(pattern: &str) -> Result<Self, String> {
        let plain = pattern
            .find(['*', '{', '}', ':'])
            .map_or(pattern.len(), |at| pattern[..at].rfind('/').unwrap_or(0));
        let (prefix, rest) = pattern.split_at(plain);
        let rest = rest.split('/').skip(1).map(Segment::new).collect::<Result<_, _>>()?;
        Ok(Self { prefix: prefix.into(), rest })
    }

    /// Returns whether `path` matches. It calls `on_match` with each segment that matches, and the part
    /// of the path after it.
    #[inline(always)]
    fn match_path<'p>(&'p self, path: &str, on_match: impl FnMut(&'p Segment, &str)) -> bool {
        let Some((start, rest)) = path.split_at_checked(self.prefix.len()) else { return false };
        if rest.bytes().next().is_some_and(|byte| byte != b'/')
            || !(start.is_empty() || *start == *self.prefix)
        {
            return false;
        }
        match &*self.rest {
            [] => rest.is_empty(),
            [Segment::Any] => true,
            _ => self.match_segments(rest, on_match),
        }
    }

    /// On a mismatch the latest `**` takes one more segment. Earlier ones never need to, which bounds
    /// the work.
    fn match_segments<'p>(
        &'p self,
        mut rest: &str,
        mut on_match: impl FnMut(&'p Segment, &str),
    ) -> bool {
        let (mut segments, mut latest_any) = (&*self.rest, None);
        loop {
            match (segments, split_first_segment(rest)) {
                ([Segment::Any], _) | ([], None) => return true,
                ([Segment::Any, later @ ..], _) => {
                    (segments, latest_any) = (later, Some((later, rest)))
                }
                ([segment, later @ ..], Some((text, after))) if segment.matches(text) => {
                    on_match(segment, after);
                    (segments, rest) = (later, after);
                }
                _ => {
                    let Some((later, start)) = latest_any else { return false };
                    let Some((_, after)) = split_first_segment(start) else { return false };
                    (segments, rest, latest_any) = (later, after, Some((later, after)));
                }
            }
        }
    }
}

/// Splits `/a/b` into `a` and `/b`.
#[inline]
fn split_first_segment(path: &str) -> Option<(&str, &str)> {
    let path = path.strip_prefix('/')?;
    Some(path.split_at(path.bytes().position(|byte| byte == b'/').unwrap_or(path.len())))
}

impl Segment {
    fn new(text: &str) -> Result<Self, String> {
        if text == "**" {
            return Ok(Self::Any);
        }
        if text.contains("**") {
            return Err("`**` must be a whole segment, as in `/static/**/*.css`".to_owned());
        }
        if let Some(name) = text.strip_prefix(':') {
            return Err(format!("write a parameter as `{{{name}}}`"));
        }
        if !text.contains(['{', '}']) {
            return Ok(if text.contains('*') {
                Self::Glob(Glob::new(text))
            } else {
                Self::Text(text.into())
            });
        }
        let (before, rest) = text.split_once('{').unwrap_or_default();
        let (name, after) = rest.split_once('}').unwrap_or_default();
        let is_word =
            !name.is_empty() && name.chars().all(|c| c.is_alphanumeric() || "_-".contains(c));
        if !is_word || [before, after].iter().any(|affix| affix.contains(['{', '}', '*'])) {
            return Err(
                "a segment takes one `{name}` or `*`; for the rest of a path write `**`".to_owned()
            );
        }
        Ok(Self::Param { name: name.into(), before: before.into(), after: after.into() })
    }

    #[inline]
    fn matches(&self, text: &str) -> bool {
        match self {
            Self::Text(expected) => **expected == *text,
            Self::Glob(glob) => glob.matches(text),
            Self::Param { before, after, .. } => {
                strip_affixes(text, before, after).is_some_and(|value| !value.is_empty())
            }
            Self::Any => true,
        }
    }
}
