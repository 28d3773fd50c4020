//! Accepts connections, closes slow ones, and drains the others at shutdown.

use std::convert::Infallible;
use std::net::IpAddr;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use axum::body::{Body, HttpBody};
use axum::response::Response;
use http_body_util::BodyExt;
use hyper::Request;
use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncRead, AsyncWrite, copy, sink};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;
use tokio::time::{sleep, timeout};

use super::ServerState;
use super::write_batching::BatchedWrites;

/// A connection that starts no request during one such interval is closed, whether it is idle,
/// sends its headers slowly or reads its response slowly. One timer per connection is cheaper than
/// one per request.
const IDLE_TIMEOUT: Duration = Duration::from_secs(30);
const SHUTDOWN_TIMEOUT: Duration = Duration::from_secs(5);
/// Closing a socket with unread input resets the connection, which can discard the error response.
/// Remaining input is therefore drained for up to this long.
pub const LINGER_TIMEOUT: Duration = Duration::from_secs(5);
/// The maximum size of a request head, and of a connection's read buffer.
pub const MAX_HEAD_BYTES: usize = 64 << 10;

/// Produces the response to each HTTP request.
pub trait RequestHandler: Send + Sync + 'static {
    fn state(&self) -> &ServerState;

    fn handle_request(
        &self,
        peer: IpAddr,
        request: Request<Incoming>,
    ) -> impl Future<Output = Response> + Send;
}

/// Serves HTTP until `stop` resolves, and then waits for requests in flight.
pub async fn serve_http(
    listener: TcpListener,
    handler: Arc<impl RequestHandler>,
    stop: impl Future<Output = ()>,
) {
    accept_connections(listener, stop, |stream, peer, mut shutdown| {
        let handler = handler.clone();
        async move {
            serve_connection(&*handler, stream, peer, async { drop(shutdown.changed().await) })
                .await
        }
    })
    .await;
}

/// Spawns `handle_connection` for each connection, with a channel that changes at shutdown.
/// Shutdown waits until every such channel is dropped.
pub async fn accept_connections<F: Future<Output = ()> + Send + 'static>(
    listener: TcpListener,
    stop: impl Future<Output = ()>,
    handle_connection: impl Fn(TcpStream, IpAddr, watch::Receiver<()>) -> F,
) {
    let (shutdown, _) = watch::channel(());
    let mut stop = pin!(stop);
    loop {
        match tokio::select! { accepted = listener.accept() => accepted, () = &mut stop => break } {
            Ok((stream, peer)) => {
                // This fails only if the connection is already closed.
                let _ = stream.set_nodelay(true);
                let peer = peer.ip().to_canonical();
                tokio::spawn(handle_connection(stream, peer, shutdown.subscribe()));
            }
            Err(error) => {
                tracing::error!("cannot accept a connection: {error}");
                sleep(Duration::from_millis(100)).await;
            }
        }
    }
    drop(listener);
    shutdown.send_replace(());
    if timeout(SHUTDOWN_TIMEOUT, shutdown.closed()).await.is_err() {
        tracing::warn!("closing {} unfinished connections", shutdown.receiver_count());
    }
}

pub async fn serve_connection(
    handler: &impl RequestHandler,
    mut stream: impl AsyncRead + AsyncWrite + Unpin,
    peer: IpAddr,
    shutdown: impl Future<Output = ()>,
) {
    let mut shutdown = pin!(shutdown);
    if serve_requests(handler, &mut stream, peer, shutdown.as_mut()).await == CloseReason::Completed
    {
        let mut discard = sink();
        tokio::select! {
            _ = timeout(LINGER_TIMEOUT, copy(&mut stream, &mut discard)) => {}
            () = shutdown => {}
        }
    }
}

#[derive(PartialEq)]
enum CloseReason {
    Completed,
    Aborted,
}

async fn serve_requests(
    handler: &impl RequestHandler,
    stream: impl AsyncRead + AsyncWrite + Unpin,
    peer: IpAddr,
    shutdown: impl Future<Output = ()>,
) -> CloseReason {
    let is_active = &Arc::new(AtomicBool::new(false));
    let service = service_fn(|request: Request<_>| async move {
        is_active.store(true, Relaxed);
        let response = match handler.state().extract_trace(request.headers()) {
            None => handler.handle_request(peer, request).await,
            Some(trace) => trace.over(handler.handle_request(peer, request)).await,
        };
        if response.body().size_hint().exact().is_some() {
            return Ok::<_, Infallible>(response);
        }
        // A streamed response counts as activity while it makes progress.
        let is_active = is_active.clone();
        let record_activity = move |_: &_| is_active.store(true, Relaxed);
        Ok(response.map(|body| Body::new(body.inspect_frame(record_activity))))
    });
    let mut builder = http1::Builder::new();
    // Responses are small, so copying the body after the head is faster than a vectored write.
    builder.writev(false).header_read_timeout(None).max_buf_size(MAX_HEAD_BYTES);
    // A half-closed client must still receive the response to a request that may have been charged.
    builder.max_header_size(MAX_HEAD_BYTES).half_close(true);
    let mut connection =
        pin!(builder.serve_connection(TokioIo::new(BatchedWrites::new(stream)), service));
    let idle_timeout = async {
        sleep(IDLE_TIMEOUT).await;
        while is_active.swap(false, Relaxed) {
            sleep(IDLE_TIMEOUT).await;
        }
    };
    tokio::select! {
        biased;
        _ = connection.as_mut() => CloseReason::Completed,
        () = idle_timeout => CloseReason::Aborted,
        () = shutdown => {
            connection.as_mut().graceful_shutdown();
            let _ = connection.await;
            CloseReason::Aborted
        }
    }
}
