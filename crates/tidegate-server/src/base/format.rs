//! Formatting of counts, timestamps and untrusted text for the commands, the API and the pages.

use tidegate::Millis;

/// Formats `count` with `noun`, as in `1 rule` or `10,000 rules`.
pub fn format_quantity(count: u64, noun: &str) -> String {
    format!("{} {noun}{}", indicatif::HumanCount(count), if count == 1 { "" } else { "s" })
}

/// Formats `error` and its causes on one line. It omits a cause that the previous message includes, as
/// the library's errors repeat their sources.
pub fn format_error(error: &anyhow::Error) -> String {
    let mut messages = Vec::from_iter(error.chain().map(ToString::to_string));
    let mut previous = String::new();
    messages
        .retain(|message| !std::mem::replace(&mut previous, message.clone()).contains(&**message));
    messages.join(": ")
}

/// Formats `time` as RFC 3339 in UTC with milliseconds, so that text order is chronological.
pub fn format_timestamp(time: Millis) -> String {
    let timestamp = jiff::Timestamp::from_millisecond(time.0 as i64);
    format!("{:.3}", timestamp.unwrap_or(jiff::Timestamp::MAX))
}

pub fn parse_timestamp(field: &str, text: &str) -> Result<Millis, String> {
    text.parse().map_err(|cause| format!("`{field}`: {cause}"))
}

/// Returns true for Unicode's invisible `Bidi_Control` characters, which can disguise a name.
pub fn is_bidi_control(character: char) -> bool {
    matches!(character, '\u{61c}' | '\u{200e}' | '\u{200f}' | '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

/// Returns true if `character` could control a terminal, reorder a line or end a YAML comment.
pub fn is_unsafe_to_print(character: char) -> bool {
    character.is_control()
        || is_bidi_control(character)
        || matches!(character, '\u{2028}' | '\u{2029}' | '\u{feff}' | '\u{fffe}' | '\u{ffff}')
}
