//! The value of `--format`: an nginx `log_format`, or a mapping of JSON fields.

use std::str::FromStr;

use super::json::Mapping;
use super::request::RequestBuilder;
use super::template::Template;
use super::{Cause, Entry};

#[derive(Clone)]
pub enum CustomFormat {
    Template(Template),
    Mapping(Mapping),
}

impl CustomFormat {
    pub(super) fn parse(&self, text: &str, builder: &mut RequestBuilder) -> Result<Entry, Cause> {
        let result = match self {
            Self::Template(template) => template.parse_line(text, builder),
            Self::Mapping(mapping) => mapping.parse_line(text, builder),
        };
        result.unwrap_or(Err("the line does not match --format".into()))
    }
}

impl FromStr for CustomFormat {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let text = text.trim();
        if text.starts_with("log_format") || text.starts_with('\'') {
            return parse_directive(text).map(Self::Template);
        }
        if text.contains('$') {
            return Template::compile(text, false).map(Self::Template);
        }
        if text.starts_with('{') {
            return text.parse().map(Self::Mapping);
        }
        Err("expected an nginx log_format with `$variables`, in single quotes so that the shell \
             keeps them, or a JSON mapping such as {\"time\": \"ts\", \"ip\": \"client.address\"}; \
             the built-in formats need no --format"
            .into())
    }
}

/// Parses `log_format name escape=json 'text' 'more text';`, or only its quoted strings.
fn parse_directive(directive: &str) -> Result<Template, String> {
    let start = directive.find(['\'', '"']).ok_or("the log_format has no quoted text")?;
    let has_json_escapes = directive[..start].contains("escape=json");
    let mut template = String::new();
    let mut open_quote = None;
    let mut characters = directive[start..].chars();
    while let Some(character) = characters.next() {
        match (open_quote, character) {
            (None, '\'' | '"') => open_quote = Some(character),
            (None, '#') => _ = characters.find(|&next| next == '\n'),
            (None, _) if character == ';' || character.is_whitespace() => {}
            (None, _) => return Err("the log_format has text outside its quotes".into()),
            (Some(quote), _) if character == quote => open_quote = None,
            (Some(_), '\\') => match characters.next() {
                Some('t') => template.push('\t'),
                Some(escaped @ ('\'' | '"' | '\\')) => template.push(escaped),
                other => template.extend(['\\'].into_iter().chain(other)),
            },
            (Some(_), _) => template.push(character),
        }
    }
    if open_quote.is_some() {
        return Err("the log_format has no closing quote".into());
    }
    Template::compile(&template, has_json_escapes)
}
