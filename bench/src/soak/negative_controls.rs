//! Faults that no guarantee tolerates, one for each check. They are not recorded in the history, so
//! the checks must fail.

use std::thread::sleep;
use std::time::Duration;

use anyhow::{Context, Result};
use reqwest::Method;
use rustix::process::{Pid, Signal, kill_process};
use serde_json::{Value, json};
use tidegate_testkit::Redis;

use crate::nodes::{Nodes, SURVIVOR};

pub fn build_leak_rule() -> Value {
    json!({ "name": "leak", "by": "key", "limit": "1/1w", "engine": "local" })
}

/// Simulates a memory leak by creating counters that last a week.
pub fn leak_memory(nodes: &Nodes) -> Result<()> {
    for _ in 0..250 {
        let check = |_| json!({ "rule": "leak", "key": fastrand::u64(..).to_string() });
        let batch = json!({ "checks": Vec::from_iter((0..1_000).map(check)) }).to_string();
        let request = nodes.request(SURVIVOR, Method::POST, "/check/batch").body(batch);
        request.send()?.error_for_status()?;
    }
    Ok(())
}

/// Deletes every counter several times, so that each limit is in use during at least one deletion.
pub fn delete_counters(redis: &Redis) {
    for _ in 0..3 {
        redis.run::<()>(&format!("DEL {}", redis.counters().join(" ")));
        sleep(Duration::from_secs(2));
    }
}

pub fn freeze_node(nodes: &Nodes) -> Result<()> {
    let process = Pid::from_raw(nodes.balancer.choose_target().process as i32)
        .context("the node's process id is invalid")?;
    kill_process(process, Signal::STOP)?;
    sleep(Duration::from_secs(2));
    Ok(kill_process(process, Signal::CONT)?)
}

pub fn delete_spool(nodes: &Nodes, node: usize) -> Result<()> {
    Ok(std::fs::remove_dir_all(nodes.data_directory(node).join("spool"))?)
}
