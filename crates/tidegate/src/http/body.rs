//! A response body that owns its request's hold.

use std::pin::Pin;
use std::task::{Context, Poll, ready};

use http_body::{Body, Frame, SizeHint};
use pin_project_lite::pin_project;

use crate::gate::{Hold, Settlement};

pin_project! {
    /// The inner service's response body. It settles the request's hold when it ends or is dropped.
    #[derive(Debug)]
    pub struct HeldBody<B> {
        #[pin]
        pub(super) body: B,
        pub(super) hold: Hold,
    }
}

impl<B> HeldBody<B> {
    #[inline]
    pub(super) fn new(body: B, hold: Hold) -> Self {
        Self { body, hold }
    }
}

/// Returns the settlement for a response's status and headers. A gRPC response always has HTTP
/// status 200, and may report its own status only in the trailers.
pub(super) fn settlement_from_head(
    status: u16,
    get_header: impl Fn(&str) -> Option<Vec<u8>>,
) -> Settlement {
    match get_header("content-type")
        .filter(|content_type| status == 200 && content_type.starts_with(b"application/grpc"))
    {
        Some(_) => {
            get_header("grpc-status").map_or_default(|code| settlement_from_grpc_status(&code))
        }
        None => Settlement::new().status(status),
    }
}

fn settlement_from_grpc_status(code: &[u8]) -> Settlement {
    // The HTTP status of each gRPC code, as `google.rpc.Code` defines it.
    const STATUSES: [u16; 17] =
        [200, 499, 500, 400, 504, 404, 409, 403, 429, 400, 409, 400, 501, 500, 503, 500, 401];
    let status =
        str::from_utf8(code).ok().and_then(|code| STATUSES.get(code.parse::<usize>().ok()?));
    status.map_or_default(|&status| Settlement::new().status(status))
}

impl<B: Body> Body for HeldBody<B> {
    type Data = B::Data;
    type Error = B::Error;

    #[inline]
    fn poll_frame(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<B::Data>, B::Error>>> {
        let mut this = self.project();
        let frame = ready!(this.body.as_mut().poll_frame(cx));
        let trailers = frame.as_ref().and_then(|frame| frame.as_ref().ok()?.trailers_ref());
        if let Some(code) = trailers.and_then(|trailers| trailers.get("grpc-status")) {
            this.hold.record(settlement_from_grpc_status(code.as_bytes()));
        }
        // The hold is settled before the last bytes are sent, so that the client's next request
        // finds the slot released.
        if frame.is_none() || trailers.is_some() || this.body.is_end_stream() {
            *this.hold = Hold::default();
        }
        Poll::Ready(frame)
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}
