//! Names the causes of errors that are hard to see in a file.

use super::node::{Node, Result};
use super::{ConfigError, SourceText};
use crate::policy::Policy;

/// Characters that come with text copied from a web page or a word processor.
const INVISIBLE_CHARACTERS: [(char, &str); 5] = [
    ('\u{a0}', "a no-break space (U+00A0)"),
    ('\u{202f}', "a narrow no-break space (U+202F)"),
    ('\u{200b}', "a zero-width space (U+200B)"),
    ('\u{2060}', "a word joiner (U+2060)"),
    ('\u{3000}', "an ideographic space (U+3000)"),
];

/// Adds a note to `error` if `text` has an invisible character that may have caused it.
pub fn note_invisible_character(error: ConfigError, text: &str) -> ConfigError {
    let Some((error_line, _)) = error.position() else { return error };
    if INVISIBLE_CHARACTERS.iter().any(|(_, name)| error.message().contains(name)) {
        return error;
    }
    let find_in_line = |(line_number, line): (u64, &str)| {
        let content = line.split('#').next()?;
        INVISIBLE_CHARACTERS.iter().find_map(|&(character, name)| {
            let (before, _) = content.split_once(character)?;
            // On another line, only a character that replaces YAML's own whitespace matters.
            let is_structural = before.trim().is_empty() || before.ends_with([':', '-', ',']);
            (is_structural || line_number == error_line).then_some((line_number, name))
        })
    };
    match (1..).zip(text.lines()).find_map(find_in_line) {
        Some((line_number, name)) => error.with_note(format_args!(
            "line {line_number} has {name}, which YAML does not treat as a space"
        )),
        None => error,
    }
}

/// Rejects a scalar that starts or ends with an invisible character, as it would never match.
pub fn reject_invisible_padding(node: &Node) -> Result<()> {
    let text = node.text().unwrap_or_default();
    let is_padding =
        |(character, _): &&(char, _)| text.starts_with(*character) || text.ends_with(*character);
    match INVISIBLE_CHARACTERS.iter().find(is_padding) {
        Some((_, name)) => {
            Err(node.error(format_args!("the text starts or ends with {name}; remove it")))
        }
        None => Ok(()),
    }
}

/// Returns the number of the first line of the rules file of `policy` that is not in Unicode's
/// composed form. A line with `lower(…)` is skipped, because that composes its patterns.
#[doc(hidden)]
pub fn find_decomposed_line(policy: &Policy) -> Option<usize> {
    let lines = SourceText::from_policy(policy)?.text.lines();
    let mut contents = lines.map(|line| line.split('#').next().unwrap_or_default());
    let is_decomposed = |content: &str| {
        !content.is_ascii()
            && !unicode_normalization::is_nfc(content)
            && !content.contains("lower(")
    };
    contents.position(is_decomposed).map(|index| index + 1)
}

/// Rejects a Kubernetes manifest, which is often mistaken for the rules file that it contains.
pub fn reject_kubernetes_manifest(root: &Node) -> Result<()> {
    let entries = root.entries().unwrap_or_default();
    let has_key = |name| entries.iter().any(|(key, _)| key.text() == Ok(name));
    if has_key("apiVersion") && has_key("kind") {
        return Err(root.error(
            "this is a Kubernetes manifest, not a rules file; for a ConfigMap, pass the text \
             under `data`, as in `yq '.data[]' configmap.yaml > tidegate.yaml`",
        ));
    }
    Ok(())
}
