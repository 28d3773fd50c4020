//! Simulates a signed-in browser that has the dashboard's overview open.

use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use tidegate_bench::{BenchmarkCase, run_on_core};

use crate::load::send_request;
use crate::servers::Server;

/// Wraps `case` so that, while it runs, the overview's data source is polled at the interval that
/// the page specifies.
pub fn poll_during<'a>(server: &Server, mut case: BenchmarkCase<'a>) -> Result<BenchmarkCase<'a>> {
    let address = server.address;
    let token = server.read_admin_token()?;
    let response = send_request(address, "POST /dashboard/sign-in", "", &format!("token={token}"))?;
    let cookie = format!("Cookie: {}\r\n", extract_between(&response, "set-cookie: ", ';')?);
    let page = send_request(address, "GET /dashboard", &cookie, "")?;
    let request = format!("GET {}", extract_between(&page, "data-source=\"", '"')?);
    let poll_interval =
        Duration::from_millis(extract_between(&page, "data-interval-ms=\"", '"')?.parse()?);

    Ok(Box::new(move || {
        let (stop_sender, stop_receiver) = mpsc::channel::<()>();
        let (request, cookie) = (&request, &cookie);
        let poll = move || loop {
            let response = send_request(address, request, cookie, "")?;
            ensure!(
                response.starts_with("HTTP/1.1 200"),
                "unexpected response from the dashboard: {response}"
            );
            if stop_receiver.recv_timeout(poll_interval) != Err(RecvTimeoutError::Timeout) {
                return Ok(());
            }
        };
        std::thread::scope(|scope| {
            let poller = scope.spawn(|| run_on_core(1, poll));
            let rate = case();
            drop(stop_sender);
            poller.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)).and(rate)
        })
    }))
}

fn extract_between<'a>(text: &'a str, start: &str, end: char) -> Result<&'a str> {
    let parts = text.split_once(start).and_then(|(_, rest)| rest.split_once(end));
    Ok(parts.with_context(|| format!("the dashboard's response has no `{start}`"))?.0)
}
