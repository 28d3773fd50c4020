//! The two forms of a request's path: as sent, and as a router may see it.

use std::borrow::Cow;

use percent_encoding::percent_decode_str;

use wide::i8x16;

use super::attribute::fold;

const CHUNK_SIZE: usize = 16;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Form {
    Normal,
    Raw,
}

pub struct Path<'a> {
    raw: &'a str,
    /// `None` for the common case: a path that is already normalized and in lower case.
    variants: Option<Box<PathVariants>>,
}

struct PathVariants {
    normal: String,
    folded_normal: String,
    folded_raw: String,
}

impl<'a> Path<'a> {
    #[inline(always)]
    pub fn new(target: &'a str) -> Self {
        match find_plain_path(target) {
            Some(raw) => Self { raw, variants: None },
            None => Self::with_variants(target),
        }
    }

    fn with_variants(target: &'a str) -> Self {
        let raw = strip_origin(target.trim().split(['?', '#']).next().unwrap_or_default());
        let variants = find_plain_path(raw).is_none().then(|| {
            let normal = normalize(raw);
            let (folded_normal, folded_raw) = (fold(&normal).into(), fold(raw).into());
            Box::new(PathVariants { normal, folded_normal, folded_raw })
        });
        Self { raw, variants }
    }

    /// Returns whether the path was sent in its normal form, and has no empty segment.
    #[inline(always)]
    pub fn has_only_normal_segments(&self) -> bool {
        self.is_normal() && self.raw.len() > 1
    }

    /// Returns whether the path was sent in its normal form.
    #[inline]
    pub fn is_normal(&self) -> bool {
        self.variants.as_ref().is_none_or(|variants| variants.normal == self.raw)
    }

    #[inline]
    pub fn exact(&self, form: Form) -> &str {
        match (&self.variants, form) {
            (Some(variants), Form::Normal) => &variants.normal,
            _ => self.raw,
        }
    }

    #[inline]
    pub fn folded(&self, form: Form) -> &str {
        match (&self.variants, form) {
            (Some(variants), Form::Normal) => &variants.folded_normal,
            (Some(variants), Form::Raw) => &variants.folded_raw,
            (None, _) => self.raw,
        }
    }
}

/// Returns `target` without its query, if that is a path in its normal form and in lower case.
#[inline(always)]
fn find_plain_path(target: &str) -> Option<&str> {
    let bytes = target.as_bytes();
    let [b'/', rest @ ..] = bytes else { return None };
    let special_index = match rest.len().checked_sub(CHUNK_SIZE) {
        // The last chunk overlaps the one before it.
        Some(last_start) => (0..rest.len().div_ceil(CHUNK_SIZE)).find_map(|index| {
            let start = last_start.min(index * CHUNK_SIZE);
            Some(start + find_special_byte(bytes[start..].first_chunk()?)?)
        }),
        None => {
            let mut padded = [b'a'; CHUNK_SIZE + 1];
            padded[..bytes.len()].copy_from_slice(bytes);
            find_special_byte(&padded)
        }
    };
    let path = match special_index {
        None => target,
        Some(index) if bytes[index] == b'?' => &target[..index],
        Some(_) => return None,
    };
    (path.len() == 1 || !path.ends_with('/')).then_some(path)
}

/// Returns the index of the first byte after `bytes[0]` that normalizing or folding could change.
#[inline(always)]
fn find_special_byte(bytes: &[u8; CHUNK_SIZE + 1]) -> Option<usize> {
    let load =
        |start: usize| i8x16::from_array(std::array::from_fn(|index| bytes[start + index] as i8));
    let splat = |byte: u8| i8x16::splat(byte as i8);
    let (previous, current) = (load(0), load(1));
    let is_equal = |byte| current.simd_eq(splat(byte));
    // The comparison is signed, so bytes that are not ASCII are less than any that is.
    let is_special = current.simd_lt(splat(b'&'))
        | (current.simd_gt(splat(b'A' - 1)) & current.simd_lt(splat(b'Z' + 1)))
        | is_equal(b'?')
        | is_equal(b';')
        | (previous.simd_eq(splat(b'/')) & (is_equal(b'/') | is_equal(b'.')));
    let mask = is_special.to_bitmask();
    (mask != 0).then(|| mask.trailing_zeros() as usize + 1)
}

/// Removes the scheme and authority, as a request line may have an absolute URL.
fn strip_origin(target: &str) -> &str {
    match target.split_once("://") {
        Some((scheme, rest)) if !scheme.contains('/') => {
            rest.find('/').map_or("/", |at| &rest[at..])
        }
        _ => target,
    }
}

pub fn decode(text: &str) -> Cow<'_, str> {
    percent_decode_str(text).decode_utf8_lossy()
}

/// Decodes once, collapses slashes and dot segments, and drops `;` parameters and a trailing slash.
pub fn normalize(path: &str) -> String {
    let mut normal = String::with_capacity(path.len() + 1);
    for segment in decode(path).split('/') {
        // Servlet containers route `/login;x` to `/login`, and `/data;.css` to `/data`.
        match segment.split_once(';').map_or(segment, |(name, _parameters)| name) {
            "" | "." => {}
            ".." => normal.truncate(normal.rfind('/').unwrap_or(0)),
            segment => normal.extend(["/", segment]),
        }
    }
    if normal.is_empty() {
        normal.push('/');
    }
    normal
}
