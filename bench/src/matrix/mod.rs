//! Every entry point on every store, with inputs that each differ from the baseline in one
//! parameter.

mod input;
mod library;
mod server;

use anyhow::Result;
pub use input::{LIMIT, format_many_rules};
use tidegate_bench::run_on_core;
use tidegate_testkit::{SqlKind, SqlServer};

use crate::servers::start_redis_on_core;

pub fn run_library() -> Result<()> {
    library::run(&input::generate_all()?)
}

pub fn run_server_in_memory() -> Result<()> {
    server::run("memory", &input::generate_all()?, || "memory".into())
}

/// The store shares the load generator's core.
pub fn run_on_shared_stores() -> Result<()> {
    let mut inputs = input::generate_all()?;
    inputs.retain(|input| input.idle_key_count == 0);
    let run = |name, create_store: &dyn Fn() -> String| {
        server::run(name, &inputs, create_store)?;
        library::run_on_store(name, &inputs, create_store)
    };
    let redis = start_redis_on_core(1)?;
    run("Redis", &|| {
        redis.run::<()>("FLUSHALL");
        redis.url()
    })?;
    for (name, kind) in [("PostgreSQL", SqlKind::Postgres), ("MariaDB", SqlKind::Mysql)] {
        let database = run_on_core(1, || Ok(SqlServer::start(kind)))?;
        run(name, &|| database.new_database())?;
    }
    let directory = tempfile::tempdir()?;
    run("SQLite", &|| format!("sqlite://{}/{}.db", directory.path().display(), fastrand::u64(..)))
}
