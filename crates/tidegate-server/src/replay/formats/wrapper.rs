//! Removes what Docker, Compose, Kubernetes and syslog put around a line.

use std::borrow::Cow;

use serde::Deserialize;

use super::Cause;

/// Docker splits a longer line into parts of this size.
const DOCKER_PART_BYTES: usize = 16 << 10;
const MAX_JOINED_BYTES: usize = 1 << 20;
const MONTHS: [&str; 12] =
    ["Jan", "Feb", "Mar", "Apr", "May", "Jun", "Jul", "Aug", "Sep", "Oct", "Nov", "Dec"];

pub enum Unwrapped<'a> {
    Line(Cow<'a, str>),
    /// A part of a line, which a later one completes.
    Part,
}

#[derive(Default)]
pub struct Unwrapper {
    /// The parts of an incomplete line of standard output, and of standard error.
    parts: [String; 2],
}

#[derive(Deserialize)]
struct DockerLine {
    log: String,
    #[serde(default)]
    stream: String,
}

pub fn is_docker_json(text: &str) -> bool {
    text.strip_prefix('{').is_some_and(|rest| rest.trim_ascii_start().starts_with("\"log\""))
}

impl Unwrapper {
    pub fn has_parts(&self) -> bool {
        self.parts.iter().any(|parts| !parts.is_empty())
    }

    /// Removes the outermost wrapper of `line`. Returns `None` if it has none.
    pub fn remove_wrapper<'a>(&mut self, line: &'a str) -> Result<Option<Unwrapped<'a>>, Cause> {
        // A part may end in a space, so only the line break is removed.
        let line = line.trim_end_matches(['\r', '\n']);
        if is_docker_json(line) {
            let DockerLine { log, stream } =
                serde_json::from_str(line).map_err(|_| "the line is not valid Docker JSON")?;
            let is_partial = log.len() >= DOCKER_PART_BYTES && !log.ends_with('\n');
            return self.join_parts(&stream, log.into(), is_partial).map(Some);
        }
        if let Some((stream, is_partial, content)) = split_cri_prefix(line) {
            return self.join_parts(stream, content.into(), is_partial).map(Some);
        }
        let inner = strip_compose_prefix(line)
            .or_else(|| strip_kubectl_prefix(line))
            .or_else(|| strip_syslog_header(line));
        Ok(inner.map(|inner| Unwrapped::Line(inner.into())))
    }

    fn join_parts<'a>(
        &mut self,
        stream: &str,
        content: Cow<'a, str>,
        is_partial: bool,
    ) -> Result<Unwrapped<'a>, Cause> {
        let parts = &mut self.parts[usize::from(stream == "stderr")];
        if parts.is_empty() && !is_partial {
            return Ok(Unwrapped::Line(content));
        }
        if parts.len() <= MAX_JOINED_BYTES {
            parts.push_str(&content);
        }
        if is_partial {
            return Ok(Unwrapped::Part);
        }
        match std::mem::take(parts) {
            line if line.len() > MAX_JOINED_BYTES => Err("the line is longer than 1 MiB".into()),
            line => Ok(Unwrapped::Line(line.into())),
        }
    }
}

/// Splits `2030-01-31T12:00:00Z stdout F content`, as containerd and CRI-O write it.
fn split_cri_prefix(line: &str) -> Option<(&str, bool, &str)> {
    let (stream, rest) = strip_timestamp(line)?.split_once(' ')?;
    let (tag, content) = rest.split_once(' ').unwrap_or((rest, ""));
    let is_cri = matches!((stream, tag), ("stdout" | "stderr", "F" | "P"));
    is_cri.then_some((stream, tag == "P", content))
}

/// Strips `web-1  | `, as Compose and Swarm write it.
fn strip_compose_prefix(line: &str) -> Option<&str> {
    let is_name_character = |next: char| next.is_ascii_alphanumeric() || "-_.@".contains(next);
    let (name, rest) = line.split_once(' ')?;
    let is_name = name.contains(char::is_alphabetic) && name.chars().all(is_name_character);
    rest.trim_ascii_start().strip_prefix('|').filter(|_| is_name)
}

/// Strips the `[pod/name/container] ` of `kubectl logs --prefix`.
fn strip_kubectl_prefix(line: &str) -> Option<&str> {
    let (name, rest) = line.strip_prefix("[pod/")?.split_once(' ')?;
    name.ends_with(']').then_some(rest)
}

fn strip_timestamp(line: &str) -> Option<&str> {
    let (timestamp, rest) = line.split_once(' ')?;
    timestamp.parse::<jiff::Timestamp>().ok().map(|_| rest)
}

/// Strips a header of RFC 5424, RFC 3164, rsyslog or journalctl, or only the timestamp that
/// `docker logs` and `kubectl logs` add with `--timestamps`.
fn strip_syslog_header(line: &str) -> Option<&str> {
    if let Some((priority, rest)) = line.strip_prefix('<').and_then(|rest| rest.split_once('>')) {
        priority.parse::<u8>().ok()?;
        return rest.strip_prefix("1 ").map_or(Some(rest), strip_rfc_5424_fields);
    }
    if let Some(rest) = strip_timestamp(line) {
        return strip_host_and_tag(rest).or(Some(rest));
    }
    let rest = MONTHS.iter().find_map(|month| line.strip_prefix(month)?.strip_prefix(' '))?;
    let (day, rest) = rest.trim_ascii_start().split_once(' ')?;
    let (time, rest) = rest.split_once(' ')?;
    strip_host_and_tag(rest).filter(|_| day.parse::<u8>().is_ok() && time.contains(':'))
}

/// Strips `host program[pid]: `, in which the host and the process id are optional.
fn strip_host_and_tag(text: &str) -> Option<&str> {
    fn strip_tag(text: &str) -> Option<&str> {
        let (tag, rest) = text.split_once(' ')?;
        let program = tag.strip_suffix(':')?;
        // `unix:` and `2001:db8::` are clients, and `#Fields:` is a directive.
        (program != "unix" && !program.contains([':', '"', '#'])).then_some(rest)
    }
    strip_tag(text).or_else(|| strip_tag(text.split_once(' ')?.1))
}

/// Strips the time, host, program, process id, message id and structured data.
fn strip_rfc_5424_fields(text: &str) -> Option<&str> {
    let rest = text.splitn(6, ' ').nth(5)?;
    rest.strip_prefix("- ").or_else(|| {
        // Within a value, `]` is escaped.
        let mut ends =
            rest.match_indices("] ").filter(|&(index, _)| !rest[..index].ends_with('\\'));
        ends.next().filter(|_| rest.starts_with('[')).map(|(index, end)| &rest[index + end.len()..])
    })
}
