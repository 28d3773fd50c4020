//! The common log format, and its extensions in Apache, nginx and Traefik:
//!
//! ```text
//! address ident user [17/May/2015:10:05:03 +0000] "GET /path HTTP/1.1" 200 512 "referer" "agent"
//! ```

use std::net::IpAddr;

use memchr::{memchr, memchr2, memrchr, memrchr2};
use tidegate::internal::parse_address;

use super::request::{Client, FORWARDED_FOR, Part, RequestBuilder, is_client_name};
use super::{Cause, Entry};

const UNKNOWN_FIELDS: &str =
    "the fields before the time are not `address ident user`; describe them with --format";

/// Returns `None` unless `text` has the shape `… [time] "`.
pub fn parse_line(
    text: &str,
    reads_headers: bool,
    builder: &mut RequestBuilder,
) -> Option<Result<Entry, Cause>> {
    let split_at_quote = |quote: usize| {
        Some((text[..quote].trim_ascii_end().strip_suffix(']')?, &text[quote + 1..]))
    };
    let (before, rest) = memchr::memchr_iter(b'"', text.as_bytes()).find_map(split_at_quote)?;
    let bracket = memrchr(b'[', before.as_bytes()).filter(|&index| index > 0)?;
    let mut build_entry = || {
        builder.reset();
        builder.request.is_common_format = true;
        builder.request.is_escaped = true;
        read_client_fields(before[..bracket].trim_ascii_end(), builder).ok_or(UNKNOWN_FIELDS)?;
        builder.set_time(&before[bracket + 1..])?;
        let (request_line, rest) = split_at_closing_quote(rest);
        builder.set_part(Part::RequestLine, request_line);
        read_response_fields(rest, reads_headers, builder);
        builder.finish_with_request()
    };
    Some(build_entry())
}

/// A field in which a client's address may be.
#[derive(Clone, Copy)]
enum Sender {
    Dash,
    Address(IpAddr),
    /// The value of X-Forwarded-For, with several hops.
    List,
    Other,
}

impl Sender {
    fn classify(field: &str) -> Self {
        match field {
            "-" => Self::Dash,
            _ if let Some(address) = parse_address(field) => Self::Address(address),
            _ if field.rsplit_once(',').and_then(|(_, hop)| parse_address(hop)).is_some() => {
                Self::List
            }
            _ => Self::Other,
        }
    }
}

/// Reads the fields before the time. Returns `None` if they have an unknown layout.
fn read_client_fields(text: &str, builder: &mut RequestBuilder) -> Option<()> {
    let (first, after_first) = split_field(text);
    let (second, after_second) = split_field(after_first);
    let identity = match [first, second].map(Sender::classify) {
        [_, sender @ (Sender::Address(_) | Sender::List)] if is_virtual_host(first) => {
            builder.set_part(Part::Host, first);
            set_sender(second, sender, builder)?;
            after_second
        }
        [Sender::Address(first), Sender::Address(second)] => {
            builder.request.client = Client::Either([first, second]);
            after_second
        }
        [Sender::Dash | Sender::List, Sender::Address(peer)] => {
            set_forwarded_client(peer, first, builder);
            after_second
        }
        [Sender::Address(peer), sender]
            if matches!(sender, Sender::List) || after_first == "- - -" =>
        {
            set_forwarded_client(peer, second, builder);
            after_second
        }
        [_, Sender::Address(_) | Sender::List] => return None,
        [sender, _] => {
            set_sender(first, sender, builder)?;
            after_first
        }
    };
    read_user(identity, builder)
}

fn set_sender(field: &str, sender: Sender, builder: &mut RequestBuilder) -> Option<()> {
    match sender {
        Sender::Dash => {}
        Sender::Address(peer) => builder.request.client = Client::Peer(peer),
        Sender::List => builder.add_header(FORWARDED_FOR, field),
        Sender::Other if is_client_name(field) => builder.set_part(Part::Address, field),
        Sender::Other => return None,
    }
    Some(())
}

fn set_forwarded_client(peer: IpAddr, forwarded_for: &str, builder: &mut RequestBuilder) {
    builder.request.client = Client::Peer(peer);
    builder.add_header(FORWARDED_FOR, forwarded_for);
}

/// Reads `ident user`. A user may contain spaces, but not what looks like further fields.
fn read_user(identity: &str, builder: &mut RequestBuilder) -> Option<()> {
    let (ident, user) = split_word(identity);
    if ident != "-" && !ident.bytes().all(|byte| byte.is_ascii_alphanumeric()) {
        return None;
    }
    let is_field = |word| !matches!(Sender::classify(word), Sender::Other);
    if user.contains(' ') && (ident != "-" || user.split(' ').any(is_field)) {
        return None;
    }
    if user != "\"\"" {
        builder.set_part(Part::User, user);
    }
    Some(())
}

/// Returns whether `field` is `host:port`, as in Apache's `vhost_combined`, or a domain name.
fn is_virtual_host(field: &str) -> bool {
    if let Some((host, port)) = field.rsplit_once(':') {
        return port.parse::<u16>().is_ok() && (is_client_name(host) || host.starts_with('['));
    }
    let is_alphabetic = |label: &str| label.bytes().all(|byte| byte.is_ascii_alphabetic());
    field == "localhost"
        || (is_client_name(field)
            && field.rsplit_once('.').is_some_and(|(_, tld)| is_alphabetic(tld)))
}

/// Reads ` status size "referer" "agent" "forwarded for"`, of which any suffix may be missing.
fn read_response_fields(text: &str, reads_headers: bool, builder: &mut RequestBuilder) {
    let (status, rest) = split_word(text.trim_ascii_start());
    // After anything but a status, the meaning of the fields is unknown.
    if builder.set_status(status).is_err() {
        return;
    }
    let last_hops = find_trailing_hops(rest);
    if !reads_headers && last_hops.is_none() {
        return;
    }
    let Some((referer, rest)) = split_quoted(split_word(rest).1) else { return };
    let Some((user_agent, rest)) = split_quoted(rest) else { return };
    if reads_headers {
        builder.add_header("referer", referer);
        builder.add_header("user-agent", user_agent);
    }
    // This is nginx's `main` format only if the hops are the next field.
    if let Some(hops) = last_hops.filter(|&hops| split_quoted(rest) == Some((hops, ""))) {
        builder.add_header(FORWARDED_FOR, hops);
    }
}

/// Returns the last field of `text` if it is quoted, and could be X-Forwarded-For. An address with a
/// port is more likely `$upstream_addr`.
fn find_trailing_hops(text: &str) -> Option<&str> {
    let before_quote = text.strip_suffix('"')?;
    let hops = &before_quote[memrchr(b'"', before_quote.as_bytes())? + 1..];
    let last_hop = &hops[memrchr2(b',', b' ', hops.as_bytes()).map_or(0, |index| index + 1)..];
    (hops == "-" || last_hop.parse::<IpAddr>().is_ok()).then_some(hops)
}

fn split_word(text: &str) -> (&str, &str) {
    match memchr(b' ', text.as_bytes()) {
        Some(index) => (&text[..index], text[index..].trim_ascii_start()),
        None => (text, ""),
    }
}

/// Like [`split_word`], but a space after a comma continues a list.
fn split_field(text: &str) -> (&str, &str) {
    let bytes = text.as_bytes();
    match memchr::memchr_iter(b' ', bytes).find(|&index| !bytes[..index].ends_with(b",")) {
        Some(index) => (&text[..index], text[index..].trim_ascii_start()),
        None => (text, ""),
    }
}

fn split_quoted(text: &str) -> Option<(&str, &str)> {
    text.trim_ascii_start().strip_prefix('"').map(split_at_closing_quote)
}

/// Splits around the first unescaped quote. A truncated line has none.
fn split_at_closing_quote(text: &str) -> (&str, &str) {
    let bytes = text.as_bytes();
    let mut start = 0;
    while let Some(offset) = bytes.get(start..).and_then(|rest| memchr2(b'"', b'\\', rest)) {
        let index = start + offset;
        if bytes[index] == b'"' {
            return (&text[..index], &text[index + 1..]);
        }
        start = index + 2;
    }
    (text, "")
}
