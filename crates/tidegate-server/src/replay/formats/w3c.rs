//! The W3C extended log format of IIS and CloudFront, whose `#Fields` directive names the columns.

use std::borrow::Cow;

use percent_encoding::percent_decode_str;

use super::field::Field;
use super::request::{Part, RequestBuilder};
use super::{Cause, Entry};

const DIRECTIVES: [&str; 7] =
    ["Fields", "Version", "Software", "Date", "Start-Date", "End-Date", "Remark"];

pub struct Columns {
    fields: Vec<Field>,
    date_index: usize,
    time_index: usize,
}

/// Returns the name and the value of a directive.
pub fn split_directive(text: &str) -> Option<(&str, &str)> {
    text.strip_prefix('#')?.split_once(':').filter(|(name, _)| DIRECTIVES.contains(name))
}

/// Returns why a line that starts with a date and a time was not read.
pub fn explain_line(text: &str) -> Option<&'static str> {
    let [
        _,
        _,
        _,
        _,
        b'-',
        _,
        _,
        b'-',
        _,
        _,
        b' ' | b'\t',
        _,
        _,
        b':',
        _,
        _,
        b':',
        _,
        _,
        b' ' | b'\t',
        ..,
    ] = text.as_bytes()
    else {
        return None;
    };
    Some("the line does not match a preceding `#Fields:` line; for another format, use --format")
}

impl Columns {
    pub fn parse(directive: &str) -> Result<Self, Cause> {
        let names = Vec::from_iter(directive.split_whitespace());
        let find_column = |name| names.iter().position(|&other| other == name);
        let classify_column = |&name: &&str| match name {
            "c-ip" => Field::Part(Part::Address),
            "cs-username" => Field::Part(Part::User),
            "cs-method" => Field::Part(Part::Method),
            "cs-uri-stem" => Field::Part(Part::Path),
            "cs-uri-query" => Field::Part(Part::Query),
            "sc-status" => Field::Status,
            // In CloudFront's log, `cs(Host)` is the distribution's own domain name.
            "cs(Host)" if names.contains(&"x-host-header") => Field::Ignored,
            "x-host-header" | "cs-host" | "cs(Host)" => Field::Part(Part::Host),
            _ => match name.strip_prefix("cs(").and_then(|rest| rest.strip_suffix(')')) {
                Some(header) => Field::from_header(header),
                // IIS names a custom column as its administrator chose, usually after the header.
                None if name.starts_with(char::is_uppercase) || name == "x-forwarded-for" => {
                    Field::from_header(name)
                }
                None => Field::Ignored,
            },
        };
        Ok(Self {
            fields: names.iter().map(classify_column).collect(),
            date_index: find_column("date").ok_or("`#Fields:` has no `date`")?,
            time_index: find_column("time").ok_or("`#Fields:` has no `time`")?,
        })
    }

    /// Returns `None` unless `text` has a value for each column.
    pub fn parse_line(
        &self,
        text: &str,
        builder: &mut RequestBuilder,
    ) -> Option<Result<Entry, Cause>> {
        let is_cloudfront = text.contains('\t');
        let values = Vec::from_iter(text.split(if is_cloudfront { '\t' } else { ' ' }));
        if values.len() != self.fields.len() {
            return None;
        }
        let decode = if is_cloudfront { decode_cloudfront_value } else { decode_iis_value };
        let mut build_entry = || {
            builder.reset();
            // The format's times are always in UTC.
            builder
                .set_time(&format!("{}T{}Z", values[self.date_index], values[self.time_index]))?;
            for (field, value) in self.fields.iter().zip(&values) {
                builder.set(field, &decode(field, value))?;
            }
            builder.finish_with_request()
        };
        Some(build_entry())
    }
}

/// CloudFront percent-encodes some characters of every value, including `%` itself.
fn decode_cloudfront_value<'a>(field: &Field, value: &'a str) -> Cow<'a, str> {
    match field {
        Field::Part(Part::Path | Part::Query) => value.replace("%25", "%").into(),
        Field::Attribute(_) => percent_decode_str(value).decode_utf8_lossy(),
        _ => value.into(),
    }
}

/// IIS writes a space as `+`, and leaves a `+` as it is.
fn decode_iis_value<'a>(field: &Field, value: &'a str) -> Cow<'a, str> {
    match field {
        Field::Attribute(name) if name == "header.user-agent" => value.replace('+', " ").into(),
        Field::Attribute(_) => value.replace(",+", ", ").replace(";+", "; ").into(),
        _ => value.into(),
    }
}
