//! Parses lines by a template of literal text and nginx's `$variables`.

use std::borrow::Cow;

use super::field::Field;
use super::request::{Part, RequestBuilder};
use super::{Cause, Entry};

/// The variables whose values usually contain spaces, with no fixed number of words.
const FREE_TEXT_VARIABLES: [&str; 3] = ["http_user_agent", "http_cookie", "http_authorization"];

#[derive(Clone)]
pub struct Template {
    prefix: String,
    variables: Vec<Variable>,
    has_json_escapes: bool,
}

#[derive(Clone)]
struct Variable {
    name: String,
    field: Field,
    /// The literal text up to the next variable.
    suffix: String,
}

impl Template {
    pub fn compile(text: &str, has_json_escapes: bool) -> Result<Self, String> {
        let text = text.replace("$uri$is_args$args", "$request_uri");
        let mut pieces = text.trim().split('$');
        let prefix = pieces.next().unwrap_or_default().to_owned();
        let mut variables: Vec<_> = pieces.map(Variable::parse).collect::<Result<_, _>>()?;
        for [variable, next] in variables.array_windows() {
            variable.check_boundary(next)?;
        }
        // Of several times, only `$msec` has milliseconds.
        if variables.iter().any(|variable| variable.name == "msec") {
            let other_times = variables.iter_mut().filter(|other| other.name.starts_with("time_"));
            other_times.for_each(|variable| variable.field = Field::Ignored);
        }
        if variables.iter().all(|variable| variable.field != Field::Time) {
            return Err("the format needs `$time_local`, `$time_iso8601` or `$msec`".into());
        }
        let has_json_escapes = has_json_escapes || prefix.starts_with('{');
        Ok(Self { prefix, variables, has_json_escapes })
    }

    /// Returns `None` unless `text` has the template's literal text.
    pub fn parse_line(
        &self,
        text: &str,
        builder: &mut RequestBuilder,
    ) -> Option<Result<Entry, Cause>> {
        let mut rest = text.strip_prefix(&self.prefix)?;
        let mut result = Ok(());
        builder.reset();
        builder.request.is_escaped = !self.has_json_escapes;
        for (index, variable) in self.variables.iter().enumerate() {
            let is_last = index + 1 == self.variables.len();
            let length = variable.find_end(rest, is_last)?;
            let value = &rest[..length];
            rest = &rest[length + variable.suffix.len()..];
            // At either end of the line, a variable would otherwise absorb unknown fields.
            let is_first_unbounded = index == 0 && self.prefix.is_empty();
            let is_last_unbounded =
                is_last && variable.suffix.is_empty() && variable.field != Field::Ignored;
            if (is_first_unbounded || is_last_unbounded) && variable.has_extra_words(value) {
                return None;
            }
            result = result.and_then(|()| builder.set(&variable.field, &self.unescape(value)));
        }
        rest.is_empty().then(|| result.and_then(|()| builder.finish()))
    }

    fn unescape<'a>(&self, value: &'a str) -> Cow<'a, str> {
        if !self.has_json_escapes || !value.contains('\\') {
            return value.into();
        }
        serde_json::from_str::<String>(&format!("\"{value}\"")).map_or(value.into(), Cow::Owned)
    }
}

impl Variable {
    /// Parses the text from after a `$` up to the next one.
    fn parse(text: &str) -> Result<Self, String> {
        let is_name_end = |next: char| !next.is_ascii_alphanumeric() && next != '_';
        let (name, suffix) = match text.strip_prefix('{').and_then(|rest| rest.split_once('}')) {
            Some(name_and_suffix) => name_and_suffix,
            None => text.split_at(text.find(is_name_end).unwrap_or(text.len())),
        };
        if name.is_empty() {
            return Err("a `$` has no variable name after it".into());
        }
        let name = name.to_owned();
        Ok(Self { field: Field::from_nginx_variable(&name), name, suffix: suffix.into() })
    }

    fn check_boundary(&self, next: &Self) -> Result<(), String> {
        let is_host_and_path = self.field == Field::Part(Part::Host)
            && matches!(next.field, Field::Part(Part::Target | Part::Path));
        let is_ambiguous = match self.suffix.as_str() {
            "" => !is_host_and_path,
            " " => FREE_TEXT_VARIABLES.contains(&self.name.as_str()),
            _ => false,
        };
        if is_ambiguous {
            return Err(format!(
                "a line does not show where `${}` ends and `${}` starts",
                self.name, next.name
            ));
        }
        Ok(())
    }

    /// Returns the number of spaces in every value.
    fn count_inner_spaces(&self) -> usize {
        match self.name.as_str() {
            "time_local" => 1,
            "request" => 2,
            _ => 0,
        }
    }

    fn has_extra_words(&self, value: &str) -> bool {
        let is_separator = |&(index, _): &(usize, &str)| !value[..index].ends_with(',');
        !FREE_TEXT_VARIABLES.contains(&self.name.as_str())
            && value.match_indices(" ").filter(is_separator).count() > self.count_inner_spaces()
    }

    /// Returns the length of the value at the start of `text`, which the suffix follows.
    fn find_end(&self, text: &str, is_last: bool) -> Option<usize> {
        let bytes = text.as_bytes();
        let Some(&first_byte) = self.suffix.as_bytes().first() else {
            return if is_last { Some(text.len()) } else { text.find('/') };
        };
        if self.suffix == ":" && self.field == Field::Part(Part::Address) {
            // An IPv6 address has colons too, so its port follows the last one.
            let is_address_end = |next: char| !next.is_ascii_hexdigit() && !".:[]".contains(next);
            return text[..text.find(is_address_end).unwrap_or(text.len())].rfind(':');
        }
        let is_escaped = |index: usize| {
            bytes[..index].iter().rev().take_while(|&&byte| byte == b'\\').count() % 2 == 1
        };
        let mut candidates = memchr::memchr_iter(first_byte, bytes)
            .filter(|&index| bytes[index..].starts_with(self.suffix.as_bytes()));
        match first_byte {
            b'"' => candidates.find(|&index| !is_escaped(index)),
            // nginx joins the items of a list with `, `, and those of `$upstream_…` also with ` : `.
            b' ' if self.suffix == " " => {
                let is_in_list = |index: usize| {
                    let (before, after) = text.split_at(index);
                    before.ends_with(',') || before.ends_with(" :") || after.starts_with(" : ")
                };
                candidates.filter(|&index| !is_in_list(index)).nth(self.count_inner_spaces())
            }
            _ => candidates.next(),
        }
    }
}
