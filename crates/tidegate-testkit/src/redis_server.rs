//! One Redis process.

use std::path::Path;
use std::process::{Child, Command};

use redis::FromRedisValue;
use rustix::process::{Pid, Signal, kill_process};
use tempfile::TempDir;

use crate::{Environment, find_free_port, wait_until};

/// A Redis server, which is killed on drop.
pub struct Redis {
    /// The server's port on 127.0.0.1.
    pub port: u16,
    process: Child,
    directory: TempDir,
    is_sentinel: bool,
    environment: Environment,
}

impl Redis {
    /// Starts a server without persistence.
    pub fn start() -> Self {
        Self::with("")
    }

    /// Starts a server with the lines of `config` added to its configuration.
    pub fn with(config: &str) -> Self {
        Self::with_environment(config, Environment::new())
    }

    /// Starts a server with additional configuration lines and environment variables.
    pub fn with_environment(config: &str, environment: Environment) -> Self {
        let directory = tempfile::tempdir().unwrap();
        let port = find_free_port();
        let is_sentinel = config.contains("sentinel monitor");
        let storage = if is_sentinel { "" } else { "save \"\"\nrepl-diskless-sync-delay 0" };
        std::fs::write(
            directory.path().join("config"),
            format!("bind 127.0.0.1\nport {port}\n{storage}\n{config}\n"),
        )
        .unwrap();
        let process = spawn_server(directory.path(), port, is_sentinel, &environment);
        Self { port, process, directory, is_sentinel, environment }
    }

    /// Returns the server's URL.
    pub fn url(&self) -> String {
        format!("redis://127.0.0.1:{}", self.port)
    }

    /// Returns the server's process id.
    pub fn id(&self) -> u32 {
        self.process.id()
    }

    /// Runs `command_line`, whose arguments are separated by spaces.
    #[track_caller]
    pub fn run<T: FromRedisValue>(&self, command_line: &str) -> T {
        self.query(redis::Cmd::new().arg(Vec::from_iter(command_line.split(' '))))
    }

    /// Runs `command` with `key` and the binary `value` as its arguments.
    pub fn write(&self, command: &str, key: &str, value: &[u8]) {
        self.query(redis::cmd(command).arg(key).arg(value))
    }

    #[track_caller]
    fn query<T: FromRedisValue>(&self, command: &redis::Cmd) -> T {
        command
            .query(&mut redis::Client::open(self.url()).unwrap().get_connection().unwrap())
            .unwrap()
    }

    /// Returns the keys of the counters in database 0.
    pub fn counters(&self) -> Vec<String> {
        let names: Vec<String> = self.run("KEYS *}*");
        names.into_iter().filter(|name| !self.is_canary(name)).collect()
    }

    /// A canary, by which nodes detect data loss, is a timer that runs for 400 days.
    fn is_canary(&self, name: &str) -> bool {
        let mut connection = redis::Client::open(self.url()).unwrap().get_connection().unwrap();
        let value: Vec<u8> = redis::cmd("GET").arg(name).query(&mut connection).unwrap_or_default();
        let numbers = value.as_chunks().0.iter().map(|bytes| f64::from_le_bytes(*bytes));
        matches!(numbers.collect::<Vec<_>>()[..], [start, _, end, 0.0] if end - start == 400.0 * 86_400e3)
    }

    /// Makes this server a replica of `primary`, and waits until it has caught up.
    pub fn follow(&self, primary: &Self) {
        self.run::<()>(&format!("REPLICAOF 127.0.0.1 {}", primary.port));
        self.catch_up_with(primary);
    }

    /// Waits until this server has replicated every write that `primary` has received so far.
    pub fn catch_up_with(&self, primary: &Self) {
        let marker: u64 = primary.run("INCR marker");
        wait_until(|| {
            self.run::<String>("INFO replication").contains("master_link_status:up")
                && self.run::<Option<u64>>("GET marker") == Some(marker)
        });
    }

    /// Stops the process with SIGSTOP. Connections still succeed, but get no response.
    pub fn hang(&self) {
        kill_process(Pid::from_child(&self.process), Signal::STOP).unwrap();
    }

    /// Resumes the process after [`hang`](Self::hang).
    pub fn resume(&self) {
        kill_process(Pid::from_child(&self.process), Signal::CONT).unwrap();
    }

    /// Kills the server to simulate a crash.
    pub fn kill(&mut self) {
        let _ = self.process.kill();
        let _ = self.process.wait();
    }

    /// Restarts the server after [`kill`](Self::kill).
    pub fn restart(&mut self) {
        self.process =
            spawn_server(self.directory.path(), self.port, self.is_sentinel, &self.environment);
    }
}

impl Drop for Redis {
    fn drop(&mut self) {
        self.kill();
    }
}

fn spawn_server(
    directory: &Path,
    port: u16,
    is_sentinel: bool,
    environment: &Environment,
) -> Child {
    let program =
        std::env::var("TIDEGATE_TEST_REDIS").unwrap_or_else(|_| "redis-server".to_owned());
    let mut command = Command::new(&program);
    command
        .arg(directory.join("config"))
        .args(is_sentinel.then_some("--sentinel"))
        .envs(environment.clone())
        .current_dir(directory);
    let log_path = directory.join("log");
    let mut process = command
        .stdout(std::fs::File::create(&log_path).unwrap())
        .spawn()
        .unwrap_or_else(|error| panic!("cannot run {program}: {error}"));
    // A successful connection does not show that this process is listening: a child that another thread
    // is spawning keeps the probe socket of `find_free_port` open until its `exec`.
    let ready_message = if is_sentinel { "Sentinel ID is" } else { "Ready to accept connections" };
    wait_until(|| {
        let has_exited = process.try_wait().unwrap().is_some();
        let log = std::fs::read_to_string(&log_path).unwrap();
        assert!(!has_exited, "{program} did not start on port {port}:\n{log}");
        log.contains(ready_message)
    });
    process
}
