//! Reads request bodies within their size and time limits, and writes JSON response bodies.

mod budget;

use std::pin::pin;
use std::time::Duration;

use axum::BoxError;
use axum::body::{Body, Bytes};
use axum::http::header::CONTENT_TYPE;
use axum::http::{HeaderValue, StatusCode};
use axum::response::Response;
pub use budget::BodyReservation;
use budget::MAX_SMALL_BODY_BYTES;
use http_body_util::BodyExt;
use serde::Serialize;

use super::ApiError;
use super::connection::MAX_HEAD_BYTES;
use super::request::MAX_BODY_BYTES;

pub const BODY_TIMEOUT: Duration = Duration::from_secs(10);

pub async fn read_body(
    body: impl hyper::body::Body<Data = Bytes, Error: Into<BoxError>>,
) -> Result<Bytes, ApiError> {
    read_large_body(body, MAX_BODY_BYTES >> 20).await
}

pub async fn read_large_body(
    body: impl hyper::body::Body<Data = Bytes, Error: Into<BoxError>>,
    max_mib: usize,
) -> Result<Bytes, ApiError> {
    let timed_out = |_| {
        ApiError::new(StatusCode::REQUEST_TIMEOUT, "timed out reading the request body after 10 s")
    };
    tokio::time::timeout(BODY_TIMEOUT, collect_body(body, max_mib << 20))
        .await
        .map_err(timed_out)?
}

/// Copies each chunk as it arrives, because retaining a one-byte chunk would pin an 8 KiB read
/// buffer.
///
/// A single-chunk body stays in its connection's read buffer, and uses none of the budget.
async fn collect_body(
    body: impl hyper::body::Body<Data = Bytes, Error: Into<BoxError>>,
    max_bytes: usize,
) -> Result<Bytes, ApiError> {
    let check_length = |length: u64| {
        (length <= max_bytes as u64).ok_or_else(|| {
            let message = format_args!("the body may be at most {} MiB", max_bytes >> 20);
            ApiError::new(StatusCode::PAYLOAD_TOO_LARGE, message)
        })
    };
    let size_hint = body.size_hint();
    check_length(size_hint.lower())?;
    let max_capacity = size_hint.exact().map_or(max_bytes, |length| length as usize);
    let mut body = pin!(body);
    let mut buffer = BodyBuffer::default();
    while let Some(frame) = body.frame().await {
        let frame = frame.map_err(|error| ApiError::bad_request(error.into()))?;
        let Ok(chunk) = frame.into_data() else { continue };
        check_length((buffer.bytes.len() + chunk.len()) as u64)?;
        if buffer.bytes.is_empty() && body.is_end_stream() {
            return Ok(chunk);
        }
        buffer.append(&chunk, max_capacity)?;
    }
    Ok(Bytes::from_owner(buffer))
}

/// A body's bytes, which count against the budget until the handler drops them.
#[derive(Default)]
struct BodyBuffer {
    bytes: Vec<u8>,
    reservation: BodyReservation,
}

impl BodyBuffer {
    /// The buffer grows with what has arrived, so that a declared length alone reserves nothing.
    fn append(&mut self, chunk: &[u8], max_capacity: usize) -> Result<(), ApiError> {
        let length = self.bytes.len() + chunk.len();
        if length > self.bytes.capacity() {
            let capacity = length.next_power_of_two().min(max_capacity).max(length);
            // A large body also makes its connection's read buffer grow.
            let read_buffer_bytes =
                if capacity > MAX_SMALL_BODY_BYTES { MAX_HEAD_BYTES } else { 0 };
            self.reservation.grow_to(capacity + read_buffer_bytes)?;
            self.bytes.reserve_exact(capacity - self.bytes.len());
        }
        self.bytes.extend_from_slice(chunk);
        Ok(())
    }
}

impl AsRef<[u8]> for BodyBuffer {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}

pub fn build_json_response(value: &impl Serialize, capacity: usize) -> Response {
    let mut bytes = Vec::with_capacity(capacity);
    serde_json::to_writer(&mut bytes, value).expect("serializing plain data to memory cannot fail");
    let mut response = Response::new(Body::from(bytes));
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static("application/json"));
    response
}
