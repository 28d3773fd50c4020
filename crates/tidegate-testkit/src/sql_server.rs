//! One PostgreSQL or MariaDB process.

use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Output, Stdio};
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use rustix::process::{Pid, Signal, geteuid, kill_process};
use tempfile::TempDir;

use crate::{Environment, find_free_port, wait_until};

/// The id of the user `nobody`. Both servers refuse to run as root.
const UNPRIVILEGED_ID: u32 = 65_534;

/// A kind of SQL server.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SqlKind {
    /// PostgreSQL.
    Postgres,
    /// MariaDB.
    Mysql,
}

/// A database server with default settings, which is killed on drop.
pub struct SqlServer {
    /// The server's port on 127.0.0.1.
    pub port: u16,
    /// The kind of server.
    pub kind: SqlKind,
    process: Option<Child>,
    directory: TempDir,
    database_count: AtomicU32,
    environment: Environment,
}

/// Returns the path of the PostgreSQL program `name`. Debian installs these outside `PATH`, in one
/// directory per version.
pub fn postgres_program(name: &str) -> PathBuf {
    let versions = std::fs::read_dir("/usr/lib/postgresql").into_iter().flatten().flatten();
    let programs = versions.map(|version| version.path().join("bin").join(name));
    programs.filter(|program| program.exists()).max().unwrap_or_else(|| name.into())
}

fn build_unprivileged_command(program: impl AsRef<Path>, directory: &Path) -> Command {
    let mut command = Command::new(program.as_ref());
    if geteuid().is_root() {
        command.uid(UNPRIVILEGED_ID).gid(UNPRIVILEGED_ID);
    }
    let path = format!("{}:/usr/sbin", std::env::var("PATH").unwrap_or_default());
    command.current_dir(directory).env("PATH", path).stdout(Stdio::null()).stderr(Stdio::null());
    command
}

impl SqlServer {
    /// Starts a server with no test database.
    pub fn start(kind: SqlKind) -> Self {
        Self::start_with_environment(kind, Environment::new())
    }

    /// Starts a server with additional environment variables.
    pub fn start_with_environment(kind: SqlKind, environment: Environment) -> Self {
        let directory = tempfile::tempdir().unwrap();
        if geteuid().is_root() {
            std::os::unix::fs::chown(&directory, Some(UNPRIVILEGED_ID), Some(UNPRIVILEGED_ID))
                .unwrap();
        }
        let (program, arguments) = match kind {
            SqlKind::Postgres => (
                postgres_program("initdb"),
                "-D . -U tidegate -A trust -E UTF8 --no-locale --no-sync".to_owned(),
            ),
            // Bootstrap first, because new data files survive a kill only after a clean shutdown.
            SqlKind::Mysql => (
                "mariadbd".into(),
                format!("--no-defaults --bootstrap --datadir={}", directory.path().display()),
            ),
        };
        let mut command = build_unprivileged_command(&program, directory.path());
        let status = command.args(arguments.split(' ')).stdin(Stdio::null()).status();
        assert!(status.is_ok_and(|status| status.success()), "cannot run {}", program.display());
        let mut server = Self {
            port: find_free_port(),
            kind,
            process: None,
            directory,
            database_count: 0.into(),
            environment,
        };
        server.restart();
        server
    }

    /// Creates an empty database, and returns its URL.
    pub fn new_database(&self) -> String {
        let name = format!("test{}", self.database_count.fetch_add(1, Relaxed));
        self.run("", &format!("CREATE DATABASE {name}"));
        let scheme = if self.kind == SqlKind::Postgres { "postgres" } else { "mysql" };
        format!("{scheme}://tidegate:hunter2@127.0.0.1:{}/{name}", self.port)
    }

    /// Runs `sql` in the database at `url`, and returns the client's output.
    #[track_caller]
    pub fn run(&self, url: &str, sql: &str) -> String {
        let output = self.run_client(url.rsplit('/').next().unwrap_or_default(), sql);
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        String::from_utf8(output.stdout).unwrap().trim().to_owned()
    }

    fn run_client(&self, database: &str, sql: &str) -> Output {
        let port = self.port;
        let (program, arguments) = match (self.kind, database) {
            (SqlKind::Postgres, _) => {
                let database = if database.is_empty() { "postgres" } else { database };
                (
                    postgres_program("psql"),
                    format!("-XAt -h 127.0.0.1 -p {port} -U tidegate {database} -c"),
                )
            }
            (SqlKind::Mysql, _) => (
                "mariadb".into(),
                format!("--no-defaults -Ns -h 127.0.0.1 -P {port} {database} -e"),
            ),
        };
        let output = Command::new(&program).args(arguments.split_whitespace()).arg(sql).output();
        output.unwrap_or_else(|error| panic!("cannot run {}: {error}", program.display()))
    }

    /// Kills the server to simulate a crash.
    pub fn kill(&mut self) {
        let Some(mut process) = self.process.take() else { return };
        // On SIGQUIT, PostgreSQL terminates its children and exits without a checkpoint.
        let signal = if self.kind == SqlKind::Postgres { Signal::QUIT } else { Signal::KILL };
        let _ = kill_process(Pid::from_child(&process), signal);
        let _ = process.wait();
    }

    /// Restarts the server after [`kill`](Self::kill).
    pub fn restart(&mut self) {
        let port = self.port;
        let directory = self.directory.path();
        let (program, arguments) = match self.kind {
            SqlKind::Postgres => {
                (postgres_program("postgres"), format!("-D . -k . -h 127.0.0.1 -p {port}"))
            }
            SqlKind::Mysql => (
                "mariadbd".into(),
                format!(
                    "--no-defaults --skip-grant-tables --socket=socket --bind-address=127.0.0.1 --port={port} --datadir={}",
                    directory.display()
                ),
            ),
        };
        let spawn_result = build_unprivileged_command(&program, directory)
            .args(arguments.split(' '))
            .envs(self.environment.clone())
            .spawn();
        let mut process = spawn_result
            .unwrap_or_else(|error| panic!("cannot run {}: {error}", program.display()));
        wait_until(|| {
            assert!(process.try_wait().unwrap().is_none(), "{} did not start", program.display());
            self.run_client("", "SELECT 1").status.success()
        });
        self.process = Some(process);
    }
}

impl Drop for SqlServer {
    fn drop(&mut self) {
        self.kill();
    }
}
