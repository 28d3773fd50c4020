//! Conditions on a request's attributes.

use super::attribute::{Attribute, Kind};
use super::glob::Glob;
use super::key_display::{compute_short_digest, parse_digest};
use super::normalized_check::{NormalizedCheck, Template};
use super::path::Form;
use super::path_pattern::{Case, PathPattern};
use crate::base::address::Networks;
use crate::base::error::Invalid;

/// Up to this many values, comparing with each is faster than a binary search.
const MAX_LINEAR_SEARCH: usize = 8;

/// Matches a request if every named attribute matches one of its patterns. The default names no
/// attribute, and matches every request.
///
/// A pattern is exact text in which `*` matches any characters. For `ip` it is an address or a range. In
/// a `path`, `*` stays within a segment, `**` spans any number of segments, and `{id}` sets `param.id`.
/// A digest as the audit log shows it, `sha256:` and 16 digits, matches the value that has that digest.
#[derive(Clone, Debug, Default)]
pub struct Match {
    /// The path's condition comes first, as it gives the others their `param.*`.
    pub(super) conditions: Vec<(Attribute, Patterns)>,
}

#[derive(Clone, Debug)]
pub(super) enum Patterns {
    Path(Vec<PathPattern>),
    Address(Networks),
    /// `values` and `digests` are sorted.
    Text {
        values: Vec<Box<str>>,
        globs: Vec<Glob>,
        digests: Vec<u64>,
    },
}

impl Match {
    /// Requires `attribute` to match one of `patterns`.
    ///
    /// # Errors
    ///
    /// Fails if `attribute` or a pattern is invalid, or if there is no pattern.
    pub fn new<P: AsRef<str>>(
        attribute: &str,
        patterns: impl IntoIterator<Item = P>,
    ) -> Result<Self, Invalid> {
        Self::default().and(attribute, patterns)
    }

    /// Also requires `attribute` to match one of `patterns`.
    ///
    /// # Errors
    ///
    /// Fails as [`new`](Self::new) does.
    pub fn and<P: AsRef<str>>(
        mut self,
        attribute: &str,
        patterns: impl IntoIterator<Item = P>,
    ) -> Result<Self, Invalid> {
        let attribute: Attribute = attribute.parse()?;
        let patterns = Vec::from_iter(patterns);
        if patterns.is_empty() {
            return Err(Invalid::new(format!(
                "`{attribute}` has no pattern, so nothing would match"
            )));
        }
        let texts = patterns.iter().map(P::as_ref);
        let patterns = match attribute.kind {
            Kind::Path => Patterns::Path(texts.map(PathPattern::new).collect::<Result<_, _>>()?),
            Kind::Ip => Patterns::Address(texts.map(str::parse).collect::<Result<_, _>>()?),
            _ => Patterns::parse_text(&attribute, texts)?,
        };
        let index = match attribute.kind {
            Kind::Path => self.conditions.partition_point(|(other, _)| other.kind == Kind::Path),
            _ => self.conditions.len(),
        };
        self.conditions.insert(index, (attribute, patterns));
        Ok(self)
    }

    pub(super) fn attributes(&self) -> impl Iterator<Item = &str> {
        self.conditions.iter().map(|(attribute, _)| &*attribute.name)
    }

    /// The lenient test, for conditions that limit or deny: either form of the path may match, in any
    /// letter case. Returns a result for each [`Form`].
    pub(super) fn match_each_form(&self, check: &NormalizedCheck<'_>) -> [Option<Template<'_>>; 2] {
        let match_form =
            |form| match_conditions(&self.conditions, check, None, form, Case::Ignored);
        let normal = match_form(Form::Normal);
        [normal, if self.are_forms_equivalent(check) { normal } else { match_form(Form::Raw) }]
    }

    /// The lenient test, given that the first condition holds and that the path is in its normal form.
    #[inline(always)]
    pub(super) fn matches_after_first(&self, check: &NormalizedCheck<'_>) -> bool {
        match &*self.conditions {
            [] | [_] => true,
            [_, rest @ ..] => {
                match_conditions(rest, check, None, Form::Normal, Case::Ignored).is_some()
            }
        }
    }

    pub(super) fn matches_leniently(&self, check: &NormalizedCheck<'_>) -> bool {
        self.match_each_form(check).iter().any(Option::is_some)
    }

    /// The strict test, for conditions that exempt: both forms of the path must match, in exact case.
    #[inline(always)]
    pub(super) fn matches_strictly(
        &self,
        check: &NormalizedCheck<'_>,
        outer: Template<'_>,
    ) -> bool {
        let matches_form =
            |form| match_conditions(&self.conditions, check, outer, form, Case::Exact).is_some();
        matches_form(Form::Normal) && matches_form(Form::Raw)
    }

    #[inline(always)]
    fn are_forms_equivalent(&self, check: &NormalizedCheck<'_>) -> bool {
        match (self.conditions.first(), &check.path) {
            (Some((_, Patterns::Path(patterns))), Some(path)) => {
                path.is_normal() && patterns.iter().all(|pattern| pattern.is_normal)
            }
            _ => true,
        }
    }
}

/// Returns `None` if a condition fails, and otherwise the innermost path pattern that matched.
fn match_conditions<'p>(
    conditions: &'p [(Attribute, Patterns)],
    check: &NormalizedCheck<'_>,
    mut template: Template<'p>,
    form: Form,
    case: Case,
) -> Option<Template<'p>> {
    for (attribute, patterns) in conditions {
        let is_match = match patterns {
            Patterns::Path(patterns) => {
                let path = check.path.as_ref()?;
                template = Some((
                    patterns.iter().find(|pattern| pattern.matches(path, form, case))?,
                    form,
                ));
                true
            }
            Patterns::Address(networks) => networks.contains(check.address?),
            Patterns::Text { values, globs, digests } => {
                check.has_value(attribute, template, |text| {
                    matches_text(text, values, globs, digests)
                })
            }
        };
        if !is_match {
            return None;
        }
    }
    Some(template)
}

#[inline(always)]
fn matches_text(text: &str, values: &[Box<str>], globs: &[Glob], digests: &[u64]) -> bool {
    let is_listed = if values.len() <= MAX_LINEAR_SEARCH {
        values.iter().any(|value| **value == *text)
    } else {
        values.binary_search_by(|value| (**value).cmp(text)).is_ok()
    };
    is_listed
        || globs.iter().any(|glob| glob.matches(text))
        || (!digests.is_empty()
            && digests.binary_search(&compute_short_digest(text.as_bytes())).is_ok())
}

impl Patterns {
    fn parse_text<'a>(
        attribute: &Attribute,
        patterns: impl Iterator<Item = &'a str>,
    ) -> Result<Self, Invalid> {
        let (mut values, mut globs, mut digests) = (Vec::<Box<str>>::new(), Vec::new(), Vec::new());
        for pattern in patterns {
            if attribute.accepts_digests()
                && let Some(digest) = parse_digest(pattern, "sha256")
            {
                digests.push(digest);
                continue;
            }
            let pattern = attribute.normalize(pattern);
            if pattern.trim().is_empty() {
                return Err(Invalid::new("a blank pattern matches nothing; `*` matches any value"));
            }
            if attribute.kind == Kind::Method && pattern.contains([',', '|', ' ']) {
                return Err(Invalid::new("write several methods as a list, such as `[GET, POST]`"));
            }
            match &*pattern {
                "GET" if attribute.kind == Kind::Method => {
                    values.extend(["GET".into(), "HEAD".into()]);
                }
                _ if pattern.contains('*') => globs.push(Glob::new(&pattern)),
                _ => values.push(pattern.into()),
            }
        }
        values.sort_unstable();
        digests.sort_unstable();
        Ok(Self::Text { values, globs, digests })
    }
}
