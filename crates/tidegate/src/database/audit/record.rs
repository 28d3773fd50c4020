//! A row of the audit log before it is written to the database.

use std::borrow::Cow;

use serde::{Deserialize, Serialize};

use crate::digest;

const MAX_TEXT_BYTES: usize = 256;
const TRUNCATION_MARK: &str = "…sha256:";
/// The bit that is set in the id of a stream of duplicates.
pub const DUPLICATE_BIT: i64 = 2;
pub const ALLOWED: &str = "allowed";

/// The order of the fields is part of the spool's format.
#[derive(Serialize, Deserialize)]
pub struct Record<'a> {
    pub at_ms: u64,
    /// Whether it is from an `audit: all` rule.
    pub is_complete: bool,
    /// How many decisions it represents. It is 0 for a duplicate: another rule's copy of a
    /// decision, which is visible only when filtering by that rule.
    pub times: u64,
    pub client: &'a str,
    pub rule: &'a str,
    /// [`ALLOWED`], or the reason for refusal.
    pub outcome: &'a str,
    /// A check, in JSON, that charges the same counters.
    pub request: &'a str,
}

impl<'a> Record<'a> {
    pub fn append_to(&self, batch: &mut Vec<u8>) {
        postcard::to_extend(self, batch).expect("serializing to memory cannot fail");
    }

    pub fn parse_batch(mut batch: &'a [u8]) -> impl Iterator<Item = Self> {
        std::iter::from_fn(move || {
            let (record, rest) = postcard::take_from_bytes(batch).ok()?;
            batch = rest;
            Some(record)
        })
    }
}

/// Returns the id of a stream: the rows with one client, rule and outcome. They are adjacent in the
/// index, so a page costs the same under any filter and for any number of rows.
pub fn compute_stream_id(
    client: &str,
    rule_hash: i64,
    is_duplicate: bool,
    is_allowed: bool,
) -> i64 {
    *compute_stream_range(client).start()
        | rule_hash
        | (i64::from(is_duplicate) * DUPLICATE_BIT)
        | i64::from(is_allowed)
}

pub fn compute_stream_range(client: &str) -> std::ops::RangeInclusive<i64> {
    let first = digest(client.as_bytes()) as i64 & !0xffff;
    first..=first | 0xffff
}

pub fn hash_rule(rule: &str) -> i64 {
    digest(rule.as_bytes()) as i64 & 0xfffc
}

/// Returns `text` in a form that every database can store and index. If it is too long or contains
/// NUL, it is truncated and followed by its digest.
pub fn to_storable(text: &str) -> Cow<'_, str> {
    if text.len() <= MAX_TEXT_BYTES && !text.contains('\0') {
        return text.into();
    }
    let prefix = text[..text.floor_char_boundary(200)].replace('\0', " ");
    format!("{prefix}{TRUNCATION_MARK}{:032x}", digest(text.as_bytes())).into()
}

/// If [`to_storable`] truncated `text`, returns its prefix and the digest of the original.
pub fn split_truncated(text: &str) -> Option<(&str, u128)> {
    let (prefix, digits) = text.rsplit_once(TRUNCATION_MARK)?;
    Some((prefix, u128::from_str_radix(digits, 16).ok().filter(|_| digits.len() == 32)?))
}
