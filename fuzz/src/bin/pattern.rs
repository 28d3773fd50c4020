//! Patterns match the same values as a backtracking reference matcher, with or without the index.
#![cfg_attr(fuzzing, no_main)]

use arbitrary::{Result, Unstructured};
use tidegate::Check;
use tidegate::policy::Match;
use tidegate_fuzz::{generate_text, is_denied_by, target};

const DICTIONARY: &str = "/|/a|/b|ab|*|/*|/**|{id}|/{id}|/..|/.|//|;|%2f|%2A|%41|%|É|é|İ|ß";
/// The reference matcher takes exponential time, so longer inputs are not compared.
const MAX_COMPARED_LENGTH: usize = 24;

target!(fuzz_pattern);

fn fuzz_pattern(input: &mut Unstructured<'_>) -> Result<()> {
    let attribute = *input.choose(&["path", "user"])?;
    let (pattern, value) = (generate_text(input, DICTIONARY)?, generate_text(input, DICTIONARY)?);
    let Ok(entry) = Match::new(attribute, [&pattern]) else { return Ok(()) };
    let is_denied = is_denied_by(&entry, &Check::new().with(attribute, &value));
    if pattern.len().max(value.len()) > MAX_COMPARED_LENGTH || value.trim().is_empty() {
        return Ok(());
    }
    let expected = if attribute == "user" {
        matches_glob(pattern.as_bytes(), value.as_bytes())
    } else if is_normalized(&pattern) && is_normalized(&value) {
        let [pattern, value] = [&pattern, &value].map(|path| path.to_lowercase());
        let [pattern, value] = [&pattern, &value].map(|path| Vec::from_iter(path.split('/')));
        matches_path(&pattern, &value)
    } else {
        return Ok(());
    };
    assert_eq!(is_denied, expected, "{attribute}: {pattern:?} against {value:?}");
    Ok(())
}

/// Returns whether `path` is normalized. The fuzz target `path` covers other paths.
fn is_normalized(path: &str) -> bool {
    path.starts_with('/')
        && path.trim() == path
        && !path.contains(['%', ';', '?', '#', 'İ'])
        && path.split('/').skip(1).all(|segment| !["", ".", ".."].contains(&segment))
}

fn matches_glob(pattern: &[u8], text: &[u8]) -> bool {
    match pattern {
        [] => text.is_empty(),
        [b'*', b'*', ..] => matches_glob(&pattern[1..], text),
        [b'*', rest @ ..] => (0..=text.len()).any(|skipped| matches_glob(rest, &text[skipped..])),
        [byte, rest @ ..] => text.first() == Some(byte) && matches_glob(rest, &text[1..]),
    }
}

fn matches_path(pattern: &[&str], path: &[&str]) -> bool {
    match (pattern, path) {
        (["**", rest @ ..], _) => {
            (0..=path.len()).any(|skipped| matches_path(rest, &path[skipped..]))
        }
        ([expected, rest @ ..], [segment, remaining_segments @ ..]) => {
            matches_segment(expected, segment) && matches_path(rest, remaining_segments)
        }
        _ => pattern.is_empty() && path.is_empty(),
    }
}

fn matches_segment(pattern: &str, segment: &str) -> bool {
    match pattern.split(['{', '}']).collect::<Vec<_>>()[..] {
        [before, _name, after] => {
            segment.len() > before.len() + after.len()
                && segment.starts_with(before)
                && segment.ends_with(after)
        }
        _ => matches_glob(pattern.as_bytes(), segment.as_bytes()),
    }
}
