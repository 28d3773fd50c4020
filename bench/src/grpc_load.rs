//! A gRPC load generator for the rate-limit service. It writes HTTP/2 frames directly, because a
//! full client would use as much CPU as the server under test.

use std::collections::HashMap;
use std::io::{ErrorKind, Read, Write};
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use mio::net::TcpStream;
use mio::{Events, Interest, Poll, Token};

/// Envoy opens one connection per worker thread.
const CONNECTION_COUNT: usize = 4;
const CONCURRENT_CALL_COUNT: usize = 64;

const DATA: u8 = 0;
const HEADERS: u8 = 1;
const RST_STREAM: u8 = 3;
const SETTINGS: u8 = 4;
const PING: u8 = 6;
const GOAWAY: u8 = 7;
const WINDOW_UPDATE: u8 = 8;
const END_STREAM: u8 = 1;
const ACK: u8 = 1;
const END_HEADERS: u8 = 4;
const FRAME_HEADER_SIZE: usize = 9;
const INITIAL_WINDOW_SIZE: usize = 65_535;

/// The deadline is long, so that a slow response is measured instead of failing.
const REQUEST_HEADERS: [(&str, &str); 7] = [
    (":method", "POST"),
    (":scheme", "http"),
    (":path", "/envoy.service.ratelimit.v3.RateLimitService/ShouldRateLimit"),
    (":authority", "localhost"),
    ("content-type", "application/grpc"),
    ("te", "trailers"),
    ("grpc-timeout", "2000m"),
];
/// The HPACK index of the newest entry in the dynamic table.
const NEWEST_HEADER_INDEX: u8 = 62;
/// The size of the compression flag and the length that precede a gRPC message.
const MESSAGE_PREFIX_SIZE: usize = 5;
/// The protobuf encoding of `overall_code: OK`.
const OK: [u8; 2] = [0x08, 0x01];

pub struct GrpcLoad<'a> {
    pub address: SocketAddr,
    /// Encoded `RateLimitRequest`s.
    pub requests: &'a [Vec<u8>],
    pub duration: Duration,
}

impl GrpcLoad<'_> {
    /// Returns decisions per second in a closed loop, and fails unless every response is OK.
    pub fn measure_peak_rate(&self) -> Result<f64> {
        let latencies = self.generate_load(|sent_count, completed_count, _| {
            (sent_count - completed_count < CONCURRENT_CALL_COUNT).then(Instant::now)
        })?;
        Ok(latencies.len() as f64 / self.duration.as_secs_f64())
    }

    /// Returns the 99th percentile of latency at `rate` calls per second. Each call is timed from
    /// its scheduled time, which avoids coordinated omission.
    pub fn measure_p99_ms(&self, rate: f64) -> Result<f64> {
        let mut latencies = self.generate_load(|sent_count, _, start| {
            let scheduled_time = start + Duration::from_secs_f64(sent_count as f64 / rate);
            (scheduled_time <= Instant::now()).then_some(scheduled_time)
        })?;
        ensure!(
            latencies.len() as f64 > 0.95 * rate * self.duration.as_secs_f64(),
            "the server completed fewer than 95% of {rate:.0} calls per second"
        );
        latencies.sort_unstable();
        Ok(latencies[latencies.len() * 99 / 100].as_secs_f64() * 1e3)
    }

    /// Generates the load, and returns each call's latency. `schedule_call` receives the number of
    /// calls sent, the number completed and the start time. It returns the next call's scheduled
    /// time, or `None` if that call is not due yet.
    fn generate_load(
        &self,
        schedule_call: impl Fn(usize, usize, Instant) -> Option<Instant>,
    ) -> Result<Vec<Duration>> {
        let mut poll = Poll::new()?;
        let mut events = Events::with_capacity(CONNECTION_COUNT);
        let connect = |index| Connection::open(self.address, &poll, Token(index));
        let mut connections = (0..CONNECTION_COUNT).map(connect).collect::<Result<Vec<_>>>()?;
        let mut sent_count = 0;
        let mut latencies = Vec::with_capacity(1 << 20);
        let start = Instant::now();
        let mut chunk = vec![0; 256 << 10];
        while start.elapsed() < self.duration {
            while let Some(scheduled_time) = schedule_call(sent_count, latencies.len(), start) {
                let least_loaded =
                    connections.iter_mut().min_by_key(|connection| connection.calls.len());
                let request = &self.requests[sent_count % self.requests.len()];
                if !least_loaded
                    .expect("`connections` is not empty")
                    .queue_call(request, scheduled_time)
                {
                    break;
                }
                sent_count += 1;
            }
            connections.iter_mut().try_for_each(Connection::flush)?;
            poll.poll(&mut events, Some(Duration::from_millis(1)))?;
            for event in &events {
                connections[event.token().0].receive(&mut chunk, &mut latencies)?;
            }
        }
        Ok(latencies)
    }
}

struct Connection {
    stream: TcpStream,
    incoming: Vec<u8>,
    outgoing: Vec<u8>,
    next_id: u32,
    /// The connection's remaining flow-control window, in bytes.
    window: usize,
    /// The scheduled time of each call in flight, by stream id.
    calls: HashMap<u32, Instant, ahash::RandomState>,
}

impl Connection {
    fn open(address: SocketAddr, poll: &Poll, token: Token) -> Result<Self> {
        let stream = std::net::TcpStream::connect(address)?;
        stream.set_nodelay(true)?;
        stream.set_nonblocking(true)?;
        let mut stream = TcpStream::from_std(stream);
        poll.registry().register(&mut stream, token, Interest::READABLE)?;
        let mut outgoing = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n".to_vec();
        write_frame(&mut outgoing, SETTINGS, 0, 0, &[]);
        // The window is large enough for all the responses of a run.
        write_frame(&mut outgoing, WINDOW_UPDATE, 0, 0, &[&(1u32 << 30).to_be_bytes()]);

        Ok(Self {
            stream,
            incoming: Vec::new(),
            outgoing,
            next_id: 1,
            window: INITIAL_WINDOW_SIZE,
            calls: HashMap::default(),
        })
    }

    /// Queues `request`. Returns false if flow control or the stream limit prevents that.
    fn queue_call(&mut self, request: &[u8], scheduled_time: Instant) -> bool {
        /// hyper's default limit on concurrent streams.
        const MAX_CALLS: usize = 200;
        let id = self.next_id;
        let size = MESSAGE_PREFIX_SIZE + request.len();
        if size > self.window || self.calls.len() >= MAX_CALLS {
            return false;
        }
        if id == 1 {
            let encode_indexed_literal = |(name, value): (&str, &str)| {
                let [name_len, value_len] = [name, value].map(|text| text.len() as u8);
                [&[0x40, name_len], name.as_bytes(), &[value_len], value.as_bytes()].concat()
            };
            let block = REQUEST_HEADERS.map(encode_indexed_literal).concat();
            write_frame(&mut self.outgoing, HEADERS, END_HEADERS, id, &[&block]);
        } else {
            let oldest_index = NEWEST_HEADER_INDEX + REQUEST_HEADERS.len() as u8 - 1;
            let block: [u8; REQUEST_HEADERS.len()] =
                std::array::from_fn(|index| 0x80 | (oldest_index - index as u8));
            write_frame(&mut self.outgoing, HEADERS, END_HEADERS, id, &[&block]);
        }
        let length = (request.len() as u32).to_be_bytes();
        write_frame(&mut self.outgoing, DATA, END_STREAM, id, &[&[0], &length, request]);
        self.next_id += 2;
        self.window -= size;
        self.calls.insert(id, scheduled_time);
        true
    }

    fn flush(&mut self) -> Result<()> {
        self.stream.write_all(&self.outgoing)?;
        self.outgoing.clear();
        Ok(())
    }

    fn receive(&mut self, chunk: &mut [u8], latencies: &mut Vec<Duration>) -> Result<()> {
        match self.stream.read(chunk) {
            Err(error) if error.kind() == ErrorKind::WouldBlock => return Ok(()),
            Ok(0) => bail!("the server closed the connection"),
            read => self.incoming.extend_from_slice(&chunk[..read?]),
        }
        let now = Instant::now();
        let mut rest = &self.incoming[..];
        while let Some((&[a, b, c, kind, flags, id @ ..], after)) =
            rest.split_first_chunk::<FRAME_HEADER_SIZE>()
            && let Some((payload, after)) =
                after.split_at_checked(u32::from_be_bytes([0, a, b, c]) as usize)
        {
            let id = u32::from_be_bytes(id);
            match kind {
                DATA => {
                    let is_ok = payload
                        .get(MESSAGE_PREFIX_SIZE..)
                        .is_some_and(|message| message.starts_with(&OK));
                    ensure!(is_ok, "a call was not allowed: {}", payload.escape_ascii());
                    latencies.push(
                        now - self
                            .calls
                            .remove(&id)
                            .context("received a response on an unknown stream")?,
                    );
                }
                HEADERS if flags & END_STREAM != 0 => {
                    ensure!(!self.calls.contains_key(&id), "stream {id} ended without a response");
                }
                SETTINGS | PING if flags & ACK == 0 => {
                    let echo = if kind == PING { payload } else { &[] };
                    write_frame(&mut self.outgoing, kind, ACK, 0, &[echo]);
                }
                WINDOW_UPDATE if id == 0 => {
                    self.window += u32::from_be_bytes(payload.try_into()?) as usize;
                }
                RST_STREAM | GOAWAY => {
                    bail!("the server reset a stream or the connection: {}", payload.escape_ascii())
                }
                _ => {}
            }
            rest = after;
        }
        self.incoming.drain(..self.incoming.len() - rest.len());
        Ok(())
    }
}

fn write_frame(output: &mut Vec<u8>, kind: u8, flags: u8, stream: u32, payload: &[&[u8]]) {
    let [_, a, b, c] = (payload.iter().map(|part| part.len()).sum::<usize>() as u32).to_be_bytes();
    output.extend([a, b, c, kind, flags]);
    output.extend(stream.to_be_bytes());
    payload.iter().for_each(|part| output.extend_from_slice(part));
}
