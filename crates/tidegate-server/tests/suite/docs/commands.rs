//! The commands in the docs succeed, and print the documented output.
//!
//! Each page runs from top to bottom in an empty directory. Its most recent `yaml` block is the
//! rules file.

use std::fs;
use std::path::Path;
use std::process::Command;

use super::page::{self, ShellCommand, Step};
use super::{list_doc_pages, preconditions};
use crate::harness::{Server, TestDirectory};
use crate::services;

/// The server's address in the docs. The tests replace it with that of their own server.
const DOCUMENTED_ADDRESS: &str = "localhost:8080";
/// Makes `curl` exit with `CURL_HTTP_ERROR` on a 4xx or 5xx response.
const STRICT_CURL: &str =
    "curl() { command curl -q --no-progress-meter --fail-with-body \"$@\"; }\n";
const CURL_HTTP_ERROR: i32 = 22;

/// The state that the commands of one page share.
pub struct Shell {
    server: Option<Server>,
    pub directory: TestDirectory,
    /// Shell function definitions, which are prepended to every command.
    functions: String,
    /// The most recent hold ID in a response. It replaces the placeholder `h1_…` in commands.
    last_hold_id: String,
}

impl Shell {
    fn new() -> Self {
        Self {
            server: None,
            directory: TestDirectory::new(),
            functions: STRICT_CURL.into(),
            last_hold_id: String::new(),
        }
    }

    pub fn set_rules(&mut self, yaml: &str) {
        self.server = None;
        self.directory.write("tidegate.yaml", yaml);
    }

    pub fn remove_rules_file(&mut self) {
        self.server = None;
        fs::remove_file(self.directory.path("tidegate.yaml")).unwrap();
    }

    fn start_server(&self, arguments: &str) -> Server {
        let mut command = self.directory.command(arguments);
        Server::start(command.env("TIDEGATE_ENVOY_LISTEN", "127.0.0.1:0"))
    }

    fn ensure_server_running(&mut self) {
        if self.server.is_none() {
            self.server = Some(self.start_server("serve"));
        }
    }

    /// Runs `command`. Returns false if it was skipped because it needs another program or host.
    fn run_if_supported(&mut self, command: &ShellCommand) -> bool {
        let text = command.text.split(" #").next().unwrap().trim();
        let expected_output = &command.expected_output;
        match text.split_whitespace().collect::<Vec<_>>()[..] {
            ["admin()", ..] => self.functions.extend([text, "\n"]),
            ["cargo", "run", "--release", "--", "serve"] => self.ensure_server_running(),
            // A URL refers to an external service, so only the command's flags are validated.
            ["tidegate", ..] if text.contains("://") => self.run(&format!("{text} --help"), ""),
            ["tidegate", "serve", ..] => {
                self.server = None;
                self.start_server(text.trim_start_matches("tidegate")).stop();
            }
            ["tidegate", "replay" | "test" | "validate", ..] => self.run(text, expected_output),
            ["tidegate" | "admin", ..] => self.run_with_server(text, expected_output),
            ["curl", ..] if text.contains(DOCUMENTED_ADDRESS) => {
                self.run_with_server(text, expected_output);
            }
            _ => return false,
        }
        true
    }

    fn run_with_server(&mut self, command: &str, expected_output: &str) {
        self.ensure_server_running();
        self.run(command, expected_output);
    }

    /// Runs `command` in Bash and checks its exit code, and its output unless `expected_output` is empty.
    pub fn run(&mut self, command: &str, expected_output: &str) {
        let address = self.server.as_ref().map_or("", |server| &server.address);
        let script = (self.functions.clone() + command)
            .replace(DOCUMENTED_ADDRESS, address)
            .replace("h1_…", &self.last_hold_id)
            .replace("/var/log/nginx/", "")
            // Expiry times must be in the future whenever the test runs.
            .replace("\"2030-", "\"2130-");
        let binary_directory = Path::new(env!("CARGO_BIN_EXE_tidegate")).parent().unwrap();
        let inherited_path = std::env::var("PATH").unwrap();
        let output = Command::new("bash")
            .args(["-c", &script])
            .current_dir(self.directory.path(""))
            .env_clear()
            .env("PATH", format!("{}:{inherited_path}", binary_directory.display()))
            .env("TIDEGATE_SERVER", address)
            .output()
            .unwrap();
        let stdout = String::from_utf8(output.stdout).unwrap();
        let stderr = String::from_utf8(output.stderr).unwrap();
        let expected_code = infer_exit_code(command, expected_output);
        assert_eq!(output.status.code(), Some(expected_code), "{command}\n{stdout}{stderr}");
        assert!(
            expected_output.is_empty() || page::matches_output(&stdout, expected_output),
            "{command}\nactual output:\n{stdout}\nexpected output:\n{expected_output}"
        );
        if let Some((_, rest)) = stdout.split_once(r#""hold":""#) {
            self.last_hold_id = rest.split('"').next().unwrap().into();
        }
    }
}

/// Returns the exit code that `command` must have if it prints `expected_output`.
fn infer_exit_code(command: &str, expected_output: &str) -> i32 {
    let is_refusal = expected_output.starts_with("Refused")
        || expected_output.starts_with(r#"{"allowed":false"#);
    if expected_output.starts_with("HTTP/1.1 429") {
        CURL_HTTP_ERROR
    } else if expected_output.contains("FAIL  ") {
        1
    } else {
        i32::from(is_refusal && command.starts_with("tidegate"))
    }
}

/// Runs the commands of the page at `page_path`, and returns how many were not skipped.
fn run_page(page_path: &str) -> usize {
    let markdown = services::read_repository_file(page_path);
    let mut shell = Shell::new();
    let mut command_count = 0;
    for step in page::parse_steps(&markdown) {
        match step {
            Step::SetRules(yaml) => shell.set_rules(&yaml),
            Step::Run(command) => {
                preconditions::prepare_command(&mut shell, page_path, &markdown, &command.text);
                command_count += usize::from(shell.run_if_supported(&command));
            }
        }
    }
    command_count
}

#[test]
fn readme_commands_print_the_documented_output() {
    let command_count = run_page("README.md");
    assert!(command_count >= 5, "only {command_count} commands were run");
}

#[test]
fn doc_page_commands_print_the_documented_output() {
    let command_count: usize = list_doc_pages().iter().map(|path| run_page(path)).sum();
    assert!(command_count >= 40, "only {command_count} commands were run");
}
