//! Renders user-supplied text, which may have any length and direction.

use std::fmt::Write;

use maud::{Html, html};

use crate::base::format::is_bidi_control;

/// Names of up to this many characters are not wrapped.
const MAX_UNWRAPPED_CHARS: usize = 12;

/// Renders a key, rule or plan in a table cell, so that a long one does not squeeze the other
/// columns.
pub fn render_name(text: &str) -> Html {
    let is_long = text.chars().nth(MAX_UNWRAPPED_CHARS).is_some();
    html! { bdi.long[is_long] title=[is_long.then_some(text)] { (text) } }
}

/// Serializes `page`, and replaces bidirectional control characters, which can disguise a name,
/// with their code points. Attributes and text areas are unchanged, because forms submit them.
pub fn finalize_html(page: Html) -> String {
    let page = page.into_string();
    let mut output = String::with_capacity(page.len());
    let mut is_visible = false;
    let mut tag = "";
    // Templates escape `<` and `>` in text, so each one here delimits a tag.
    for (offset, character) in page.char_indices() {
        match character {
            '<' => (tag, is_visible) = (&page[offset..], false),
            '>' => is_visible = !tag.starts_with("<textarea"),
            _ => {}
        }
        if is_visible && is_bidi_control(character) {
            let _ = write!(output, "[U+{:04X}]", u32::from(character));
        } else {
            output.push(character);
        }
    }
    output
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn bidi_controls_are_escaped_in_text_but_not_in_form_values() {
        let text = ">\u{202e}";
        assert_eq!(
            finalize_html(html! { p title=(text) { (text) } textarea { (text) } (text) }),
            "<p title=\"&gt;\u{202e}\">&gt;[U+202E]</p><textarea>&gt;\u{202e}</textarea>&gt;[U+202E]"
        );
    }
}
