//! The service behind a proxy, and a relay that counts the proxy's connections to Tidegate.

use std::net::TcpListener;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use axum::Router;
use axum::http::{HeaderMap, StatusCode, Uri};
use axum::response::AppendHeaders;
use tokio::net::TcpStream;
use tokio::runtime::{Builder, Runtime};

const ECHOED: [(&str, &str); 3] = [
    ("x-ratelimit-remaining", "x-seen-remaining"),
    ("host", "x-seen-host"),
    ("x-forwarded-for", "x-seen-client"),
];

/// Serves until dropped.
pub struct CountingServer {
    pub port: u16,
    count: Arc<AtomicUsize>,
    _runtime: Runtime,
}

impl CountingServer {
    fn start<F: Future<Output = ()> + Send + 'static>(
        serve: impl FnOnce(tokio::net::TcpListener, Arc<AtomicUsize>) -> F,
    ) -> Self {
        let runtime = Builder::new_multi_thread().worker_threads(1).enable_io().build().unwrap();
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let count = Arc::default();
        let port = listener.local_addr().unwrap().port();
        listener.set_nonblocking(true).unwrap();
        let listener = runtime.block_on(async { listener.try_into().unwrap() });
        runtime.spawn(serve(listener, Arc::clone(&count)));
        Self { port, count, _runtime: runtime }
    }

    /// Counts requests. It echoes the body and some headers as `X-Seen-…`, and refuses `/private`.
    pub fn backend() -> Self {
        Self::start(async |listener, count| {
            let echo = async move |uri: Uri, headers: HeaderMap, body: String| {
                count.fetch_add(1, SeqCst);
                let is_private = uri.path() == "/private";
                let seen = ECHOED
                    .iter()
                    .filter_map(|&(name, echo)| Some((echo, headers.get(name)?.clone())));
                let seen = AppendHeaders(Vec::from_iter(seen));
                let status = if is_private { StatusCode::FORBIDDEN } else { StatusCode::OK };
                (status, seen, format!("served {body}"))
            };
            axum::serve(listener, Router::new().fallback(echo)).await.unwrap();
        })
    }

    /// Counts connections, and relays them to `port`.
    pub fn relay_to(port: u16) -> Self {
        Self::start(async move |listener, count| {
            while let Ok((mut client, _)) = listener.accept().await {
                count.fetch_add(1, SeqCst);
                tokio::spawn(async move {
                    let mut server = TcpStream::connect(("127.0.0.1", port)).await?;
                    tokio::io::copy_bidirectional(&mut client, &mut server).await
                });
            }
        })
    }

    pub fn count(&self) -> usize {
        self.count.load(SeqCst)
    }
}
