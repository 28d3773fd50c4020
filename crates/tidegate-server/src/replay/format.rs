//! Formats numbers and untrusted text for the reports.

use indicatif::HumanCount;

use crate::base::format::{format_quantity, is_unsafe_to_print};

const MAX_KEY_CHARS: usize = 100;

/// Escapes the characters of untrusted `text` that are unsafe to print.
pub fn escape_unprintable(text: &str) -> String {
    text.chars()
        .map(|character| {
            if is_unsafe_to_print(character) {
                character.escape_default().to_string()
            } else {
                character.into()
            }
        })
        .collect()
}

pub fn truncate_key(key: &str) -> String {
    let key = escape_unprintable(key);
    let ellipsis = if key.chars().count() > MAX_KEY_CHARS { "…" } else { "" };
    format!("{key:.MAX_KEY_CHARS$}{ellipsis}")
}

pub fn format_percentage(part: u64, total: u64) -> String {
    match 100.0 * part as f64 / total.max(1) as f64 {
        ..0.05 if part > 0 => "under 0.1%".to_owned(),
        percent => format!("{percent:.1}%"),
    }
}

/// Formats `count`, with a `+` if it is a lower bound.
pub fn format_count(count: u64, is_lower_bound: bool) -> String {
    format!("{}{}", HumanCount(count), if is_lower_bound { "+" } else { "" })
}

pub fn format_key_count(count: u64, is_lower_bound: bool) -> String {
    if is_lower_bound {
        format!("{} keys", format_count(count, true))
    } else {
        format_quantity(count, "key")
    }
}
