//! Saves the counter layout in the data directory, so that a restart with different rules can
//! report which counters are reset.

use std::io::{self, ErrorKind, Write};
use std::sync::Arc;
use std::time::{Duration, Instant};

use tidegate::CounterLayout;
use tidegate::Gate;
use tidegate::policy::Policy;
use tokio::task::spawn_blocking;

use crate::base::data_directory::DataDirectory;

/// The file holds the layout as JSON. The number is the format version.
const FILE_NAME: &str = "counter-layout-1.json";
const POLL_INTERVAL: Duration = Duration::from_millis(250);
/// The file holds every rule, so after a write the next waits this many times as long as it took.
const INTERVAL_FACTOR: u32 = 20;
const RETRY_INTERVAL: Duration = Duration::from_secs(5);

/// Compares the rules of `gate` with those of the last run, and then saves each change to them.
pub fn track_counter_layout(gate: &Gate, directory: DataDirectory) {
    let saved_layout = read_layout(&directory).unwrap_or_else(|error| {
        if error.kind() != ErrorKind::NotFound {
            tracing::warn!("cannot read {}: {error}", directory.path(FILE_NAME).display());
        }
        gate.get_counter_layout()
    });
    gate.report_counter_resets(&saved_layout);
    tokio::spawn(save_changes(gate.clone(), directory));
}

fn read_layout(directory: &DataDirectory) -> io::Result<CounterLayout> {
    Ok(serde_json::from_slice(&std::fs::read(directory.path(FILE_NAME))?)?)
}

/// Saves the layout unless it equals that of `saved_policy`, and returns the policy that it describes.
fn write_layout(
    gate: &Gate,
    saved_policy: Option<&Policy>,
    directory: &DataDirectory,
) -> io::Result<Arc<Policy>> {
    let policy = gate.policy();
    if !saved_policy.is_some_and(|saved| gate.is_same_counter_layout(saved, &policy)) {
        let json = serde_json::to_vec(&gate.create_counter_layout(&policy))?;
        directory.replace_file(FILE_NAME, |mut file| file.write_all(&json))?;
    }
    Ok(policy)
}

async fn save_changes(gate: Gate, directory: DataDirectory) {
    let mut saved_policy = None::<Arc<Policy>>;
    let mut is_failing = false;
    loop {
        let policy = gate.policy();
        let mut interval = POLL_INTERVAL;
        if !saved_policy.as_ref().is_some_and(|saved| Arc::ptr_eq(saved, &policy)) {
            let write = {
                let gate = gate.clone();
                let directory = directory.clone();
                let saved_policy = saved_policy.take();
                move || write_layout(&gate, saved_policy.as_deref(), &directory)
            };
            let started_at = Instant::now();
            match spawn_blocking(write).await.unwrap_or_else(|error| Err(error.into())) {
                Ok(policy) => saved_policy = Some(policy),
                Err(_) if is_failing => {}
                Err(error) => {
                    tracing::warn!("cannot write {}: {error}", directory.path(FILE_NAME).display());
                }
            }
            is_failing = saved_policy.is_none();
            interval =
                (started_at.elapsed() * INTERVAL_FACTOR).clamp(POLL_INTERVAL, RETRY_INTERVAL);
        }
        tokio::time::sleep(if is_failing { RETRY_INTERVAL } else { interval }).await;
    }
}
