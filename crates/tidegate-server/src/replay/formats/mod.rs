//! Recognizes and parses one line of a log. A line that fits no format is an error, never a guess.

mod common;
mod custom;
mod field;
mod json;
mod request;
mod template;
mod time;
mod w3c;
mod wrapper;

use std::borrow::Cow;

pub use custom::CustomFormat;
use request::RequestBuilder;
pub use request::{Client, LoggedRequest};
use template::Template;
use w3c::Columns;
use wrapper::{Unwrapped, Unwrapper};

/// Why a line was not read. It never quotes the line, which may contain a secret.
pub type Cause = Cow<'static, str>;
/// Returns the time of a line that is a `/check` body.
pub type ParseCheckTime = fn(&str) -> Result<i64, String>;

/// As in Compose around a timestamp around syslog.
const MAX_WRAPPERS: usize = 4;
const UNKNOWN_FORMAT: &str =
    "the line is neither JSON nor in a known access log format; describe it with --format";
/// Istio's format is before Envoy's, which it extends.
const BUILT_IN_TEMPLATES: [&str; 4] = [
    // Istio
    r#"[$time_iso8601] "$request" $status $_ $_ $_ "$_" $_ $_ $_ $_ "$http_x_forwarded_for" "$http_user_agent" "$_" "$host" "$_" $_ $_ $_ $remote_addr $_"#,
    // Envoy
    r#"[$time_iso8601] "$request" $status $_ $_ $_ $_ $_ "$http_x_forwarded_for" "$http_user_agent" "$_" "$host" "$_""#,
    // HAProxy's `option httplog` and `option httpslog`
    r#"$remote_addr:$remote_port [$time_local] $_ $_/$_ $_/$_/$_/$_/$_ $status $_ "$request"$_"#,
    // AWS Application Load Balancer
    r#"$_ $time_iso8601 app/$_ $remote_addr:$remote_port $_ $_ $_ $_ $status $_ $_ $_ "$request" "$http_user_agent"$_"#,
];

pub struct Entry {
    /// In epoch milliseconds.
    pub time_ms: i64,
    pub content: Content,
}

pub enum Content {
    /// The text of a `/check` body.
    Check(Box<str>),
    Request(LoggedRequest),
}

/// The parser of one log, which remembers its `#Fields` directive and its split lines.
pub struct LineParser {
    custom_format: Option<CustomFormat>,
    templates: [Template; 4],
    columns: Option<Columns>,
    parse_check_time: ParseCheckTime,
    /// Whether the last JSON line was a `/check` body. Trying the same kind first avoids parsing twice.
    expects_check: bool,
    reads_headers: bool,
    builder: RequestBuilder,
    unwrapper: Unwrapper,
}

impl LineParser {
    /// Unless `reads_headers` is set, the parser may omit the Referer and User-Agent headers.
    pub fn new(
        custom_format: Option<CustomFormat>,
        reads_headers: bool,
        parse_check_time: ParseCheckTime,
    ) -> Self {
        let compile = |text| Template::compile(text, false).expect("the template is valid");
        Self {
            custom_format,
            templates: BUILT_IN_TEMPLATES.map(compile),
            columns: None,
            parse_check_time,
            expects_check: true,
            reads_headers,
            builder: RequestBuilder::default(),
            unwrapper: Unwrapper::default(),
        }
    }

    /// Returns `None` for a blank line, a directive, or a part of a line that continues later.
    pub fn parse(&mut self, line: &str) -> Result<Option<Entry>, Cause> {
        if line.bytes().take(4).any(|byte| byte == 0) {
            return Err("the line is not UTF-8 text".into());
        }
        if memchr::memchr(b'\r', line.trim_ascii().as_bytes()).is_some() {
            return Err("the lines end in CR alone; convert them to LF".into());
        }
        self.parse_wrapped(line, 0)
    }

    /// Returns whether a container runtime's split line still lacks its last part.
    pub fn has_incomplete_line(&self) -> bool {
        self.unwrapper.has_parts()
    }

    fn parse_wrapped(&mut self, line: &str, depth: usize) -> Result<Option<Entry>, Cause> {
        let text = line.trim_start_matches('\u{feff}').trim();
        if text.is_empty() || self.read_directive(text)? {
            return Ok(None);
        }
        let cause = match self.parse_bare(text) {
            Ok(entry) => return Ok(Some(entry)),
            Err(cause) => cause,
        };
        if depth == MAX_WRAPPERS {
            return Err(cause);
        }
        match self.unwrapper.remove_wrapper(line.trim_start_matches('\u{feff}').trim_start())? {
            Some(Unwrapped::Line(inner)) => self.parse_wrapped(&inner, depth + 1),
            Some(Unwrapped::Part) => Ok(None),
            None => Err(cause),
        }
    }

    /// Returns whether `text` is a directive of the W3C extended format.
    fn read_directive(&mut self, text: &str) -> Result<bool, Cause> {
        let Some((name, value)) = w3c::split_directive(text) else { return Ok(false) };
        if name == "Fields" {
            // After an invalid directive, the previous columns must not apply.
            self.columns = None;
            self.columns = Some(Columns::parse(value)?);
        }
        Ok(true)
    }

    fn parse_bare(&mut self, text: &str) -> Result<Entry, Cause> {
        if wrapper::is_docker_json(text) {
            return Err(UNKNOWN_FORMAT.into());
        }
        let builder = &mut self.builder;
        if let Some(format) = &self.custom_format {
            return format.parse(text, builder);
        }
        if text.starts_with('{') {
            return self.parse_json(text);
        }
        if let Some(columns) = &self.columns
            && let Some(result) = columns.parse_line(text, builder)
        {
            return result;
        }
        let mut cause = match common::parse_line(text, self.reads_headers, builder) {
            Some(Ok(entry)) => return Ok(entry),
            Some(Err(cause)) => Some(cause),
            None => None,
        };
        for template in &self.templates {
            match template.parse_line(text, builder) {
                Some(Ok(entry)) => return Ok(entry),
                Some(Err(other)) => cause = cause.or(Some(other)),
                None => {}
            }
        }
        Err(cause.unwrap_or_else(|| w3c::explain_line(text).unwrap_or(UNKNOWN_FORMAT).into()))
    }

    fn parse_json(&mut self, text: &str) -> Result<Entry, Cause> {
        let parse_check_time = self.parse_check_time;
        let parse_check = || -> Result<Entry, String> {
            let time_ms = parse_check_time(text)?;
            Ok(Entry { time_ms, content: Content::Check(text.into()) })
        };
        if self.expects_check
            && let Ok(entry) = parse_check()
        {
            return Ok(entry);
        }
        let result = json::parse_known_format(text, &mut self.builder);
        self.expects_check = result.is_none();
        result.unwrap_or_else(|| parse_check().map_err(|error| json::explain_line(text, error)))
    }
}
