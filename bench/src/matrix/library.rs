//! The library's entry points, on one thread.

use std::convert::Infallible;
use std::net::SocketAddr;
use std::time::Instant;

use actix_web::{App, HttpResponse, test, web};
use anyhow::{Result, ensure};
use axum::body::Body;
use axum::extract::ConnectInfo;
use futures_util::future::try_join_all;
use tidegate::{Check, Gate, Limiter, RateLimited, rate_limit};
use tidegate_bench::{format_key, print_table_header, run_on_core};
use tower::{Layer, Service, service_fn};

use super::input::{Input, LIMIT, Request};

const ROUND_COUNT: usize = 5;
const SHARED_STORE_REQUEST_COUNT: usize = 3_000;

#[rate_limit("1/1h burst 1000000000", key = user, name = "api", gate = gate)]
async fn call_limited_function(gate: &Gate, user: &str) -> Result<(), RateLimited> {
    Ok(())
}

pub fn run(inputs: &[Input]) -> Result<()> {
    print_table_header(
        "The library, ns per request; for middleware, the overhead",
        &["Input", "Limiter", "#[rate_limit]", "Gate", "tower", "actix-web"],
    );
    for input in inputs.iter().filter(|input| input.connection_count == 64) {
        let row = run_on_core(0, || {
            actix_web::rt::System::new().block_on(measure_row(input, "memory", 1))
        })?;
        let cells = row.map(|time| time.map_or(String::new(), |time| format!("{time:.0}")));
        println!("| {} | {} |", input.name, cells.join(" | "));
    }
    Ok(())
}

/// Uses 64 concurrent requests, because sequential ones would measure only the round trip.
pub fn run_on_store(name: &str, inputs: &[Input], create_store: impl Fn() -> String) -> Result<()> {
    print_table_header(
        &format!("The library on {name}, thousands of decisions per second"),
        &["Input", "#[rate_limit]", "Gate", "tower", "actix-web"],
    );
    for input in inputs.iter().filter(|input| input.connection_count == 64) {
        let store = create_store();
        let row = run_on_core(0, || {
            actix_web::rt::System::new().block_on(measure_row(input, &store, 64))
        })?;
        let cells = row.map(|time| time.map_or(String::new(), |time| format!("{:.1}", 1e6 / time)));
        println!("| {} | {} |", input.name, cells[1..].join(" | "));
    }
    Ok(())
}

/// Returns the median nanoseconds per request. `call` returns whether the request was admitted.
async fn measure_calls<'a, T>(
    requests: &'a [T],
    concurrency: usize,
    call: impl AsyncFn(&'a T) -> bool,
) -> Result<f64> {
    let call_sequentially = async |requests: &'a [T]| {
        for request in requests {
            ensure!(call(request).await, "a request was refused");
        }
        Ok(())
    };
    let mut times = [0.0; ROUND_COUNT];
    for time in &mut times {
        let start = Instant::now();
        try_join_all(requests.chunks(requests.len().div_ceil(concurrency)).map(&call_sequentially))
            .await?;
        *time = start.elapsed().as_nanos() as f64 / requests.len() as f64;
    }
    times.sort_by(f64::total_cmp);
    Ok(times[ROUND_COUNT / 2])
}

async fn measure_row(input: &Input, store: &str, concurrency: usize) -> Result<[Option<f64>; 5]> {
    let requests = &input.requests[..];
    let mut row = [None; 5];
    let requests =
        if concurrency == 1 { requests } else { &requests[..SHARED_STORE_REQUEST_COUNT] };
    let store = format!("url: '{store}', max_keys: 20000000, timeout: 20s, on_failure: refuse");
    let gate = Gate::from_yaml(&format!("store: {{ {store} }}\n{}", input.yaml)).await?;
    let limiter = Limiter::new(LIMIT.parse()?);
    for user in (0..input.idle_key_count).map(format_key) {
        let check = Check::new().with("user", &user);
        ensure!(limiter.check(&user).is_allowed() && gate.check(&check).await?.is_allowed());
    }
    if input.is_single_limit {
        row[0] = Some(
            measure_calls(requests, concurrency, async |request| {
                limiter.check(&request.user).is_allowed()
            })
            .await?,
        );
        row[1] = Some(
            measure_calls(requests, concurrency, async |request| {
                call_limited_function(&gate, &request.user).await.is_ok()
            })
            .await?,
        );
    }
    if requests[0].token.is_none() {
        let with = |check: Check<'static>, (name, value)| check.with(name, value);
        let check = |request: &Request| request.attributes().into_iter().fold(Check::new(), with);
        let checks: Vec<_> = requests.iter().map(check).collect();
        let is_allowed =
            async |check| gate.check(check).await.is_ok_and(|decision| decision.is_allowed());
        row[2] = Some(measure_calls(&checks, concurrency, is_allowed).await?);
    }
    let handler =
        service_fn(async |_| Ok::<_, Infallible>(axum::http::Response::new(Body::empty())));
    row[3] = Some(
        measure_tower_service(requests, concurrency, gate.layer().layer(handler)).await?
            - measure_tower_service(requests, concurrency, handler).await?,
    );

    let app = || App::new().default_service(web::to(HttpResponse::Ok));
    let (limited, bare) =
        (test::init_service(app().wrap(gate.layer())).await, test::init_service(app()).await);
    let to_actix = |request: &Request| {
        let builder =
            test::TestRequest::get().uri(&request.path).insert_header(request.credential());
        builder.peer_addr(SocketAddr::new(request.ip, 443)).to_request()
    };
    let limited =
        async |request| test::call_service(&limited, to_actix(request)).await.status() == 200;
    let bare = async |request| test::call_service(&bare, to_actix(request)).await.status() == 200;
    row[4] = Some(
        measure_calls(requests, concurrency, limited).await?
            - measure_calls(requests, concurrency, bare).await?,
    );
    gate.shutdown().await;
    Ok(row)
}

async fn measure_tower_service<B>(
    requests: &[Request],
    concurrency: usize,
    service: impl Service<axum::http::Request<Body>, Response = axum::http::Response<B>> + Clone,
) -> Result<f64> {
    measure_calls(requests, concurrency, async |request| {
        let (name, value) = request.credential();
        let peer = ConnectInfo(SocketAddr::new(request.ip, 443));
        let request = axum::http::Request::get(&request.path).header(name, value).extension(peer);
        let request = request.body(Body::empty()).expect("the request is valid");
        service.clone().call(request).await.is_ok_and(|response| response.status() == 200)
    })
    .await
}
