//! Tests of crawler processes that share a Redis.

use std::process::{Command, Output};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use axum::Router;
use axum::extract::Path;
use axum::response::{IntoResponse, Redirect};
use axum::routing::get;
use futures_util::future::join_all;
use tidegate_testkit::Redis;

use crate::fixture::bind_listener;

type Arrivals = Arc<Mutex<Vec<Instant>>>;

/// Starts a site on loopback with four URLs per section, and returns its port and request times.
async fn start_site() -> (u16, Arrivals) {
    let arrivals = Arrivals::default();
    let log = arrivals.clone();
    let page = async move |Path(path): Path<String>| {
        log.lock().unwrap().push(Instant::now());
        match path.rsplit('/').next() {
            Some("") => r#"<a href="new"><a href="new#top"><a href="old"><a href="/outside/">"#
                .into_response(),
            Some("old") => Redirect::permanent("moved").into_response(),
            _ => "No links".into_response(),
        }
    };
    let (listener, address) = bind_listener().await;
    tokio::spawn(axum::serve(listener, Router::new().route("/{*path}", get(page))).into_future());
    (address.port(), arrivals)
}

async fn run_crawler(redis: &Redis, rate: &str, url: String) -> Output {
    let mut command = Command::new(env!("CARGO_BIN_EXE_example"));
    command.args(["crawler", &url]);
    command.envs([("REDIS_URL", &*redis.url()), ("CRAWL_RATE", rate), ("NO_PROXY", "*")]);
    tokio::task::spawn_blocking(move || command.output().unwrap()).await.unwrap()
}

#[tokio::test]
async fn processes_share_one_rate_limit() {
    let redis = Redis::start();
    let (port, arrivals) = start_site().await;
    let start_time = Instant::now();
    let sections = ["a", "b", "c"].map(|name| format!("http://127.0.0.1:{port}/{name}/"));
    let outputs = join_all(sections.clone().map(|url| run_crawler(&redis, "4/1s", url))).await;
    for (url, output) in sections.iter().zip(outputs) {
        assert!(output.status.success(), "{output:?}");
        let pages = format!("200 {url}\n200 {url}new\n308 {url}old\n200 {url}moved\n");
        assert_eq!(String::from_utf8(output.stdout).unwrap(), pages);
    }

    // A busy machine can delay a request but cannot advance one, so only lower bounds are checked.
    let arrivals = arrivals.lock().unwrap();
    assert_eq!(arrivals.len(), 12);
    for (index, &arrival) in (0..).zip(arrivals.iter()) {
        assert!(
            arrival - start_time >= Duration::from_millis(249) * index,
            "request {index} arrived early"
        );
    }
}

#[tokio::test]
async fn each_host_has_its_own_rate_limit() {
    let redis = Redis::start();
    let (port, arrivals) = start_site().await;
    for (host, expects_success) in [("127.0.0.1", true), ("127.0.0.1", false), ("localhost", true)]
    {
        let output = run_crawler(&redis, "1/1h", format!("http://{host}:{port}/page")).await;
        assert_eq!(output.status.success(), expects_success, "{output:?}");
    }
    assert_eq!(arrivals.lock().unwrap().len(), 2);
}

#[tokio::test]
async fn nothing_is_fetched_while_redis_is_unavailable() {
    let mut redis = Redis::start();
    let (port, arrivals) = start_site().await;
    redis.kill();
    let output = run_crawler(&redis, "4/1s", format!("http://127.0.0.1:{port}/page")).await;
    assert!(String::from_utf8_lossy(&output.stderr).ends_with("unavailable\n"), "{output:?}");
    assert!(arrivals.lock().unwrap().is_empty());
}
