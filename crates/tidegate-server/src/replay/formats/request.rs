//! The HTTP request that a line records, and the builder that every format fills.

use std::net::IpAddr;

use tidegate::internal::parse_address;

use super::field::Field;
use super::time::TimeParser;
use super::{Cause, Content, Entry};

pub const FORWARDED_FOR: &str = "x-forwarded-for";
const NO_REQUEST: &str = "the line has no request, such as `GET /path`";

/// A field that any format may have.
#[derive(Clone, Copy, PartialEq)]
pub enum Part {
    Address,
    User,
    Host,
    /// The method, the target and the protocol.
    RequestLine,
    Method,
    /// The path and the query.
    Target,
    Path,
    Query,
}

/// A range of a request's text.
#[derive(Clone, Copy, Default)]
pub struct Span(u32, u32);

impl Span {
    fn slice(self, text: &str) -> &str {
        &text[self.0 as usize..self.1 as usize]
    }

    fn is_empty(self) -> bool {
        self.0 == self.1
    }

    /// Splits before the byte at `index`, and skips `gap` bytes there.
    fn split(self, index: usize, gap: usize) -> (Self, Self) {
        let end = self.0 + index as u32;
        (Self(self.0, end), Self(self.1.min(end + gap as u32), self.1))
    }
}

/// The sender of a request, as the log records it.
#[derive(Clone, Copy, Default)]
pub enum Client {
    #[default]
    Absent,
    /// A host name or a Unix socket.
    Name(Span),
    Peer(IpAddr),
    /// The peer and a forwarded address, in an unknown order.
    Either([IpAddr; 2]),
}

/// An absent value is empty.
#[derive(Default)]
pub struct LoggedRequest {
    text: Box<str>,
    method: Span,
    target: Span,
    host: Span,
    user: Span,
    /// The name and the value of each other attribute that the format has.
    attributes: Box<[(Span, Span)]>,
    pub client: Client,
    pub status: Option<u16>,
    pub cost: Option<u64>,
    /// Whether the target has the backslash escapes of nginx or Apache.
    pub is_escaped: bool,
    pub is_common_format: bool,
    /// Whether a header that is not in the line was not in the request.
    pub has_all_headers: bool,
}

impl LoggedRequest {
    pub fn get_text(&self, span: Span) -> &str {
        span.slice(&self.text)
    }

    pub fn method(&self) -> &str {
        self.get_text(self.method)
    }

    pub fn target(&self) -> &str {
        self.get_text(self.target)
    }

    pub fn host(&self) -> &str {
        self.get_text(self.host)
    }

    pub fn user(&self) -> &str {
        self.get_text(self.user)
    }

    /// Returns the values of the attribute `name` in `family`, which is `header.` or empty.
    pub fn iter_values(&self, family: &str, name: &str) -> impl Iterator<Item = &str> {
        let attributes = self.attributes.iter();
        let matching =
            attributes.filter(move |(other, _)| is_same_name(self.get_text(*other), family, name));
        matching.map(|&(_, value)| self.get_text(value))
    }
}

fn is_same_name(full_name: &str, family: &str, name: &str) -> bool {
    full_name.strip_prefix(family).is_some_and(|member| member.eq_ignore_ascii_case(name))
}

#[derive(Default)]
pub struct RequestBuilder {
    /// The members that need no buffer.
    pub request: LoggedRequest,
    text: String,
    parts: [Span; Part::Query as usize + 1],
    attributes: Vec<(Span, Span)>,
    time_ms: Option<i64>,
    time_parser: TimeParser,
}

impl RequestBuilder {
    pub fn reset(&mut self) {
        self.request = LoggedRequest::default();
        self.text.clear();
        self.parts = Default::default();
        self.attributes.clear();
        self.time_ms = None;
    }

    fn push_text(&mut self, pieces: &[&str]) -> Span {
        let start = self.text.len() as u32;
        self.text.extend(pieces.iter().copied());
        Span(start, self.text.len() as u32)
    }

    pub fn set(&mut self, field: &Field, value: &str) -> Result<(), Cause> {
        match field {
            Field::Ignored => {}
            Field::Time => self.set_time(value)?,
            Field::Status => self.set_status(value)?,
            Field::Cost if value == "-" => {}
            Field::Cost => {
                let cost = value.parse().map_err(|_| "the cost is not a non-negative integer")?;
                self.request.cost = Some(cost);
            }
            Field::Part(part) => self.set_part(*part, value),
            Field::Cookie(_) if value == "-" => {}
            Field::Cookie(name) => self.add_header("cookie", &format!("{name}={value}")),
            Field::Attribute(name) => self.add_attribute("", name, value),
        }
        Ok(())
    }

    pub fn set_time(&mut self, value: &str) -> Result<(), Cause> {
        self.time_ms = Some(self.time_parser.parse(value)?);
        Ok(())
    }

    /// Proxies write `-`, `0`, `000` or `-1` if they sent no response.
    pub fn set_status(&mut self, value: &str) -> Result<(), Cause> {
        self.request.status = match value.parse::<i16>() {
            Ok(status @ 100..1000) => Some(status as u16),
            Ok(-1..100) => None,
            _ if value == "-" || value.is_empty() => None,
            _ => return Err("the status is not an HTTP status".into()),
        };
        Ok(())
    }

    /// Sets `part`, unless it already has a value.
    pub fn set_part(&mut self, part: Part, value: &str) {
        if self.parts[part as usize].is_empty() && (value != "-" || part == Part::RequestLine) {
            self.parts[part as usize] = self.push_text(&[value]);
        }
    }

    pub fn add_header(&mut self, name: &str, value: &str) {
        self.add_attribute("header.", name, value);
    }

    /// A `value` of `-` records that the format has the attribute, and that this request had none.
    fn add_attribute(&mut self, family: &str, name: &str, value: &str) {
        let name = self.push_text(&[family, name]);
        let value = self.push_text(&[if value == "-" { "" } else { value }]);
        self.attributes.push((name, value));
    }

    pub fn finish(&mut self) -> Result<Entry, Cause> {
        let time_ms = self.time_ms.ok_or("the line has no time")?;
        let (method, target) = self.find_method_and_target()?;
        let (authority, target) = self.split_absolute_url(target);
        if matches!(self.request.client, Client::Absent) {
            self.request.client = self.find_client()?;
        }
        let request = LoggedRequest {
            text: self.text.as_str().into(),
            method,
            target,
            host: authority.unwrap_or(self.parts[Part::Host as usize]),
            user: self.parts[Part::User as usize],
            attributes: self.attributes.as_slice().into(),
            ..std::mem::take(&mut self.request)
        };
        Ok(Entry { time_ms, content: Content::Request(request) })
    }

    /// Like [`finish`](Self::finish), for a format in which every line must have a request.
    pub fn finish_with_request(&mut self) -> Result<Entry, Cause> {
        let parts = [Part::RequestLine, Part::Target, Part::Path];
        if parts.iter().all(|&part| self.parts[part as usize].is_empty()) {
            return Err(NO_REQUEST.into());
        }
        self.finish()
    }

    fn find_method_and_target(&mut self) -> Result<(Span, Span), Cause> {
        let [.., line, mut method, mut target, path, query] = self.parts;
        if !line.is_empty() {
            let find_space =
                |span: Span| span.slice(&self.text).bytes().position(|byte| byte == b' ');
            (method, target) = line.split(find_space(line).ok_or(NO_REQUEST)?, 1);
            target = find_space(target).map_or(target, |index| target.split(index, 1).0);
            if ["", "-"].contains(&method.slice(&self.text)) || target.is_empty() {
                return Err(NO_REQUEST.into());
            }
        } else if target.is_empty() {
            target = path;
            if !path.is_empty() && !query.is_empty() && !path.slice(&self.text).contains('?') {
                let query = query.slice(&self.text).trim_start_matches('?');
                let joined = format!("{}?{query}", path.slice(&self.text));
                target = self.push_text(&[&joined]);
            }
        }
        // The other forms of a target are `*`, an absolute URL, and the `host:port` of CONNECT.
        let text = target.slice(&self.text);
        if text.is_empty() || text.starts_with(['/', '*']) || text.contains(':') {
            Ok((method, target))
        } else {
            Err(NO_REQUEST.into())
        }
    }

    /// Splits `https://host/path` into its authority and the rest.
    fn split_absolute_url(&mut self, target: Span) -> (Option<Span>, Span) {
        let text = target.slice(&self.text);
        if text.starts_with('/') {
            return (None, target);
        }
        let Some(scheme_length) = text.find("://") else { return (None, target) };
        let (_, rest) = target.split(scheme_length, "://".len());
        let text = rest.slice(&self.text);
        let (authority, path) = rest.split(text.find(['/', '?']).unwrap_or(text.len()), 0);
        if path.slice(&self.text).starts_with('/') {
            return (Some(authority), path);
        }
        let query = path.slice(&self.text).to_owned();
        (Some(authority), self.push_text(&["/", &query]))
    }

    fn find_client(&mut self) -> Result<Client, Cause> {
        let address = self.parts[Part::Address as usize];
        if address.is_empty() {
            return Ok(self.take_last_hop().map_or(Client::Absent, Client::Peer));
        }
        let text = address.slice(&self.text);
        match parse_address(text) {
            Some(peer) => Ok(Client::Peer(peer)),
            None if is_client_name(text) => Ok(Client::Name(address)),
            None => Err("the client's field is not one address or host name".into()),
        }
    }

    /// Without a field for the peer, the last hop of X-Forwarded-For is the nearest known sender.
    fn take_last_hop(&mut self) -> Option<IpAddr> {
        let is_forwarded_for =
            |name: Span| is_same_name(name.slice(&self.text), "header.", FORWARDED_FOR);
        let (_, hops) = self.attributes.iter_mut().rfind(|(name, _)| is_forwarded_for(*name))?;
        let (earlier_hops, last_hop) = match hops.slice(&self.text).rfind(',') {
            Some(index) => hops.split(index, 1),
            None => hops.split(0, 0),
        };
        let peer = parse_address(last_hop.slice(&self.text))?;
        *hops = earlier_hops;
        Some(peer)
    }
}

pub fn is_client_name(text: &str) -> bool {
    let is_name_byte = |byte: u8| byte.is_ascii_alphanumeric() || b".-_".contains(&byte);
    text == "unix:" || (!text.is_empty() && text.bytes().all(is_name_byte))
}
