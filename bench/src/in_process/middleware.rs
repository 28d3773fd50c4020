//! The overhead of the tower layer and of `#[rate_limit]`, in memory, with 10,000 clients.

use std::convert::Infallible;
use std::hint::black_box;
use std::net::SocketAddr;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use axum::body::Body;
use axum::extract::ConnectInfo;
use axum::http::{HeaderValue, Request, Response};
use tidegate::http::RateLimit;
use tidegate::{Gate, Limiter, RateLimited, rate_limit};
use tidegate_bench::{
    BenchmarkCase, HIGH_LIMIT, format_key, measure_medians, print_table_header, run_on_core,
};
use tokio::runtime::Builder;
use tower::{Layer, Service, service_fn};
use tower_governor::GovernorLayer;
use tower_governor::governor::GovernorConfigBuilder;

use crate::limiter::build_hourly_limits;

const ROUND_COUNT: usize = 7;
const CALL_COUNT: usize = 1_000_000;
const CLIENT_COUNT: usize = 10_000;

/// Builds a case that measures nanoseconds per call. `call` takes a client's index, and returns
/// whether the call was admitted.
fn build_case<'a>(mut call: impl AsyncFnMut(usize) -> bool + Send + 'a) -> BenchmarkCase<'a> {
    Box::new(move || {
        run_on_core(0, || {
            let mut random = fastrand::Rng::with_seed(1);
            let start = Instant::now();
            Builder::new_current_thread().build()?.block_on(async {
                for _ in 0..CALL_COUNT {
                    ensure!(
                        call(random.usize(..CLIENT_COUNT)).await,
                        "a call was refused, or its response has unexpected headers"
                    );
                }
                Ok(start.elapsed().as_nanos() as f64 / CALL_COUNT as f64)
            })
        })
    })
}

fn build_service_case<'a, B>(
    mut service: impl Service<Request<Body>, Response = Response<B>> + Send + 'a,
    expected_header_count: usize,
) -> BenchmarkCase<'a> {
    build_case(async move |client_index| {
        let address = [10, 0, (client_index >> 8) as u8, client_index as u8];
        let mut request = Request::new(Body::empty());
        request.extensions_mut().insert(ConnectInfo(SocketAddr::from((address, 443))));
        service.call(request).await.is_ok_and(|response| {
            response.status() == 200 && black_box(response.headers()).len() == expected_header_count
        })
    })
}

#[rate_limit("1000000000/1h", key = user)]
async fn call_async_function(user: &str) -> Result<(), RateLimited> {
    Ok(())
}

#[rate_limit("1000000000/1h", key = user, engine = local)]
fn call_sync_function(user: &str) -> Result<(), RateLimited> {
    Ok(())
}

fn compare_layers() -> Result<()> {
    let handler = service_fn(async |_: Request<Body>| {
        let mut response = Response::new(Body::empty());
        response.headers_mut().insert("content-type", HeaderValue::from_static("text/plain"));
        Ok::<_, Infallible>(response)
    });
    let mut governor = GovernorConfigBuilder::default();
    governor.per_nanosecond(3_600).burst_size(HIGH_LIMIT);
    let governor_without_headers = governor.finish().context("invalid governor quota")?;
    let governor_with_headers =
        governor.use_headers().finish().context("invalid governor quota")?;
    let yaml = format!(
        "response: {{ headers: [] }}\nrules: [{{ name: api, by: ip, limit: {HIGH_LIMIT}/1h }}]"
    );
    let gate_without_headers =
        Builder::new_current_thread().build()?.block_on(Gate::from_yaml(&yaml))?;
    let cases = vec![
        build_service_case(handler, 1),
        build_service_case(RateLimit::by("ip", &format!("{HIGH_LIMIT}/1h"))?.layer(handler), 4),
        build_service_case(
            GovernorLayer::<_, _, Body>::new(governor_with_headers).layer(handler),
            3,
        ),
        build_service_case(gate_without_headers.layer().layer(handler), 1),
        build_service_case(
            GovernorLayer::<_, _, Body>::new(governor_without_headers).layer(handler),
            1,
        ),
    ];
    let times = measure_medians(ROUND_COUNT, cases)?;
    print_table_header(
        "Overhead of the tower layer, ns per request",
        &["Headers", "Tidegate", "tower_governor", "Tidegate's relative time"],
    );
    let names = ["Three from Tidegate, two from tower_governor", "None"];
    for (name, pair) in names.iter().zip(times[1..].chunks(2)) {
        let tidegate = pair[0] - times[0];
        let governor = pair[1] - times[0];
        println!("| {name} | {tidegate:.0} | {governor:.0} | {:.2}× |", tidegate / governor);
    }
    Ok(())
}

fn measure_attribute() -> Result<()> {
    let keys: Vec<_> = (0..CLIENT_COUNT).map(format_key).collect();
    let limiter = Limiter::new(build_hourly_limits(HIGH_LIMIT).0);
    let cases = vec![
        build_case(async |index| limiter.check(&keys[index]).is_allowed()),
        build_case(async |index| call_async_function(&keys[index]).await.is_ok()),
        build_case(async |index| call_sync_function(&keys[index]).is_ok()),
    ];
    let times = measure_medians(ROUND_COUNT, cases)?;
    print_table_header("#[rate_limit]", &["Call", "ns", "Relative to Limiter::check"]);
    for (name, time) in ["Limiter::check", "An async fn", "A synchronous fn"].iter().zip(&times) {
        println!("| {name} | {time:.1} | {:.2}× |", time / times[0]);
    }
    Ok(())
}

pub fn run() -> Result<()> {
    compare_layers()?;
    measure_attribute()
}
