//! No encoding of a path bypasses its `deny` entry or its counter, or gains another path's
//! exemption.
#![cfg_attr(fuzzing, no_main)]

use std::sync::{Arc, LazyLock};

use arbitrary::{Result, Unstructured};
use percent_encoding::{percent_decode_str, percent_encode_byte};
use tidegate::Check;
use tidegate::config::Reader;
use tidegate::policy::{Match, Policy};
use tidegate_fuzz::{build_gate, decide, generate_text, is_denied_by, target};

const SEGMENTS: [&str; 8] = ["api", "login", "a.css", "é", "a b", "...", "7", "a:b"];
const SLASHES: [&str; 10] =
    ["/", "//", "/./", "/x/../", "/%2e/", "/x/%2E%2e/", "/x/..;y/", "/;y/", "%2f", "/x/..%2F"];
const PREFIXES: [&str; 5] = ["", " ", "/..", "http://example.com", "HTTPS://a@example.com:443"];
const SUFFIXES: [&str; 8] = ["", "/", ";v=1", "/.", "?next=/../x", "#/x", "?u=http://a/b", "\r\n"];
const DICTIONARY: &str = "/|/health|/api|/..|/.|;|%2f|%2e|%3b|%25|%ff|É|?|#";

static RULES: LazyLock<Arc<Policy>> = LazyLock::new(|| {
    let yaml = "
exempt: [{ path: /health/** }]
rules:
  - { name: path, by: path, limit: 1/1h }
  - { name: param, match: { path: '/**/{last}' }, by: param.last, limit: 1/1h }";
    Reader::default().yaml(yaml).unwrap().policy
});

target!(fuzz_path);

fn fuzz_path(input: &mut Unstructured<'_>) -> Result<()> {
    if input.arbitrary()? {
        assert_encoded_path_matches(input)
    } else {
        assert_normalization_matches_model(input)
    }
}

fn assert_encoded_path_matches(input: &mut Unstructured<'_>) -> Result<()> {
    let mut path = String::new();
    let mut pattern = String::new();
    let mut variant = input.choose(&PREFIXES)?.to_string();
    for index in 0..input.int_in_range(1..=4)? {
        let segment = *input.choose(&SEGMENTS)?;
        path.extend(["/", segment]);
        pattern.extend(["/", input.choose(&[segment, "*", "**", "{id}"])?]);
        variant.extend([if index == 0 { "/" } else { "" }, input.choose(&SLASHES)?]);
        for character in segment.chars() {
            match input.arbitrary()? {
                true => variant.extend(character.to_string().bytes().map(percent_encode_byte)),
                false => variant.push(character),
            }
        }
    }
    variant += input.choose(&SUFFIXES)?;
    let entry = Match::new("path", [&pattern]).unwrap();
    for variant in [&variant, &variant.to_uppercase()] {
        assert!(is_denied_by(&entry, &build_check(variant)), "{variant:?} bypasses {pattern}");
    }
    assert_same_counter(&variant, &path);
    Ok(())
}

fn assert_normalization_matches_model(input: &mut Unstructured<'_>) -> Result<()> {
    let variant = format!("/{}", generate_text(input, DICTIONARY)?);
    let raw_path = variant.trim().split(['?', '#']).next().unwrap();
    let decoded = percent_decode_str(raw_path).decode_utf8_lossy();
    let mut segments = Vec::new();
    for segment in decoded.split('/').map(|segment| segment.split(';').next().unwrap()) {
        match segment {
            "" | "." => {}
            ".." => drop(segments.pop()),
            _ => segments.push(segment),
        }
    }
    let is_exempt =
        segments.first() == Some(&"health") && raw_path.split('/').nth(1) == Some("health");
    let decision = decide(&build_gate(RULES.clone()), &build_check(&variant)).unwrap();
    assert_eq!(decision.rule().is_none(), is_exempt, "{variant:?}");
    if segments.first() != Some(&"health") {
        let encoded = String::from_iter(segments.join("/").bytes().map(percent_encode_byte));
        assert_same_counter(&variant, &format!("/{encoded}"));
    }
    Ok(())
}

fn build_check(path: &str) -> Check<'_> {
    Check::new().with("path", path)
}

fn assert_same_counter(variant: &str, path: &str) {
    let gate = build_gate(RULES.clone());
    assert!(decide(&gate, &build_check(variant)).unwrap().is_allowed());
    let second_decision = decide(&gate, &build_check(path).detail(true)).unwrap();
    let is_exhausted = second_decision.limits().iter().all(|limit| limit.decision.remaining() == 0);
    assert!(
        !second_decision.is_allowed() && is_exhausted,
        "{variant:?} is not counted as {path}: {second_decision:?}"
    );
}
