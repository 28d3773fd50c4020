//! Envoy's rate-limit service with 10,000 keys. The server and the load generator each have one
//! core.

use std::path::Path;
use std::time::Duration;

use anyhow::Result;
use prost::Message;
use tidegate_bench::{
    BenchmarkCase, HIGH_LIMIT, format_key, measure_medians, print_table_header, run_on_core,
};
use tidegate_rls::{Entry, RateLimitDescriptor, RateLimitRequest};

use crate::grpc_load::GrpcLoad;
use crate::servers::{Protocol, Server, locate_tidegate_binary, start_redis_on_core};

const TIDEGATE_NAMES: [&str; 2] = ["Tidegate, Envoy's file", "Tidegate, native rules"];

/// Encodes one request for each of 10,000 keys, in random order.
fn encode_requests() -> Vec<Vec<u8>> {
    let encode_request = |index| {
        let entries = vec![Entry { key: "key".into(), value: format_key(index).into() }];
        let descriptors = vec![RateLimitDescriptor { entries, ..Default::default() }];
        RateLimitRequest { domain: "bench".into(), descriptors, ..Default::default() }
            .encode_to_vec()
    };
    let mut requests: Vec<_> = (0..10_000).map(encode_request).collect();
    fastrand::Rng::with_seed(1).shuffle(&mut requests);
    requests
}

/// Starts one server for each of [`TIDEGATE_NAMES`]. `on_failure: refuse` makes a decision without the store
/// fail the run.
fn start_tidegate_servers(store: &str, directory: &Path) -> Result<Vec<Server>> {
    let limit = format!("{{ unit: hour, requests_per_unit: {HIGH_LIMIT} }}");
    let file = format!("domain: bench\ndescriptors: [{{ key: key, rate_limit: {limit} }}]");
    std::fs::write(directory.join("bench.yaml"), file)?;
    let limits = [
        format!("server: {{ envoy: {{ configs: {directory:?} }} }}"),
        format!("rules: [{{ name: api, by: key, limit: {HIGH_LIMIT}/1h }}]"),
    ];
    let start = |limits| {
        Server::start(
            locate_tidegate_binary()?,
            "serve --config config --listen 127.0.0.1:0 --envoy-listen 127.0.0.1:PORT --log warn",
            &format!("store: {{ url: '{store}', on_failure: refuse }}\n{limits}"),
        )
    };
    limits.into_iter().map(start).collect()
}

/// Returns the median of `measure` for each server. `measure` receives the server's index.
fn measure_each(
    servers: &[Server],
    measure: impl Fn(usize, &GrpcLoad<'_>) -> Result<f64> + Sync,
) -> Result<Vec<f64>> {
    let (requests, measure) = (&encode_requests(), &measure);
    let build_case = |(index, server): (usize, &Server)| -> BenchmarkCase<'_> {
        let load = GrpcLoad { address: server.address, requests, duration: Duration::from_secs(3) };
        Box::new(move || run_on_core(1, || measure(index, &load)))
    };
    measure_medians(5, servers.iter().enumerate().map(build_case).collect())
}

fn print_rates(title: &str, peers: &[&str], rates: &[f64]) {
    print_table_header(
        title,
        &["Server", "Decisions per second", "With Envoy's file", "With native rules"],
    );
    let (tidegate_rates, peer_rates) = rates.split_at(TIDEGATE_NAMES.len());
    for (name, rate) in TIDEGATE_NAMES.iter().zip(tidegate_rates) {
        println!("| {name} | {rate:.0} | | |");
    }
    for (name, rate) in peers.iter().zip(peer_rates) {
        println!(
            "| {name} | {rate:.0} | {:.2}× | {:.2}× |",
            tidegate_rates[0] / rate,
            tidegate_rates[1] / rate
        );
    }
}

pub fn run_in_memory(limitador: Option<&Path>) -> Result<()> {
    let directory = tempfile::tempdir()?;
    let mut servers = start_tidegate_servers("memory", directory.path())?;
    let empty_tonic = std::env::current_exe()?.with_file_name("empty-tonic");
    servers.push(Server::start(empty_tonic, "127.0.0.1:PORT", "")?);
    servers.extend(
        limitador
            .map(|binary| Server::start_limitador(binary, "memory", Protocol::Grpc))
            .transpose()?,
    );
    let rates = measure_each(&servers, |_, load| load.measure_peak_rate())?;
    let peers = ["An empty tonic service", "Limitador"];
    print_rates("Envoy's service, in memory, 64 concurrent calls", &peers, &rates);
    Ok(())
}

/// Redis shares the load generator's core, so that the server has a core to itself.
pub fn run_on_redis(limitador: Option<&Path>) -> Result<()> {
    let redis = start_redis_on_core(1)?;
    let directory = tempfile::tempdir()?;
    let mut servers = start_tidegate_servers(&redis.url(), directory.path())?;
    let storage = format!("redis {}", redis.url());
    servers.extend(
        limitador
            .map(|binary| Server::start_limitador(binary, &storage, Protocol::Grpc))
            .transpose()?,
    );
    let rates = measure_each(&servers, |_, load| load.measure_peak_rate())?;
    print_rates("Envoy's service, on Redis, 64 concurrent calls", &["Limitador"], &rates);

    let p99s = measure_each(&servers, |index, load| load.measure_p99_ms(rates[index] / 2.0))?;
    print_table_header(
        "Latency on Redis, at half of each server's peak rate",
        &["Server", "Decisions per second", "p99, ms"],
    );
    for ((name, rate), p99) in TIDEGATE_NAMES.iter().chain(&["Limitador"]).zip(rates).zip(p99s) {
        println!("| {name} | {:.0} | {p99:.1} |", rate / 2.0);
    }
    Ok(())
}
