//! A temporary directory to run `tidegate` in, and a server process started there.

use std::io::{BufRead, BufReader};
use std::path::PathBuf;
use std::process::{Child, Command, Output, Stdio};
use std::sync::{Mutex, mpsc};
use std::time::{Duration, Instant};

use reqwest::Method;
use reqwest::blocking::{Client, RequestBuilder, Response};
use reqwest::header::HeaderName;
use rustix::process::{Pid, Resource, Rlimit, Signal, kill_process, prlimit};
use serde_json::Value;
use tempfile::TempDir;
use tidegate_testkit::{WAIT_TIMEOUT, wait_until};

/// What a timing assertion adds to a documented time, for a loaded two-core machine.
pub const TIMING_MARGIN: Duration = Duration::from_secs(1);
/// The documented time within which an edited file is reloaded.
pub const RELOAD_TIME: Duration = Duration::from_secs(1);
const ADMIN_TOKEN_PATH: &str = "tidegate-data/admin-token";

pub struct TestDirectory(TempDir);

#[derive(Debug)]
pub struct CommandOutput {
    pub code: i32,
    pub stdout: String,
    pub stderr: String,
}

impl From<Output> for CommandOutput {
    fn from(output: Output) -> Self {
        let [stdout, stderr] =
            [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
        Self { code: output.status.code().unwrap(), stdout, stderr }
    }
}

impl TestDirectory {
    pub fn new() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    pub fn with_rules(yaml: &str) -> Self {
        let directory = Self::new();
        directory.write("tidegate.yaml", yaml);
        directory
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub fn write(&self, name: &str, content: impl AsRef<[u8]>) {
        std::fs::write(self.path(name), content).unwrap();
    }

    /// Reads the admin token that a server generated in this directory.
    pub fn read_admin_token(&self) -> String {
        std::fs::read_to_string(self.path(ADMIN_TOKEN_PATH)).unwrap().trim().to_owned()
    }

    pub fn command(&self, arguments: &str) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_tidegate"));
        command.args(arguments.split_whitespace()).current_dir(&self.0).env_clear();
        command
    }

    pub fn run(&self, arguments: &str) -> CommandOutput {
        self.command(arguments).output().unwrap().into()
    }

    /// Runs a command that must fail, and returns its error message.
    pub fn run_expecting_error(&self, arguments: &str) -> String {
        let output = self.run(arguments);
        assert_eq!(output.code, 2, "{output:?}");
        output.stderr
    }

    pub fn serve(&self) -> Server {
        self.serve_with("")
    }

    pub fn serve_with(&self, arguments: &str) -> Server {
        Server::start(&mut self.command(&format!("serve {arguments}")))
    }
}

/// Starts a server with `rules` in a new directory, which must outlive it.
pub fn serve_rules(rules: &str) -> (Server, TestDirectory) {
    let directory = TestDirectory::with_rules(rules);
    (directory.serve(), directory)
}

pub struct Server {
    process: Child,
    lines: Mutex<mpsc::Receiver<String>>,
    /// The log lines that have been read so far.
    pub log: String,
    pub address: String,
    client: Client,
    admin_token_path: PathBuf,
}

impl Server {
    pub fn start(command: &mut Command) -> Self {
        let mut process =
            command.env("TIDEGATE_LISTEN", "127.0.0.1:0").stderr(Stdio::piped()).spawn().unwrap();
        let log = BufReader::new(process.stderr.take().unwrap());
        let (sender, lines) = mpsc::channel();
        std::thread::spawn(move || log.lines().try_for_each(|line| sender.send(line.unwrap())));
        let lines = Mutex::new(lines);
        let client_token = command.get_envs().find(|(name, _)| *name == "TIDEGATE_CLIENT_TOKENS");
        let client_token = client_token.and_then(|(_, token)| token?.to_str()?.parse().ok());
        let headers =
            client_token.map(|token| (HeaderName::from_static("x-tidegate-token"), token));
        let client = Client::builder().no_proxy().default_headers(headers.into_iter().collect());
        let mut server = Self {
            process,
            lines,
            log: String::new(),
            address: String::new(),
            client: client.build().unwrap(),
            admin_token_path: command
                .get_current_dir()
                .map_or_default(|path| path.join(ADMIN_TOKEN_PATH)),
        };
        let line = server.wait_for_log("listening on");
        server.address =
            line.split_once("http://").unwrap().1.split(' ').next().unwrap().to_owned();
        server
    }

    /// Sets the maximum size of the files that the server writes.
    pub fn limit_file_size(&self, bytes: Option<u64>) {
        let limit = Rlimit { current: bytes, maximum: None };
        prlimit(Some(Pid::from_child(&self.process)), Resource::Fsize, limit).unwrap();
    }

    pub fn count_open_files(&self) -> usize {
        std::fs::read_dir(format!("/proc/{}/fd", self.process.id())).unwrap().count()
    }

    /// Returns the server's peak resident memory.
    pub fn read_peak_mib(&self) -> u64 {
        let status =
            std::fs::read_to_string(format!("/proc/{}/status", self.process.id())).unwrap();
        let kib = status.split_once("VmHWM:").unwrap().1.split_whitespace().next().unwrap();
        kib.parse::<u64>().unwrap() >> 10
    }

    pub fn request(&self, method: Method, path: &str) -> RequestBuilder {
        self.client.request(method, format!("http://{}{path}", self.address))
    }

    /// Waits for a log line that contains `expected`, and returns it.
    pub fn wait_for_log(&mut self, expected: &str) -> String {
        let receiver = self.lines.get_mut().unwrap();
        let lines = std::iter::from_fn(|| receiver.recv_timeout(WAIT_TIMEOUT).ok());
        lines
            .inspect(|line| self.log.extend([line, "\n"]))
            .find(|line| line.contains(expected))
            .unwrap_or_else(|| panic!("no `{expected}` in:\n{}", self.log))
    }

    fn send(request: RequestBuilder) -> (u16, String) {
        let response = request.send().unwrap();
        (response.status().as_u16(), response.text().unwrap())
    }

    pub fn get(&self, path: &str) -> (u16, String) {
        Self::send(self.request(Method::GET, path))
    }

    /// Like [`get`](Self::get), with the admin token that the server generated.
    pub fn get_as_admin(&self, path: &str) -> (u16, String) {
        let token = std::fs::read_to_string(&self.admin_token_path).unwrap();
        Self::send(self.request(Method::GET, path).bearer_auth(token.trim()))
    }

    pub fn post(&self, path: &str, body: impl ToString) -> (u16, Value) {
        let (status, text) = Self::send(self.request(Method::POST, path).body(body.to_string()));
        (status, serde_json::from_str(&text).unwrap())
    }

    pub fn check(&self, body: impl ToString) -> Value {
        let (status, response) = self.post("/check", body);
        assert_eq!(status, 200, "{response}");
        response
    }

    pub fn get_health(&self) -> Value {
        serde_json::from_str(&self.get("/health").1).unwrap()
    }

    pub fn terminate(&self) {
        kill_process(Pid::from_child(&self.process), Signal::TERM).unwrap();
    }

    pub fn stop(mut self) {
        self.terminate();
        assert!(self.process.wait().unwrap().success());
    }
}

/// Kills the server, which simulates a crash.
impl Drop for Server {
    fn drop(&mut self) {
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}

#[track_caller]
pub fn assert_bad_request((status, body): (u16, Value), cause: &str) {
    let has_cause = body["error"].as_str().is_some_and(|error| error.contains(cause));
    assert!(status == 400 && has_cause, "expected 400 with `{cause}`, but got {status} {body}");
}

/// Waits for `condition`, and asserts that it took less than `limit` plus [`TIMING_MARGIN`].
#[track_caller]
pub fn assert_within(limit: Duration, condition: impl FnMut() -> bool) {
    let started = Instant::now();
    wait_until(condition);
    let elapsed = started.elapsed();
    assert!(elapsed < limit + TIMING_MARGIN, "took {elapsed:?}, but the limit is {limit:?}");
}

#[track_caller]
pub fn get_header(response: &Response, name: &str) -> String {
    response.headers()[name].to_str().unwrap().to_owned()
}
