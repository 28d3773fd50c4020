//! The body of a gRPC call, bounded by the same deadline and memory budget as HTTP bodies.

use std::pin::Pin;
use std::task::{Context, Poll};

use axum::BoxError;
use axum::body::Bytes;
use http_body_util::BodyExt;
use hyper::body::{Body, Frame, Incoming};
use tonic::Status;
use tower_http::timeout::{DeadlineBody, TimeoutError};

use crate::web::{BODY_TIMEOUT, BodyReservation};

/// `DeadlineBody` registers a timer at its first poll, and most messages arrive with their headers.
/// A body is therefore wrapped in it only once it has to wait.
#[derive(Default)]
pub struct BoundedBody {
    /// The body until its first wait, when it moves to `with_deadline`.
    incoming: Option<Incoming>,
    with_deadline: tonic::body::Body,
    received_bytes: usize,
    /// Covers what tonic has buffered of a message that is still incomplete.
    reservation: BodyReservation,
}

impl BoundedBody {
    pub fn new(body: Incoming) -> Self {
        Self { incoming: Some(body), ..Self::default() }
    }
}

impl Body for BoundedBody {
    type Data = Bytes;
    type Error = Status;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, Status>>> {
        let polled = match &mut self.incoming {
            Some(body) => {
                Pin::new(body).poll_frame(context).map_err(|error| to_status(error.into()))
            }
            None => Pin::new(&mut self.with_deadline).poll_frame(context),
        };
        if let Poll::Ready(Some(Ok(frame))) = &polled {
            self.received_bytes += frame.data_ref().map_or(0, Bytes::len);
        }
        if polled.is_ready() {
            return polled;
        }
        let received_bytes = self.received_bytes;
        if let Err(error) = self.reservation.grow_to(received_bytes) {
            return Poll::Ready(Some(Err(Status::unavailable(error.to_string()))));
        }
        let Some(body) = self.incoming.take() else { return Poll::Pending };
        let body = DeadlineBody::new(BODY_TIMEOUT, body).map_err(to_status);
        self.with_deadline = tonic::body::Body::new(body);
        self.poll_frame(context)
    }

    fn is_end_stream(&self) -> bool {
        match &self.incoming {
            Some(body) => body.is_end_stream(),
            None => self.with_deadline.is_end_stream(),
        }
    }
}

fn to_status(error: BoxError) -> Status {
    if error.is::<TimeoutError>() {
        Status::deadline_exceeded(format!("timed out reading the message after {BODY_TIMEOUT:?}"))
    } else {
        Status::from_error(error)
    }
}
