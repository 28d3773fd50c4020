//! The files in the data directory that carry a node's state across a restart.

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::sync::Arc;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow};
use tidegate::database::DatabaseCache;
use tidegate::store::{MemoryStore, OutageState, RestoreError};
use tidegate::{Gate, GateBuilder, UsageLossKind};

use crate::base::data_directory::DataDirectory;
use crate::web::{Health, Metrics};

/// The interval is at least this multiple of the last save's CPU time, so a large file is saved
/// less often.
const INTERVAL_FACTOR: u32 = 20;
/// This yields about a tenth of a core that is busy with decisions.
#[cfg(target_os = "linux")]
const SAVER_NICENESS: i32 = 10;

#[derive(Clone, Copy)]
struct StateFile {
    name: &'static str,
    /// What the file holds, for messages.
    description: &'static str,
    min_interval: Duration,
}

const COUNTERS: StateFile =
    StateFile { name: "counters", description: "counters", min_interval: Duration::from_secs(3) };
const OUTAGE_STATE: StateFile = StateFile {
    name: "outage-state",
    description: "outage state",
    min_interval: Duration::from_millis(500),
};
const DATABASE_CACHE: StateFile = StateFile {
    name: "database-cache",
    description: "copy of live changes and subjects",
    min_interval: Duration::from_millis(500),
};

pub struct StateFiles {
    directory: Arc<DataDirectory>,
    /// Messages about damaged files, which are reported once the gate exists.
    losses: Vec<String>,
}

/// Saves each file on its own thread when its content changes.
#[derive(Default)]
pub struct Savers {
    stop_senders: Vec<mpsc::Sender<()>>,
    threads: Vec<JoinHandle<Result<()>>>,
}

impl StateFiles {
    pub fn new(directory: DataDirectory) -> Self {
        Self { directory: directory.into(), losses: Vec::new() }
    }

    /// Returns the saved counters, under the cap and clock of `empty`.
    pub fn restore_counters(&mut self, empty: MemoryStore) -> Result<MemoryStore> {
        Ok(self.read(COUNTERS, |file| empty.restore(file))?.unwrap_or(empty))
    }

    /// Passes the saved state of the store and the database to `builder`.
    pub fn restore_into(
        &mut self,
        mut builder: GateBuilder,
        has_store: bool,
    ) -> Result<GateBuilder> {
        if let Some(cache) = self.read(DATABASE_CACHE, DatabaseCache::read)? {
            builder = builder.database_cache(cache);
        }
        if has_store && let Some(state) = self.read(OUTAGE_STATE, OutageState::read)? {
            // After a crash of this run, the file would have its charges applied a second time.
            if state.is_final() {
                let path = self.directory.path(OUTAGE_STATE.name);
                fs::remove_file(&path)
                    .with_context(|| format!("cannot remove {}", path.display()))?;
            }
            builder = builder.outage_state(state);
        }
        Ok(builder)
    }

    /// Returns `None` if the file is absent, or is damaged and has been renamed.
    fn read<T>(
        &mut self,
        file: StateFile,
        parse: impl FnOnce(File) -> Result<T, RestoreError>,
    ) -> Result<Option<T>> {
        let path = self.directory.path(file.name);
        match File::open(&path).map_err(RestoreError::Io).and_then(parse) {
            Ok(restored) => Ok(Some(restored)),
            Err(RestoreError::Io(error)) if error.kind() == ErrorKind::NotFound => Ok(None),
            Err(error @ RestoreError::Damaged(_)) => {
                let mut names = (1..).map(|number| format!("{}.damaged-{number}", file.name));
                let name = names.find(|name| !self.directory.path(name).exists());
                let name = name.context("no file name is free")?;
                fs::rename(&path, self.directory.path(&name))
                    .with_context(|| format!("cannot move {}", path.display()))?;
                let message = format!(
                    "started without the saved {}, as {error}; it is kept as {name}",
                    file.description
                );
                // The database still has everything that its cache had.
                if file.name == DATABASE_CACHE.name {
                    tracing::warn!("{message}");
                } else {
                    self.losses.push(message);
                }
                Ok(None)
            }
            Err(error) => anyhow::bail!("cannot read {}: {error}", path.display()),
        }
    }

    /// Reports what was lost while restoring, and starts saving the state of `gate`.
    pub fn start_saving(
        self,
        gate: &Gate,
        metrics: Arc<Metrics>,
        health: &Arc<Health>,
    ) -> Result<Savers> {
        if !self.losses.is_empty() {
            gate.report_usage_loss(UsageLossKind::SnapshotDamaged, self.losses.join("; "));
        }
        let mut savers = Savers::default();
        let build_saver =
            |file| Saver { file, directory: self.directory.clone(), health: health.clone() };
        savers.spawn(
            build_saver(COUNTERS),
            gate.memory().clone(),
            move |memory| metrics.decisions() + memory.stats().edits,
            |memory, file| memory.save(file).map(drop),
        )?;
        if gate.store().is_some() {
            savers.spawn(
                build_saver(OUTAGE_STATE),
                gate.clone(),
                Gate::outage_state_revision,
                |gate, file| gate.save_outage_state(file),
            )?;
        }
        if let Some(database) = gate.database() {
            savers.spawn(
                build_saver(DATABASE_CACHE),
                database.clone(),
                |database| database.cache_revision(),
                |database, file| database.save_cache(file),
            )?;
        }
        Ok(savers)
    }
}

struct Saver {
    file: StateFile,
    directory: Arc<DataDirectory>,
    health: Arc<Health>,
}

impl Saver {
    fn save(&self, write: impl FnOnce(&File) -> io::Result<()>) -> Result<()> {
        let StateFile { name, description, .. } = self.file;
        let path = self.directory.path(name);
        let saved = self.directory.replace_file(name, write);
        saved.with_context(|| format!("cannot save the {description} to {}", path.display()))
    }

    /// Saves whenever `get_revision` returns a new number, and once more when `stop` is dropped.
    fn run(
        &self,
        stop: &mpsc::Receiver<()>,
        get_revision: impl Fn() -> u64,
        write: impl Fn(&File) -> io::Result<()>,
    ) -> Result<()> {
        // Decisions take priority on a busy machine. Only Linux applies `nice` to a single thread.
        #[cfg(target_os = "linux")]
        let _ = rustix::process::nice(SAVER_NICENESS);
        let mut interval = self.file.min_interval;
        let mut saved_revision = 0;
        while stop.recv_timeout(interval) == Err(RecvTimeoutError::Timeout) {
            let revision = get_revision();
            if revision == saved_revision {
                continue;
            }
            let started_at = Instant::now();
            let cpu_time_before = read_cpu_time();
            let error = self.save(&write).err().map(|error| format!("{error:#}"));
            if error.is_none() {
                saved_revision = revision;
            }
            self.health.set_save_error(self.file.name, error);
            let cpu_time =
                read_cpu_time().zip(cpu_time_before).map(|(after, before)| after - before);
            interval = compute_interval(self.file.min_interval, started_at.elapsed(), cpu_time);
        }
        self.save(write)
    }
}

impl Savers {
    fn spawn<T: Send + 'static>(
        &mut self,
        saver: Saver,
        source: T,
        get_revision: impl Fn(&T) -> u64 + Send + 'static,
        write: fn(&T, &File) -> io::Result<()>,
    ) -> Result<()> {
        let (stop_sender, stop) = mpsc::channel();
        let run = move || saver.run(&stop, || get_revision(&source), |file| write(&source, file));
        self.threads.push(std::thread::Builder::new().name("tidegate-save".to_owned()).spawn(run)?);
        self.stop_senders.push(stop_sender);
        Ok(())
    }

    /// Saves every file one last time.
    pub fn finish(&mut self) -> Result<()> {
        self.stop_senders.clear();
        let join =
            |thread: JoinHandle<_>| thread.join().map_err(|_| anyhow!("a saver panicked"))?;
        let results: Vec<Result<()>> = self.threads.drain(..).map(join).collect();
        results.into_iter().collect()
    }
}

/// A failed start-up must write back the state that it consumed.
impl Drop for Savers {
    fn drop(&mut self) {
        if let Err(error) = self.finish() {
            tracing::error!("{error:#}");
        }
    }
}

/// Returns this thread's CPU time, on platforms where its priority is lowered.
fn read_cpu_time() -> Option<Duration> {
    cfg_select! {
        target_os = "linux" => {
            rustix::time::clock_gettime(rustix::time::ClockId::ThreadCPUTime).try_into().ok()
        }
        _ => None,
    }
}

/// Multiplies only `cpu_time`. Multiplying time spent preempted would save a busy server ten times
/// less often.
fn compute_interval(
    min_interval: Duration,
    elapsed: Duration,
    cpu_time: Option<Duration>,
) -> Duration {
    min_interval.max(elapsed).max(cpu_time.unwrap_or(elapsed) * INTERVAL_FACTOR)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn save_interval_scales_with_cpu_time_and_not_with_preemption() {
        // The columns are elapsed time, CPU time and the expected interval, in milliseconds.
        for (elapsed, cpu_time, interval) in [
            (10, Some(10), 3_000),
            (1_000, Some(1_000), 20_000),
            (10_000, Some(1_000), 20_000),
            (10_000, Some(10), 10_000),
            (1_000, None, 20_000),
        ] {
            let actual = compute_interval(
                COUNTERS.min_interval,
                Duration::from_millis(elapsed),
                cpu_time.map(Duration::from_millis),
            );
            assert_eq!(actual.as_millis(), interval, "{elapsed} {cpu_time:?}");
        }
    }
}
