//! Decisions per second over HTTP with 10,000 keys. The server and the load generator each have one
//! core.

use std::path::Path;

use anyhow::Result;
use serde_json::{Value, json};
use tidegate_bench::{
    BenchmarkCase, HIGH_LIMIT, format_key, measure_medians, print_table_header, run_on_core,
};

use crate::dashboard;
use crate::load::{ALLOWED, Load, OK, format_post};
use crate::servers::{Protocol, Server, start_redis_on_core};

/// Builds a case that sends 10,000 keys in random order, `batch_size` per request.
fn build_case<'a>(
    server: &Server,
    allowed_marker: &'static str,
    batch_size: usize,
    format_request: impl Fn(&[String]) -> Vec<u8>,
) -> BenchmarkCase<'a> {
    let mut keys: Vec<_> = (0..10_000).map(format_key).collect();
    fastrand::Rng::with_seed(1).shuffle(&mut keys);
    let requests = keys.chunks(batch_size).map(format_request).collect();
    let load = Load {
        decisions_per_request: batch_size,
        ..Load::new(server.address, requests, allowed_marker)
    };
    Box::new(move || run_on_core(1, || load.measure_rate()))
}

fn build_tidegate_case<'a>(server: &Server) -> BenchmarkCase<'a> {
    build_case(server, ALLOWED, 1, |keys| format_post("/check", &json!({ "key": keys[0] })))
}

fn build_limitador_case<'a>(server: &Server) -> BenchmarkCase<'a> {
    let body = |key: &str| json!({ "namespace": "bench", "values": { "key": key }, "delta": 1 });
    build_case(server, OK, 1, |keys| format_post("/check_and_report", &body(&keys[0])))
}

pub fn run_in_memory(limitador_binary: Option<&Path>) -> Result<()> {
    let tidegate = Server::start_tidegate("memory")?;
    let throttlecrab = Server::start_throttlecrab()?;
    let nginx = Server::start_nginx()?;
    let limitador = limitador_binary
        .map(|binary| Server::start_limitador(binary, "memory", Protocol::Http))
        .transpose()?;
    let batch_body = |keys: &[String]| json!({ "checks": keys.iter().map(|key| json!({ "key": key })).collect::<Value>() });
    let throttle_body = |key: &str| json!({ "key": key, "max_burst": HIGH_LIMIT, "count_per_period": HIGH_LIMIT, "period": 3600 });
    let mut cases = vec![
        build_tidegate_case(&tidegate),
        dashboard::poll_during(&tidegate, build_tidegate_case(&tidegate))?,
        build_case(&tidegate, ALLOWED, 100, |keys| format_post("/check/batch", &batch_body(keys))),
        build_case(&throttlecrab, ALLOWED, 1, |keys| {
            format_post("/throttle", &throttle_body(&keys[0]))
        }),
        build_case(&nginx, OK, 1, |keys| {
            format!("GET /?key={} HTTP/1.1\r\nHost: localhost\r\n\r\n", keys[0]).into()
        }),
    ];
    cases.extend(limitador.as_ref().map(build_limitador_case));
    let mut rates = measure_medians(5, cases)?;
    let with_dashboard = rates.remove(1);

    print_table_header(
        "HTTP, in memory, 64 connections",
        &["Server", "Decisions per second", "Relative rate of /check", "Of /check/batch"],
    );
    println!(
        "| Tidegate /check | {:.0} | | |\n| Tidegate /check/batch, 100 per call | {:.0} | | |",
        rates[0], rates[1]
    );
    println!(
        "| Tidegate /check, dashboard open | {with_dashboard:.0} | {:.2}× | |",
        rates[0] / with_dashboard
    );
    for (name, rate) in
        ["throttlecrab-server", "nginx limit_req", "Limitador"].iter().zip(&rates[2..])
    {
        println!("| {name} | {rate:.0} | {:.2}× | {:.1}× |", rates[0] / rate, rates[1] / rate);
    }
    Ok(())
}

pub fn measure_holds(redis_url: &str) -> Result<()> {
    let server = Server::start_tidegate(redis_url)?;
    let format_hold_request = |keys: &[String]| {
        format_post("/check", &json!({ "key": keys[0], "cost": 4, "holdFor": "30s" }))
    };
    let rates = measure_medians(
        5,
        vec![build_tidegate_case(&server), build_case(&server, ALLOWED, 1, format_hold_request)],
    )?;
    print_table_header(
        "HTTP, on Redis, 64 connections",
        &["/check per second", "With holdFor, then /settle", "Relative time"],
    );
    println!("| {:.0} | {:.0} | {:.2}× |", rates[0], rates[1], rates[0] / rates[1]);
    Ok(())
}

/// Redis shares the load generator's core, so that the server has a core to itself.
pub fn run_on_redis(limitador_binary: Option<&Path>) -> Result<()> {
    let redis = start_redis_on_core(1)?;
    let tidegate = Server::start_tidegate(&redis.url())?;
    let limitador = limitador_binary
        .map(|binary| {
            Server::start_limitador(binary, &format!("redis {}", redis.url()), Protocol::Http)
        })
        .transpose()?;
    let rates = measure_medians(
        5,
        [build_tidegate_case(&tidegate)]
            .into_iter()
            .chain(limitador.as_ref().map(build_limitador_case))
            .collect(),
    )?;
    print_table_header(
        "HTTP, on Redis, 64 connections",
        &["Server", "Decisions per second", "Relative rate of /check"],
    );
    println!("| Tidegate /check | {:.0} | |", rates[0]);
    rates[1..]
        .iter()
        .for_each(|rate| println!("| Limitador | {rate:.0} | {:.2}× |", rates[0] / rate));
    Ok(())
}
