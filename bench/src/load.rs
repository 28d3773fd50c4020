//! A closed-loop HTTP load generator: each connection sends its next request when it has received
//! the previous response.

use std::io::{ErrorKind, Read, Write};
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use memchr::memmem::Finder;
use mio::net::TcpStream;
use mio::{Events, Interest, Poll, Token};
use serde_json::json;
use tidegate_bench::format_key;

pub const ALLOWED: &str = r#""allowed":true"#;
pub const OK: &str = "HTTP/1.1 200";
const HOLD: &str = r#""hold":""#;

pub struct Load {
    pub address: SocketAddr,
    pub requests: Vec<Vec<u8>>,
    /// The text that a response contains once for each allowed decision.
    pub allowed_marker: &'static str,
    pub decisions_per_request: usize,
    pub connection_count: usize,
    pub duration: Duration,
}

pub fn format_post(path: &str, body: &serde_json::Value) -> Vec<u8> {
    let body = body.to_string();
    let head = "HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\nContent-Length";
    format!("POST {path} {head}: {}\r\n\r\n{body}", body.len()).into()
}

/// Sends `GET {path}`, and returns the response with its head.
pub fn send_get(address: SocketAddr, path: &str) -> Result<String> {
    send_request(address, &format!("GET {path}"), "", "")
}

/// Sends one request, and returns the response with its head. Each line of `headers` must end with
/// CRLF.
pub fn send_request(
    address: SocketAddr,
    method_and_target: &str,
    headers: &str,
    body: &str,
) -> Result<String> {
    let mut stream = std::net::TcpStream::connect(address)?;
    let default_headers =
        format!("Host: localhost\r\nConnection: close\r\nContent-Length: {}", body.len());
    stream.write_all(
        format!("{method_and_target} HTTP/1.1\r\n{headers}{default_headers}\r\n\r\n{body}")
            .as_bytes(),
    )?;
    Ok(std::io::read_to_string(stream)?)
}

/// Charges the user of each index in `indexes` once.
pub fn charge_keys(address: SocketAddr, mut indexes: std::ops::Range<usize>) -> Result<()> {
    while !indexes.is_empty() {
        let format_check =
            |index| format!(r#"{{"attributes":{{"user":"{}"}}}}"#, format_key(index));
        let checks: Vec<_> = indexes.by_ref().take(1_000).map(format_check).collect();
        let body = format!(r#"{{"checks":[{}]}}"#, checks.join(","));
        let response = send_request(address, "POST /check/batch", "", &body)?;
        ensure!(response.matches(ALLOWED).count() == checks.len(), "{response}");
    }
    Ok(())
}

impl Load {
    pub fn new(address: SocketAddr, requests: Vec<Vec<u8>>, allowed_marker: &'static str) -> Self {
        let duration = Duration::from_secs(3);
        Self {
            address,
            requests,
            allowed_marker,
            decisions_per_request: 1,
            connection_count: 64,
            duration,
        }
    }

    /// Returns decisions per second, and fails unless every decision is allowed. A connection
    /// settles each hold before its next check.
    pub fn measure_rate(&self) -> Result<f64> {
        self.generate_load(|_| {})
    }

    /// Returns the latency of every response except the first of each connection.
    pub fn measure_latencies(&self) -> Result<Vec<Duration>> {
        let mut last_response_times = vec![None; self.connection_count];
        let mut latencies = Vec::with_capacity(1 << 16);
        self.generate_load(|connection| {
            let now = Instant::now();
            latencies.extend(last_response_times[connection].replace(now).map(|last| now - last));
        })?;
        Ok(latencies)
    }

    fn generate_load(&self, mut on_response: impl FnMut(usize)) -> Result<f64> {
        let mut poll = Poll::new()?;
        let mut events = Events::with_capacity(self.connection_count);
        let mut requests = self.requests.iter().cycle();
        let mut send = |stream: &mut TcpStream| {
            stream.write_all(requests.next().expect("`requests` is not empty"))
        };
        let mut connections = Vec::new();
        for index in 0..self.connection_count {
            let stream = std::net::TcpStream::connect(self.address)?;
            stream.set_nodelay(true)?;
            stream.set_nonblocking(true)?;
            let mut stream = TcpStream::from_std(stream);
            poll.registry().register(&mut stream, Token(index), Interest::READABLE)?;
            connections.push((stream, Vec::new()));
        }
        connections.iter_mut().try_for_each(|(stream, _)| send(stream))?;
        let [allowed, degraded, blank_line, hold] =
            [self.allowed_marker, "degraded", "\r\n\r\n", HOLD].map(Finder::new);
        let mut decision_count = 0;
        let mut chunk = vec![0; 64 << 10];
        let start = Instant::now();
        while start.elapsed() < self.duration || decision_count == 0 {
            poll.poll(&mut events, Some(Duration::from_secs(30)))?;
            ensure!(!events.is_empty(), "the server did not respond within 30 s");
            for event in &events {
                let (stream, response) = &mut connections[event.token().0];
                // Events are edge-triggered, so read until the socket is drained.
                let mut length = chunk.len();
                while length == chunk.len() {
                    length = match stream.read(&mut chunk) {
                        Err(error) if error.kind() == ErrorKind::WouldBlock => 0,
                        read => Some(read?)
                            .filter(|&byte_count| byte_count > 0)
                            .context("the server closed the connection")?,
                    };
                    response.extend_from_slice(&chunk[..length]);
                }
                if blank_line.find(response).is_some_and(|head| {
                    response.len() >= head + 4 + parse_content_length(&response[..head])
                }) {
                    let allowed_count = allowed.find_iter(response).count();
                    ensure!(
                        degraded.find(response).is_none(),
                        "a decision is degraded: the store is unavailable"
                    );
                    ensure!(
                        allowed_count == self.decisions_per_request
                            || response.ends_with(br#"{"settled":true}"#),
                        "a check was not allowed: {}",
                        response.escape_ascii()
                    );
                    decision_count += allowed_count;
                    on_response(event.token().0);
                    match hold
                        .find(response)
                        .map(|offset| &response[offset + HOLD.len()..response.len() - 2])
                    {
                        Some(id) => stream.write_all(&format_post(
                            "/settle",
                            &json!({ "hold": str::from_utf8(id)?, "cost": 1 }),
                        ))?,
                        None => send(stream)?,
                    }
                    response.clear();
                }
            }
        }
        Ok(decision_count as f64 / start.elapsed().as_secs_f64())
    }
}

fn parse_content_length(head: &[u8]) -> usize {
    let mut lines = head.split(|&byte| byte == b'\n').filter_map(|line| line.split_at_checked(15));
    let value = lines
        .find(|(name, _)| name.eq_ignore_ascii_case(b"content-length:"))
        .map(|(_, value)| value);
    value.and_then(|value| str::from_utf8(value.trim_ascii()).ok()?.parse().ok()).unwrap_or(0)
}
