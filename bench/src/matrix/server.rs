//! The server's entry points. The server and the load generator each have one core.

use std::io::Write;
use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use prost::Message;
use serde_json::{Value, json};
use tidegate_bench::{measure_medians, print_table_header, run_on_core};
use tidegate_rls::{Entry, RateLimitDescriptor, RateLimitRequest};
use tidegate_testkit::find_free_port;

use super::input::{Input, Request};
use crate::grpc_load::GrpcLoad;
use crate::load::{ALLOWED, Load, OK, charge_keys, format_post};
use crate::servers::{Server, locate_tidegate_binary};

const ROUND_DURATION: Duration = Duration::from_millis(300);
const BATCH_SIZE: usize = 100;

pub fn run(store: &str, inputs: &[Input], create_store: impl Fn() -> String) -> Result<()> {
    print_table_header(
        &format!("The server on {store}, thousands of decisions per second"),
        &["Input", "/check", "/check/batch", "gRPC", "/auth", "/admin/explain", "replay"],
    );
    for input in inputs {
        let cells = measure_row(input, &create_store())?;
        let cells =
            cells.map(|rate| rate.map_or(String::new(), |rate| format!("{:.1}", rate / 1e3)));
        println!("| {} | {} |", input.name, cells.join(" | "));
    }
    Ok(())
}

fn measure_median(measure: impl Fn() -> Result<f64> + Sync) -> Result<Option<f64>> {
    Ok(Some(measure_medians(3, vec![Box::new(|| run_on_core(1, &measure))])?[0]))
}

fn measure_row(input: &Input, store: &str) -> Result<[Option<f64>; 6]> {
    let grpc_address = ([127, 0, 0, 1], find_free_port()).into();
    // `on_failure: refuse` makes a decision without the store fail the run.
    let server = Server::start_tidegate_with_rules(&format!(
        "store: {{ url: '{store}', max_keys: 20000000, timeout: 20s, on_failure: refuse }}
server: {{ envoy: {{ listen: '{grpc_address}' }} }}\n{}",
        input.yaml
    ))?;
    charge_keys(server.address, 0..input.idle_key_count)?;
    let measure_http = |requests: Vec<_>, allowed_marker, decisions_per_request: usize| {
        // Batches use fewer connections, so that they complete within one round.
        let connection_count = input.connection_count.div_ceil(decisions_per_request.isqrt());
        let load = Load {
            decisions_per_request,
            connection_count,
            duration: ROUND_DURATION,
            ..Load::new(server.address, requests, allowed_marker)
        };
        measure_median(|| load.measure_rate())
    };
    let encode_each =
        |encode: &dyn Fn(&Request) -> Vec<u8>| input.requests.iter().map(encode).collect();
    let mut row = [None; 6];
    row[3] = measure_http(encode_each(&encode_auth_request), OK, 1)?;
    if input.requests[0].token.is_some() {
        return Ok(row);
    }
    row[0] =
        measure_http(encode_each(&|request| format_post("/check", &request.body())), ALLOWED, 1)?;
    let batch = |requests: &[Request]| {
        format_post(
            "/check/batch",
            &json!({ "checks": requests.iter().map(Request::body).collect::<Value>() }),
        )
    };
    row[1] =
        measure_http(input.requests.chunks(BATCH_SIZE).map(batch).collect(), ALLOWED, BATCH_SIZE)?;
    let explain_head = format!(
        "POST /admin/explain HTTP/1.1\r\nAuthorization: Bearer {}",
        server.read_admin_token()?
    );
    let explain = |request: &Request| {
        let request = format_post("/", &request.body());
        [explain_head.as_bytes(), &request["POST / HTTP/1.1".len()..]].concat()
    };
    if input.connection_count == 64 {
        let requests: Vec<_> = encode_each(&encode_grpc_request);
        row[2] = measure_median(|| {
            GrpcLoad { address: grpc_address, requests: &requests, duration: ROUND_DURATION }
                .measure_peak_rate()
        })?;
    }
    // Explanations that are still running after their round would slow any later load on this server.
    row[4] = measure_http(encode_each(&explain), r#""summary":"Allowed"#, 1)?;
    if input.connection_count == 64 && store == "memory" {
        row[5] = measure_replay(input, &server)?;
    }
    Ok(row)
}

fn encode_auth_request(request: &Request) -> Vec<u8> {
    let Request { ip, path, .. } = request;
    let (name, value) = request.credential();
    format!(
        "GET /auth HTTP/1.1\r\nHost: localhost\r\nX-Forwarded-Method: GET\r\nX-Forwarded-Uri: {path}\r\n\
         X-Forwarded-Host: example.org\r\nX-Forwarded-For: {ip}\r\n{name}: {value}\r\n\r\n"
    )
    .into()
}

fn encode_grpc_request(request: &Request) -> Vec<u8> {
    let entry =
        |(name, value): (&'static str, String)| Entry { key: name.into(), value: value.into() };
    let entries = request.attributes().map(entry).into();
    let descriptors = vec![RateLimitDescriptor { entries, ..Default::default() }];
    RateLimitRequest { domain: "bench".into(), descriptors, ..Default::default() }.encode_to_vec()
}

/// Returns the lines per second of `tidegate replay` on JSON Lines, including its start-up.
fn measure_replay(input: &Input, server: &Server) -> Result<Option<f64>> {
    const LINE_COUNT: usize = 300_000;
    let log = server.directory.path().join("log.jsonl");
    let mut lines = std::io::BufWriter::new(std::fs::File::create(&log)?);
    for (index, request) in input.requests.iter().cycle().take(LINE_COUNT).enumerate() {
        let mut line = request.body();
        line["time"] = (1_800_000_000_000 + index).into();
        writeln!(lines, "{line}")?;
    }
    lines.flush()?;
    measure_median(|| {
        let start = Instant::now();
        let mut command = Command::new(locate_tidegate_binary()?);
        command.args(["replay", "--json", "--config", "config"]).arg(&log);
        let output = command.current_dir(&server.directory).output()?;
        let rate = LINE_COUNT as f64 / start.elapsed().as_secs_f64();
        let report: Value = serde_json::from_slice(&output.stdout)?;
        ensure!(report["allowed"] == LINE_COUNT, "{report}");
        Ok(rate)
    })
}
