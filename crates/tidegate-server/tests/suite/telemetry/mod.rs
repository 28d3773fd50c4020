//! The telemetry of the server and the library: OTLP, the log, and the files in `deploy/`.

mod collector;
mod library;
mod log;
mod monitoring;
mod otlp;

/// Returns a `traceparent` header in which every byte of the trace id and the parent id is `id`.
fn traceparent(id: u8) -> String {
    let byte = format!("{id:02x}");
    format!("00-{}-{}-01", byte.repeat(16), byte.repeat(8))
}

fn block_on<T>(work: impl Future<Output = T>) -> T {
    tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap().block_on(work)
}
