//! Benchmarks that start servers. Cases are interleaved, results are medians, and responses are
//! verified while they are timed.

mod audit;
mod dashboard;
mod databases;
mod envoy;
mod grpc_load;
mod holds;
mod http;
mod leases;
mod load;
mod matrix;
mod redis;
mod replay;
mod servers;
mod sql;
mod subjects;
mod tail_latency;

use std::path::PathBuf;

use anyhow::Result;
use clap::{Parser, ValueEnum};

#[derive(Parser)]
struct Args {
    /// The benchmarks to run, which `bench/run --help` describes
    benchmarks: Vec<Benchmark>,
    /// The path of a limitador-server binary to include as a peer
    #[arg(long, value_name = "FILE")]
    limitador: Option<PathBuf>,
}

#[derive(Clone, Copy, ValueEnum)]
enum Benchmark {
    Http,
    Replay,
    Redis,
    HttpRedis,
    Sql,
    Holds,
    Leased,
    LeasedAccuracy,
    Audit,
    AuditQueries,
    Subjects,
    Envoy,
    EnvoyRedis,
    MatrixLibrary,
    MatrixMemory,
    MatrixShared,
    TailLatency,
}

fn main() -> Result<()> {
    let args = Args::parse();
    // The matrix benchmarks open 2,000 connections.
    rlimit::increase_nofile_limit(u64::MAX)?;
    let limitador = args.limitador.as_deref();
    let benchmarks =
        if args.benchmarks.is_empty() { Benchmark::value_variants() } else { &args.benchmarks };
    benchmarks.iter().try_for_each(|benchmark| match benchmark {
        Benchmark::Http => http::run_in_memory(limitador),
        Benchmark::Replay => replay::run(),
        Benchmark::Redis => redis::run(),
        Benchmark::HttpRedis => http::run_on_redis(limitador),
        Benchmark::Sql => sql::run(),
        Benchmark::Holds => holds::run(),
        Benchmark::Leased => leases::measure_throughput(),
        Benchmark::LeasedAccuracy => leases::measure_accuracy(),
        Benchmark::Audit => audit::measure_writes(),
        Benchmark::AuditQueries => audit::measure_queries(),
        Benchmark::Subjects => subjects::run(),
        Benchmark::Envoy => envoy::run_in_memory(limitador),
        Benchmark::EnvoyRedis => envoy::run_on_redis(limitador),
        Benchmark::MatrixLibrary => matrix::run_library(),
        Benchmark::MatrixMemory => matrix::run_server_in_memory(),
        Benchmark::MatrixShared => matrix::run_on_shared_stores(),
        Benchmark::TailLatency => tail_latency::run(),
    })
}
